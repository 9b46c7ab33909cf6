"""Fit each element's two energies: that of its lone atom, and what an atom gains by being bound."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from mlip.core.bonding import COHESIVE_ENERGIES
from mlip.data.dataset import Dataset
from mlip.data.frames import Frames
from mlip.data.references import fit_reference_energies
from mlip.data.statistics import References, Statistics
from mlip.graph.microbatches import Cutter
from mlip.models.potential import Potential

FRAMES_OF_AN_ELEMENT = 100  # on which the strength of its atoms is measured
LEAST_BINDING = 0.1  # of the cohesive energy, for an element whose atoms are nearly alone in the frames
RARE = 0.001  # at most this share of the atoms are weaker than the knee
SPREADS = 3  # it lies at least so many standard deviations of the frames below their mean, for formulas not yet seen
LOWEST_KNEE = 0.3  # of that mean
CLEARANCE = 0.8  # of the weakest atoms, where a knee has to move. The frames that follow may be weaker yet
PARTING, OPEN = 0.2, 2.0  # an atom with less than this share of the knee gives its element this `reach`
CALM = 0.05  # this share of the frames, those of the lowest energy, stand for the ground state
MOST_HEAT = 0.15  # of the binding energy: a wider spread of energies is one of structures, and not of temperature


def fit_binding(potential: Potential, dataset: Dataset, max_atoms: int) -> None:
    """Give a new model its binding energies. Its reference energies must be those of the data's statistics."""
    if has_cohesion := potential.spec.arguments.cohesion:
        bind_elements(potential, dataset, potential.spec.elements, max_atoms)
    for head, references in dataset.statistics.references.items():
        frames = dataset.train.of_head(head)
        frames = frames.select(frames.has("energy") & (frames.weights > 0))
        if references.pinned and has_cohesion:  # the other elements take what they can, so that the estimates stand
            _fit_away(potential, head, frames, references, pinned=dict.fromkeys(references.pinned, 0.0))
        if references.pinned:
            _fit_away(potential, head, frames, references, robust=True)
        if has_cohesion and len(frames):
            _allow_for_heat(potential, head, frames, references)


def bind_elements(potential: Potential, dataset: Dataset, new: Collection[int], max_atoms: int) -> None:
    """Fit the term `Cohesion` to the training frames. The lone atoms of `new` elements rise by what it binds them."""
    train, elements = dataset.train, potential.spec.elements
    if new:
        species, strength = _strengths(potential, sample := _sample(train.shuffled(), new), max_atoms)
        frame_of_atom = np.arange(len(sample)).repeat(sample.sizes)
    for element in new:
        index = elements.index(element)
        own, frames = strength[species == index], np.unique(frame_of_atom[species == index], return_inverse=True)[1]
        usual = max(own.mean(), LEAST_BINDING * COHESIVE_ENERGIES[element])
        spread = np.std(np.bincount(frames, own) / np.bincount(frames))
        knee = min(np.quantile(own, RARE), own.mean() - SPREADS * spread)
        potential.knee[index] = max(knee, LOWEST_KNEE * usual)
        for head, references in dataset.statistics.references.items():
            reference_energies, binding_energies = potential.offsets_of(head)
            binding_energies[index] = -usual
            reference_energies[index] += 0 if element in references.pinned else usual
    if len(train := train.select(train.pairs > 0)):
        loosest_first = train.select(np.argsort(train.pairs / train.sizes, kind="stable"))
        species, strength = _strengths(potential, _sample(loosest_first, train.elements), max_atoms)
        is_parting = (strength > 0) & (strength < PARTING * potential.knee.cpu().numpy()[species])
        potential.reach[np.unique(species[is_parting])] = OPEN


def lower_knees(potential: Potential, train: Frames, max_atoms: int) -> None:
    """Move each knee out of the way of frames with weaker atoms than before, since no network can fit its kink."""
    species, strength = _strengths(potential, _sample(train.shuffled(), train.elements), max_atoms)
    for element in train.elements:
        own = strength[species == (index := potential.spec.elements.index(element))]
        if (weakest := np.quantile(own, RARE)) < (old := float(potential.knee[index])):
            usual = max(own.mean(), LEAST_BINDING * COHESIVE_ENERGIES[element])
            potential.knee[index] = min(old, max(CLEARANCE * weakest, LOWEST_KNEE * usual))


def _sample(frames: Frames, elements: Collection[int]) -> Frames:
    """Return the first few frames of each element, so that a rare one is among them."""
    having = frames.composition()[:, list(elements)].tocsc()
    firsts = [rows[:FRAMES_OF_AN_ELEMENT] for rows in np.split(having.indices, having.indptr[1:-1])]
    return frames.select(np.unique(np.concatenate(firsts)))


def _strengths(potential: Potential, frames: Frames, max_atoms: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each atom's species, and its strength in the term `Cohesion`."""
    species, strengths = [], []
    for indices in Cutter(frames.sizes, frames.most_neighbors, max_atoms).cut(range(len(frames))):
        batch = frames.batch(indices).to(potential.knee.device)
        species.append(potential.species_of_number[batch.numbers].cpu().numpy())
        strengths.append(potential.strength(batch).cpu().numpy())
    return np.concatenate(species), np.concatenate(strengths)


def _errors(potential: Potential, head: int, frames: Frames, references: References) -> np.ndarray:
    """Return the labels less the energies of their states and of their bound atoms, [frames] in eV."""
    places = list(map(potential.spec.elements.index, references.elements))
    moved = torch.add(*potential.offsets_of(head))[places].numpy() - references.energies
    counts = frames.composition()[:, list(references.elements)]
    return references.residuals(frames, potential.spec.conditions) - counts @ moved


def _fit_away(potential: Potential, head: int, frames: Frames, references: References, **options: Any) -> None:
    """Shift the offsets by what `fit_reference_energies`, with these options, makes of the errors."""
    errors, changes = _errors(potential, head, frames, references), np.zeros(len(potential.spec.elements))
    places = list(map(potential.spec.elements.index, references.elements))
    changes[places] = fit_reference_energies(frames, references.elements, errors, **options)
    shift_offsets(potential, head, changes, references.pinned)


def _allow_for_heat(potential: Potential, head: int, frames: Frames, references: References) -> None:
    """Lower the lone atoms that are not known, since cohesive energies count from rest and most frames are hot."""
    reference_energies, binding_energies = potential.offsets_of(head)
    errors = _errors(potential, head, frames, references) / frames.sizes
    heat = (MOST_HEAT * -binding_energies).clamp(0, max(0.0, errors.mean() - np.quantile(errors, CALM)))
    heat *= torch.tensor([element not in references.pinned for element in potential.spec.elements])
    reference_energies -= heat
    binding_energies += heat


def shift_offsets(potential: Potential, head: int, changes: np.ndarray, pinned: Collection[int]) -> None:
    """Move a head's offsets by `changes` [elements], but not the energies of the `pinned` elements' lone atoms."""
    reference_energies, binding_energies = potential.offsets_of(head)
    for index, (element, change) in enumerate(zip(potential.spec.elements, changes, strict=True)):
        (binding_energies if element in pinned else reference_energies)[index] += change


def fill_missing_offsets(potential: Potential, statistics: Statistics, elements: Collection[int]) -> None:
    """Give a head whose frames lack one of these elements the offsets of the first head that has it."""
    for element in elements:
        index = potential.spec.elements.index(element)
        owners = [head for head, references in statistics.references.items() if element in references.elements]
        for head in set(range(potential.spec.conditions.head_count)) - set(owners):
            for mine, theirs in zip(potential.offsets_of(head), potential.offsets_of(owners[0]), strict=True):
                mine[index] = theirs[index]
