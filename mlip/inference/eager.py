"""These engines run a model in torch."""

import contextlib
from collections.abc import Set
from typing import Any

import numpy as np
import torch

from mlip.core.outputs import USUAL, Results, output_of
from mlip.graph.batch import Batch
from mlip.inference.engine import Capabilities, System
from mlip.models.compile.compiled import try_compiling
from mlip.models.file.model_file import ModelFile
from mlip.system.torch_state import full_precision, ordinary_torch


class EagerEngine:
    """Runs any model on any system, one operation at a time."""

    @ordinary_torch()
    def __init__(self, file: ModelFile, precision: str, device: torch.device) -> None:
        self.potential, spec = file.potential(precision, device), file.spec
        dipole = ["dipole"] if "charges" in spec.outputs else []
        outputs = USUAL | {"virials", "descriptors", "hessian", *spec.outputs, *dipole}
        elements = tuple(sorted(spec.elements))
        self.capabilities = Capabilities(
            elements, spec.reach, outputs, spec.conditions, spec.extras, device, (file,), file.offsets()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return EagerEngine, (*self.capabilities.files, self.potential.precision, self.capabilities.device)

    @full_precision()
    def compute(self, system: System, outputs: Set[str]) -> Results:
        batch = system.on_device(self.capabilities.device)
        # MPI is called from the backward pass too, and only this thread may do that.
        with torch.autograd.set_multithreading_enabled(False) if batch.ghosts else contextlib.nullcontext():
            results = {name: values.cpu().numpy() for name, values in self.potential(batch, outputs).items()}
        return results | {"hessian": self._hessian(batch)} if "hessian" in outputs else results

    def _hessian(self, batch: Batch) -> np.ndarray:
        positions = batch.positions.detach().requires_grad_()
        forces = self.potential(batch.with_tensors(batch.tensors() | {"positions": positions}))["forces"].flatten()
        rows = np.empty((len(forces), len(forces)))
        for row, force in zip(rows, forces, strict=True):
            row[:] = -torch.autograd.grad(force, positions, retain_graph=True)[0].flatten().cpu().numpy()
        return ((rows + rows.T) / 2).reshape(len(positions), 3, len(forces))


class CompiledEngine:
    """Compiles a model for these `outputs` when it is made. It leaves to `eager` what the graph cannot do."""

    @ordinary_torch()
    def __init__(self, eager: EagerEngine, outputs: Set[str]) -> None:
        self._eager, self._outputs, self.capabilities = eager, outputs, eager.capabilities
        self.compiled = try_compiling(eager.potential, outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledEngine, (self._eager, self._outputs)  # a compiled graph belongs to its process

    def compute(self, system: System, outputs: Set[str]) -> Results:
        batch, compiled = system.batch, self.compiled
        # The graph would count the energy of all atoms, owned or not.
        if not compiled or batch.owned is not None or not outputs <= compiled.example_prediction.keys():
            return self._eager.compute(system, outputs)
        with full_precision():
            found = compiled(system.on_device(self.capabilities.device, padding=self.capabilities.elements[0]))
        atoms, frames = len(batch.numbers), len(batch.sizes)
        return {name: one.cpu().numpy()[: atoms if output_of(name).per_atom else frames] for name, one in found.items()}
