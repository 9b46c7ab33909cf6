"""One or more models used as one: their mean, and how far they disagree."""

from collections.abc import Iterable
from typing import Any

import torch

from mlip.data.batch import Batch
from mlip.data.padding import padded
from mlip.errors import UserError
from mlip.models.file import ModelFile, read_model
from mlip.models.potential import Prediction
from mlip.parallel.devices import choose_device
from mlip.text import symbols

# The mend for a model that is already trained, and runs out of memory.
SMALLER_MODEL = "use a model with a smaller model.width or model.cutoff, or find more memory"


def model_files(models: Any) -> list[ModelFile]:
    """Of one model or of several, each a path, a `Model` or a `ModelFile`."""
    listed = [models] if isinstance(models, str) or not isinstance(models, Iterable) else list(models)
    if not listed:
        raise UserError("the list of models is empty; give a model file, a run folder or a checkpoint folder")
    files = [getattr(model, "_file", model) for model in listed]
    return [file if isinstance(file, ModelFile) else read_model(file) for file in files]


class Committee:
    """Members may differ in architecture and cutoff: a model ignores the pairs beyond its own."""

    def __init__(self, models: Any, device: object, dtype: object) -> None:
        self.precision, self.device = str(dtype).removeprefix("torch."), choose_device(str(device))
        if self.precision not in ("float32", "float64"):
            raise UserError(f"dtype={dtype!r} is not possible; allowed: 'float32', 'float64'")
        self.files = model_files(models)
        self.members = [file.potential(self.precision, self.device) for file in self.files]
        self.cutoff = max(file.spec.cutoff for file in self.files)
        self.elements = sorted(set.intersection(*(set(file.spec.elements) for file in self.files)))

    def check_elements(self, numbers: Iterable[int], place: str) -> None:
        if unknown := symbols(sorted(set(numbers) - set(self.elements))):
            raise UserError(f"{place} has {unknown}, which the model does not know; it knows {symbols(self.elements)}")

    def __call__(self, batch: Batch) -> Prediction:
        """Of several models, also `energy_std` and `forces_std`: standard deviations with no Bessel correction."""
        first, *others = (member(batch) for member in self.members)
        if not others:
            return first
        shared = [name for name in first if all(name in other for other in others)]
        stacked = {name: torch.stack([one[name] for one in (first, *others)]).double() for name in shared}
        spreads = {f"{name}_std": stacked[name].std(0, correction=0) for name in ("energy", "forces")}
        return {name: values.mean(0) for name, values in stacked.items()} | spreads

    def results(self, batch: Batch) -> list[dict[str, Any]]:
        """For each frame, as ASE's calculators give them."""
        given = padded(batch, self.elements[0]) if any(member.compiled for member in self.members) else batch
        return [found | {"free_energy": found["energy"]} for found in batch.split(self(given.to(self.device)))]
