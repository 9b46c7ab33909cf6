"""The energies, forces and virials of one rank's part of the box."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from mlip.core.conditions import State
from mlip.core.errors import UserError
from mlip.graph.batch import Batch
from mlip.inference.committee import Committee
from mlip.inference.native.kernel import Rows
from mlip.integrations.lammps.ghosts import Halo, OnDomain
from mlip.models.uncertainty import features_of


@dataclass(frozen=True)
class Domain:
    """The owned atoms come first, and then the ghosts: images of them, and of other ranks' atoms."""

    positions: np.ndarray  # [all, 3]
    numbers: np.ndarray  # [all]; zero for an atom that the model leaves alone, which has no neighbours
    neighbors: np.ndarray  # [owned, slots]; `all` in an unused slot
    cell: np.ndarray
    pbc: np.ndarray
    total: int  # atoms on all ranks, without those that the model leaves alone
    exchange: Callable[[np.ndarray, bool], None]  # as in `Halo`


class DomainModel:
    def __init__(self, committee: Committee, elements: tuple[int, ...], rank: int, ranks: int) -> None:
        self.committee, self.elements, self.rank, self.ranks = committee, elements, rank, ranks
        self._on_domain: OnDomain | None = None
        self.is_watched = False
        self._features = np.zeros((0, 0))  # [owned, features], of the last call that was watched
        if ranks > 1:
            if committee.files[0].spec.arguments.electrostatics:
                raise UserError("a model with electrostatics runs on one rank only; start it without mpirun")
            (potential,) = committee.members
            potential.backbone = self._on_domain = OnDomain(potential.backbone)  # type: ignore[assignment]
            # An architecture that cannot run so says it now, on all ranks, and not in the middle of an exchange.
            nothing = Domain(
                np.zeros((0, 3)),
                np.zeros(0, int),
                np.zeros((0, 1), int),
                np.eye(3),
                np.ones(3, bool),
                1,
                lambda *_: None,
            )
            self._by_batch(nothing, 0, State(), np.zeros((0, 4)))

    def watch(self, is_watched: bool) -> None:
        """Whether each call must keep what `uncertainties` needs."""
        if is_watched:
            self.committee.files[0].needed_uncertainty()
        self.is_watched = self.committee.members[0].gives_descriptors = is_watched

    def __call__(self, domain: Domain, head: int, state: State, results: np.ndarray) -> np.ndarray:
        """Fills `results` [all, 4 or 13] with energy, force and perhaps virial. Returns the sum of the virials [9].

        The ghosts' rows are for their owners to add up.
        """
        if tabulated := self.committee.tabulated(self.elements, domain.total, head, state):
            kinds = np.searchsorted(tabulated.elements, domain.numbers).astype(np.int32)
            rows = Rows(domain.positions, kinds, np.arange(len(kinds), dtype=np.int32), domain.neighbors)
            descriptors = tabulated.empty_descriptors(len(domain.neighbors)) if self.is_watched else None
            virial = tabulated(rows, domain.total, results, descriptors)
            if descriptors is not None:
                self._features = features_of(descriptors)
        else:
            virial = self._by_batch(domain, head, state, results)
        results[domain.numbers == 0, 0] = 0
        return virial

    def uncertainties(self, domain: Domain, head: int, results: np.ndarray) -> np.ndarray:
        """[owned], eV/Å, after the call that filled `results`. All ranks take part."""
        owned, forces = len(domain.neighbors), results[:, 1:4].copy()
        domain.exchange(forces, False)  # a part of an atom's force lies on its ghosts
        found = self.committee.forces_uncertainty(self._features, forces[:owned], domain.numbers[:owned], head)
        return np.where(domain.numbers[:owned], found, 0)

    def _by_batch(self, domain: Domain, head: int, state: State, results: np.ndarray) -> np.ndarray:
        batch, atoms = self._batch(domain)
        batch = self.committee.prepared(batch, head, [state])
        owned, ghosts = np.split(atoms, [atoms.searchsorted(len(domain.neighbors))])
        if self._on_domain:
            self._on_domain.halo = Halo(owned, ghosts, len(domain.positions), domain.exchange)
            # MPI is called from the backward pass too, and only this thread may do that.
            with torch.autograd.set_multithreading_enabled(False):
                found = self.committee(batch.to(self.committee.device))
        else:
            found = self.committee.predicted(batch, by_atom=results.shape[1] > 4)
        if self.is_watched:
            features = features_of(found["descriptors"][: len(owned)]).cpu().numpy()
            self._features = np.zeros((len(domain.neighbors), features.shape[1]), features.dtype)
            self._features[owned] = features
        parts = found["energies"][:, None], found["forces"], found["virials"].flatten(1)
        table = torch.cat([part[: len(atoms)].double() for part in parts], 1).cpu().numpy()
        results[atoms] = table[:, : results.shape[1]]
        return table[:, 4:].sum(0)

    def _batch(self, domain: Domain) -> tuple[Batch, np.ndarray]:
        """Return the batch, and the index in the domain of each of its atoms.

        An image of an owned atom becomes that atom and a shift. An atom that the model leaves alone is not in it.
        """
        owned, count = len(domain.neighbors), len(domain.positions)
        origins = np.stack([np.full(count, self.rank), np.arange(count)], 1).astype(float)
        domain.exchange(origins, True)
        is_foreign = origins[:, 0] != self.rank
        owners = np.where(is_foreign, np.arange(count), origins[:, 1].astype(np.int64))
        shifts, cell = _shifts_and_cell(domain.positions - domain.positions[owners], domain.cell)

        # Each pair of owned atoms is listed from both ends. Of an atom and its own image, the shift's sign decides.
        signs = np.sign(np.sign(shifts) @ [4, 2, 1])
        ranks = np.append(2 * owners + signs, -2)
        first, slot = np.nonzero(ranks[domain.neighbors] > 2 * np.arange(owned)[:, None])
        images = domain.neighbors[first, slot]
        is_needed = (np.arange(count) < owned) & (domain.numbers != 0)
        is_needed[owners[images]] = True
        (atoms,), places = is_needed.nonzero(), is_needed.cumsum() - 1
        batch = Batch.from_arrays(
            numbers=domain.numbers[atoms].astype(np.int64),
            positions=domain.positions[atoms],
            sizes=np.array([len(atoms)]),
            cell=cell[None],
            pbc=domain.pbc[None],
            volume=np.zeros(1),
            weight=np.ones(1),
            edge_index=np.stack([places[first], places[owners[images]]]),
            shifts=shifts[images],
            values={},
            has={},
            owned=atoms < owned if self._on_domain else None,
        )
        return dataclasses.replace(batch, sizes=torch.tensor([domain.total])), atoms


def _shifts_and_cell(offsets: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the whole numbers [all, 3] and the cell whose product gives the images' `offsets` from their atoms.

    That cell is not always the box: `compute born/matrix numdiff` strains the atoms and their ghosts, and leaves it.
    """
    shifts = np.rint(offsets @ np.linalg.inv(box))
    misfit = offsets - shifts @ box
    is_strained = np.abs(misfit).max(initial=0) > 1e-11  # Å
    return shifts.astype(np.int64), box + np.linalg.lstsq(shifts, misfit, rcond=None)[0] if is_strained else box
