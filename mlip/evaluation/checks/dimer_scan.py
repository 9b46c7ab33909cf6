"""Compute the energy of two atoms alone against their distance, for many pairs of elements at a time."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from ase import Atoms
from ase.data import covalent_radii

from mlip.core.conditions import State
from mlip.graph.batch import Batch, build_batch
from mlip.inference.engine import Engine, System

Pair = tuple[int, int]  # atomic numbers

POINTS = 120  # on a curve
ROUGH_STRIDE = 7  # it divides POINTS - 1, so a rough scan computes both ends of a curve
DIMERS_IN_BATCH = 500  # more are no faster on a CPU
WALL = 100.0  # eV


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
