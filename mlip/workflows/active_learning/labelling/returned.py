"""Find the selected frames among results that were computed elsewhere.

A DFT code drops `info`, and may sort, wrap, shift or turn the atoms, or put a molecule in a box. So frames are known
by their atoms' surroundings, and each result is trained on with the geometry that it came with.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from mlip.audit.frames import audit_files, audit_keys, audit_reading
from mlip.config.schema import DataConfig
from mlip.core.errors import UserError
from mlip.core.findings import logged
from mlip.core.quantities import ENERGY, FORCES, INPUTS
from mlip.data.cache.build import open_cache
from mlip.data.frames import Frames
from mlip.data.reading import found_sources, keys_used
from mlip.graph.neighbors import search_pairs
from mlip.workflows.teaching.structures import REACH, agree, labelled_structure

TOLERANCE = 2e-3  # of their features: positions with four decimals pass, and a move of 0.02 Å does not

Labels = dict[tuple[int, int], Atoms]  # by the round that selected a frame, and its index there


@dataclass(frozen=True)
class Returned:
    labels: Labels = field(default_factory=dict)
    strays: list[str] = field(default_factory=list)  # where the results of no wanted frame are
    answering: set[Path] = field(default_factory=set)  # the folders that hold a result of a wanted one


@dataclass(frozen=True)
class _Result:
    atoms: Atoms
    place: str
    key: tuple[int, int] | None  # of the wanted frame that it answers
    gap: float  # between their features


def find_returned(
    folders: Iterable[Path], wanted: Labels, config: DataConfig, cutoff: float, scoped: Mapping[str, Any]
) -> Returned:
    """Return the labelled frames under these folders of rounds that are among the `wanted`.

    They are read as the user's first frames were, by `config`. Where that finds none, keys and units are detected.
    `scoped` has the units and signs that the user has set for some rounds, which count in either case.
    """
    as_first = with_scopes(replace(config, skip_invalid=True), scoped)  # a run that crashed is one missing label
    detected = with_scopes(DataConfig(skip_invalid=True, cache_dir=config.cache_dir), scoped)
    returned, answers = Returned(), defaultdict(list)
    for folder in folders:
        results = list(_matched(_read(folder, as_first, cutoff), wanted))
        if not any(one.key for one in results) and _reading(as_first) != _reading(detected):
            results = list(_matched(_read(folder, detected, cutoff), wanted))
        for result in results:
            if result.key:
                answers[result.key].append(result)
                returned.answering.add(folder)
            else:
                returned.strays.append(result.place)
    returned.labels.update({key: _adopted(_only(answers[key]), wanted[key]) for key in sorted(answers)})
    return returned


def with_scopes(config: DataConfig, scoped: Mapping[str, Any]) -> DataConfig:
    """Return the config with further scopes for some of its units and signs."""
    for key, scopes in scoped.items():
        setting = getattr(config, key)
        kept = setting if isinstance(setting, dict) else {} if setting is None else {"*": setting}
        config = replace(config, **{key: kept | scopes})
    return config


def _reading(config: DataConfig) -> dict[str, str | None]:
    return {name: value for name, value in vars(config).items() if name.endswith(("_key", "_unit"))}


def _read(folder: Path, config: DataConfig, cutoff: float) -> Frames:
    """Return the frames with an energy and forces. They are not audited here, since the loop judges those it takes."""
    config = replace(config, path=str(folder))
    try:
        sources, passed_over = found_sources(config, None)
        sources = [source for source in sources if not source.name.startswith(("computed/", "run/"))]
        frames = Frames(open_cache([replace(one, name=f"{folder.name}/{one.name}") for one in sources], config, cutoff))
    except UserError as error:
        raise UserError(f"among the results in {folder}: {error}") from error
    logged([*audit_files(passed_over), *audit_reading(frames), *audit_keys(frames, keys_used(frames))])
    return frames.select(frames.has(ENERGY.name) & frames.has(FORCES.name))


def _matched(frames: Frames, wanted: Labels) -> Iterator[_Result]:
    by_formula = defaultdict(list)
    for key, atoms in wanted.items():
        by_formula[atoms.get_chemical_formula()].append((key, _ranked(atoms)))
    for index in range(len(frames)):
        atoms = labelled_structure(frames, index)
        ranked, alike = _ranked(atoms), by_formula[atoms.get_chemical_formula()]
        gap, nearest = min(((float(np.abs(ranked - other).max()), key) for key, other in alike), default=(np.inf, None))
        yield _Result(atoms, frames.origin(index), nearest if gap < TOLERANCE else None, gap)


def _only(results: list[_Result]) -> _Result:
    """Return the one that is nearest to the frame, unless another contradicts it."""
    best, *others = sorted(results, key=lambda one: one.gap)
    for other in others:
        if not agree(best.atoms, other.atoms, moved=REACH * other.gap):
            raise UserError(
                f"{best.place} and {other.place} are results of the same frame, and they disagree; remove the wrong one"
            )
    return best


def _adopted(result: _Result, selected: Atoms) -> Atoms:
    """Return the result with the `info` and the fixed atoms of the frame that it answers."""
    atoms = result.atoms
    for quantity in INPUTS:
        said, asked = atoms.info.get(quantity.name), selected.info.get(quantity.name)
        if said is not None and asked is not None and abs(said - asked) > 0.1:
            raise UserError(
                f"{result.place} was computed with a {quantity.noun} of {said:g}, and its frame has {asked:g}; "
                "compute it again, or remove it"
            )
    atoms.info = dict(selected.info)
    if selected.constraints:
        _, places = linear_sum_assignment(cdist(_surroundings(selected), _surroundings(atoms)))
        atoms.set_constraint(FixAtoms(np.sort(places[selected.constraints[0].index])))
    return atoms


def _ranked(atoms: Atoms) -> np.ndarray:
    """Return the atoms' surroundings sorted, so that they are the same in any order of the atoms."""
    return np.sort(_surroundings(atoms), axis=0)


def _surroundings(atoms: Atoms) -> np.ndarray:
    """Return `[atoms, 3]`: the element, and two smooth counts of the neighbours, one of them weighted by element."""
    pairs, _, distances = search_pairs(atoms.positions, atoms.cell.array, atoms.pbc, REACH)
    centers, neighbors = np.concatenate([pairs, pairs[:, ::-1]]).T
    nearness = np.tile(1 - distances / REACH, 2)
    weights = nearness, nearness**2 * atoms.numbers[neighbors] / atoms.numbers.max()
    return np.stack([atoms.numbers, *(np.bincount(centers, one, len(atoms)) for one in weights)], axis=1)
