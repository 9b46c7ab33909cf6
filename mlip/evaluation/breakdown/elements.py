"""Find the elements of a model that have too little data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from ase.data import chemical_symbols

from mlip.audit.summary import FEW_FRAMES
from mlip.core.quantities import FORCES
from mlip.core.text import FEW_ELEMENTS, symbols
from mlip.models.file.model_file import ModelFile
from mlip.scoring.metrics import METRICS
from mlip.scoring.scores import Scores

FEW_ATOMS = 10  # the error of fewer evaluated atoms is mostly chance


@dataclass(frozen=True)
class Coverage:
    """Coverage says how much data stands behind each of a model's elements. The lists hold atomic numbers."""

    known: list[int]
    rarely_trained: list[int]
    barely_evaluated: list[int]
    not_evaluated: list[int]

    @classmethod
    def of(cls, known: Collection[int], models: Sequence[ModelFile], scores: Sequence[Scores]) -> "Coverage":
        atoms = np.sum([one.element_sums for one in scores], 0)[:, METRICS.index(FORCES.metric), 0] / FORCES.size
        return cls(
            known=sorted(known),
            rarely_trained=[element for element in known if any(_is_rare(element, model) for model in models)],
            barely_evaluated=[element for element in known if 0 < atoms[element] < FEW_ATOMS],
            # With no force labels at all, it is no news about any one element.
            not_evaluated=[element for element in known if not atoms[element]] if atoms.any() else [],
        )

    @property
    def has_many_elements(self) -> bool:
        """Return whether the evaluated frames have many elements. A large model on one alloy gets a short list."""
        return len(self.known) - len(self.not_evaluated) > FEW_ELEMENTS

    def sentences(self) -> list[str]:
        groups = {
            f"Elements in fewer than {FEW_FRAMES} training frames": self.rarely_trained,
            f"Elements with fewer than {FEW_ATOMS} atoms here, too few to judge": self.barely_evaluated,
            "Elements of the model with no reference forces here": self.not_evaluated,
        }
        return [f"{words}: {symbols(elements)}." for words, elements in groups.items() if elements]


def _is_rare(element: int, model: ModelFile) -> bool:
    """Return whether few training frames had it. Not every model records that, and a fine-tuned one has seen more."""
    counts = model.provenance.get("frames_by_element")
    if not isinstance(counts, dict) or model.provenance.get("init_from"):
        return False
    count = counts.get(chemical_symbols[element])
    return isinstance(count, int) and count < FEW_FRAMES
