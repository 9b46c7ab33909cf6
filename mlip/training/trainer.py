"""The parts of a run that have state, and the three things done with them: step, validate, save."""

import math
import operator
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlip.config.schema import Config
from mlip.data.batch import Batch
from mlip.data.cache.frames import Frames
from mlip.data.sampling.pieces import Cutter
from mlip.data.sampling.plan import BatchPlan
from mlip.errors import TrainingError
from mlip.evaluation.metrics import METRICS, frame_sums, metrics_of
from mlip.evaluation.scores import map_pieces
from mlip.memory import explained, on_frames
from mlip.models.file import ModelFile
from mlip.models.potential import Potential, Prediction
from mlip.nn.lora import merge_adapters
from mlip.optim.ema import MovingAverage
from mlip.optim.optimizer import Optimizer
from mlip.parallel.shards import Slice
from mlip.parallel.strategy import Strategy
from mlip.parallel.world import World
from mlip.training.loss import BatchLoss


class NonFiniteLoss(TrainingError):
    pass


@dataclass(frozen=True)
class StepResult:
    """The same on all ranks."""

    loss: float
    seconds: float  # on rank 0's clock
    stop_requested: bool


class Trainer:
    def __init__(self, config: Config, potential: Potential, frames: Frames, plan: BatchPlan, world: World) -> None:
        self.config, self.potential, self.frames, self.plan, self.world = config, potential, frames, plan, world
        # What a model file holds beside the shards: persistent buffers, and the further names of tied weights.
        saved = potential.state_dict(keep_vars=True)
        names = {parameter: name for name, parameter in potential.named_parameters()}
        self._buffer_names = [name for name, tensor in saved.items() if tensor not in names]
        self._aliases = {alias: names[tensor] for alias, tensor in saved.items() if names.get(tensor, alias) != alias}
        with explained(self._state_too_large):
            self.strategy = _make_strategy(config, potential.train(), world)
            self.optimizer = Optimizer(config.optimizer, self.strategy, potential.spec.width_ratio)
            self.average = MovingAverage(self.strategy.trainable, config.trainer.ema_decay)
        self.cutter = Cutter(frames.sizes, frames.most_neighbors, config.data.max_atoms, world.device.type)
        self.data_seconds = 0.0
        self._loaded: tuple[list[list[int]], list[Batch]] = [], []

    def step(
        self, done: int, factor: float, status: Callable[[], tuple[float, bool]] = lambda: (0, False)
    ) -> StepResult:
        """The step after `done` steps. `status` gives this rank's clock, and whether it was asked to stop."""
        self.strategy.zero_gradients()
        indices, upcoming = self.plan.batch(done), self._pieces(self.plan.batch(done + 1))
        start = time.perf_counter()
        self.frames.read_ahead([frame for piece in upcoming for frame in piece])
        self.data_seconds += time.perf_counter() - start
        mine, losses = self.backward(indices)
        self._load(upcoming)  # while a GPU is still busy with this step
        seconds, stop = status()
        # One reduction, and one wait for the device, settles all that the ranks must agree on.
        numbers = torch.cat([losses.sum(0, keepdim=True), losses.new_tensor([seconds * self.world.is_main, stop])])
        with explained(self._state_too_large):
            loss, seconds, stops, squared_norm = self.strategy.reduce(numbers).tolist()
        if not math.isfinite(loss + squared_norm):
            culprits = [frame for frame, value in zip(mine, losses, strict=True) if not value.isfinite()]
            self._refuse(done + 1, indices, culprits)
        if (norm := math.sqrt(squared_norm)) > self.config.trainer.clip_norm:
            self.strategy.scale_gradients(self.config.trainer.clip_norm / norm)
        with explained(self._state_too_large):
            self.optimizer.step(done + 1, factor)
        self.average.update(done + 1)
        return StepResult(loss, seconds, stops > 0)

    def backward(self, indices: np.ndarray) -> tuple[list[int], Tensor]:
        """Differentiate the global batch's loss, up to `Strategy.reduce`. Returns this rank's frames and losses."""
        loss, losses = BatchLoss(self.config.loss, self.frames.select(indices)), []

        def piece_loss(prediction: Prediction, batch: Batch) -> Tensor:
            by_frame = loss.by_frame(prediction, batch)
            losses.append(by_frame.detach())
            return by_frame.sum()

        pieces = self._pieces(indices)
        for piece, batch in zip(pieces, self._load(pieces), strict=True):
            with self._on_frames(piece, f"lower data.max_atoms={self.config.data.max_atoms}"):
                self.strategy.accumulate(batch, piece_loss)
        return [frame for piece in pieces for frame in piece], torch.cat(losses)

    def _pieces(self, indices: np.ndarray) -> list[list[int]]:
        """This rank's, of a global batch."""
        return self.cutter.deal(indices, self.world.size)[self.world.rank]

    def _load(self, pieces: list[list[int]]) -> list[Batch]:
        """Onto the device. The last ones are kept."""
        if self._loaded[0] != pieces:
            device, start = self.world.device, time.perf_counter()
            indices = [frame for piece in pieces for frame in piece]
            with self._on_frames(indices, f"lower data.batch_size={self.plan.batch_size}"):
                loaded = [self.frames.batch(piece) for piece in pieces]
                if device.type != "cpu":
                    loaded = [batch.map(lambda x: x.pin_memory().to(device, non_blocking=True)) for batch in loaded]
            self._loaded = pieces, loaded
            self.data_seconds += time.perf_counter() - start
        return self._loaded[1]

    def _on_frames(self, indices: list[int], fewer: str) -> AbstractContextManager[None]:
        model = self.config.model
        smaller = f"lower model.width={model.width} or model.cutoff={model.cutoff:g}, or find more memory"
        return on_frames(indices, self.frames.sizes, self.frames.origin, fewer, smaller)

    def _state_too_large(self) -> str:
        sharding = "use more ranks" if self.config.parallel.is_fsdp else "share it among ranks with parallel=fsdp2"
        return (
            f"on the state of optimizer={self.config.optimizer.name} for a model with {self.potential.spec.size}; "
            f"make the model smaller, or {sharding}"
        )

    def _refuse(self, step: int, indices: np.ndarray, culprits: list[int]) -> None:
        culprits = sorted(frame for of_rank in self.world.gather(culprits) for frame in of_rank) or sorted(indices)
        names = ", ".join(self.frames.origin(frame) for frame in culprits[:10])
        if len(culprits) > 10:
            names += ", ..."
        raise NonFiniteLoss(
            f"the loss or its gradient is not finite at step {step}, on {names}. "
            "Check those frames, or lower optimizer.lr"
        )

    def model(self, provenance: dict[str, Any]) -> ModelFile:
        """The averaged weights, whole and as an ordinary model, on every rank."""
        shards = self.strategy.shards
        with explained(lambda: f"gathering a model with {self.potential.spec.size}; lower them, or use more memory"):
            weights = self.strategy.gather(shards, [self.average.values.get(shard, shard.value) for shard in shards])
            tensors = {name: tensor.to(self.potential.dtype) for name, tensor in merge_adapters(weights).items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):  # no command would open such a file
            raise NonFiniteLoss("the weights are no longer finite. Lower optimizer.lr")
        tensors |= {alias: tensors[name] for alias, name in self._aliases.items()}
        buffers = {name: operator.attrgetter(name)(self.potential) for name in self._buffer_names}
        return ModelFile(self.potential.spec, tensors | buffers, provenance)

    def validate(
        self, model: ModelFile, frames: Frames, give_up: Callable[[], bool] = lambda: False
    ) -> dict[str, float] | None:
        """None if any rank gave up.

        On an unwrapped replica: the wrapped model would hang where ranks have unequal numbers of batches.
        """
        replica = model.potential(self.config.inference_precision, self.world.device)
        loss = BatchLoss(self.config.loss, frames)
        total = torch.zeros(1, dtype=torch.float64, device=self.world.device)
        sums, gave_up = total.new_zeros(len(METRICS), 3), False

        def of_piece(_: list[int], batch: Batch) -> tuple[Tensor, Tensor]:
            prediction = replica(batch)
            return loss.by_frame(prediction, batch).sum(), frame_sums(prediction, batch).sum(0)

        for piece_loss, piece_sums in map_pieces(of_piece, frames, self.world, self.config.data.max_atoms):
            total += piece_loss
            sums += piece_sums
            if gave_up := give_up():
                break
        if self.world.sum(torch.tensor([int(gave_up)])):
            return None
        return {"loss": float(self.world.sum(total))} | metrics_of(self.world.sum(sums))

    def state(self) -> dict[str, Slice]:
        """This rank's part of all tensors that change, or that a resume cannot make again."""
        parts = {
            "weights": {shard.name: Slice(shard.value, shard.start) for shard in self.strategy.shards},
            "optimizer": self.optimizer.state(),
            "average": self.average.state(),
        }
        return {f"{part}/{name}": one for part, slices in parts.items() for name, one in slices.items()}


def _make_strategy(config: Config, potential: Potential, world: World) -> Strategy:
    if not config.parallel.is_fsdp:
        return Strategy(potential, world)
    from mlip.parallel.fsdp import Fsdp1, Fsdp2  # slow to import

    gather_in_bf16 = config.precision == "bf16" and config.parallel.mixed_precision is not False
    return (Fsdp1 if config.parallel.name == "fsdp1" else Fsdp2)(potential, world, config.parallel, gather_in_bf16)
