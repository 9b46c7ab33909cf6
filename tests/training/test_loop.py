"""The training loop needs no run folder, record or report."""

import os
import signal

import pytest

from mlip.config.schema import build_config
from mlip.core.errors import StoppedTogether
from mlip.data.frame_source import WeightedSource
from mlip.data.sampling.plan import BatchPlan
from mlip.optim.schedule import Schedule
from mlip.parallel.world import World
from mlip.preparation.prepare import load_dataset
from mlip.system.signals import handled
from mlip.training.loop import Observer, Validator, fit
from mlip.training.start import new_model, trainable_potential
from mlip.training.trainer import Trainer
from tests.samples import difference

TINY = {"model.width": 8, "model.cutoff": 4.0, "model.layers": 1, "optimizer.name": "adamw"}


class InMemory(Observer):
    """This is the checkpointer and the observer."""

    def __init__(self):
        self.saved, self.best, self.rows = [], {}, []

    def save(self, trainer, progress):
        self.saved.append(progress.step)

    def keep_best(self, model, step):
        self.best[step] = model

    def after_validation(self, row, is_best):
        self.rows.append(row)


@pytest.fixture(scope="module")
def dataset(small_data):
    return load_dataset(build_config({"data.path": str(small_data)}).data, 4.0)


def parts(dataset, **settings):
    """Return a trainer with four steps an epoch, its schedule and a validator."""
    config = build_config(TINY | {f"trainer.{key}": value for key, value in settings.items()})
    potential, plan = trainable_potential(new_model(config, dataset), config), BatchPlan(len(dataset.train), 4, 0)
    schedule = Schedule.from_config(config.trainer, plan.steps_per_epoch)
    return (
        Trainer(config, potential, dataset.train, plan, World()),
        schedule,
        Validator([WeightedSource("", dataset.valid)]),
    )


def test_it_trains_without_writing_anything(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    progress = fit(*parts(dataset, max_steps=14, checkpoint_every=5), memory := InMemory(), observer=memory)
    assert (progress.step, memory.saved) == (14, [5, 10, 14]) and not os.listdir(tmp_path)
    assert [row["step"] for row in memory.rows] == [4, 8, 12, 14]
    assert memory.rows[-1]["valid_loss"] < memory.rows[0]["valid_loss"] and progress.best_step == max(memory.best)


def test_a_signal_saves_and_fitting_carries_on_to_the_same_model(dataset):
    class Interrupting(InMemory):
        def after_step(self, progress, loss):
            self.progress = progress
            if progress.step == 2:
                signal.raise_signal(signal.SIGUSR1)

    fit(*parts(dataset, max_steps=6, best_margin=1), whole := InMemory())
    stopped, memory = parts(dataset, max_steps=6, best_margin=1), Interrupting()
    with handled(is_command=True), pytest.raises(StoppedTogether, match="at step 3"):
        fit(*stopped, memory, observer=memory)
    fit(*stopped, memory, memory.progress)
    assert memory.saved == [3, 6] and difference(memory.best[6].tensors, whole.best[6].tensors) == 0


@pytest.mark.parametrize(
    ("losses", "margin", "kept"),
    [
        ([3.0, 1.0, 2.0, float("nan"), 0.5], 0.01, 8),
        ([3.0, 1.0, 1.008, 1.016, 0.5], 0.01, 12),
        ([3.0, 1.0, 1.008, 1.016, 0.5], 0.0, 8),
    ],
)
def test_it_stops_early_and_keeps_the_last_model_within_the_margin(losses, margin, kept, dataset, monkeypatch):
    remaining = iter(losses)
    monkeypatch.setattr(Trainer, "validate", lambda *_: {"loss": next(remaining)})
    progress = fit(*parts(dataset, max_epochs=50, patience=2, best_margin=margin), memory := InMemory())
    assert (progress.step, memory.saved, max(memory.best)) == (16, [16], kept)


def test_the_last_model_is_kept_if_no_validation_is_finite(dataset, monkeypatch):
    monkeypatch.setattr(Trainer, "validate", lambda *_: {"loss": float("nan")})
    fit(*parts(dataset, max_steps=5), memory := InMemory())
    assert list(memory.best) == [5]


def test_sources_count_by_their_weights_and_not_by_their_sizes(dataset):
    trainer, sources = parts(dataset)[0], [WeightedSource("", dataset.valid, 3), WeightedSource("old", dataset.train)]
    own, old = (trainer.validate(trainer.model({}), source.frames) for source in sources)
    metrics = Validator(sources).validate(trainer, trainer.model({}))
    assert metrics["loss"] == pytest.approx(0.75 * own["loss"] + 0.25 * old["loss"])
    assert (metrics["forces_rmse"], metrics["forces_rmse/old"]) == (own["forces_rmse"], old["forces_rmse"])
