"""Serve all of VASP's files: its stress, the names of its potentials, and which of its steps are fit to be labels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from ase.units import GPa

from mlip.core.errors import UserError
from mlip.readers.codes.functionals import functional_info
from mlip.readers.codes.scanning import charge_info
from mlip.readers.lines import element_of, parse_number
from mlip.readers.raw import NoFrame, RawFrame

FORCE_FIELD_STEP = NoFrame("VASP's machine-learned force field made them, so they are no DFT labels")
NO_GROUND_STATE = NoFrame(
    "the run gives no ground-state energy, as in a GW, BSE or optics calculation; move it out of the data folder"
)
UNDER_A_FIELD = NoFrame("LCALCEPS repeated the structure under an electric field, so they are no ground states")
RAN_INTO_NELM = "the SCF cycle ran into NELM before it converged"

_FIXED_ORBITALS = (2, 3, 4)  # the values of IALGO for ALGO = None, Eigenval and Subrot
_POSTPROCESSING = re.compile(r"none|nothing|eigenval|subrot|\w*g0?w|chi|bse|tdhf|timeev|c?rpa|acfdt|\w*mp2")
_HYBRIDS = {("PBE", 0.25, 0.0): "PBE0", ("PBE", 0.25, 0.2): "HSE06", ("PBE", 0.25, 0.3): "HSE03"}  # by AEXX, HFSCREEN
_SETTLED = 1e-6  # eV; stands in for EDIFF = 0, which asks for NELM iterations whatever happens


@dataclass(frozen=True)
class Incar:
    """This holds a run's INCAR tags, as its output spells them."""

    tags: Mapping[str, str]

    def number(self, tag: str) -> float:
        """Return a tag's value, or NaN, which compares as false, where the file does not say."""
        try:
            return parse_number(self.tags[tag])
        except (KeyError, ValueError):
            return np.nan

    def is_on(self, tag: str) -> bool:
        return self.tags.get(tag, "").upper().lstrip(".").startswith("T")

    def refuse_delta_mode(self) -> None:
        if self.tags.get("ML_MODE", "").lower().startswith("delta") and (
            self.is_on("ML_LMLFF") or "ML_LMLFF" not in self.tags
        ):
            raise UserError(
                "with ML_MODE = delta, VASP adds its force field to the DFT results, so they are no labels; "
                "compute the structures without it, or move the run out of the data folder"
            )

    def state(self, potentials: Sequence[str], valences: np.ndarray) -> dict[str, float | str]:
        """Return the charge and the functional, as entries of a frame's info. `valences` is [atoms]."""
        return {**charge_info(valences, self.number("NELECT")), **self._functional(potentials)}

    def _functional(self, potentials: Sequence[str]) -> dict[str, str]:
        """Name the functional without IVDW's correction, which many versions leave out of the vasprun.xml."""
        stated = (self.tags.get(tag, "").lower() for tag in ("METAGGA", "XC", "GGA"))
        spelling = next((one for one in stated if one not in ("", "--", "none")), _functional_of(potentials))
        found = functional_info(spelling)
        if not found or not self.is_on("LHFCALC") or found["functional"] == "B3LYP":
            return found
        name, share, screening = found["functional"], round(self.number("AEXX"), 3), round(self.number("HFSCREEN"), 3)
        if np.isnan(share + screening):
            return {}
        return {"functional": _HYBRIDS.get((name, share, screening), f"{name}-AEXX{share:g}-HFSCREEN{screening:g}")}

    def why_unconverged(self, iterations: int, changes: Sequence[float]) -> str:
        """Return why a step is no label, or "". `changes` are the energy's in its last iterations, where known."""
        if self.number("ICHARG") >= 10:
            return "the density was held fixed (ICHARG of 10 or more), so they are not self-consistent"
        if self.number("IALGO") in _FIXED_ORBITALS or _POSTPROCESSING.match(self.tags.get("ALGO", "").lower()):
            return "ALGO only processes the orbitals of another run, so they are not self-consistent"
        return RAN_INTO_NELM if iterations >= self.number("NELM") > 0 and not self._has_settled(changes) else ""

    def _has_settled(self, changes: Sequence[float]) -> bool:
        """Return whether the last iteration allowed reached EDIFF. VASP 5 prints that it did even when it did not."""
        if len(changes) < 2:
            return False
        before, last, ediff = abs(changes[-2]), abs(changes[-1]), self.number("EDIFF")
        if ediff == 0:
            return last < _SETTLED and before < 100 * _SETTLED
        # A cycle that oscillates can make one small change by chance, and one that is stuck makes none.
        return 0 < last < ediff and before < 100 * ediff

    def is_under_a_field(self, frame: RawFrame, first: RawFrame | None) -> bool:
        """Return whether LCALCEPS has repeated the run's `first` frame under an electric field."""
        if first is None or not self.is_on("LCALCEPS"):
            return False
        return np.array_equal(frame.positions, first.positions) and np.array_equal(frame.cell, first.cell)

    def usable_stress(self, stress: np.ndarray | None) -> dict[str, np.ndarray]:
        """Return the stress as an entry of a frame's info, unless it overflowed or only its trace holds (ISIF = 1)."""
        if stress is None or self.number("ISIF") == 1 or np.isnan(stress).any():
            return {}
        return {"stress": stress}


def _functional_of(potentials: Sequence[str]) -> str:
    """Return the functional that VASP takes from the POTCAR. A GW potential's title may be plain PAW in every set."""
    families = {title.split()[0] for title in potentials if title.strip() and not re.match(r" *PAW \S+_GW", title)}
    return {"PAW_PBE": "PBE", "PAW_GGA": "PW91", "PAW": "LDA"}.get(families.pop(), "") if len(families) == 1 else ""


def stress_from_row(kilobar: Sequence[float]) -> np.ndarray:
    """Return the stress in eV/Å³ and Voigt order from VASP's XX YY ZZ XY YZ ZX, which is positive in compression."""
    return -np.array(kilobar)[[0, 1, 2, 4, 5, 3]] * 0.1 * GPa


def element_of_potential(title: str) -> int:
    """Return the element of a title such as `PAW_PBE Zr_sv 04Jan2005`, `PAW_PBE H.75`, `US Si` or `H 1/r`, or 0."""
    return next(filter(None, map(element_of, reversed(title.split()[:2]))), 0)
