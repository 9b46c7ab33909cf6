"""A trained model, for scripts and notebooks."""

import functools
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols

from mlip.config.schema import DataConfig
from mlip.core.conditions import DEFAULT_HEAD
from mlip.core.errors import UserError
from mlip.graph.batch import Batch, find_neighbors, join_structures
from mlip.graph.microbatches import Cutter
from mlip.graph.slots import most_neighbors
from mlip.inference.committee import SMALLER_MODEL, Committee
from mlip.inference.finite import check_finite
from mlip.integrations.calculator import MLIPCalculator
from mlip.models.file.model_file import ModelFile
from mlip.system.memory import on_frames
from mlip.system.torch_state import ordinary_torch


class Model:
    """Made by `mlip.load` and `mlip.train`. Results are in eV and Å.

    elements: the chemical symbols that it knows. cutoff: in Å. path: the file that it was read from.
    heads: the names of its levels of theory. If there are several, each method needs one as `head`.
    states: the pairs of total charge and multiplicity that it was trained on.
    """

    @ordinary_torch()
    def __init__(self, file: ModelFile, device: str = "auto", dtype: str = "float32") -> None:
        self._file, self.path, self.cutoff = file, file.path, file.spec.cutoff
        self.elements = tuple(chemical_symbols[element] for element in file.spec.elements)
        self.heads = file.spec.conditions.heads or (DEFAULT_HEAD,)
        self.states = tuple(map(tuple, file.spec.conditions.states))
        self._committee = Committee(file, device, dtype)
        self.device, self.dtype = str(self._committee.device), self._committee.precision
        (self._potential,) = self._committee.members

    def __repr__(self) -> str:
        return f"<mlip.Model: {self._file.spec.arguments.name} for {' '.join(self.elements)}, from {self.path}>"

    def predict(
        self, structures: Atoms | Iterable[Atoms], *, head: str | None = None, uncertainty: bool = False
    ) -> Any:
        """A dict for each structure, with the keys of the calculator's results. One `Atoms` gives one dict."""
        committee = self._with_uncertainty if uncertainty else self._committee
        return self._for_each(structures, committee.results, head)

    @functools.cached_property
    def _with_uncertainty(self) -> Committee:
        return Committee(self._file, self.device, self.dtype, uncertainty=True)

    def descriptors(self, structures: Atoms | Iterable[Atoms], *, head: str | None = None) -> Any:
        """For each structure, the invariant features [atoms, width] from which its atoms' energies are read."""

        def of_batch(batch: Batch) -> list[np.ndarray]:
            return [
                found["rows"] for found in batch.split({"rows": self._potential.descriptors(batch.to(self.device))})
            ]

        return self._for_each(structures, of_batch, head)

    def hessian(self, atoms: Atoms, *, head: str | None = None) -> np.ndarray:
        """[3 * atoms, 3 * atoms], eV/Å², at a fixed cell. It takes a backward pass for each row."""

        def of_batch(batch: Batch) -> list[np.ndarray]:
            batch = batch.to(self.device)
            positions = batch.positions.requires_grad_()
            forces = self._potential(batch)["forces"].flatten()
            rows = np.empty((len(forces), len(forces)))
            for row, force in zip(rows, forces, strict=True):
                row[:] = -torch.autograd.grad(force, positions, retain_graph=True)[0].flatten().cpu().numpy()
            return [(rows + rows.T) / 2]

        return self._for_each([atoms], of_batch, head)[0]

    def calculator(
        self, *, compile: bool = False, head: str | None = None, uncertainty: bool = False
    ) -> MLIPCalculator:
        options: dict[str, Any] = {"compile": compile, "head": head, "uncertainty": uncertainty}
        return MLIPCalculator(self, device=self.device, dtype=self.dtype, **options)

    def torch_sim(self, *, head: str | None = None) -> Any:
        """A model for torch-sim, which relaxes or moves many structures at once. It needs the extra `torch-sim`."""
        self._committee.conditions.head_index(head)
        try:
            from mlip.integrations.torch_sim import TorchSimModel
        except ImportError as error:
            mend = 'on Python 3.12 or newer, pip install "torch-sim-atomistic>=0.6"'
            raise UserError(f"torch-sim cannot be imported ({error}); {mend}") from error
        return TorchSimModel(functools.partial(self.predict, head=head), self.device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """With the weights as they were read, whatever `dtype` is."""
        try:
            self._file.save(Path(path).expanduser())
        except (OSError, ValueError) as error:
            raise UserError(f"cannot write the model file {path} ({error})") from error

    @ordinary_torch()
    def _for_each(
        self, structures: Atoms | Iterable[Atoms], compute: Callable[[Batch], list[Any]], head: str | None
    ) -> Any:
        """Works through them in pieces, so that memory does not grow with their number."""
        is_many = isinstance(structures, Iterable) and not isinstance(structures, Atoms)
        listed: list[Any] = list(structures) if is_many else [structures]
        for index, atoms in enumerate(listed):
            if not isinstance(atoms, Atoms):
                raise UserError(f"structure {index} is a {type(atoms).__name__}; give an ase.Atoms or a list of them")
            self._committee.check_elements(atoms.numbers.tolist(), f"structure {index}")
        head_index = self._committee.conditions.head_index(head)
        states = [self._committee.state_of(atoms, f"structure {index}") for index, atoms in enumerate(listed)]
        sizes = np.array([max(len(atoms), 1) for atoms in listed])
        device_type, results = self._committee.device.type, []
        # Cut by atoms alone, and again once the neighbours of those few structures are known.
        for run in Cutter(sizes, np.zeros_like(sizes), DataConfig.max_atoms, device_type).cut(range(len(listed))):
            with _on_structures(run, sizes):
                lists = find_neighbors([listed[n] for n in run], self.cutoff, run[0])
            crowding = np.array([most_neighbors(pairs) for pairs, _ in lists])
            for piece in Cutter(sizes[run], crowding, DataConfig.max_atoms, device_type).cut(range(len(run))):
                indices = [run[n] for n in piece]
                with _on_structures(indices, sizes):
                    batch = join_structures([listed[n] for n in indices], [lists[n] for n in piece])
                    batch = self._committee.prepared(batch, head_index, [states[n] for n in indices])
                    results += compute(batch)
            for index in run:
                check_finite(results[index], listed[index], f"structure {index}")
        return results if is_many else results[0]


def _on_structures(indices: list[int], sizes: np.ndarray) -> AbstractContextManager[None]:
    return on_frames(indices, sizes, "structure {}".format, "give fewer at a time", SMALLER_MODEL)
