"""Offer a trained model to scripts and notebooks."""

import functools
import os
from collections.abc import Iterable, Set
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from mlip.config.schema import DataConfig
from mlip.core.conditions import DEFAULT_HEAD
from mlip.core.errors import UserError
from mlip.core.outputs import UNCERTAINTIES, USUAL
from mlip.graph.batch import find_neighbors, join_structures
from mlip.graph.microbatches import Cutter
from mlip.graph.slots import most_neighbors
from mlip.inference.engine import SMALLER_MODEL, System
from mlip.inference.select import select_engine
from mlip.inference.states import StateReader
from mlip.integrations.calculator import MLIPCalculator
from mlip.integrations.structure import as_ase_results, check_finite
from mlip.models.file.model_file import ModelFile
from mlip.system.memory import on_frames
from mlip.system.torch_state import ordinary_torch


class Model:
    """This is a trained model, as `mlip.load` and `mlip.train` return it. Results are in eV and Å.

    elements: the chemical symbols that it knows. cutoff: in Å. path: the file that it was read from.
    heads: the names of its levels of theory. If there are several, each method needs one as `head`.
    states: the pairs of total charge and multiplicity that it was trained on.
    """

    @ordinary_torch()
    def __init__(self, file: ModelFile, device: str = "auto", dtype: str = "float32") -> None:
        self._file, self.path, self.cutoff = file, file.path, file.spec.reach.cutoff
        self.elements = tuple(chemical_symbols[element] for element in file.spec.elements)
        self.heads = file.spec.conditions.heads or (DEFAULT_HEAD,)
        self.states = tuple(map(tuple, file.spec.conditions.states))
        self._engine = select_engine(file, device, dtype, uncertainty=file.uncertainty is not None)
        self._states = StateReader(self._engine.capabilities)
        self.device, self.dtype = str(self._engine.capabilities.device), str(dtype).removeprefix("torch.")

    def __repr__(self) -> str:
        return f"<mlip.Model: {self._file.spec.arguments.name} for {' '.join(self.elements)}, from {self.path}>"

    def predict(
        self, structures: Atoms | Iterable[Atoms], *, head: str | None = None, uncertainty: bool = False
    ) -> Any:
        """Return a dict for each structure, with the keys of the calculator's results. One `Atoms` gives one dict."""
        if uncertainty:
            self._file.needed_uncertainty()
        return self._for_each(structures, USUAL | {"virials", *(UNCERTAINTIES if uncertainty else ())}, head)

    def descriptors(self, structures: Atoms | Iterable[Atoms], *, head: str | None = None) -> Any:
        """Return for each structure the invariant features [atoms, width] from which its atoms' energies are read."""
        return self._for_each(structures, {"descriptors"}, head)

    def hessian(self, atoms: Atoms, *, head: str | None = None) -> np.ndarray:
        """Return the Hessian at a fixed cell, [3 * atoms, 3 * atoms] in eV/Å². Each row takes a backward pass."""
        return self._for_each([atoms], {"hessian"}, head)[0].reshape(3 * len(atoms), 3 * len(atoms))

    def calculator(
        self, *, compile: bool = False, head: str | None = None, uncertainty: bool = False
    ) -> MLIPCalculator:
        options: dict[str, Any] = {"compile": compile, "head": head, "uncertainty": uncertainty}
        return MLIPCalculator(self, device=self.device, dtype=self.dtype, **options)

    def torch_sim(self, *, head: str | None = None) -> Any:
        """Return a model for torch-sim, which moves many structures at once. It needs the extra `torch-sim`."""
        self._engine.capabilities.conditions.head_index(head)
        try:
            from mlip.integrations.torch_sim import TorchSimModel
        except ImportError as error:
            hint = 'on Python 3.12 or newer, pip install "torch-sim-atomistic>=0.6"'
            raise UserError(f"torch-sim cannot be imported ({error}); {hint}") from error
        return TorchSimModel(functools.partial(self.predict, head=head), self.device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model's file, with the weights as they were read, whatever `dtype` is."""
        try:
            self._file.save(Path(path).expanduser())
        except (OSError, ValueError) as error:
            raise UserError(f"cannot write the model file {path} ({error})") from error

    @ordinary_torch()
    def _for_each(self, structures: Atoms | Iterable[Atoms], outputs: Set[str], head: str | None) -> Any:
        """Return each structure's results as ASE has them, or just the array if one output is asked for."""
        capabilities = self._engine.capabilities
        is_many = isinstance(structures, Iterable) and not isinstance(structures, Atoms)
        listed: list[Any] = list(structures) if is_many else [structures]
        for index, atoms in enumerate(listed):
            if not isinstance(atoms, Atoms):
                raise UserError(f"structure {index} is a {type(atoms).__name__}; give an ase.Atoms or a list of them")
            capabilities.check_elements(atoms.numbers.tolist(), f"structure {index}")
        head_index = capabilities.conditions.head_index(head)
        states = [self._states.of_structure(atoms, f"structure {index}") for index, atoms in enumerate(listed)]
        sizes = np.array([max(len(atoms), 1) for atoms in listed])
        device_type, results = capabilities.device.type, list[Any]()
        # Cut by atoms alone, and again once the neighbours of those few structures are known.
        for run in Cutter(sizes, np.zeros_like(sizes), DataConfig.max_atoms, device_type).cut(range(len(listed))):
            with _on_structures(run, sizes):
                lists = find_neighbors([listed[n] for n in run], self.cutoff, run[0])
            crowding = np.array([most_neighbors(pairs) for pairs, _ in lists])
            for microbatch in Cutter(sizes[run], crowding, DataConfig.max_atoms, device_type).cut(range(len(run))):
                indices = [run[n] for n in microbatch]
                with _on_structures(indices, sizes):
                    batch = join_structures([listed[n] for n in indices], [lists[n] for n in microbatch])
                    batch = capabilities.conditioned(batch, head_index, [states[n] for n in indices])
                    by_frame = batch.split(self._engine.compute(System(batch), outputs))
                if len(outputs) == 1:
                    results += (found[name] for found in by_frame for name in outputs)
                else:
                    results += map(as_ase_results, by_frame, batch.volume.tolist())
            for index in run:
                check_finite(results[index], listed[index], f"structure {index}")
        return results if is_many else results[0]


def _on_structures(indices: list[int], sizes: np.ndarray) -> AbstractContextManager[None]:
    return on_frames(indices, sizes, "structure {}".format, "give fewer at a time", SMALLER_MODEL)
