"""The energy of two atoms alone, and the holes in it that dynamics could fall into."""

import itertools
import time
from collections.abc import Collection

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols, covalent_radii

from mlip.data.batch import build_batch
from mlip.evaluation.plots import Chart
from mlip.evaluation.verdict import Finding, Level
from mlip.interfaces.committee import Committee

CORE = 0.6  # of the sum of two covalent radii: no bond is shorter, so there the atoms must repel
WIGGLE = 0.1  # eV: a shallower dip is no trap
OUT_OF_REACH = 5.0  # eV above the parted atoms: nor is a dip this far up the wall
DEEPEST = 15.0  # eV: the strongest real bond, in CO, has 11
CURVES_IN_CHART, CHARTS = 6, 3


def find_hole(ratios: np.ndarray, energies: np.ndarray) -> int | None:
    """The index of a hole's floor. `ratios` are rising distances over the sum of radii; `energies` end at zero."""
    if not energies.min() > -DEEPEST:
        return int(energies.argmin())
    core = energies[: np.searchsorted(ratios, CORE) + 1]
    rim = np.maximum.accumulate(core[::-1])[::-1]
    trapped = (core < rim - WIGGLE) & (core < OUT_OF_REACH)
    return int(np.where(trapped, core, np.inf).argmin()) if trapped.any() else None


def check_dimers(committee: Committee, present: Collection[int], seconds: float) -> tuple[Finding, list[Chart]]:
    """Pairs of the elements `present` in the data go first, in case the time runs out."""
    pairs = list(itertools.combinations_with_replacement(committee.elements, 2))
    pairs.sort(key=lambda pair: sum(element not in present for element in pair))
    deadline, curves, holes = time.monotonic() + seconds, {}, {}
    for pair in pairs:
        name, bond = "–".join(chemical_symbols[element] for element in pair), covalent_radii[list(pair)].sum()
        distances = np.geomspace(min(0.2 * bond, committee.cutoff / 2), committee.cutoff, 120)
        dimers = [Atoms(pair, [(0, 0, 0), (0, 0, distance)]) for distance in distances]
        energies = committee(build_batch(dimers, committee.cutoff).to(committee.device))["energy"].cpu().numpy()
        curves[name] = np.column_stack([distances, energies - energies[-1]])
        if (floor := find_hole(distances / bond, curves[name][:, 1])) is not None:
            holes[name] = f"{name} at {distances[floor]:.2f} Å"
        if time.monotonic() > deadline:
            break

    charts, names = [], sorted(curves, key=lambda name: name not in holes)[: CURVES_IN_CHART * CHARTS]
    for start in range(0, len(names), CURVES_IN_CHART):
        shown = names[start : start + CURVES_IN_CHART]
        series = {f"{name} (hole)" if name in holes else name: curves[name] for name in shown}
        lowest = max(-30.0, min(np.nan_to_num(curve[:, 1]).min() for curve in series.values()))
        charts.append(Chart("Dimer curves", "distance (Å)", "energy (eV)", series, y_limits=(lowest - 1, 10)))
    count = f"{len(curves)} element pair(s)"
    if len(curves) < len(pairs):
        count += f" of {len(pairs)}, all that time allowed"
    if holes:
        listed = ", ".join(list(holes.values())[:10])
        text = f"Dimer curves have holes that atoms could fall into, in {len(holes)} of {count}: {listed}."
        return Finding(Level.FAIL, text + " Train on frames with closer contacts."), charts
    text = f"No holes in the dimer curves of {count}."
    if not committee.members[0].binding_energies.any():
        text += " With no lone atoms in training, their depths mean little."
    return Finding(Level.PASS, text), charts
