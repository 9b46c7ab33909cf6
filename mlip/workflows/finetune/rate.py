"""Choose the learning rate of a fine-tune. A high one makes a model forget, and a low one cannot take it far."""

import logging
import math

import numpy as np

from mlip.config.schema import Config
from mlip.data.dataset import Dataset
from mlip.data.frames import Frames
from mlip.data.statistics import forces_rms
from mlip.inference.engine import Engine
from mlip.parallel.world import World
from mlip.scoring.scores import score_sets

log = logging.getLogger(__name__)

SAMPLED_FRAMES = 500
FOREIGN = 0.4  # the relative error from which a model needs the whole rate
MOST_HALVINGS = 6
BY_MODE = {"full": 1, "lora": 4, "readout": 16}  # fewer weights must each move further


def finetuning_rate(start: Engine, config: Config, dataset: Dataset, world: World) -> float:
    """Return a rate that falls with the starting model's error, in halvings, so that rounding does not change it."""
    frames = dataset.frames.select(np.concatenate([dataset.train.rows, dataset.valid.rows]))
    frames = frames.select(frames.weights > 0).shuffled(SAMPLED_FRAMES)
    metrics = score_sets(start, {"sample": frames}, world, config.data.max_atoms)[0].metrics()
    (model,) = start.capabilities.files
    error, finding = _relative_error(metrics, frames, dataset, learned_forces=model.spec.energy_scale)
    halvings = round(math.log2(FOREIGN / max(error, 1e-9))) if error < FOREIGN else 0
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
