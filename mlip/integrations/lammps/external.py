"""Where the pair style cannot be built, `fix external` hands in the forces, and the script's two lines are replaced.

LAMMPS itself reads all that stands before and after the `pair_coeff` line, so variables, loops and includes work there.
"""

import functools
import re
import shlex
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from mlip.core.errors import TrainingError, UserError
from mlip.core.outputs import Results
from mlip.core.quantities import in_voigt_order
from mlip.inference.engine import SMALLER_MODEL
from mlip.integrations.lammps.checks import check_insertions, check_masses
from mlip.integrations.lammps.choice import UNIT_VOLUME, UNUSED, Opener, Style, read_coefficients
from mlip.integrations.lammps.commands import execute_text, with_includes
from mlip.integrations.structure import NeighborLists, Structure
from mlip.system.memory import explained

COSTS = (
    "using `fix external` in place of a real pair style. That means one rank, no `hybrid`, and the two pair_ lines "
    "once each in the script itself, above all fixes."
)
FIX = "mlip"
USAGE = "`pair_style mlip` and, below it, `pair_coeff * * MODEL ELEMENT ...`"
_STYLE = re.compile(r"^[ \t]*pair_style[ \t]+mlip(?![^\s#])((?:[^#\n]*&[ \t]*\n)*.*)$", re.MULTILINE)
_COEFF = re.compile(r"^[ \t]*pair_coeff[ \t]((?:.*&[ \t]*\n)*.*)$", re.MULTILINE)
_FORCE_FIX = re.compile(r"^[ \t]*(fix[ \t]+\S+[ \t]+\S+[ \t]+(?!property/atom)\S+)", re.MULTILINE)
_CONTINUATION = re.compile(r"&[ \t]*\n")
_COMMENT = re.compile(r"(?:^|[ \t])#.*", re.MULTILINE)
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w)")
_INSERTIONS = re.compile(r"^[ \t]*fix[ \t]+(\S+[ \t]+\S+[ \t]+(?:gcmc|widom)[ \t].*)", re.MULTILINE)
# LAMMPS would run these without complaint, and with the model's part left out.
_REMOVE = "remove it, or use the real pair style"
_BLIND_COMMANDS = {
    r"run_style\s+respa": "use `run_style verlet`",
    r"neigh_modify\b.*\s(?:exclude\s+(?:type|group|molecule)|include\s+(?!all\b)\S+)": _REMOVE,
    r"compute\s+\S+\s+\S+\s+(?:centroid/stress/atom|heat/flux|group/group|\S+/tally|born/matrix|fep|ti\b)": _REMOVE,
    r"compute\s+\S+\s+\S+\s+(?:pair(?=\s)|stress/(?:mop|cartesian|cylinder|spherical))": _REMOVE,
    r"compute\s+\S+\s+\S+\s+pair/local\b.*\s(?:eng|force|f[xyz])\b": _REMOVE,
    r"compute\s+\S+\s+\S+\s+(?:pe|pe/atom|pressure|stress/atom)(?=\s)(?!.*\sfix\b).*\spair\b": "add the keyword fix",
    r"(?:thermo_style|variable\s+\S+\s+equal|.*\$\().*\b(?:epair|evdwl)\b": "the model's energy is part of `pe`",
    r"fix\s+\S+\s+\S+\s+(?:numdiff|sgcmc)": _REMOVE,
    r"fix\s+\S+\s+\S+\s+mlip/watch": "it needs the real pair style. Remove it, or watch the dynamics in ASE",
}
# It has no forces, and gives commands such as `compute rdf` the neighbour lists that they expect. As a hybrid it is
# not stored in restart and data files, so LAMMPS refuses to run on from them with no potential.
_STAND_IN = "hybrid/scaled"
_LAMMPS_ORDER = [0, 1, 2, 5, 4, 3]  # xx yy zz xy xz yz, from Voigt's


def run_script(lammps: Any, script: Path, text: str, open_engine: Opener, compile: bool) -> None:
    before, style, coefficients, after = _split(script, text)
    execute_text(lammps, before, script)
    coupling = _Coupling(lammps, style, coefficients, script, functools.partial(open_engine, compile=compile))
    everything = _CONTINUATION.sub(" ", _COMMENT.sub("", with_includes(text, coupling.expanded)))
    for pattern, hint in _BLIND_COMMANDS.items():
        # A command may also stand in quotes, after `if` or `run every`.
        if found := re.search(rf"""(?:^|^[ \t]*(?:if|run)\s.*["'])[ \t]*({pattern})""", everything, re.MULTILINE):
            raise UserError(f"{script}: `{found[1]}` would not see the model; {hint}")
    if "stress/atom" in everything or not compile:  # a compiled graph cannot give them
        coupling.outputs.add("virials")
    coupling.insertions = _INSERTIONS.findall(everything)
    try:
        execute_text(lammps, after, script)
    finally:
        if coupling.failure:  # the first cause, whatever LAMMPS made of it afterwards
            raise coupling.failure


def _split(script: Path, text: str) -> tuple[str, str, str, str]:
    """Return the text before the `pair_coeff` line, the arguments of both `pair_` lines, and the text after."""
    parts = _COEFF.split(text)
    if len(parts) != 3 or not (style := _STYLE.search(parts[0])):
        raise UserError(f"{script} must itself hold, once each, the lines {USAGE}")
    before, coefficients, after = parts
    if fix := _FORCE_FIX.search(before):
        raise UserError(f"{script}: `{fix[1]}` would act before the model's forces are added; move it below pair_coeff")
    style_words, coefficients = (_CONTINUATION.sub(" ", arguments) for arguments in (style[1], coefficients))
    return _STYLE.sub("pair_style zero 1.0", before), style_words, coefficients, after


class _Coupling:
    """Stands for the `pair_coeff` line: adds the fix, and answers its calls."""

    def __init__(self, lammps: Any, style: str, coefficients: str, script: Path, open_engine: Opener) -> None:
        self.lammps, self.script = lammps, script
        self.failure: Exception | None = None
        self.outputs = {"energies", "forces", "stress"}  # that the engine is asked for
        self.insertions: list[str] = []  # the lines of `fix gcmc` and `fix widom` that are not checked yet
        if (units := lammps.extract_global("units")) != "metal":
            raise UserError(f"the script has `units {units}`; use `units metal`, or the real pair style")
        chosen = Style.of(self._words("pair_style mlip", style))
        self.choice = read_coefficients(lammps, chosen, self._words("pair_coeff", coefficients), open_engine)
        if not self.choice.number_of_type[1:].all():
            raise UserError(f"{script}: pair_coeff needs a chemical symbol in place of {UNUSED}")
        capabilities = self.choice.engine.capabilities
        self._lists = NeighborLists(capabilities)
        lammps.commands_list([f"pair_style {_STAND_IN} 1 zero {capabilities.reach.cutoff}", "pair_coeff * * zero"])
        lammps.commands_list([f"fix {FIX} all external pf/callback 1 1", f"fix_modify {FIX} energy yes virial yes"])
        lammps.set_fix_external_callback(FIX, self._answer)

    def expanded(self, text: str) -> str:
        """Put in the values of those variables that are defined by now."""

        def value(found: re.Match[str]) -> str:
            return self.lammps.expand(found[0]) if self.lammps.has_id("variable", found[1] or found[2]) else found[0]

        return _VARIABLE.sub(value, text)

    def _words(self, command: str, arguments: str) -> list[str]:
        try:
            return [self.lammps.expand(word) for word in shlex.split(arguments, comments=True)]
        except Exception as error:
            raise UserError(f"{self.script}: cannot read `{command} {arguments}`: {error}") from error

    def _answer(self, _: Any, step: int, count: int, ids: Any, positions: np.ndarray, forces: np.ndarray) -> None:
        """Supply the forces. An exception cannot pass through LAMMPS, so it is kept, and all runs are cut short."""
        try:
            if not self.failure:
                self._check()
                self._supply(step, count, positions, forces)
        except Exception as error:
            self.failure = error
        if self.failure:
            forces[:] = 0
            self.lammps.fix_external_set_energy_global(FIX, np.nan)
            self.lammps.force_timeout()

    def _check(self) -> None:
        if (style := self.lammps.extract_global("pair_style")) != _STAND_IN:
            raise UserError(f"{self.script}: `pair_style {style}` would be added to the model; `unfix {FIX}` before it")
        check_masses(self.lammps, self.choice)
        for line in [line for line in self.insertions if self.lammps.has_id("fix", line.split()[0])]:
            self.insertions.remove(line)
            if "$" not in (known := self.expanded(line)):
                check_insertions(self.choice, known.split())

    def _supply(self, step: int, count: int, positions: np.ndarray, forces: np.ndarray) -> None:
        energies, virials, virial = np.zeros(count), np.zeros((count, 6)), np.zeros(6)
        if count:
            forces[:] = 0
            # To try a deletion, `fix gcmc` takes the atoms out of the group `all`, whose bit is the first.
            (present,) = np.nonzero(self.lammps.numpy.extract_atom("mask")[:count] & 1)
            if len(present):
                types = self.lammps.numpy.extract_atom("type")[present]
                results = self._results(step, types, positions[present])
                energies[present] = results["energies"] - self.choice.origins[types]
                forces[present], virial = results["forces"], -results["stress"][0, _LAMMPS_ORDER]
                if "virials" in self.outputs:
                    in_voigt = in_voigt_order(results["virials"].reshape(-1, 9).astype(float))
                    virials[present] = -in_voigt[:, _LAMMPS_ORDER]
            self.lammps.fix_external_set_energy_peratom(FIX, energies.tolist())
            self.lammps.fix_external_set_virial_peratom(FIX, virials.tolist())
        self.lammps.fix_external_set_energy_global(FIX, energies.sum())
        self.lammps.fix_external_set_virial_global(FIX, virial)

    def _results(self, step: int, types: np.ndarray, positions: np.ndarray) -> Results:
        low, high, xy, yz, xz, periodic, _ = self.lammps.extract_box()
        cell = np.diag(np.subtract(high, low)) + np.array([[0, 0, 0], [xy, 0, 0], [xz, yz, 0]])
        atoms = Atoms(self.choice.number_of_type[types], positions, cell=cell, pbc=periodic)
        structure = Structure(atoms, self._lists, *self.choice.head_and_state, UNIT_VOLUME)
        with explained(lambda: f"on a structure of {len(atoms):,} atoms; use a smaller one, {SMALLER_MODEL}"):
            results = self.choice.engine.compute(structure, self.outputs)
        if not all(np.isfinite(values).all() for values in results.values()):
            raise TrainingError(f"the forces at step {step} are not finite; look for atoms that overlap")
        return results
