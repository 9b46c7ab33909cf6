"""Give a trained model its uncertainty: run it on a sample of its frames, and fit to what it does there."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mlip.core.quantities import ENERGY, FORCES
from mlip.core.text import counted
from mlip.data.dataset import Dataset
from mlip.data.frames import Frames
from mlip.data.mixture import mixed
from mlip.data.sampling.draw import subset
from mlip.graph.batch import Batch
from mlip.models.file.model_file import ModelFile
from mlip.models.potential import Potential
from mlip.models.uncertainty import features_of
from mlip.models.uncertainty_fit import Errors, fit_uncertainty
from mlip.parallel.world import World
from mlip.scoring.scores import PotentialRunner

log = logging.getLogger(__name__)

TRAINING_ATOMS, HELD_OUT_ATOMS = 200_000, 50_000  # about so many are looked at, however large the sets are
CANDIDATES = 200_000  # frames, from which those are chosen
FEW_FRAMES = 5  # fewer held-out frames than this may all be easy ones


def calibrated(model: ModelFile, datasets: Sequence[Dataset], world: World, precision: str) -> ModelFile:
    """Return the model with an uncertainty, the same on all ranks. The run's own dataset comes first.

    The test frames are not touched.
    """
    dataset, potential = datasets[0], model.potential(precision, world.device)
    runner = PotentialRunner(potential, world, dataset.config.max_atoms)
    training = sample(mixed([one.train for one in datasets]), TRAINING_ATOMS)
    smallest = training.batch([int(training.sizes.argmin())], model.spec.extras).to(world.device)
    descriptors = potential(smallest, {"descriptors"}).get("descriptors")
    if descriptors is None or descriptors.ndim != 2 or not descriptors.shape[1]:  # a plugin may leave them out
        log.warning("model=%s gives no descriptors, so the model gets no uncertainty", model.spec.arguments.name)
        return model
    features, species = runner.joined(training, partial(_features, potential))
    valid = mixed([one.valid for one in datasets])
    held_out = sample(valid, HELD_OUT_ATOMS) if _can_calibrate(valid, training) else None
    errors = Errors(*runner.joined(held_out or sample(training, HELD_OUT_ATOMS), partial(_errors, potential)))
    if len(held_out or ()) < FEW_FRAMES:
        # A model can learn a few frames by heart, so its error is taken to be at least that of a mean of their forces.
        errors = errors.at_least((dataset.statistics.forces_rms or 0) / math.sqrt(len(species)))
    if not (uncertainty := world.on_main(lambda: fit_uncertainty(model.spec, features, species, errors))):
        log.warning("the model's results are not finite on its own frames, so it gets no uncertainty")
        return model
    log.info("Uncertainty: %s", _described(errors, held_out is not None))
    return dataclasses.replace(model, uncertainty=uncertainty)


def _described(errors: Errors, is_held_out: bool) -> str:
    frames = len(errors.sizes)
    doubts = {
        "none was held out": not is_held_out,
        "that is very few": is_held_out and frames < FEW_FRAMES,
        "no frame has forces": not np.isfinite(errors.force).any(),
    }
    text = f"calibrated on {counted(frames, 'validation frame' if is_held_out else 'training frame')}"
    causes = " and ".join(cause for cause, holds in doubts.items() if holds)
    return f"{text}; its size is only a guess, since {causes}" if causes else text


def _can_calibrate(valid: Frames, training: Frames) -> bool:
    """Return whether the held-out frames will do. Forces matter most, so they must have them if training does."""
    label = FORCES if training.labelled(FORCES.name).any() else ENERGY
    return bool(len(valid) and (valid.labelled(label.name) * valid.weights).any())


def sample(frames: Frames, most_atoms: int) -> Frames:
    """Return frames with a weight, of about `most_atoms` in all. Each element and head gets a like share, if it can."""
    frames = subset(frames, CANDIDATES, 0)
    if frames.sizes.sum() <= most_atoms:
        return frames
    frames = frames.shuffled()
    by_element, heads = frames.composition().tocsc(), frames.column("head")
    groups = np.split(by_element.indices, by_element.indptr[1:-1])
    groups += [np.flatnonzero(heads == head) for head in np.unique(heads)]
    # A frame's turn is the number of atoms that come before it in the scarcest of its groups.
    turns = np.full(len(frames), np.inf)
    for members in groups:
        sizes = frames.sizes[members]
        turns[members] = np.minimum(turns[members], np.cumsum(sizes) - sizes)
    order = np.argsort(turns, kind="stable")
    is_taken = (np.cumsum(frames.sizes[order]) <= most_atoms) | (turns[order] == 0)
    return frames.select(np.sort(order[is_taken]))


def _features(potential: Potential, batch: Batch) -> Sequence[Tensor]:
    return features_of(potential(batch, {"descriptors"})["descriptors"]), potential.species_of_number[batch.numbers]


def _errors(potential: Potential, batch: Batch) -> Sequence[Tensor]:
    """Return the fields of `Errors`."""
    found = potential(batch, {"energy", "forces", "descriptors"})
    force = (found["forces"] - batch.values["forces"]).norm(dim=1).where(batch.scored(FORCES), torch.nan)
    energy = (found["energy"] - batch.values["energy"]).abs().where(batch.scored(ENERGY), torch.nan)
    species = potential.species_of_number[batch.numbers]
    heads = torch.zeros_like(batch.sizes) if batch.head is None else batch.head
    return features_of(found["descriptors"]), found["forces"], species, force, energy, heads, batch.sizes
