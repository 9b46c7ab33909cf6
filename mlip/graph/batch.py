"""Join frames into tensors. Reading data needs no torch, so the packages that do that import this module late."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from mlip.core.errors import UserError
from mlip.core.outputs import frame_results
from mlip.core.quantities import CHARGE, FORCES, INPUTS, SPIN, Quantity
from mlip.graph.neighbors import neighbor_pairs, periodic_volume
from mlip.graph.slots import slot_tables


@dataclass(frozen=True)
class Ghosts:
    """Describes a batch that holds a rank's own atoms, and after them the other ranks' that are their neighbours."""

    owned: np.ndarray  # their indices in LAMMPS
    foreign: np.ndarray  # likewise
    all: int  # in LAMMPS, which has further ghosts, and may have atoms that the model leaves alone
    exchange: Callable[[np.ndarray, bool], None]  # of [all, columns], in place; forward or back. All ranks call it


@dataclass(frozen=True)
class Batch:
    """Holds several frames as tensors. Numbers with a fraction are in float64."""

    numbers: Tensor  # [atoms], atomic numbers
    positions: Tensor  # [atoms, 3], Å
    frame_of_atom: Tensor  # [atoms]
    sizes: Tensor  # [frames], atoms in each
    cell: Tensor  # [frames, 3, 3], lattice vectors as rows, Å
    pbc: Tensor  # [frames, 3]
    volume: Tensor  # [frames], Å³; zero for a frame that has no stress
    weight: Tensor  # [frames], `config_weight` times that of the config_type
    edge_index: Tensor  # [2, pairs], the half neighbour list of `neighbor_pairs`
    shifts: Tensor  # [pairs, 3]
    values: Mapping[str, Tensor]  # by quantity: [frames or atoms, *shape]; zero where a frame lacks it
    has: Mapping[str, Tensor]  # by quantity: [frames]
    # [atoms], or None for all. The others are there only as neighbours, like the ghost atoms of a domain: they add no
    # energy, and their forces are those of the owned atoms' energy, for their owners to add up.
    owned: Tensor | None = None
    masked: Tensor | None = None  # [atoms], or None for none: those whose force is no label
    label_weights: Tensor | None = None  # [frames, LABELS], in the loss, beside `weight`; None for all 1
    head: Tensor | None = None  # [frames], for a model with several
    # From `laid_out`. Indices are interleaved: Inductor vectorises along a contiguous axis, which must be the channels.
    slots: Tensor | None = None  # [rows, slots, 4]: other end's row and slot, pair, sign (1 along, -1 against, 0)
    pairs: Tensor | None = None  # [pairs, 3]: first row, second row, and the slot in the first
    atom_of_row: Tensor | None = None  # [rows], or None where each atom has one row
    is_padding: Tensor | None = None  # [pairs], in a batch that is padded for a compiled model
    ghosts: Ghosts | None = None  # in one rank's part of a frame: how to get the values of the atoms that are not owned

    @classmethod
    def from_arrays(cls, **fields: Any) -> "Batch":
        """Build a batch from arrays for all fields but `frame_of_atom`. The tensors share their memory."""
        fields["frame_of_atom"] = np.repeat(np.arange(len(fields["sizes"]), dtype=np.int64), fields["sizes"])
        return cls(**fields).map(torch.from_numpy)

    def map(self, function: Callable[[Any], Tensor]) -> "Batch":
        """Return a copy with `function` applied to every tensor."""

        def mapped(field: Any) -> Any:
            if isinstance(field, Mapping):
                return {name: function(tensor) for name, tensor in field.items()}
            return field if field is None or field is self.ghosts else function(field)

        return Batch(**{name: mapped(field) for name, field in vars(self).items()})

    def tensors(self) -> dict[str, Tensor]:
        """Return all tensors, by names such as `positions` and `values.energy`."""
        named: dict[str, Tensor] = {}
        for name, field in vars(self).items():
            if isinstance(field, Mapping):
                named |= {f"{name}.{key}": tensor for key, tensor in field.items()}
            elif field is not None and field is not self.ghosts:
                named[name] = field
        return named

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Batch":
        """Return a copy with these tensors, named as `tensors` names them. Other names are ignored."""
        in_order = (tensors[name] for name in self.tensors())
        return self.map(lambda _: next(in_order))

    def laid_out(self) -> "Batch":
        """Return the batch with `slots` and `pairs`. A batch that lacks them is on the CPU."""
        if self.slots is not None:
            return self
        slots, pairs = map(torch.from_numpy, slot_tables(self.edge_index.numpy(), len(self.numbers)))
        return replace(self, slots=slots, pairs=pairs)

    def to(self, device: torch.device | str) -> "Batch":
        if self.numbers.device.type == torch.device(device).type:
            return self
        if self.numbers.is_cpu:
            return self.laid_out().map(lambda tensor: send(tensor, device))
        return self.map(lambda tensor: tensor.to(device))

    def sum_by_frame(self, values: Tensor) -> Tensor:
        """Sum `values` [atoms, ...] over each frame, to [frames, ...]."""
        return values.new_zeros(self.sizes.shape[0], *values.shape[1:]).index_add(0, self.frame_of_atom, values)

    def under(self, head: int, states: np.ndarray) -> "Batch":
        """Return a copy of a batch on the CPU with this head, and with each frame's charge and spin, [frames, 2]."""
        inputs = {CHARGE.name: torch.tensor(states[:, 0]), SPIN.name: torch.tensor(states[:, 1])}
        return replace(self, head=torch.full_like(self.sizes, head), values={**self.values, **inputs})

    def labelled(self, quantity: Quantity) -> Tensor:
        """Return which of the quantity's rows, atoms or frames, hold a value."""
        has = self.has[quantity.name]
        rows = has[self.frame_of_atom] if quantity.per_atom else has
        return rows & ~self.masked if quantity is FORCES and self.masked is not None else rows

    def scored(self, quantity: Quantity) -> Tensor:
        """Return which of the labelled rows count in an error figure: not those of a frame of weight zero."""
        counts = self.weight > 0
        return self.labelled(quantity) & (counts[self.frame_of_atom] if quantity.per_atom else counts)

    def rows(self, quantity: Quantity, values: Tensor) -> Tensor:
        """Return the values of a quantity as [atoms or frames, components], in the unit of its metric."""
        rows = values.reshape(values.shape[0], quantity.size)
        return rows / self.sizes[:, None] if quantity.extensive else rows

    def split(self, results: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return each frame's part of these arrays or tensors on the CPU, as `frame_results` does."""
        arrays, ends = {key: np.asarray(values) for key, values in results.items()}, self.sizes.cumsum(0).tolist()
        frames = zip(map(slice, [0, *ends], ends), self.volume.tolist(), self.pbc.any(1).tolist(), strict=True)
        return [frame_results(arrays, index, *frame) for index, frame in enumerate(frames)]


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Copy a tensor to a device through pinned memory, without which the copy would wait for all the device's work."""
    return tensor if torch.device(device).type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def concatenated(batches: Sequence[Batch], has_masks: bool) -> Batch:
    """Join batches that are not laid out, and that hold the same quantities."""
    shifted, atoms, frames = [], 0, 0
    for batch in batches:
        indices = {"edge_index": (batch.edge_index + atoms).T, "frame_of_atom": batch.frame_of_atom + frames}
        if has_masks and batch.masked is None:
            indices["masked"] = torch.zeros_like(batch.numbers, dtype=torch.bool)
        shifted.append(replace(batch, **indices))  # type: ignore[arg-type]
        atoms, frames = atoms + len(batch.numbers), frames + len(batch.sizes)
    named = [batch.tensors() for batch in shifted]
    joined = {name: torch.cat([tensors[name] for tensors in named]) for name in named[0]}
    return shifted[0].with_tensors(joined | {"edge_index": joined["edge_index"].T.contiguous()})


def build_batch(structures: Sequence[Atoms], cutoff: float) -> Batch:
    """Return a batch of one structure or more, with no labels."""
    return join_structures(structures, find_neighbors(structures, cutoff))


def find_neighbors(structures: Sequence[Atoms], cutoff: float, first: int = 0) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each structure's `edge_index` and `shifts`. A message counts the structures from `first`."""
    lists = []
    for index, atoms in enumerate(structures, first):
        try:
            lists.append(neighbor_pairs(atoms.positions, atoms.cell.array, atoms.pbc, cutoff))
        except UserError as error:
            raise UserError(f"structure {index}: {error}") from error
    return lists


def join_structures(structures: Sequence[Atoms], neighbor_lists: Sequence[tuple[np.ndarray, np.ndarray]]) -> Batch:
    """Return what `build_batch` does, from neighbour lists that are at hand."""
    sizes = np.array([len(atoms) for atoms in structures], np.int64)
    starts = np.cumsum(sizes) - sizes
    geometry = {
        "numbers": np.concatenate([atoms.numbers for atoms in structures], dtype=np.int64),
        "positions": np.concatenate([atoms.positions for atoms in structures]),
        "sizes": sizes,
        "cell": np.array([atoms.cell.array for atoms in structures]),
        "pbc": np.array([atoms.pbc for atoms in structures]),
        "volume": np.array([periodic_volume(atoms.cell.array, atoms.pbc) for atoms in structures]),
        "weight": np.ones(len(sizes)),
        "edge_index": np.hstack([pairs + start for (pairs, _), start in zip(neighbor_lists, starts, strict=True)]),
        "shifts": np.concatenate([shifts for _, shifts in neighbor_lists]),
    }
    values, has = {}, {}
    for quantity in (one for one in INPUTS if not one.is_optional):
        given = [(atoms.arrays if quantity.per_atom else atoms.info).get(quantity.name) for atoms in structures]
        shapes = [(size if quantity.per_atom else 1, *quantity.shape) for size in sizes]
        rows = [np.broadcast_to(0 if one is None else one, shape) for one, shape in zip(given, shapes, strict=True)]
        values[quantity.name] = np.concatenate(rows, dtype=np.float64)
        has[quantity.name] = np.array([one is not None for one in given])
    return Batch.from_arrays(**geometry, values=values, has=has)
