"""New labels must count energies from the same zero as the user's frames. A foundation model seldom does."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from mlip.data.cache.frames import Frames
from mlip.errors import UserError
from mlip.learning.labelling import LabelFolder, Labeller
from mlip.learning.structures import bare_structure, with_labels
from mlip.quantities import ENERGY

log = logging.getLogger(__name__)

COMPARED = 50  # of the user's frames, and a few more for each element that those lack
# eV/atom between the model and every one of a round's labels. A poor model misses some frames by as much, but not all.
DOUBTFUL, FOREIGN = 0.1, 1.0


def fit_shifts(train: Frames, labeller: Labeller, folder: Path, needs_state: bool) -> dict[str, float]:
    """eV for each element, which take the calculator's energies to those of the user's training frames."""
    train, results = train.select(train.has(ENERGY.name)), LabelFolder(folder)
    compared = {index: bare_structure(train, index, needs_state) for index in _representatives(train)}
    labeller.label_all(compared, results)
    energies = {index: labels[ENERGY.name] for index in compared if (labels := results.labels(index))}
    labelled = train.select(list(energies))
    if not energies or set(labelled.elements) != set(train.elements):
        raise UserError(
            "learn.align_energies=true needs training frames of every element with an energy from the calculator and "
            f"one of their own. If the calculator failed, mend it and remove {folder}"
        )
    elements = list(train.elements)
    shares = labelled.composition()[:, elements].toarray() / labelled.sizes[:, None]
    gaps = (labelled.column(ENERGY.name) - list(energies.values())) / labelled.sizes
    shifts = np.linalg.lstsq(shares, gaps, rcond=None)[0]
    residual = 1000 * np.sqrt(np.mean(np.square(shares @ shifts - gaps)))
    log.info("With shifted energies, the calculator is within %.1f meV/atom of %d of your frames", residual, len(gaps))
    return {chemical_symbols[element]: float(shift) for element, shift in zip(elements, shifts, strict=True)}


def shifted(atoms: Atoms, shifts: Mapping[str, float]) -> Atoms:
    labels = atoms.calc.results
    energy = labels[ENERGY.name] + sum(shifts.get(symbol, 0.0) for symbol in atoms.symbols)
    return with_labels(atoms, labels | {ENERGY.name: energy})


def check_zero(energy_errors: np.ndarray, has_calculator: bool) -> None:
    """`energy_errors`, in eV/atom, are the last model's on the new labels."""
    least = float(np.abs(energy_errors).min())
    is_one_offset = len(energy_errors) > 2 and np.ptp(energy_errors) < least / 2
    finding = f"every new energy is at least {least:.2g} eV/atom from the model's"
    mend = "Compute them with the settings and units of your first frames"
    if has_calculator:
        mend += ", or set learn.align_energies=true to shift them, as a teacher model needs"
    if least > FOREIGN:
        raise UserError(
            f"{finding}, so they seem to have another zero than your frames. {mend}. "
            "learn.align_energies=false takes them as they are. The labels are kept"
        )
    if least > DOUBTFUL and is_one_offset:
        log.warning("%s, so they may have another zero than your frames. %s", finding, mend)


def _representatives(train: Frames) -> list[int]:
    order = np.random.default_rng(0).permutation(len(train))
    chosen, composition = order[:COMPARED].tolist(), train.composition()[order]
    for element in sorted(set(train.elements) - set(train.select(chosen).elements)):
        chosen += order[composition[:, [element]].nonzero()[0][:3]].tolist()
    return sorted(set(chosen))
