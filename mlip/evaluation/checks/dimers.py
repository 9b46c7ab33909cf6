"""Find the holes in the energy of two atoms alone, which dynamics could fall into."""

import dataclasses
import itertools
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols, covalent_radii

from mlip.core.conditions import State
from mlip.core.findings import Finding, Level
from mlip.core.text import counted
from mlip.evaluation.plots import Chart
from mlip.evaluation.properties.samples import Value
from mlip.evaluation.verdict import cut_short
from mlip.graph.batch import Batch, build_batch
from mlip.inference.engine import Engine, System

CORE = 0.6  # of the sum of two covalent radii: no bond is shorter, so there the atoms must repel
WIGGLE = 0.1  # eV: a shallower dip is no trap
OUT_OF_REACH = 5.0  # eV above the parted atoms: nor is a dip this far up the wall
DEEPEST = 15.0  # eV: the strongest real bond, in CO, has 11
SCANNED_IN_FULL = 120  # pairs, which are all of 15 elements. More are scanned roughly, and then the worst in full.
NAMED = 5  # pairs with holes
CURVES_IN_CHART, CHARTS = 6, 3
Pair = tuple[int, int]  # atomic numbers

POINTS = 120  # on a curve
ROUGH_STRIDE = 7  # it divides POINTS - 1, so a rough scan computes both ends of a curve
DIMERS_IN_BATCH = 500  # more are no faster on a CPU
WALL = 100.0  # eV


@dataclass(frozen=True)
class Dimer:
    pair: Pair
    curve: np.ndarray  # [points, 2], Å and eV
    hole: int | None  # the index of its floor

    @classmethod
    def judged(cls, pair: Pair, curve: np.ndarray) -> "Dimer":
        return cls(pair, curve, find_hole(curve[:, 0] / covalent_radii[list(pair)].sum(), curve[:, 1]))

    @property
    def name(self) -> str:
        return "–".join(chemical_symbols[element] for element in self.pair)

    def rank(self) -> tuple[bool, float]:
        """Return a key that sorts the worst first: the lowest hole, and after all holes the deepest well."""
        floor = self.curve[:, 1].min() if self.hole is None else self.curve[self.hole, 1]
        return self.hole is None, -np.inf if np.isnan(floor) else floor


def find_hole(ratios: np.ndarray, energies: np.ndarray) -> int | None:
    """Return the index of a hole's floor. `ratios` are rising distances over the radii; `energies` end at zero."""
    if not energies.min() > -DEEPEST:
        return int(energies.argmin())
    core = energies[: np.searchsorted(ratios, CORE) + 1]
    rim = np.maximum.accumulate(core[::-1])[::-1]
    trapped = (core < rim - WIGGLE) & (core < OUT_OF_REACH)
    return int(np.where(trapped, core, np.inf).argmin()) if trapped.any() else None


def check_dimers(
    engine: Engine, present: Collection[int], seconds: float, head: int = 0
) -> tuple[Finding, list[Chart]]:
    """Scan all pairs of elements for holes. Those `present` in the data go first, in case the time runs out."""
    pairs = list(itertools.combinations_with_replacement(engine.capabilities.elements, 2))
    pairs.sort(key=lambda pair: sum(element not in present for element in pair))
    deadline, dimers = time.monotonic() + seconds, dict[Pair, Dimer]()

    def scan_in_time(wanted: Sequence[Pair], stride: int) -> int:
        """Scan the pairs until the deadline, and return how many were left out."""
        left = len(wanted)
        for curves in scan(engine, wanted, stride, head):
            dimers.update({pair: Dimer.judged(pair, curve) for pair, curve in curves.items()})
            left -= len(curves)
            if time.monotonic() > deadline:
                break
        return left

    is_rough = len(pairs) > SCANNED_IN_FULL
    how_far = ""
    if scan_in_time(pairs, ROUGH_STRIDE if is_rough else 1):
        how_far = f"time ran out after {len(dimers):,} of {len(pairs):,} pairs"
    elif is_rough and scan_in_time(sorted(pairs, key=lambda pair: dimers[pair].rank())[:SCANNED_IN_FULL], 1):
        how_far = "time ran out in the closer scan of the worst pairs"
    ranked = sorted(dimers.values(), key=Dimer.rank)
    return cut_short(_finding(ranked), how_far) if how_far else _finding(ranked), _charts(ranked)


def _finding(ranked: Sequence[Dimer]) -> Finding:
    count = counted(len(ranked), "element pair")
    holes = [(dimer, dimer.curve[dimer.hole, 0]) for dimer in ranked if dimer.hole is not None]
    values = [Value("holes", "pairs", len(holes))]
    if not holes:
        return Finding(Level.PASS, f"No holes in the dimer curves of {count}.", values)
    listed = ", ".join(f"{dimer.name} at {distance:.2f} Å" for dimer, distance in holes[:NAMED])
    if len(holes) > NAMED:
        # Where pairs are too many to name, their elements say which frames to add.
        often = Counter(element for dimer, _ in holes for element in set(dimer.pair)).most_common(3)
        elements = ", ".join(f"{chemical_symbols[element]} ({pairs:,})" for element, pairs in often)
        listed += f", and {len(holes) - NAMED:,} more. The elements with the most are {elements}"
    text = f"Dimer curves have holes that atoms could fall into, in {len(holes):,} of {count}: {listed}."
    return Finding(Level.FAIL, f"{text} Train on frames with closer contacts.", values)


def _charts(ranked: Sequence[Dimer]) -> list[Chart]:
    charts, worst = [], ranked[: CURVES_IN_CHART * CHARTS]
    for start in range(0, len(worst), CURVES_IN_CHART):
        shown, title = worst[start : start + CURVES_IN_CHART], "Dimer curves"
        if len(ranked) > CURVES_IN_CHART:
            title += f" {start + 1}–{start + len(shown)} of {len(ranked):,}, worst first"
        series = {dimer.name if dimer.hole is None else f"{dimer.name} (hole)": dimer.curve for dimer in shown}
        lowest = max(-60.0, min(np.nan_to_num(curve[:, 1]).min() for curve in series.values()))
        charts.append(Chart(title, "distance (Å)", "energy (eV)", series, y_limits=(lowest - 1, 10)))
    return charts


def scan(engine: Engine, pairs: Sequence[Pair], stride: int = 1, head: int = 0) -> Iterator[dict[Pair, np.ndarray]]:
    """Yield the curves of one batch of pairs after another: [POINTS, 2], Å and eV above the parted atoms.

    The model computes every `stride`-th point, and the others are interpolated. The state is the most nearly neutral
    one that it has seen, with the lowest spin.
    """
    capabilities, cutoff = engine.capabilities, engine.capabilities.reach.cutoff
    computed, blank = np.arange(0, POINTS, stride), None
    state = min(capabilities.conditions.states, key=lambda one: (abs(one.charge), one.spin), default=State())
    pairs_in_batch = DIMERS_IN_BATCH // len(computed)
    for start in range(0, len(pairs), pairs_in_batch):
        some = pairs[start : start + pairs_in_batch]
        numbers = np.array(some, np.int64)
        closest = np.minimum(0.2 * covalent_radii[numbers].sum(1), cutoff / 2)
        distances = np.geomspace(closest, cutoff, POINTS, axis=1)
        # All dimers have the same neighbour list, and searching for it would take as long as the model does.
        if blank is None or len(some) < pairs_in_batch:
            dimer = Atoms(some[0], [(0, 0, 0), (0, 0, cutoff / 2)])
            blank = build_batch([dimer] * (len(some) * len(computed)), cutoff)
            blank = capabilities.conditioned(blank, head, [state] * len(blank.sizes))
        batch = _filled(blank, numbers, distances[:, computed])
        energies = engine.compute(System(batch), {"energy"})["energy"].reshape(len(some), -1)
        energies = energies - energies[:, -1:]
        if stride > 1:
            energies = _interpolated(computed, energies)
        yield dict(zip(some, np.stack([distances, energies], -1), strict=True))


def _filled(blank: Batch, numbers: np.ndarray, distances: np.ndarray) -> Batch:
    """Return the batch with these dimers in it: `numbers` [pairs, 2] at `distances` [pairs, points]."""
    positions = np.zeros((2 * distances.size, 3))
    positions[1::2, 2] = distances.ravel()
    of_atoms = numbers.repeat(distances.shape[1], axis=0).ravel()
    return dataclasses.replace(blank, numbers=torch.from_numpy(of_atoms), positions=torch.from_numpy(positions))


def _interpolated(computed: np.ndarray, energies: np.ndarray) -> np.ndarray:
    """Fill [pairs, computed] in to [pairs, POINTS]. A curve with a value that is not finite becomes all NaN."""
    from scipy.interpolate import CubicSpline  # slow to import

    is_finite = np.isfinite(energies).all(1)
    curves = np.full((len(energies), POINTS), np.nan)
    if is_finite.any():
        # The wall rises to tens of keV. A spline through that would ring, so it goes through the wall's logarithm.
        spline = CubicSpline(computed, np.arcsinh(energies[is_finite] / WALL), axis=1)
        curves[is_finite] = WALL * np.sinh(spline(np.arange(POINTS)))
    return curves
