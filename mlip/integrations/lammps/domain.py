"""Offer one rank's part of the box to an engine."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from mlip.core.outputs import FORCES_UNCERTAINTY, Results
from mlip.graph.batch import Batch, Ghosts
from mlip.inference.engine import OwnedAtoms, SimulationFrame
from mlip.integrations.lammps.choice import UNIT_VOLUME, Choice

_FROM_VOIGT = np.array([0, 5, 4, 5, 1, 3, 4, 3, 2])


@dataclass(frozen=True)
class LocalAtoms:
    """Holds a rank's own atoms, and after them the ghosts: images of those, and of other ranks' atoms."""

    positions: np.ndarray  # [all, 3]
    numbers: np.ndarray  # [all]; zero for an atom that the model leaves alone, which has no neighbours
    neighbors: np.ndarray  # [owned, slots]; `all` in an unused slot
    cell: np.ndarray
    pbc: np.ndarray
    total: int  # atoms on all ranks, without those that the model leaves alone
    exchange: Callable[[np.ndarray, bool], None]  # as in `Ghosts`
    results: np.ndarray  # [all, 4 or 13]: zeros, for energy, force and perhaps virial. Owners add up their ghosts'

    @classmethod
    def none(cls) -> "LocalAtoms":
        no_atoms = np.zeros((0, 3)), np.zeros(0, int), np.zeros((0, 1), int)
        return cls(*no_atoms, np.eye(3), np.ones(3, bool), 1, lambda *_: None, np.zeros((0, 4)))


class Domain(SimulationFrame):
    """Offers as its `batch` only those of the local atoms that the model needs, and no images."""

    def __init__(self, local: LocalAtoms, choice: Choice, rank: int, ranks: int) -> None:
        super().__init__(*choice.head_and_state, UNIT_VOLUME)
        self._local, self._capabilities, self._rank, self._ranks = local, choice.engine.capabilities, rank, ranks

    def owned_atoms(self, forces: np.ndarray) -> OwnedAtoms:
        """Gather the parts of the forces that lie on ghosts, too. All ranks must call this."""
        local, (atoms, owned) = self._local, self._places()
        whole = np.zeros((len(local.positions), 3))
        whole[atoms] = forces
        local.exchange(whole, False)
        numbers = local.numbers[owned]
        return OwnedAtoms(numbers, whole[owned], np.zeros(len(numbers), int), np.array([self.head]))

    def hand_over(self, results: Results, uncertainties: np.ndarray | None) -> np.ndarray:
        """Give LAMMPS an engine's results, fill any `uncertainties` [owned], and return the whole virial [9]."""
        table, (atoms, owned) = self._local.results, self._places()
        table[owned, 0] = results["energies"][: len(owned)]
        table[atoms, 1:4] = results["forces"]
        if table.shape[1] > 4:
            table[atoms, 4:] = results["virials"].reshape(-1, 9)
        if uncertainties is not None:
            uncertainties[owned] = results[FORCES_UNCERTAINTY]
        return results["stress"][0].take(_FROM_VOIGT)

    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the LAMMPS indices of the batch's atoms, and of the owned ones among them."""
        return self._batch_atoms, self._batch_atoms[: self._batch_atoms.searchsorted(len(self._local.neighbors))]

    @functools.cached_property
    def batch(self) -> Batch:  # type: ignore[override]
        """Return the batch, in which an image of an owned atom is that atom and a shift. All ranks must ask for it."""
        local = self._local
        owned, count = len(local.neighbors), len(local.positions)
        origins = np.stack([np.full(count, self._rank), np.arange(count)], 1).astype(float)
        local.exchange(origins, True)
        is_foreign = origins[:, 0] != self._rank
        owners = np.where(is_foreign, np.arange(count), origins[:, 1].astype(np.int64))
        shifts, cell = _shifts_and_cell(local.positions - local.positions[owners], local.cell)

        # Each pair of owned atoms is listed from both ends. Of an atom and its own image, the shift's sign decides.
        signs = np.sign(np.sign(shifts) @ [4, 2, 1])
        ranks = np.append(2 * owners + signs, -2)
        first, slot = np.nonzero(ranks[local.neighbors] > 2 * np.arange(owned)[:, None])
        images = local.neighbors[first, slot]
        is_needed = (np.arange(count) < owned) & (local.numbers != 0)
        is_needed[owners[images]] = True
        (atoms,), places = is_needed.nonzero(), is_needed.cumsum() - 1
        batch = Batch.from_arrays(
            numbers=local.numbers[atoms].astype(np.int64),
            positions=local.positions[atoms],
            sizes=np.array([len(atoms)]),
            cell=cell[None],
            pbc=local.pbc[None],
            volume=np.array([self.volume]),
            weight=np.ones(1),
            edge_index=np.stack([places[first], places[owners[images]]]),
            shifts=shifts[images],
            values={},
            has={},
            owned=atoms < owned if self._ranks > 1 else None,
        )
        self._batch_atoms = atoms
        ghosts = Ghosts(atoms[atoms < owned], atoms[atoms >= owned], count, local.exchange) if self._ranks > 1 else None
        batch = dataclasses.replace(batch, sizes=torch.tensor([local.total]), ghosts=ghosts)
        return self._capabilities.conditioned(batch, self.head, [self.state])


def _shifts_and_cell(offsets: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the whole numbers [all, 3] and the cell whose product gives the images' `offsets` from their atoms.

    That cell is not always the box: `compute born/matrix numdiff` strains the atoms and their ghosts, and leaves it.
    """
    shifts = np.rint(offsets @ np.linalg.inv(box))
    misfit = offsets - shifts @ box
    is_strained = np.abs(misfit).max(initial=0) > 1e-11  # Å
    return shifts.astype(np.int64), box + np.linalg.lstsq(shifts, misfit, rcond=None)[0] if is_strained else box
