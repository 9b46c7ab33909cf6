"""The forward and backward passes of a step: a rank's frames are cut into pieces, sent to its device and run."""

import logging
import time
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from mlip.config.schema import Config
from mlip.data.cache.frames import Frames
from mlip.data.sampling.plan import BatchPlan
from mlip.graph.batch import Batch, send
from mlip.graph.microbatches import Cutter, Piece
from mlip.graph.padding import padded
from mlip.models.potential import Potential
from mlip.parallel.strategy import Strategy
from mlip.system.memory import on_frames
from mlip.system.torch_state import tf32
from mlip.training.compiling import loss_for
from mlip.training.cuda_graphs import Replays
from mlip.training.loss import BatchLoss
from mlip.training.shapes import Shapes

log = logging.getLogger(__name__)


class Passes:
    def __init__(
        self, config: Config, potential: Potential, strategy: Strategy, frames: Frames, plan: BatchPlan
    ) -> None:
        self.config, self.potential, self.strategy, self.frames, self.plan = config, potential, strategy, frames, plan
        self.world, self.loss = strategy.world, BatchLoss(config.loss, frames, potential.spec.outputs)
        with tf32(config.trainer.tf32, self.world.device):  # torch would compile again under another setting
            self.piece_loss = loss_for(potential, self.loss, frames.masks_fixed)
        self.cutter = Cutter(frames.sizes, frames.most_neighbors, config.data.max_atoms, self.world.device.type)
        self.shapes: Shapes | None = None
        self.replays: Replays | None = None
        self.data_seconds = 0.0
        self._loaded: tuple[list[Piece], list[Batch]] = [], []
        if potential.compiled and potential.compiled.in_rows:
            self.use_shapes()
        if potential.compiled and self.world.device.type == "cuda":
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
        self.replays = Replays()
        self.strategy.keep_gradients()

    def run(self, indices: np.ndarray) -> tuple[list[int], Tensor]:
        """Differentiate the global batch's loss, up to `Strategy.reduce`. Returns this rank's frames and losses."""
        weights = send(self.loss.weights(self.frames.select(indices)), self.world.device)
        pieces, losses = self.pieces(indices), []
        fewer = f"lower data.max_atoms={self.config.data.max_atoms}"
        for piece, batch in zip(pieces, self.load(pieces), strict=True):
            with self._on_frames(piece, fewer), tf32(self.config.trainer.tf32, self.world.device):
                losses.append(self.run_piece(batch, weights)[: len(piece)])
        return [frame for piece in pieces for frame in piece], torch.cat(losses)

    def run_piece(self, batch: Batch, weights: Tensor) -> Tensor:
        def of_tensors(tensors: dict[str, Tensor]) -> Tensor:
            return self._pass(batch.with_tensors(tensors), tensors["loss weights"])

        if self.replays:
            return self.replays.run(of_tensors, batch.tensors() | {"loss weights": weights})
        return self._pass(batch, weights)

    def _pass(self, batch: Batch, weights: Tensor) -> Tensor:
        losses = self.piece_loss(self.strategy.predict(batch), batch, weights)
        self.strategy.accumulate(losses.sum())
        return losses.detach()

    def pieces(self, indices: np.ndarray) -> list[Piece]:
        """This rank's, of a global batch."""
        if self.config.parallel.is_fsdp:
            return self.cutter.deal(indices, self.world.size)[self.world.rank]
        # A rank with no frame still needs one pass, for its gradients of zero.
        return self.cutter.cut(self.cutter.share_out(indices, self.world.size)[self.world.rank]) or [[]]

    def read_ahead(self, pieces: list[Piece]) -> None:
        start = time.perf_counter()
        self.frames.read_ahead([frame for piece in pieces for frame in piece])
        self.data_seconds += time.perf_counter() - start

    def load(self, pieces: list[Piece]) -> list[Batch]:
        """Onto the device, without waiting for it. The last ones are kept."""
        if self._loaded[0] != pieces:
            start, indices = time.perf_counter(), [frame for piece in pieces for frame in piece]
            with self._on_frames(indices, f"lower data.batch_size={self.plan.batch_size}"):
                self._loaded = pieces, [self._batch(piece).to(self.world.device) for piece in pieces]
            self.data_seconds += time.perf_counter() - start
        return self._loaded[1]

    def _batch(self, piece: Piece) -> Batch:
        batch, element = self.frames.batch(piece, self.potential.spec.extras), self.potential.spec.elements[0]
        if self.shapes:
            return padded(batch, element, self.shapes.holding(batch))
        return padded(batch, element) if self.potential.compiled else batch

    def _on_frames(self, indices: list[int], fewer: str) -> AbstractContextManager[None]:
        model = self.config.model
        smaller = f"lower model.width={model.width} or model.cutoff={model.cutoff:g}, or find more memory"
        return on_frames(indices, self.frames.sizes, self.frames.origin, fewer, smaller)
