"""Parts of the summary: what the training frames hardly teach, and what the validation frames do not measure."""

from collections.abc import Iterable, Iterator

import numpy as np
from ase.data import chemical_symbols

from mlip.data.cache.frames import Frames
from mlip.data.sampling.groups import formula_identities, system_identities
from mlip.data.statistics import Statistics
from mlip.text import FEW_ELEMENTS, counted, first_few

FEW_FRAMES = 20  # an element in fewer training frames is poorly learned
# A set is mixed from this many reduced formulas, in this many sets of elements. A binary alloy has three such sets.
MIXED_FORMULAS, MIXED_SYSTEMS = 10, 4


def references_in_brief(statistics: Statistics) -> str:
    entries = [
        f"{chemical_symbols[element]} {energy:.4f}" + (" (isolated atom)" if element in statistics.pinned else "")
        for element, energy in zip(statistics.elements, statistics.reference_energies, strict=True)
    ]
    if len(entries) <= FEW_ELEMENTS:
        return ", ".join(entries)
    lowest, highest = entries[statistics.reference_energies.argmin()], entries[statistics.reference_energies.argmax()]
    pinned = f", {len(statistics.pinned)} of them from isolated atoms" if statistics.pinned else ""
    return f"from {lowest} to {highest}{pinned} (mlip inspect --json lists all)"


def weightless_frames(sets: Iterable[Frames]) -> Iterator[str]:
    if count := sum(int((frames.weights == 0).sum()) for frames in sets):
        yield f"config_weight=0 keeps {counted(count, 'frame')} out of the loss and of every error figure"


def frames_by_element(frames: Frames) -> dict[int, int]:
    """How many frames of a weight above zero hold each element."""
    counts = np.bincount(frames.select(frames.weights > 0).composition().indices, minlength=len(chemical_symbols))
    return {element: int(counts[element]) for element in frames.elements}


def scarce_elements(train: Frames) -> Iterator[str]:
    # In a set that is small as a whole, an element that most frames hold is not the one to blame.
    limit = min(FEW_FRAMES, np.count_nonzero(train.weights) / 2)
    if scarce := sorted((count, element) for element, count in frames_by_element(train).items() if count < limit):
        named = first_few([f"{chemical_symbols[element]} ({count})" for count, element in scarce], 15)
        yield f"Too little training data for {counted(len(scarce), 'element')}, in under {FEW_FRAMES} frames: {named}"


def shared_formulas(train: Frames, valid: Frames, mend: str) -> Iterator[str]:
    """A model of one system is meant for the formulas that it saw. One of a mixed set is used on others too."""
    train, valid = train.select(train.weights > 0), valid.select(valid.weights > 0)
    known = np.unique(formula_identities(train))
    if len(known) < MIXED_FORMULAS or len(np.unique(system_identities(train))) < MIXED_SYSTEMS:
        return
    if (shared := int(np.isin(formula_identities(valid), known).sum())) > len(valid) / 10:
        yield (
            f"{shared:,} of the {len(valid):,} validation frames have one of the {len(known):,} formulas in training, "
            f"so expect larger errors on new formulas; {mend}"
        )


def unvalidated_types(train: Frames, valid: Frames) -> Iterator[str]:
    names, types = train.select(train.weights > 0).config_types()
    validated = set(valid.select(valid.weights > 0).config_types()[0])
    counts = zip(names, np.bincount(types).tolist(), strict=True)
    missing = sorted((-count, name) for name, count in counts if name is not None and name not in validated)
    if missing and validated:
        named = first_few([f"{name} ({counted(-count, 'training frame')})" for count, name in missing], 5)
        yield f"No validation frame has the config_type {named}, so errors there play no part in choosing the model"
