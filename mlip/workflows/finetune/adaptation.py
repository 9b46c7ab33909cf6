"""Make a trained model ready for new data: add its elements, heads, states and labels, and fit its zero of energy."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mlip.config.schema import Config
from mlip.core.conditions import DEFAULT_HEAD, HEAD_AXIS, Conditions, Knot, with_lone_atoms
from mlip.core.findings import Finding, Level, accepting, logged, refuse
from mlip.core.quantities import FORCES
from mlip.data.dataset import Dataset
from mlip.data.frames import Frames
from mlip.data.mixture import mixed
from mlip.data.references import LEAST_SHIFT, fit_reference_changes, fit_state_changes, knot_weights
from mlip.data.statistics import References, forces_rms
from mlip.graph.batch import Batch
from mlip.models.file.model_file import ModelFile
from mlip.models.potential import Potential
from mlip.models.transfer import copy_head, take_over
from mlip.parallel.world import World
from mlip.scoring.scores import PotentialRunner
from mlip.training.offsets import bind_elements, fill_missing_offsets, lower_knees, shift_offsets
from mlip.training.start import built, outputs_for
from mlip.workflows.finetune.replay import REPLAY_ZERO

log = logging.getLogger(__name__)

REFIT_FRAMES = 2000  # for each head
COMPARED_FRAMES = 100  # on which the old heads compete to be a new one's start
MOST_BINDING = 12.0  # eV; no element's atoms are bound by more
FOREIGN_GAP = 2.0  # eV/atom; a model is seldom off by more on a phase that it has never seen
UNDERSTOOD = 0.2  # the mean force error, over the forces' RMS, of a model that knows the frames


def adapted_model(
    source: ModelFile,
    config: Config,
    datasets: Sequence[Dataset],
    world: World,
    keeps_zero: bool = False,
    is_sequel: bool = False,
) -> tuple[ModelFile, list[Finding]]:
    """Return the model to start from, and what was found on the way. The run's own dataset comes first.

    With `keeps_zero`, bound atoms of the old elements keep their energies in the old heads. With `is_sequel`, the data
    holds all that the model was trained on, so its function may change as it would in a new run.
    """
    dataset = datasets[0]
    statistics, old = dataset.statistics, source.spec
    added = [element for element in statistics.elements if element not in old.elements]
    spec = dataclasses.replace(
        old,
        elements=(*old.elements, *added),
        outputs=tuple(dict.fromkeys([*old.outputs, *outputs_for(config, dataset)])),
        conditions=with_lone_atoms(dataset.conditions, statistics.lone_atoms),
    ).completed()
    potential = built(spec, config, world.device).eval()
    take_over(potential, source)
    run = PotentialRunner(potential, world, config.data.max_atoms)
    for head in range(len(old.conditions.heads), len(spec.conditions.heads)) if old.conditions.heads else ():
        _start_head(run, head, datasets, old.conditions.head_count)

    before = potential.reference_energies.clone()
    of_bound = [torch.add(*potential.offsets_of(head)) for head in range(old.conditions.head_count * keeps_zero)]
    for head, references in statistics.references.items():
        _set_measured(potential, head, references, added)
    if spec.arguments.cohesion:
        if is_sequel:
            lower_knees(potential, dataset.train, config.data.max_atoms)
        bind_elements(potential, dataset, added, config.data.max_atoms)
    heads = range(spec.conditions.head_count)
    findings = [finding for head in heads for finding in _refit(run, head, datasets, added, old.conditions)]
    for head, energies in enumerate(of_bound):
        moves = (torch.add(*potential.offsets_of(head)) - energies).cpu().numpy() * np.isin(spec.elements, old.elements)
        shift_offsets(potential, head, -moves, fit.pinned if (fit := statistics.references.get(head)) else ())
    fill_missing_offsets(potential, statistics, added)
    spec = dataclasses.replace(spec, conditions=_with_moved_lone_atoms(potential, before, dataset))
    return ModelFile(spec, potential.cpu().state_dict(), {}), findings


def _force_error(run: PotentialRunner, frames: Frames, head: int) -> float:
    """Return the absolute force error summed over all components, as if the frames were of this head."""

    def errors(batch: Batch) -> list[Tensor]:
        forces = run.potential(dataclasses.replace(batch, head=torch.full_like(batch.sizes, head)))["forces"]
        return [(forces - batch.values["forces"])[batch.scored(FORCES)].abs().sum()[None]]

    return float(np.sum(run.joined(frames, errors)))


def _start_head(run: PotentialRunner, head: int, datasets: Sequence[Dataset], old_heads: int) -> None:
    """Start a new head as a copy of the old one whose forces are nearest to its frames'."""
    frames = mixed([one.train for one in datasets]).of_head(head).shuffled(COMPARED_FRAMES)
    names = datasets[0].conditions.heads
    parent = int(np.argmin([_force_error(run, frames, old) for old in range(old_heads)])) if old_heads > 1 else 0
    copy_head(run.potential, parent, head)
    log.info("Adding the head %s, which starts as %s", names[head], names[parent])


def _set_measured(potential: Potential, head: int, references: References, added: list[int]) -> None:
    """Set the reference energies that the data gives outright: of lone atoms, and of elements that are new."""
    reference_energies, binding_energies = potential.offsets_of(head)
    for element, energy in zip(references.elements, references.energies, strict=True):
        index = potential.spec.elements.index(element)
        if element in references.pinned and element not in added and not binding_energies[index]:
            # The old reference was that of a bound atom, which stays where it is unless the zero of energy has moved.
            binding = reference_energies[index] - energy
            binding_energies[index] = binding if abs(binding) < MOST_BINDING else 0
        if element in references.pinned or element in added:
            reference_energies[index] = energy


def _refit(
    run: PotentialRunner, head: int, datasets: Sequence[Dataset], added: list[int], old: Conditions
) -> list[Finding]:
    """Fit one head's offsets to the energy errors and not to the labels, so that the network keeps its share."""
    potential, findings = run.potential, []
    of_head = [one.train.of_head(head) for one in datasets]
    samples = [frames.select(frames.has("energy")).shuffled(REFIT_FRAMES) for frames in of_head]
    if not any(map(len, samples)):
        return []
    frames, conditions = mixed(samples), potential.spec.conditions
    (errors,) = run.joined(frames, lambda batch: [batch.values["energy"] - potential(batch, {"energy"})["energy"]])
    if len(conditions.states) > 1:
        was_seen = {Knot(axis, value) for state in old.states for axis, value in enumerate(state, HEAD_AXIS + 1)}
        is_old = np.array([knot in was_seen or not was_seen for knot in conditions.knots])
        of_states = fit_state_changes(frames, conditions, errors, is_old, added)
        potential.state_energies[head] += torch.from_numpy(of_states).to(potential.state_energies.device)
        errors = errors - knot_weights(frames, conditions) @ of_states
    if datasets[1:] and (gap := _compare_zeros(frames, errors, len(samples[0]), added)) > LEAST_SHIFT:
        findings = _judge_two_zeros(run, head, datasets[0], samples[0], gap)
    pinned = {element for one in datasets if (fit := one.statistics.references.get(head)) for element in fit.pinned}
    shift_offsets(potential, head, fit_reference_changes(frames, potential.spec.elements, errors, added), pinned)
    return findings


def _compare_zeros(frames: Frames, errors: np.ndarray, new_frames: int, added: list[int]) -> float:
    """Return by how many eV/atom the errors of the new frames, which come first, differ from the replayed ones'."""
    is_comparable = (frames.count_of(added) == 0) & (frames.weights > 0)
    is_new = np.arange(len(frames)) < new_frames
    new, replayed = ((errors / frames.sizes)[is_comparable & side] for side in (is_new, ~is_new))
    return float(abs(np.median(new) - np.median(replayed))) if len(new) and len(replayed) else 0.0


def _judge_two_zeros(run: PotentialRunner, head: int, dataset: Dataset, new: Frames, gap: float) -> list[Finding]:
    """Refuse a gap that the model's ignorance of the new frames cannot explain, since one head cannot fit two zeros."""
    new = new.shuffled(COMPARED_FRAMES)
    typical_forces = 3 * new.labelled(FORCES.name).sum() * (forces_rms(new) or 0)
    is_proved = gap > FOREIGN_GAP or _force_error(run, new, head) < UNDERSTOOD * typical_forces
    name = next(name for n in itertools.count() if (name := f"new{n or ''}") not in dataset.conditions.heads)
    text = (
        f"The model's energy error differs by {gap:.3g} eV/atom between the new frames and the replayed ones, so they "
        "seem to be of different levels of theory, and the new ones need a head of their own"
    )
    # Frames that name their head must be given another in their files.
    mend = (f"data.head={name}",) if dataset.conditions.heads[head] in (DEFAULT_HEAD, dataset.config.head) else ()
    found = [Finding(Level.FAIL if is_proved else Level.CAUTION, text, name=REPLAY_ZERO, mend=mend)]
    refuse(found := accepting(found, dataset.config.accept), dataset.config.accept)
    logged(found)
    return found


def _with_moved_lone_atoms(potential: Potential, before: Tensor, dataset: Dataset) -> Conditions:
    """Return the conditions, with the lone atoms that the data does not give again moved as their references were."""
    spec, given = potential.spec, set(dataset.statistics.lone_atoms)
    moves = (potential.reference_energies - before).view(spec.conditions.head_count, -1).tolist()
    atoms = [
        atom._replace(energy=atom.energy + moves[atom.head][spec.elements.index(atom.element)])
        for atom in spec.conditions.lone_atoms
        if atom not in given
    ]
    return with_lone_atoms(spec.conditions, atoms)
