"""Measure the atoms trained on in a second at several batch sizes, and advise one to start from."""

import dataclasses
import time
from dataclasses import dataclass

import torch

from mlip.core.text import Table
from mlip.workflows.doctor.report import CheckResult
from mlip.workflows.doctor.sample import TrialFrames
from mlip.workflows.doctor.steps import FACTOR, Trial

SECONDS = 12  # no batch size is begun that is expected to end later
TIMED_STEPS = 5  # by default, one in five refreshes the preconditioner
FAST_ENOUGH = 0.7  # of the best rate. A smaller batch learns more from each atom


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
    return CheckResult("ok", str(table), facts), _advice(chosen, sample) + (
        " A larger batch may be faster." if is_open else ""
    )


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
