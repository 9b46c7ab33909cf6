"""Have the calculator label some of the user's own frames again, which shows its units, signs and energy zero."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from mlip.core.errors import UserError
from mlip.core.quantities import ENERGY, FORCES, STRESS
from mlip.data.frames import Frames
from mlip.workflows.active_learning.given import Given
from mlip.workflows.active_learning.labelling.labeller import LabelFolder, Labeller
from mlip.workflows.teaching.structures import labelled_structure, with_labels

FOR_CHECK, FOR_ALIGNMENT = 2, 50  # frames, and a few more for each element that those lack


@dataclass(frozen=True)
class Controls:
    own: list[Atoms]  # with the user's labels
    computed: list[Atoms]  # the same frames, with the calculator's
    shifts: Mapping[str, float]  # eV for each element, which have been added to the calculator's energies


def checked(own: Given, labeller: Labeller, folder: LabelFolder) -> Controls:
    """Label the fewest frames that can show a mistake: small ones, with every label and with forces that are large."""
    train = own.frames
    forces = train.column("force_squares") / train.sizes
    is_weak = forces < np.quantile(forces, 0.75)
    lacks = [~train.has(label.name) for label in (STRESS, ENERGY, FORCES)]
    order = np.lexsort((forces, train.sizes, is_weak, *lacks))
    return Controls(*_labelled(own, _covering(train, order, FOR_CHECK, 1), labeller, folder), {})


def aligned(given: Given, labeller: Labeller, folder: LabelFolder) -> Controls:
    """Fit a shift for each element, which takes the calculator's energies to those of the user's frames."""
    train = given.frames.select(given.frames.has(ENERGY.name))
    chosen = _covering(train, np.random.default_rng(0).permutation(len(train)), FOR_ALIGNMENT, 3)
    own, computed = _labelled(replace(given, frames=train), chosen, labeller, folder)
    shares = np.array([[np.mean(atoms.numbers == element) for element in train.elements] for atoms in own])
    if not own or not shares.any(axis=0).all():
        raise UserError(
            "learn.align_energies=true needs training frames of every element with an energy from the calculator and "
            f"one of their own. If the calculator failed, mend it and remove {folder.path}"
        )
    gaps = _energies_per_atom(own) - _energies_per_atom(computed)
    fitted = np.linalg.lstsq(shares, gaps, rcond=None)[0]
    shifts = {chemical_symbols[element]: float(shift) for element, shift in zip(train.elements, fitted, strict=True)}
    return Controls(own, [shifted(atoms, shifts) for atoms in computed], shifts)


def shifted(atoms: Atoms, shifts: Mapping[str, float]) -> Atoms:
    labels = atoms.calc.results
    energy = labels[ENERGY.name] + sum(shifts.get(symbol, 0.0) for symbol in atoms.symbols)
    return with_labels(atoms, labels | {ENERGY.name: energy})


def _energies_per_atom(frames: Iterable[Atoms]) -> np.ndarray:
    return np.array([atoms.calc.results[ENERGY.name] / len(atoms) for atoms in frames])


def _labelled(
    own: Given, chosen: Iterable[int], labeller: Labeller, folder: LabelFolder
) -> tuple[list[Atoms], list[Atoms]]:
    """Return the frames on which the calculator succeeds, with the user's labels and with its own."""
    labeller.label_all(structures := own.structures(chosen), folder)
    computed = folder.labelled(structures)
    return [labelled_structure(own.frames, index) for index in computed], list(computed.values())


def _covering(train: Frames, order: np.ndarray, count: int, per_element: int) -> list[int]:
    """Return the first `count` frames in this order, and the first few of each element that those lack."""
    chosen, composition = order[:count].tolist(), train.composition()[order]
    for element in sorted(set(train.elements) - set(train.select(chosen).elements)):
        chosen += order[composition[:, [element]].nonzero()[0][:per_element]].tolist()
    return sorted(set(chosen))
