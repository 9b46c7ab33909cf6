"""Select cached frames, and read them as batches, structures or columns."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from scipy.sparse import csr_array

from mlip.core.quantities import ALWAYS_BATCHED, FORCES, LABELS, QUANTITIES
from mlip.core.text import counted
from mlip.data.cache.store import ARRAYS, IN_CONTENT_HASH, Store
from mlip.data.frame_source import Indices

if TYPE_CHECKING:
    from mlip.graph.batch import Batch

UNNAMED = ""  # the head of frames that name none, until they are given one
HEAD = "head"


class Frames:
    """This is an ordered selection of a cache's rows. A frame is read from the memory map only when it is asked for.

    `replaced` has columns, for all rows of the store, that stand in for the table's. With `masks_fixed`, the forces on
    fixed atoms are no labels where the column `fixed_atoms` counts any. `heads` are the names that the further column
    `head` indexes. A selection inherits all three, and the modules in sampling/ set them.
    """

    def __init__(
        self,
        store: Store,
        rows: np.ndarray | None = None,
        replaced: Mapping[str, np.ndarray] | None = None,
        masks_fixed: bool = False,
        heads: tuple[str, ...] = (UNNAMED,),
    ) -> None:
        self.store, self.masks_fixed, self.heads = store, masks_fixed, heads
        self.replaced = replaced or {HEAD: np.zeros(len(store.table), np.uint8)}
        self.rows = np.arange(len(store.table)) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Indices, extras: Sequence[str] = ()) -> "Batch":
        """Read these frames, which may be none. `extras` names the optional quantities to add, and `head`."""
        from mlip.graph.batch import Batch  # torch takes seconds to import

        table, gather = self._table(indices), self.store.gather
        first_atoms = np.cumsum(table["atoms"]) - table["atoms"]
        geometry = {name: table[name].copy() for name in ("cell", "pbc", "volume", "weight")} | {
            "numbers": gather("numbers", table, np.int64),
            "positions": gather("positions", table),
            "sizes": table["atoms"].copy(),
            "edge_index": np.add(gather("pairs", table).T, first_atoms.repeat(table["pairs"]), order="C"),
            "shifts": gather("shifts", table, np.int64),
        }
        names = [*ALWAYS_BATCHED, *(name for name in extras if name != HEAD)]
        values = {name: gather(name, table) if name in ARRAYS else table[name].copy() for name in names}
        has = {name: table[f"has_{name}"].copy() for name in names}
        head = self.select(indices).column(HEAD).astype(np.int64) if HEAD in extras else None
        has_masks = (table["fixed_atoms"] > 0).repeat(table["atoms"])
        masked = gather("fixed", table) & has_masks if self.masks_fixed else None
        geometry["label_weights"] = np.stack([table[f"{label.name}_weight"] for label in LABELS], 1)
        return Batch.from_arrays(**geometry, values=values, has=has, masked=masked, head=head)

    def read_ahead(self, indices: Indices) -> None:
        """Say that `batch(indices)` comes soon, so that a set larger than memory does not wait for the disk."""
        table = self._table(indices)
        unused = [name for name in QUANTITIES if not table[f"has_{name}"].any()]
        for name, (span, _) in ARRAYS.items():
            if span in ("atom", "pair") and (name != "fixed" or self.masks_fixed) and name not in unused:
                self.store.read_ahead(name, table)

    def select(self, indices: Indices) -> "Frames":
        """Return the frames at these indices, or under this boolean mask."""
        rows = self.rows[np.asarray(indices, None if len(indices) else np.int64)]
        return Frames(self.store, rows, self.replaced, self.masks_fixed, self.heads)

    def shuffled(self, most: int | None = None) -> "Frames":
        """Return the frames, or at `most` so many, in a random order that is the same every time."""
        return self.select(np.random.default_rng(0).permutation(len(self))[:most])

    def changed(self, columns: Mapping[str, np.ndarray], **others: Any) -> "Frames":
        """Return the same frames with further `replaced` columns, and perhaps with other `masks_fixed` or `heads`."""
        kept: dict[str, Any] = {"masks_fixed": self.masks_fixed, "heads": self.heads}
        return Frames(self.store, self.rows, {**self.replaced, **columns}, **kept | others)

    def head_names(self) -> list[str]:
        """Return the names of the heads that these frames have."""
        return [self.heads[index] for index in np.flatnonzero(np.bincount(self.column(HEAD)))]

    def of_head(self, index: int) -> "Frames":
        return self.select(self.column(HEAD) == index)

    def conditions(self) -> np.ndarray:
        """Return each frame's head, charge and spin, `[frames, 3]`."""
        return np.stack([self.column(name) for name in (HEAD, "charge", "spin")], 1)

    def atoms(self, index: int) -> Atoms:
        """Return one structure, with its scalar info keys and no labels."""
        table = self._table([index])
        numbers, positions = self.store.gather("numbers", table), self.store.gather("positions", table)
        return Atoms(numbers, positions, cell=table["cell"][0], pbc=table["pbc"][0], info=self.info(index))

    def info(self, index: int) -> dict[str, Any]:
        return json.loads(self.store.info(self.rows[index]))

    def config_type(self, index: int) -> str | None:
        value = self.info(index).get("config_type")
        return None if value is None else str(value)

    def config_types(self) -> tuple[list[str | None], np.ndarray]:
        """Return the distinct config_types, and each frame's index among them."""
        _, firsts, places = np.unique(self.column("type_hash"), return_index=True, return_inverse=True)
        return [self.config_type(index) for index in firsts], places

    def origin(self, index: int) -> str:
        """Name a frame as in `train.xyz frame 17`, counting from 0 as ASE does."""
        row = self.store.table[self.rows[index]]
        return f"{self.store.names[row['source']]} frame {row['frame']}"

    def column(self, name: str) -> np.ndarray:
        """Return one field of `store.ROW` for every frame."""
        return (self.replaced[name] if name in self.replaced else self.store.table[name])[self.rows]

    @cached_property
    def sizes(self) -> np.ndarray:
        return self.column("atoms")

    @cached_property
    def pairs(self) -> np.ndarray:
        return self.column("pairs")

    @cached_property
    def most_neighbors(self) -> np.ndarray:
        """Return how many neighbours each frame's most crowded atom has."""
        return self.column("most_neighbors")

    def has(self, quantity: str) -> np.ndarray:
        return self.column(f"has_{quantity}")

    def labelled(self, quantity: str) -> np.ndarray:
        """Return for each frame how many atoms hold a value of `quantity`, or 0 or 1 if it is not per atom."""
        rows = self.sizes if QUANTITIES[quantity].per_atom else 1
        if self.masks_fixed and quantity == FORCES.name:
            rows = rows - self.column("fixed_atoms")
        return self.has(quantity) * rows

    @cached_property
    def labels(self) -> list[str]:
        """Return the names of the labels that any frame has."""
        return [label.name for label in LABELS if self.has(label.name).any()]

    @cached_property
    def weights(self) -> np.ndarray:
        return self.column("weight")

    @cached_property
    def elements(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self.composition().sum(axis=0)).tolist())

    @cached_property
    def fingerprint(self) -> str:
        """Return a digest of the frames' geometry, labels and order. Their files and the cutoff do not count."""
        return self.digest("content_hash")

    @cached_property
    def conditions_fingerprint(self) -> str:
        """Return a digest of each frame's head, charge and spin."""
        names = json.dumps(self.head_names()).encode()
        return hashlib.sha256(names + self.conditions().tobytes()).hexdigest()[:16]

    def digest(self, column: str) -> str:
        return hashlib.sha256(self.column(column).tobytes()).hexdigest()[:16]

    def composition(self) -> csr_array:
        """Return each frame's number of atoms of each atomic number, `[frames, 119]`."""
        counts = self.column("elements")
        ends = np.cumsum(counts)
        items = np.repeat(self.column("element_start") - (ends - counts), counts) + np.arange(counts.sum())
        numbers, amounts = self.store.arrays["composition"][items].T
        shape = (len(self), len(chemical_symbols))
        return csr_array((amounts.astype(float), numbers.copy(), np.concatenate([[0], ends])), shape=shape)

    def count_of(self, elements: Iterable[int]) -> np.ndarray:
        """Return how many atoms of these elements each frame has."""
        return self.composition()[:, list(elements)].sum(axis=1)

    def _table(self, indices: Indices) -> np.ndarray:
        rows = self.rows[np.asarray(indices, np.int64)]
        table = self.store.rows(rows)
        for name, column in self.replaced.items():
            if name != HEAD:
                table[name] = column[rows]
        return table


def set_digests(sets: Mapping[str, Frames]) -> dict[str, str]:
    """Return what ranks compare to be sure that they hold the same frames, with keys that suit a message."""
    digests = {
        f"data ({name})": f"{counted(len(frames), 'frame')} with fingerprint {frames.fingerprint}"
        for name, frames in sets.items()
    }
    for name, frames in sets.items():
        further = [frames.digest(f"{label}_hash") for label in frames.labels if label not in IN_CONTENT_HASH]
        digests[f"heads, states and further labels ({name})"] = "-".join([frames.conditions_fingerprint, *further])
    return digests
