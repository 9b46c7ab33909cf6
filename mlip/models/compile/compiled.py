"""Compile a potential, from positions to forces and stress, into graphs that hold for all sizes of a batch."""

import copy
import logging
import time
from collections.abc import Sequence, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlip.core.errors import first_line
from mlip.core.outputs import USUAL
from mlip.core.quantities import ALWAYS_BATCHED, QUANTITIES
from mlip.graph.batch import Batch
from mlip.graph.padding import Shape, padded
from mlip.models.potential import Potential, Prediction

BACKEND: Any = "inductor"
TOLERANCES = {"float64": 1e-9, "float32": 5e-4, "bf16": 0.2}  # of a compiled result against the eager one, relative
# Of the example. These numbers occur nowhere in a model, or tracing would confuse them.
FRAMES, ATOMS, SLOTS, PAIRS = 59, 61, 23, 673
IN_ROWS = Shape(FRAMES, ATOMS, 127, 22)
SIZES = FRAMES, ATOMS, SLOTS, PAIRS, IN_ROWS.rows, IN_ROWS.slots, IN_ROWS.rows * IN_ROWS.slots // 2
log = logging.getLogger(__name__)


class CompiledPotential(nn.Module):
    """Wraps a potential, shares its weights, and computes its `outputs` for padded batches.

    `units` are the modules that FSDP is going to gather one by one, so make this before FSDP wraps them. Batches
    `in_rows` are padded to a `Shape`. A filter is computed once a pair here, which spoils each atom's own virial.
    """

    def __init__(
        self, potential: Potential, outputs: Set[str] = USUAL, units: Sequence[nn.Module] = (), in_rows: bool = False
    ) -> None:
        from mlip.models.compile.stages import Stages  # these are slow to import, and use torch's private hooks
        from mlip.models.compile.tracing import trace

        super().__init__()
        self.potential, self.in_rows = potential, in_rows
        self.backend = BACKEND
        self.example = batch = _example(potential, in_rows)
        twin = copy.deepcopy(potential).train()
        twin.reference_energies.zero_()  # they would hide a fault in the energies
        prediction = twin(batch, outputs)
        self.example_prediction = {name: values.detach() for name, values in prediction.items()}
        expected = _results(prediction, twin)
        twin.prepare_for_tracing()
        own = dict(twin.named_parameters()) | dict(twin.named_buffers())

        def predict(tensors: dict[str, Tensor]) -> Prediction:
            # By way of a flat view, so that the graph itself lays each gradient out as its parameter is.
            state = {name: tensors[name].flatten().view(tensor.shape) for name, tensor in own.items()}
            return torch.func.functional_call(twin, state, (batch.with_tensors(tensors), outputs))

        self._stages = Stages(trace(predict, batch.tensors(), SIZES, own), potential, units, BACKEND)
        self._stages.install(twin)
        self.check(_results(self._stages(twin, batch.tensors()), twin), expected)
        self._stages.install(potential)

    def forward(self, batch: Batch) -> Prediction:
        return self._stages(self.potential, batch.tensors())

    def check(self, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        """Refuse results that differ from eager ones: Inductor 2.13 has been seen to read a sum before adding to it."""
        floor = 0.01 * expected[0].norm()  # for a gradient that is all rounding
        tf32 = expected[0].is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        tolerance = TOLERANCES["bf16" if tf32 else self.potential.precision]
        for ours, theirs in zip(found, expected, strict=True):
            if not (ours - theirs).norm() <= tolerance * (theirs.norm() + floor):
                raise RuntimeError("the compiled graph does not give the model's energies and gradients")


def _example(potential: Potential, in_rows: bool) -> Batch:
    """Return a padded batch on the potential's device, with random values of every quantity and no real geometry."""
    rng, spec = np.random.default_rng(0), potential.spec
    pairs = [(atom, (atom + step) % ATOMS) for atom in range(ATOMS) for step in range(1, 12)] + [(0, 30), (1, 31)]
    directions = rng.normal(size=(PAIRS, 3))
    lengths = rng.uniform(0.45, 1.05, (PAIRS, 1))
    lengths[::100] = 0.12  # for the repulsion
    rows = {name: ATOMS if quantity.per_atom else FRAMES for name, quantity in QUANTITIES.items()}
    rows = {name: count for name, count in rows.items() if name in (*ALWAYS_BATCHED, *spec.extras)}
    batch = Batch.from_arrays(
        numbers=np.resize(np.array(spec.elements, np.int64), ATOMS),
        positions=rng.normal(0, 0.01 * spec.cutoff, (ATOMS, 3)),
        sizes=np.bincount(np.arange(ATOMS) % FRAMES),
        cell=np.tile(np.eye(3) * spec.cutoff / 100, (FRAMES, 1, 1)),
        pbc=np.zeros((FRAMES, 3), bool),
        volume=np.full(FRAMES, 10.0),
        weight=rng.random(FRAMES),
        edge_index=np.array(pairs).T,
        shifts=np.rint(100 * lengths * directions / np.linalg.norm(directions, axis=1, keepdims=True)).astype(np.int64),
        values={name: rng.normal(size=(count, *QUANTITIES[name].shape)) for name, count in rows.items()},
        has={name: rng.random(FRAMES) < 0.8 for name in rows},
        head=np.arange(FRAMES) % spec.conditions.head_count if spec.extras else None,
    )
    batch.frame_of_atom.fill_(1)  # or the pairs would join frames
    return padded(batch, spec.elements[0], IN_ROWS if in_rows else None).to(potential.reference_energies.device)


def _results(prediction: Prediction, potential: Potential) -> list[Tensor]:
    """Return the outputs, and the gradient of a loss on them all for each trainable parameter."""
    loss = prediction["forces"].norm() + sum(values.mean() for values in prediction.values())
    trainable = [parameter for parameter in potential.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, trainable) if trainable else ()
    return [tensor.detach().double() for tensor in (*(prediction[name] for name in sorted(prediction)), *gradients)]


def try_compiling(
    potential: Potential, outputs: Set[str] = USUAL, units: Sequence[nn.Module] = (), in_rows: bool = False
) -> CompiledPotential | None:
    """Return a `CompiledPotential` with these arguments, or warn and return None."""
    start = time.monotonic()
    try:
        compiled = CompiledPotential(potential, outputs, units, in_rows)
    except Exception as error:  # no compiler, or any of the many ways in which compilation fails: eager still works
        log.warning("not compiling, because it failed: %s", first_line(error))
        return None
    log.info("Compiled in %.0f s", time.monotonic() - start)
    return compiled
