"""Run a LAMMPS input script in a stock LAMMPS, with a model's forces handed in through `fix external`.

The script names the model as it would a pair style:

    pair_style mlip [head NAME] [charge Q] [spin M]
    pair_coeff * * MODEL ELEMENT_OF_TYPE_1 ELEMENT_OF_TYPE_2 ...

LAMMPS itself reads all that stands before and after the second line, so variables, loops and includes work there.
"""

import contextlib
import ctypes
import importlib.metadata
import re
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.data import atomic_numbers

from mlip.errors import TrainingError, UserError
from mlip.interfaces.calculator import MLIPCalculator
from mlip.interfaces.finite import CoincidentAtoms
from mlip.memory import OutOfMemory
from mlip.models.file import read_model

FIX = "mlip"
USAGE = "`pair_style mlip` and, below it, `pair_coeff * * MODEL ELEMENT ...`"
_STYLE = re.compile(r"^[ \t]*pair_style[ \t]+mlip(?![^\s#])((?:[^#\n]*&[ \t]*\n)*.*)$", re.MULTILINE)
_COEFF = re.compile(r"^[ \t]*pair_coeff[ \t]((?:.*&[ \t]*\n)*.*)$", re.MULTILINE)
_FORCE_FIX = re.compile(r"^[ \t]*(fix[ \t]+\S+[ \t]+\S+[ \t]+(?!property/atom)\S+)", re.MULTILINE)
_CONTINUATION = re.compile(r"&[ \t]*\n")
_NO_MEMORY = re.compile(r"Failed to (re)?allocate \d+ bytes|bad_alloc")
# LAMMPS would run these without complaint, and with the model's part left out.
_BLIND_COMMANDS = {
    r"run_style\s+respa": "use `run_style verlet`",
    r"fix\s+\S+\s+\S+\s+(?:gcmc|widom)\b(?!.*full_energy)": "add the keyword full_energy",
    r"compute\s+\S+\s+\S+\s+(?:\S*stress/atom|group/group)": "remove it: there is no virial by atom or energy by pair",
}


def run_script(script: Path, switches: Sequence[str], **calculator_options: Any) -> None:
    """`switches` are LAMMPS's own, such as `-var T 300`."""
    before, style, coefficients, after = _split(script)
    with contextlib.closing(open_lammps(switches)) as lammps:
        _execute(lammps, before, script)
        coupling = _Coupling(lammps, style, coefficients, script, calculator_options)
        try:
            _execute(lammps, after, script)
        finally:
            if coupling.failure:  # the first cause, whatever LAMMPS made of it afterwards
                raise coupling.failure


def open_lammps(switches: Sequence[str]) -> Any:
    threads = torch.get_num_threads()
    try:
        from lammps import lammps

        # PyPI's LAMMPS links to PyPI's MPICH, which lies where the loader does not look.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            for file in importlib.metadata.files("mpich") or []:
                if file.name in ("libmpi.so.12", "libmpi.12.dylib"):
                    ctypes.CDLL(str(file.locate()))
        instance = lammps(cmdargs=list(switches))
    except (ImportError, OSError) as error:
        raise UserError(f'LAMMPS cannot be loaded ({error}); install it with: pip install "lammps[mpi]"') from error
    except Exception as error:  # LAMMPS has no class of its own for its errors
        raise UserError(f"LAMMPS did not start with the switches {shlex.join(switches)!r}: {error}") from error
    torch.set_num_threads(threads)  # LAMMPS sets OpenMP to one thread unless OMP_NUM_THREADS is set
    return instance


def _split(script: Path) -> tuple[str, str, str, str]:
    """The text before the `pair_coeff` line, the arguments of `pair_style` and of that line, and the text after it."""
    try:
        text = script.read_text("utf-8", "surrogateescape")
    except OSError as error:
        raise UserError(f"cannot read the LAMMPS script {script} ({error.strerror})") from error
    parts = _COEFF.split(text)
    if len(parts) != 3 or not (style := _STYLE.search(parts[0])):
        raise UserError(f"{script} must itself hold, once each, the lines {USAGE}")
    before, coefficients, after = parts
    if fix := _FORCE_FIX.search(before):
        raise UserError(f"{script}: `{fix[1]}` would act before the model's forces are added; move it below pair_coeff")
    for pattern, mend in _BLIND_COMMANDS.items():
        if found := re.search(rf"^[ \t]*({pattern})", _CONTINUATION.sub(" ", text), re.MULTILINE):
            raise UserError(f"{script}: `{found[1]}` would not see the model; {mend}")
    style_words, coefficients = (_CONTINUATION.sub(" ", arguments) for arguments in (style[1], coefficients))
    return _STYLE.sub("pair_style zero 1.0", before), style_words, coefficients, after


def _execute(lammps: Any, commands: str, script: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:  # a file and not a string, so that `jump SELF` works
        part = Path(folder, script.name)
        part.write_text(commands + "\n", "utf-8", "surrogateescape")
        try:
            lammps.file(str(part))
        except Exception as error:
            if _NO_MEMORY.search(cause := str(error).strip()):
                raise OutOfMemory(f"{script}: LAMMPS ran out of memory; use fewer atoms. {cause}") from error
            raise UserError(f"{script}: LAMMPS stopped: {cause}") from error


class _Coupling:
    """Stands for the `pair_coeff` line: adds the fix, and answers its calls."""

    def __init__(self, lammps: Any, style: str, coefficients: str, script: Path, options: dict[str, Any]) -> None:
        self.lammps, self.script = lammps, script
        self.failure: Exception | None = None
        if (units := lammps.extract_global("units")) != "metal":
            raise UserError(f"{script} has `units {units}`; the model works in eV and Å, so use `units metal`")
        if lammps.extract_setting("dimension") != 3 or not lammps.extract_setting("box_exist"):
            raise UserError(f"{script}: pair_coeff must come after read_data or create_box, with `dimension 3`")
        words = self._words("pair_coeff", coefficients)
        types, symbols = lammps.extract_setting("ntypes"), words[3:]
        if words[:2] != ["*", "*"] or len(symbols) != types or not set(symbols) <= set(atomic_numbers):
            raise UserError(
                f"{script}: `pair_coeff {coefficients}` must be `pair_coeff * * MODEL` and then a chemical symbol "
                f"for each of the {types} atom type(s), in the order of the types"
            )
        self.number_of_type = np.array([0, *(atomic_numbers[symbol] for symbol in symbols)])
        head, self.state = self._settings(style)
        model = read_model(words[2])
        model.spec.conditions.head_index(head, "`pair_style mlip head NAME`")
        if model.spec.conditions.completed(self.state.get("charge"), self.state.get("spin")) is None:
            raise UserError(
                f"{script}: the model has seen the states {model.spec.conditions.listed_states}; "
                "choose one with `pair_style mlip charge Q spin M`"
            )
        self.calculator = MLIPCalculator(model, head=head, **options)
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

    def _settings(self, style: str) -> tuple[str | None, dict[str, float]]:
        """The head, and the charge and spin as far as they are given."""
        words = self._words("pair_style mlip", style)
        given = dict(zip(words[::2], words[1::2], strict=False))
        with contextlib.suppress(ValueError):
            state: dict[str, float] = {name: float(given[name]) for name in ("charge", "spin") if name in given}
            if 2 * (len(state) + ("head" in given)) == len(words) and np.isfinite([*state.values()]).all():
                return given.get("head"), state
        raise UserError(
            f"{self.script}: `pair_style mlip{style}` must be `pair_style mlip [head NAME] [charge Q] [spin M]`"
        )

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
            atoms = Atoms(self.number_of_type[types], positions, cell=cell, pbc=periodic, info=self.state)
            self.calculator.calculate(atoms)
        results = self.calculator.results
        if not (results and np.isfinite(results["forces"]).all()):
            raise TrainingError(f"the forces at step {step} are not finite; look for atoms that overlap")

        forces[:] = results["forces"]
        if "stress" in results:
            virial = -np.linalg.det(cell) * results["stress"][[0, 1, 2, 5, 4, 3]]  # xx yy zz xy xz yz
        else:
            virial = (positions.T @ forces)[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]
        lammps.fix_external_set_energy_global(FIX, results["energy"])
        lammps.fix_external_set_energy_peratom(FIX, results["energies"].tolist())
        lammps.fix_external_set_virial_global(FIX, virial)
