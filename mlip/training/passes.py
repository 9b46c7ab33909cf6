"""Run the passes of a step: cut a rank's frames into micro-batches, send them to its device, and differentiate."""

import logging
import time
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from mlip.config.schema import Config
from mlip.data.frame_source import FrameSource, Sampler
from mlip.graph.batch import Batch, send
from mlip.graph.microbatches import Cutter, Microbatch
from mlip.graph.padding import padded
from mlip.models.compile.compiled import CompiledPotential
from mlip.parallel.strategy import Strategy
from mlip.system.memory import on_frames
from mlip.system.torch_state import tf32
from mlip.training.compiling import loss_for
from mlip.training.cuda_graphs import CudaGraphs, Shapes
from mlip.training.loss import BatchLoss

log = logging.getLogger(__name__)


class Passes:
    def __init__(
        self, config: Config, strategy: Strategy, frames: FrameSource, plan: Sampler, compiled: CompiledPotential | None
    ) -> None:
        self.config, self.strategy, self.frames, self.plan = config, strategy, frames, plan
        self.spec, self.is_compiled = strategy.potential.spec, compiled is not None
        self.world, self.loss = strategy.world, BatchLoss(config.loss, frames, self.spec.outputs)
        with tf32(config.trainer.tf32, self.world.device):  # torch would compile again under another setting
            self.microbatch_loss = loss_for(compiled, self.loss, frames.masks_fixed)
        self.cutter = Cutter(frames.sizes, frames.most_neighbors, config.data.max_atoms, self.world.device.type)
        self.shapes: Shapes | None = None
        self.graphs: CudaGraphs | None = None
        self.data_seconds = 0.0
        self._loaded: tuple[list[Microbatch], list[Batch]] = [], []
        if compiled and compiled.in_rows:
            self.use_shapes()
        if compiled and self.world.device.type == "cuda":
            if config.parallel.is_fsdp:
                log.info("No CUDA graphs under FSDP, which moves the weights in every pass")
            elif config.model.electrostatics:
                log.info("No CUDA graphs with electrostatics, whose meshes depend on each frame's cell")
            elif not self.shapes:
                log.info("No CUDA graphs for model=%s, which needs each atom's edges in one row", config.model.name)
            else:
                self.use_graphs()

    def use_shapes(self) -> None:
        self.shapes = Shapes.of(self.frames, self.plan.batch_size, self.world.size)
        self.cutter = self.shapes.cutter(self.frames, self.config.data.max_atoms)

    def use_graphs(self) -> None:
        self.graphs = CudaGraphs()
        self.strategy.keep_gradients()

    def run(self, indices: np.ndarray) -> tuple[list[int], Tensor]:
        """Differentiate the global batch's loss, up to `Strategy.reduce`. Return this rank's frames and losses."""
        weights = send(self.loss.weights(self.frames.select(indices)), self.world.device)
        microbatches, losses = self.microbatches(indices), []
        fewer = f"lower data.max_atoms={self.config.data.max_atoms}"
        for microbatch, batch in zip(microbatches, self.load(microbatches), strict=True):
            with self._on_frames(microbatch, fewer), tf32(self.config.trainer.tf32, self.world.device):
                losses.append(self.run_microbatch(batch, weights)[: len(microbatch)])
        return [frame for microbatch in microbatches for frame in microbatch], torch.cat(losses)

    def run_microbatch(self, batch: Batch, weights: Tensor) -> Tensor:
        def of_tensors(tensors: dict[str, Tensor]) -> Tensor:
            return self._pass(batch.with_tensors(tensors), tensors["loss weights"])

        if self.graphs:
            return self.graphs.run(of_tensors, batch.tensors() | {"loss weights": weights})
        return self._pass(batch, weights)

    def _pass(self, batch: Batch, weights: Tensor) -> Tensor:
        losses = self.microbatch_loss(self.strategy.predict(batch), batch, weights)
        self.strategy.accumulate(losses.sum())
        return losses.detach()

    def microbatches(self, indices: np.ndarray) -> list[Microbatch]:
        """Return this rank's micro-batches of a global batch."""
        if self.config.parallel.is_fsdp:
            return self.cutter.deal(indices, self.world.size)[self.world.rank]
        # A rank with no frame still needs one pass, for its gradients of zero.
        return self.cutter.cut(self.cutter.share_out(indices, self.world.size)[self.world.rank]) or [[]]

    def read_ahead(self, microbatches: list[Microbatch]) -> None:
        start = time.perf_counter()
        self.frames.read_ahead([frame for microbatch in microbatches for frame in microbatch])
        self.data_seconds += time.perf_counter() - start

    def load(self, microbatches: list[Microbatch]) -> list[Batch]:
        """Send the micro-batches to the device, without waiting for it. The last ones are kept."""
        if self._loaded[0] != microbatches:
            start, indices = time.perf_counter(), [frame for microbatch in microbatches for frame in microbatch]
            with self._on_frames(indices, f"lower data.batch_size={self.plan.batch_size}"):
                self._loaded = microbatches, [self._batch(one).to(self.world.device) for one in microbatches]
            self.data_seconds += time.perf_counter() - start
        return self._loaded[1]

    def _batch(self, microbatch: Microbatch) -> Batch:
        batch, element = self.frames.batch(microbatch, self.spec.extras), self.spec.elements[0]
        if self.shapes:
            return padded(batch, element, self.shapes.holding(batch))
        return padded(batch, element) if self.is_compiled else batch

    def _on_frames(self, indices: list[int], fewer: str) -> AbstractContextManager[None]:
        model = self.config.model
        smaller = f"lower model.width={model.width} or model.cutoff={model.cutoff:g}, or find more memory"
        return on_frames(indices, self.frames.sizes, self.frames.origin, fewer, smaller)
