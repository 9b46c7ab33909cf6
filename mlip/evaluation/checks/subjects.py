"""Choose the frames whose properties are checked, and those from which the data's own values come."""

import itertools
from collections.abc import Iterator

import numpy as np
from ase import units

from mlip.core.conditions import State
from mlip.data.frames import Frames
from mlip.evaluation.breakdown.slabs import find_cuts
from mlip.evaluation.grouping import energies_per_atom, force_sizes, group_numbers, ranks_in_groups, substances
from mlip.evaluation.properties.samples import Sample
from mlip.evaluation.properties.shapes import has_vacuum
from mlip.models.file.model_file import ModelFile

MOST_SEARCHED = 1000  # the most frames in each search
SUBSTANCES, FRAMES_OF_EACH = 10, 3  # how many are tried in the search for a crystal
MOST_ATOMS, MOST_IN_MOLECULE = 300, 60
STRAINED = 5 * units.GPa  # a frame with more stress than this in any component is strained
RARE = 0.1  # a share of the frames: a strained frame of a rarer composition is likely to be no real crystal
RELATED = 300  # so many frames of the lowest energy are taken, and as many with the least forces


def crystal_candidates(frames: Frames) -> Iterator[int]:
    """Yield the indices of the lowest bulk frames of the commonest compositions."""
    # A larger cell would have another total charge or spin.
    is_plain = (frames.column("charge") == State().charge) & (frames.column("spin") == State().spin)
    usable = is_plain & frames.column("pbc").all(1) & (frames.sizes <= MOST_ATOMS)
    is_strained = np.abs(frames.column("stress")).max(1) > STRAINED
    for members in itertools.islice(_by_substance(frames, usable), SUBSTANCES):
        if len(members) < RARE * len(frames):
            members = members[~is_strained[members]]
        bulk = (index for index in members[:MOST_SEARCHED] if not has_vacuum(frames.atoms(index)).any())
        yield from itertools.islice(bulk, FRAMES_OF_EACH)


def molecule_candidate(frames: Frames) -> int | None:
    """Return the index of the lowest frame of the commonest molecule."""
    usable = (frames.sizes > 1) & (frames.sizes <= MOST_IN_MOLECULE)
    ordered = itertools.chain.from_iterable(members[:FRAMES_OF_EACH] for members in _by_substance(frames, usable))
    return next((n for n in itertools.islice(ordered, MOST_SEARCHED) if has_vacuum(frames.atoms(n)).all()), None)


def resting_sample(frames: Frames) -> Sample | None:
    """Return the lowest frame of the commonest substance that is neither an ion nor under pressure."""
    usable = (frames.column("charge") == 0) & ~(np.abs(frames.column("stress")).max(1) > STRAINED)
    return next((as_sample(frames, members[0]) for members in _by_substance(frames, usable)), None)


def has_lone_atoms(model: ModelFile, frames: Frames, sample: Sample) -> bool:
    """Return whether the model's lone atoms of the sample's elements are the user's, by a setting or these frames."""
    lone = frames.select(frames.column("lone") & np.isin(frames.column("energy"), model.tensors["reference_energies"]))
    given = model.recorded("data").get("lone_atom_energies") or {}
    return all(atom.symbol in given or atom.number in lone.elements for atom in sample.atoms)


def related_samples(frames: Frames, index: int) -> list[Sample]:
    """Return frames with the elements and the state of this one: those most likely to be near rest, and slabs."""
    one = frames.select([index])
    is_related = (frames.count_of(one.elements) == frames.sizes) & (frames.conditions() == one.conditions()).all(1)
    frames = frames.select(is_related & (frames.sizes <= MOST_ATOMS))
    # Each size and composition takes its turn, or a large set's perfect cells would crowd its vacancies out.
    groups, chosen = group_numbers(substances(frames), frames.sizes), {cut.index for cut in find_cuts(frames)}
    for values in (energies_per_atom(frames), force_sizes(frames)):
        chosen |= set(np.argsort(ranks_in_groups(groups, values), kind="stable")[:RELATED].tolist())
    return [as_sample(frames, index) for index in sorted(chosen)]


def as_sample(frames: Frames, index: int) -> Sample:
    one = frames.select([index])
    atoms, values = one.atoms(0), one.batch([0]).values
    atoms.info = {name: one.column(name).item() for name in ("charge", "spin")}
    has_all_forces = one.has("forces").item() and not one.column("fixed_atoms").item()
    return Sample(
        one.origin(0),
        atoms,
        energy=one.column("energy").item() if one.has("energy").item() else None,
        forces=values["forces"].numpy() if has_all_forces else None,
        stress=one.column("stress")[0] if one.has("stress").item() else None,
    )


def _by_substance(frames: Frames, usable: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the frames' indices for each substance: the commonest first, and in each from the lowest energy up."""
    indices = np.flatnonzero(usable & (frames.pairs > 0))
    some = frames.select(indices)
    groups, energies, forces = substances(some), energies_per_atom(some), force_sizes(some)
    sizes, order = np.bincount(groups), np.lexsort((forces, energies, groups))
    ends = np.cumsum(sizes)
    least_forces = np.minimum.reduceat(forces[order], ends - sizes) if len(sizes) else sizes
    for group in np.lexsort((least_forces, -sizes)):
        yield indices[order[ends[group] - sizes[group] : ends[group]]]
