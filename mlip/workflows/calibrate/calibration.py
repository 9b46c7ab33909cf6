"""Give a trained model its uncertainty: run it on a sample of its frames, and fit to what it does there."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence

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
from mlip.models.uncertainty import features_of
from mlip.models.uncertainty_fit import Errors, fit_uncertainty
from mlip.parallel.world import World
from mlip.scoring.scores import gather_microbatches

log = logging.getLogger(__name__)

TRAINING_ATOMS, HELD_OUT_ATOMS = 200_000, 50_000  # about so many are looked at, however large the sets are
CANDIDATES = 200_000  # frames, from which those are chosen
FEW_FRAMES = 5  # fewer held-out frames than this may all be easy ones


def calibrated(model: ModelFile, datasets: Sequence[Dataset], world: World, precision: str) -> ModelFile:
    """Return the model with an uncertainty, the same on all ranks. The run's own dataset comes first.

    The test frames are not touched.
    """
    dataset = datasets[0]
    runner = _Runner(model, world, precision, dataset.config.max_atoms)
    training = sample(mixed([one.train for one in datasets]), TRAINING_ATOMS)
    if not runner.has_descriptors(training):
        log.warning("model=%s gives no descriptors, so the model gets no uncertainty", model.spec.arguments.name)
        return model
    features, species = runner.features(training)
    valid = mixed([one.valid for one in datasets])
    held_out = sample(valid, HELD_OUT_ATOMS) if _can_calibrate(valid, training) else None
    errors = runner.errors(held_out or sample(training, HELD_OUT_ATOMS))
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
    frames = frames.select(np.random.default_rng(0).permutation(len(frames)))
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


class _Runner:
    """Runs the model on all ranks, and puts the micro-batches back in order, so that no digit depends on the layout."""

    def __init__(self, model: ModelFile, world: World, precision: str, max_atoms: int) -> None:
        self.potential, self.world, self.max_atoms = model.potential(precision, world.device), world, max_atoms

    def has_descriptors(self, frames: Frames) -> bool:
        """Return whether the model gives descriptors, which a plugin may leave out."""
        batch = frames.batch([int(frames.sizes.argmin())], self.potential.spec.extras)
        descriptors = self.potential(batch.to(self.world.device), {"descriptors"}).get("descriptors")
        return descriptors is not None and descriptors.ndim == 2 and descriptors.shape[1] > 0

    def features(self, frames: Frames) -> list[np.ndarray]:
        """Return each atom's features, and its species."""

        def of_microbatch(batch: Batch) -> Sequence[Tensor]:
            descriptors = self.potential(batch, {"descriptors"})["descriptors"]
            return features_of(descriptors), self.potential.species_of_number[batch.numbers]

        return self._joined(frames, of_microbatch)

    def errors(self, frames: Frames) -> Errors:
        def of_microbatch(batch: Batch) -> Sequence[Tensor]:
            found = self.potential(batch, {"energy", "forces", "descriptors"})
            force = (found["forces"] - batch.values["forces"]).norm(dim=1).where(batch.scored(FORCES), torch.nan)
            energy = (found["energy"] - batch.values["energy"]).abs().where(batch.scored(ENERGY), torch.nan)
            species = self.potential.species_of_number[batch.numbers]
            heads = torch.zeros_like(batch.sizes) if batch.head is None else batch.head
            return features_of(found["descriptors"]), found["forces"], species, force, energy, heads, batch.sizes

        return Errors(*self._joined(frames, of_microbatch))

    def _joined(self, frames: Frames, work: Callable[[Batch], Sequence[Tensor]]) -> list[np.ndarray]:
        def of_microbatch(_: list[int], batch: Batch) -> list[np.ndarray]:
            return [one.cpu().numpy().copy() for one in work(batch.to(self.world.device))]  # a view would keep its base

        found = gather_microbatches(of_microbatch, frames, self.world, self.max_atoms, self.potential.spec.extras)
        return [np.concatenate(parts) for parts in zip(*found, strict=True)]
