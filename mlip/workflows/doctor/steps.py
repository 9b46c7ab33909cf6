"""Take a few real training steps: in the job's layout against one process, and for speed at several batch sizes."""

import dataclasses
import gc
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlip.config.schema import Config, DataConfig, ParallelConfig
from mlip.core.text import Table, counted
from mlip.data.sampling.plan import BatchPlan, default_batch_size
from mlip.models.spec import ModelSpec
from mlip.parallel.world import World
from mlip.preparation.prepare import prepare
from mlip.system.memory import OutOfMemory
from mlip.training.start import new_model, trainable_potential
from mlip.training.trainer import Trainer
from mlip.workflows.doctor.report import CheckResult
from mlip.workflows.doctor.sample import TrialFrames
from mlip.workflows.finetune.adaptation import adapted_model
from mlip.workflows.train.settings import Settings

COMPARED_STEPS = 3
FACTOR = 0.1  # of the optimizer's rate, as in a warm-up
# Of the losses and of the weights' change, relative. A matrix optimizer magnifies rounding: on a CPU, the change has
# differed by 0.02 in float32 and 0.15 in bf16 in sound layouts, and by over 0.5 where gradients were not added up.
TOLERANCES = {"float64": (1e-6, 1e-3), "float32": (1e-3, 0.3), "bf16": (0.02, 0.45)}
SECONDS = 12  # no batch size is begun that is expected to end later
TIMED_STEPS = 5  # by default, one in five refreshes the preconditioner
FAST_ENOUGH = 0.7  # of the best rate. A smaller batch learns more from each atom


class Trial:
    """A trial makes trainers that all start from the same model. All ranks must do the same with it."""

    def __init__(self, settings: Settings, sample: TrialFrames, world: World) -> None:
        config, source = settings.config, settings.source
        self.config = dataclasses.replace(config, trainer=dataclasses.replace(config.trainer, compile="false"))
        self.world = world
        whole = DataConfig(valid_fraction=0, test_fraction=0)
        spec = source.spec if source else ModelSpec.new(config.model, elements=())
        dataset = prepare(whole, spec.reach.cutoff, {"train": sample.structures}, known=spec.conditions)
        self.frames = dataset.train
        self.model = adapted_model(source, config, [dataset], world)[0] if source else new_model(config, dataset)
        self.has_new_elements = source is not None and source.spec.elements != self.model.spec.elements
        self.least_batch = max(default_batch_size(self.frames.sizes), world.size)  # leaves no rank idle

    def trainer(self, batch_size: int, steps: int, is_alone: bool = False) -> Trainer:
        """Return a new trainer on the sample, which is repeated so that each of the `steps` has a full batch."""
        gc.collect()  # the last trainer, whose cycles hold its device's memory
        config, world = self.config, self.world
        if is_alone:
            alone = ParallelConfig(mixed_precision=config.parallel.mixed_precision)
            config, world = dataclasses.replace(config, parallel=alone), World(device=world.device)
        repeats = -(-batch_size * steps // len(self.frames))
        frames = self.frames.select(np.tile(np.arange(len(self.frames)), repeats))
        potential = trainable_potential(self.model, config, self.has_new_elements).to(world.device)
        return Trainer(config, potential, frames, BatchPlan(len(frames), batch_size, config.seed), world)


def check_steps(trial: Trial) -> CheckResult:
    """Return this rank's result. Each takes the steps of one process too, so none waits and each device is tried."""
    config, ranks = trial.config, trial.world.size
    losses, change = _outcome(trial, is_alone=False)
    steps = f"{COMPARED_STEPS} uncompiled steps of {layout(config, ranks)}"
    facts: dict[str, Any] = {"losses": losses}
    if ranks == 1 and not config.parallel.is_fsdp:
        return CheckResult("ok", f"{steps} gave finite losses and weights", facts)
    try:
        losses_alone, change_alone = _outcome(trial, is_alone=True)
    except OutOfMemory:
        return CheckResult("ok", f"{steps} ran; the model is too large to compare with one process", facts)
    of_losses = float(np.max(np.abs(np.subtract(losses, losses_alone))) / (max(losses_alone) or 1))
    of_weights = float((change - change_alone).norm() / change_alone.norm().clamp(min=1e-30))
    facts |= {"losses_alone": losses_alone, "loss_error": of_losses, "update_error": of_weights}
    errors = f"the losses by {of_losses:.0e} and in the updates by {of_weights:.0e}"
    for_losses, for_weights = TOLERANCES["bf16" if config.trainer.tf32 else config.precision]
    if of_losses <= for_losses and of_weights <= for_weights:
        return CheckResult("ok", f"{steps} match one process\nthey differ in {errors}", facts)
    hint = "try another layout (parallel=ddp, fsdp1 or fsdp2), and report this with the output of --json"
    return CheckResult("failed", f"{steps} differ from one process, in {errors}; {hint}", facts)


def layout(config: Config, ranks: int) -> str:
    if ranks == 1 and not config.parallel.is_fsdp:
        return "one process"
    return f"{config.parallel.name.replace('auto', 'ddp')} on {counted(ranks, 'rank')}"


def _outcome(trial: Trial, is_alone: bool) -> tuple[list[float], Tensor]:
    """Return the losses of the compared steps, and the change of all weights, flat."""
    trainer = trial.trainer(trial.least_batch, COMPARED_STEPS, is_alone)
    losses = [float(trainer.step(done, FACTOR).loss) for done in range(COMPARED_STEPS)]
    after, before = trainer.model({}).tensors, trial.model.tensors
    changes = [(after[name].cpu().double() - before[name].cpu().double()).flatten() for name in sorted(before)]
    return losses, torch.cat(changes)


@dataclass(frozen=True)
class Rate:
    batch_size: int
    atoms_per_step: float
    atoms_per_second: float


def check_speed(trial: Trial, sample: TrialFrames) -> tuple[CheckResult, str]:
    """Return the table of rates, and the advice that the report ends on."""
    sizes, rates, start = _batch_sizes(trial, sample), list[Rate](), time.monotonic()
    for size, following in zip(sizes, [*sizes[1:], 0], strict=True):
        begun = time.monotonic()
        rates.append(_rate(trial, size))
        now = time.monotonic()
        if max(trial.world.gather(now - start + (now - begun) * following / size)) > SECONDS:
            break
    best = max(rate.atoms_per_second for rate in rates)
    chosen = next(rate for rate in rates if rate.atoms_per_second >= FAST_ENOUGH * best)
    rows = [[f"{number:,.0f}" for number in dataclasses.astuple(rate)] for rate in rates]
    title = "uncompiled, over all ranks" + ("; there was no time for larger batches" if sizes[len(rates) :] else "")
    table = Table(title, [("data.batch_size", ""), ("atoms a step", ""), ("atoms a second", "")], rows, text_columns=0)
    facts = dataclasses.asdict(chosen) | {"compiled": False, "rates": [dataclasses.asdict(rate) for rate in rates]}
    is_open = chosen is rates[-1] and len(rates) < len(sizes)
    advice = _advice(chosen, sample) + (" A larger batch may be faster." if is_open else "")
    return CheckResult("ok", str(table), facts), advice


def _batch_sizes(trial: Trial, sample: TrialFrames) -> list[int]:
    """Return sizes that double until each rank has data.max_atoms, beyond which microbatches gain little speed."""
    data, least = trial.config.data, trial.least_batch
    most = trial.world.size * int(data.max_atoms / trial.frames.sizes.mean())
    if sample.is_whole and not sample.is_shipped:
        most = min(most, len(trial.frames))
    sizes = {max(least, min(least << doublings, most)) for doublings in range(12)}
    return sorted(sizes | ({data.batch_size} if data.batch_size and data.batch_size <= most else set()))


def _rate(trial: Trial, batch_size: int) -> Rate:
    trainer, world = trial.trainer(batch_size, 1 + TIMED_STEPS), trial.world

    def clock() -> float:
        world.sum(torch.zeros(1, device=world.device)).item()  # waits for the device, and for all ranks
        return time.perf_counter()

    trainer.step(0, FACTOR)  # the first one allocates the optimizer's state
    start = clock()
    for done in range(1, 1 + TIMED_STEPS):
        trainer.step(done, FACTOR)
    seconds = max(world.gather(clock() - start))
    atoms = batch_size * float(trial.frames.sizes.mean())
    return Rate(batch_size, atoms, atoms * TIMED_STEPS / seconds)


def _advice(rate: Rate, sample: TrialFrames) -> str:
    speed = f"{float(f'{rate.atoms_per_second:.2g}'):,.0f} atoms a second, uncompiled"
    if sample.is_shipped:
        size = f"about {rate.atoms_per_step:,.0f} atoms a step, which is data.batch_size={rate.batch_size}"
        return f"Start from {size} for the shipped frames: {speed}."
    return f"Start from data.batch_size={rate.batch_size}: {speed}."
