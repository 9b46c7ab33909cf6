"""Fit a trained model's uncertainty: where its training atoms lie, and how its errors grow away from them."""

import dataclasses

import numpy as np

from mlip.data.batch import Batch
from mlip.data.cache.frames import Frames
from mlip.data.cache.mixture import Mixture
from mlip.data.dataset import Dataset
from mlip.data.sampling.subsets import subset
from mlip.evaluation.scores import map_pieces
from mlip.models.file import ModelFile
from mlip.models.uncertainty import Uncertainty, features_of
from mlip.parallel.world import World
from mlip.quantities import FORCES


def calibrated(model: ModelFile, dataset: Dataset, world: World, precision: str) -> ModelFile:
    potential = model.potential(precision, world.device)
    potential.gives_descriptors = True
    spec = model.spec

    def of_piece(indices: list[int], batch: Batch) -> tuple[int, list[np.ndarray]]:
        found = potential(batch)
        errors = (found["forces"] - batch.values["forces"]).norm(dim=1)
        species = potential.species_of_number[batch.numbers]
        columns = features_of(found["descriptors"]), species, errors, batch.scored(FORCES)
        return indices[0], [column.cpu().numpy() for column in columns]

    def observed(frames: Frames) -> list[np.ndarray]:
        mine = list(map_pieces(of_piece, subset(frames, 2000, 0), world, dataset.config.max_atoms, spec.extras))
        pieces = sorted((piece for of_rank in world.gather(mine) for piece in of_rank), key=lambda piece: piece[0])
        return [np.concatenate(column) for column in zip(*(columns for _, columns in pieces), strict=True)]

    valid = Mixture([dataset.valid, dataset.replay.valid]) if dataset.replay else dataset.valid
    features, species, _, _ = trained = observed(dataset.mixed)
    features, size, kinds = features.astype(float), features.shape[1], range(len(spec.elements))
    centers = np.array([features[species == one].mean(0) if one in species else features.mean(0) for one in kinds])
    offsets = features - centers[species]
    pooled = offsets.T @ offsets / len(offsets)
    pooled += (1e-4 * np.trace(pooled) / size + 1e-12) * np.eye(size)
    own = [offsets[species == one] for one in kinds]
    covariances = np.array([(rows.T @ rows + size * pooled) / (len(rows) + size) for rows in own])
    whitening = np.linalg.inv(np.linalg.cholesky(size * covariances)).swapaxes(1, 2)
    heads = spec.conditions.head_count
    scales, powers = np.ones((heads, len(kinds))), np.array([1.0, 0.0])
    unscaled = Uncertainty(centers, whitening, scales, powers, np.ones(1), np.full(heads, 0.03))
    features, species, errors, scored = observed(valid) if (valid.weights > 0).any() else trained
    ratios = (errors / unscaled.distances(features, species))[scored]
    scale = ratios.mean() if len(ratios) else spec.energy_scale
    return dataclasses.replace(model, uncertainty=dataclasses.replace(unscaled, scales=scale * scales))
