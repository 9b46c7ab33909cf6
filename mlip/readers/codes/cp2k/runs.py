"""Complete the calculations of a CP2K run with what holds for all of them: cell, periodicity, charge and spin."""

import re

import numpy as np

from mlip.readers.codes.cp2k.cells import metric_of, refined, strained
from mlip.readers.codes.cp2k.files import Restart
from mlip.readers.codes.cp2k.output import BIASED, OTHER_METHOD, Calculation, Cp2kRun
from mlip.readers.codes.functionals import functional_info
from mlip.readers.codes.scanning import electronic_state
from mlip.readers.raw import NoFrame

_FIXED_VOLUME = ("NVE", "NVT", "NVT_ADIABATIC", "LANGEVIN", "ISOKIN")
_BY_PARTS = {  # a functional's parts in sorted order, after any share of exact exchange
    "BECKE88 LYP": "BLYP",
    "0.2 BECKE88 LYP VWN XALPHA": "B3LYP",
    "0.25 PBE": "PBE0",
    "0.25 PBE XWPBE": "HSE06",
}
_DISPERSION = {
    "BJ Damping": "D3BJ",
    "Zero Damping": "D3",
    "DFT-D2": "D2",
    "DFT-D4": "D4",
    "Pair P": None,
    "Non-l": None,
}


def complete(run: Cp2kRun, restart: Restart) -> None:
    """Complete the run in place. A restart file of the same run type supplies what a low print level leaves out."""
    if restart.values.get("GLOBAL/RUN_TYPE", "").replace("GEOMETRY_OPTIMIZATION", "GEO_OPT") != run.kind:
        restart = Restart()
    pbc, state = conditions(run, restart)
    for calculation in run.calculations:
        calculation.numbers, calculation.pbc, calculation.state = run.numbers, pbc, state
        if calculation.cell is None and run.kind != "CELL_OPT":
            calculation.cell = restart.cell
    if run.kind == "MD" and run.calculations:
        _follow_cell(run, restart)


def objection_in(restart: Restart) -> NoFrame | None:
    """Return why the steps are no labels, for a run whose main output is missing."""
    if restart.values.get("FORCE_EVAL/METHOD", "QS").upper() not in ("QS", "QUICKSTEP"):
        return OTHER_METHOD
    return BIASED if any("/RESTRAINT/" in path or "/METADYN/" in path for path in restart.values) else None


def conditions(run: Cp2kRun, restart: Restart) -> tuple[tuple[bool, ...], dict[str, float | str]]:
    """Return the periodic directions, and the charge, spin and functional. CELL and POISSON must both be periodic."""
    saved = {"CELL": "FORCE_EVAL/SUBSYS/CELL/PERIODIC", "POISSON": "FORCE_EVAL/DFT/POISSON/PERIODIC"}
    directions = [run.periodicity.get(name) or restart.values.get(key, "XYZ") for name, key in saved.items()]
    pbc = tuple(all(axis in periodic for periodic in directions) for axis in "XYZ")

    charge, multiplicity = run.charge, run.multiplicity
    if charge is None and (saved_charge := restart.numbers("FORCE_EVAL/DFT/CHARGE", 1)):
        charge = saved_charge[0]
    if multiplicity is None and (saved_multiplicity := restart.numbers("FORCE_EVAL/DFT/MULTIPLICITY", 1)):
        multiplicity = saved_multiplicity[0] or None
    has_free_spin = run.has_free_spin or "FORCE_EVAL/DFT/RELAX_MULTIPLICITY" in restart.values
    state = electronic_state(charge, None if has_free_spin else multiplicity, is_molecule=not any(pbc))
    return pbc, {**state, **_functional("\n".join(run.functional))}


def _functional(text: str) -> dict[str, str]:
    """Name the functional from its parts. The variants of PBE show only in the reference that follows."""
    parts = {re.sub(r"^M?GGA_[XC]_", "", part) for part in re.findall(r"(?m)^(\w+):$", text)}  # libxc's come in pairs
    if variant := re.search(r"(?m)^(revPBE|PBEsol),", text):
        parts = parts - {"PBE"} | {variant[1]}
    shares = [f"{float(share):g}" for share in re.findall(r"FRACTION: (\d\.\d+)", text)[:1]]
    spelling = " ".join([*shares, *sorted(parts)])
    dispersion = next((name for words, name in _DISPERSION.items() if words in text), "")
    return functional_info(_BY_PARTS.get(spelling, spelling), dispersion)


def _follow_cell(run: Cp2kRun, restart: Restart) -> None:
    """Give each step of MD its cell. CP2K prints the vectors once at most, and then only lengths and angles."""
    first = next((one for one in run.calculations if one.lengths is not None), run.calculations[0])
    printed, cell = first.cell, _first_cell(first)
    is_fixed = run.ensemble in _FIXED_VOLUME
    if run.ensemble == "REFTRAJ":
        is_as_printed = printed is None or cell is None or np.abs(cell - printed).max() < 2e-3
        is_fixed = is_as_printed and restart.values.get("MOTION/MD/REFTRAJ/VARIABLE_VOLUME", "F") == "F"
    for calculation in run.calculations:
        angles = first.angles if run.ensemble in ("NPT_I", "NPE_I") else calculation.angles
        if is_fixed or (calculation is first and run.ensemble != "REFTRAJ"):
            calculation.cell = cell
        elif cell is None or calculation.lengths is None or angles is None or run.ensemble == "REFTRAJ":
            calculation.cell = None
        else:
            calculation.cell = cell = strained(cell, metric_of(calculation.lengths, angles))


def _first_cell(first: Calculation) -> np.ndarray | None:
    if first.lengths is None or first.angles is None:
        return first.cell
    if first.cell is None:  # how an oblique cell is turned cannot be guessed
        return np.diag(first.lengths) if np.allclose(first.angles, 90) else None
    return refined(first.cell, metric_of(first.lengths, first.angles))
