"""Where the pair style cannot be built, `fix external` hands in the forces, and the script's two lines are replaced.

LAMMPS itself reads all that stands before and after the `pair_coeff` line, so variables, loops and includes work there.
"""

import contextlib
import logging
import re
import shlex
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from mlip.errors import TrainingError, UserError
from mlip.interfaces.calculator import MLIPCalculator
from mlip.interfaces.finite import CoincidentAtoms
from mlip.interfaces.lammps.choice import UNUSED, Style, read_coefficients
from mlip.interfaces.lammps.commands import execute_text
from mlip.interfaces.lammps.pair import warn_of_heat_flux

log = logging.getLogger(__name__)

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
# LAMMPS would run these without complaint, and with the model's part left out.
_BLIND_COMMANDS = {
    r"run_style\s+respa": "use `run_style verlet`",
    r"fix\s+\S+\s+\S+\s+(?:gcmc|widom)\b(?!.*full_energy)": "add the keyword full_energy",
    r"compute\s+\S+\s+\S+\s+(?:centroid/stress/atom|group/group|\S+/tally)": "remove it, or use the real pair style",
    r"fix\s+\S+\s+\S+\s+mlip/watch": "it needs the real pair style. Remove it, or watch the dynamics in ASE",
}


def run_script(lammps: Any, script: Path, text: str, everything: str, **calculator_options: Any) -> None:
    """`everything` is the `text` with the files that it includes."""
    before, style, coefficients, after = _split(script, text, everything)
    execute_text(lammps, before, script)
    coupling = _Coupling(lammps, style, coefficients, script, calculator_options)
    coupling.properties = ["stresses"] if "stress/atom" in everything else []
    if re.search(r"^[ \t]*compute\s.*\sheat/flux\s", everything, re.MULTILINE):
        warn_of_heat_flux(coupling.calculator.committee.files[0], is_centroid=False)
    if re.search(r"^[ \t]*(write_)?restart\s", everything, re.MULTILINE):
        log.warning("a restart file from this run holds `pair_style zero`, so plain lmp would go on with no potential")
    try:
        execute_text(lammps, after, script)
    finally:
        if coupling.failure:  # the first cause, whatever LAMMPS made of it afterwards
            raise coupling.failure


def _split(script: Path, text: str, everything: str) -> tuple[str, str, str, str]:
    """The text before the `pair_coeff` line, the arguments of `pair_style` and of that line, and the text after it."""
    parts = _COEFF.split(text)
    if len(parts) != 3 or not (style := _STYLE.search(parts[0])):
        raise UserError(f"{script} must itself hold, once each, the lines {USAGE}")
    before, coefficients, after = parts
    if fix := _FORCE_FIX.search(before):
        raise UserError(f"{script}: `{fix[1]}` would act before the model's forces are added; move it below pair_coeff")
    for pattern, mend in _BLIND_COMMANDS.items():
        if found := re.search(rf"^[ \t]*({pattern})", _CONTINUATION.sub(" ", everything), re.MULTILINE):
            raise UserError(f"{script}: `{found[1]}` would not see the model; {mend}")
    style_words, coefficients = (_CONTINUATION.sub(" ", arguments) for arguments in (style[1], coefficients))
    return _STYLE.sub("pair_style zero 1.0", before), style_words, coefficients, after


class _Coupling:
    """Stands for the `pair_coeff` line: adds the fix, and answers its calls."""

    def __init__(self, lammps: Any, style: str, coefficients: str, script: Path, options: dict[str, Any]) -> None:
        self.lammps, self.script = lammps, script
        self.failure: Exception | None = None
        self.properties: list[str] = []  # that the calculator must be asked for
        chosen = Style.of(self._words("pair_style mlip", style))
        model, self.number_of_type = read_coefficients(lammps, self._words("pair_coeff", coefficients))
        if not self.number_of_type[1:].all():
            raise UserError(f"{script}: pair_coeff needs a chemical symbol in place of {UNUSED}")
        chosen.head_index(model.spec.conditions)  # the calculator would name its own argument in a refusal
        self.info, self.calculator = chosen.info, MLIPCalculator(model, head=chosen.head, **options)
        chosen.conditions(self.calculator.committee)
        self.calculator.committee.check_elements(self.number_of_type[1:].tolist(), f"pair_coeff in {script}")
        # A pair style with no forces gives commands such as `compute rdf` the neighbour lists that they expect.
        lammps.commands_list([f"pair_style zero {self.calculator.committee.cutoff}", "pair_coeff * *"])
        lammps.commands_list([f"fix {FIX} all external pf/callback 1 1", f"fix_modify {FIX} energy yes virial yes"])
        lammps.set_fix_external_callback(FIX, self._answer)

    def _words(self, command: str, arguments: str) -> list[str]:
        try:
            return [self.lammps.expand(word) for word in shlex.split(arguments, comments=True)]
        except Exception as error:
            raise UserError(f"{self.script}: cannot read `{command} {arguments}`: {error}") from error

    def _answer(self, _: Any, step: int, count: int, ids: Any, positions: np.ndarray, forces: np.ndarray) -> None:
        """An exception cannot pass through LAMMPS, so it is kept, and this run and all later ones are cut short."""
        try:
            if count and not self.failure:
                self._supply(step, positions, forces)
        except Exception as error:
            self.failure = error
        if self.failure:
            forces[:] = 0
            self.lammps.fix_external_set_energy_global(FIX, np.nan)
            self.lammps.force_timeout()

    def _supply(self, step: int, positions: np.ndarray, forces: np.ndarray) -> None:
        lammps = self.lammps
        if (style := lammps.extract_global("pair_style")) != "zero":
            raise UserError(f"{self.script}: `pair_style {style}` would be added to the model; `unfix {FIX}` before it")
        low, high, xy, yz, xz, periodic, _ = lammps.extract_box()
        cell = np.diag(np.subtract(high, low)) + np.array([[0, 0, 0], [xy, 0, 0], [xz, yz, 0]])
        types = lammps.numpy.extract_atom("type")[: len(positions)]
        with contextlib.suppress(CoincidentAtoms):  # it leaves no results, and its indices are not LAMMPS's IDs
            atoms = Atoms(self.number_of_type[types], positions, cell=cell, pbc=periodic, info=self.info)
            self.calculator.calculate(atoms, self.properties)
        results = self.calculator.results
        if not (results and np.isfinite(results["forces"]).all()):
            raise TrainingError(f"the forces at step {step} are not finite; look for atoms that overlap")

        forces[:] = results["forces"]
        virials = -self.calculator.virials[:, [0, 1, 2, 5, 4, 3]]  # xx yy zz xy xz yz
        lammps.fix_external_set_energy_global(FIX, results["energy"])
        lammps.fix_external_set_energy_peratom(FIX, results["energies"].tolist())
        lammps.fix_external_set_virial_global(FIX, virials.sum(0))
        lammps.fix_external_set_virial_peratom(FIX, virials.tolist())
