"""Choose a fine-tune's settings. A high learning rate makes a model forget, and a low one cannot take it far."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from mlip.config.schema import Config
from mlip.data.dataset import Dataset
from mlip.data.frames import Frames
from mlip.data.statistics import forces_rms
from mlip.inference.engine import Engine
from mlip.parallel.world import World
from mlip.scoring.scores import score_sets

log = logging.getLogger(__name__)

CHOSEN = frozenset({"optimizer.lr", "optimizer.beta1", "loss.energy", "loss.forces"})
SAMPLED_FRAMES = 500
FOREIGN = 0.4  # the relative error from which a model needs the whole rate
FOREIGN_ENERGY = 0.08  # the same, as an energy RMSE in eV/atom
MOST_HALVINGS = 6
STEPS_TO_REGAIN = 300  # a shorter run cannot mend what the whole rate does to the old frames
SWINGS = 30  # the least number of times that the momentum's memory fits into a run
MOST_ENERGY_WEIGHT = 30
BY_MODE = {"full": 1, "lora": 4, "readout": 16}  # fewer weights must each move further


def chosen_settings(
    start: Engine, config: Config, datasets: Sequence[Dataset], world: World, steps: float, keys: Collection[str]
) -> Config:
    """Return the config with values for these of the keys `CHOSEN`. Datasets after the first are replayed."""
    dataset, to_regain = datasets[0], steps if datasets[1:] else math.inf
    optimizer, loss = config.optimizer, config.loss
    if "optimizer.lr" in keys:
        optimizer = replace(optimizer, lr=_rate(start, config, dataset, world, to_regain))
    if "optimizer.beta1" in keys:  # a momentum that lasts for much of a run would swing the energies to and fro
        optimizer = replace(optimizer, beta1=min(optimizer.beta1, round(max(1 - SWINGS / steps, 0.5), 2)))
    if "loss.energy" in keys:  # a few large frames have many forces and few energies
        factor = min(max(round(dataset.statistics.mean_atoms / 2), 1), MOST_ENERGY_WEIGHT)
        loss = replace(loss, **{"energy": loss.energy * factor})
    if "loss.forces" in keys:
        loss = replace(loss, **{"forces": loss.forces / 2})
    log.info("Fine-tuning with loss.energy=%g and optimizer.beta1=%g", loss.energy, optimizer.beta1)
    return replace(config, optimizer=optimizer, loss=loss)


def _rate(start: Engine, config: Config, dataset: Dataset, world: World, steps: float) -> float:
    """Return a rate that falls with the starting model's error, in halvings, so that rounding does not change it.

    The model has so many `steps` to regain its errors on replayed frames. With none to replay, that is infinite.
    """
    frames = dataset.frames.select(np.concatenate([dataset.train.rows, dataset.valid.rows]))
    frames = frames.select(frames.weights > 0).shuffled(SAMPLED_FRAMES)
    metrics = score_sets(start, {"sample": frames}, world, config.data.max_atoms)[0].metrics()
    (model,) = start.capabilities.files
    error, finding = _relative_error(metrics, frames, dataset, learned_forces=model.spec.energy_scale)
    of_energies = metrics.get("energy_per_atom_rmse", 0) / FOREIGN_ENERGY
    halvings = round(-math.log2(np.clip(max(error / FOREIGN, of_energies), 1e-9, 1)))
    if steps < STEPS_TO_REGAIN and halvings:  # where the model is far off, there is more to gain than to lose
        halvings += round(2 * min(halvings, math.log2(STEPS_TO_REGAIN / steps)))
        finding += f", and the run has only {steps:.0f} steps"
    rate = config.optimizer.lr * BY_MODE[config.finetune] / 2 ** min(halvings, MOST_HALVINGS)
    log.info("Chose optimizer.lr=%g for finetune=%s, since %s", rate, config.finetune, finding)
    return rate


def _relative_error(
    metrics: dict[str, float], frames: Frames, dataset: Dataset, learned_forces: float
) -> tuple[float, str]:
    """Return the RMSE over that of a model which knows only reference energies, and the same in words."""
    if scale := forces_rms(frames):
        # Relaxed frames have almost no forces, so beside theirs alone any error would look large.
        error, of_what = metrics["forces_rmse"] / max(scale, learned_forces), "a typical force"
    elif (scale := dataset.statistics.energy_residual_rms) and "energy_per_atom_rmse" in metrics:
        error, of_what = metrics["energy_per_atom_rmse"] / scale, "their energies' spread"
    else:
        return math.inf, "the frames have neither forces nor energies to judge the starting model by"
    return error, f"the starting model's RMSE on the new frames is {error:.0%} of {of_what}"
