"""A model file holds tensors and JSON metadata, with no pickle and no class paths. See docs/formats.md."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mlip.core.conditions import Conditions
from mlip.core.errors import UserError
from mlip.graph.batch import Batch
from mlip.models.file.metadata import read_metadata, write_spec
from mlip.models.potential import Potential
from mlip.models.spec import ModelSpec
from mlip.models.uncertainty import PREFIX, Uncertainty
from mlip.system.atomic import write_atomically
from mlip.system.memory import explained, is_out_of_memory
from mlip.system.torch_state import TooLarge

MODEL_NAME = "model.safetensors"
SPARE = 50_000_000  # elements that a model may allocate beyond what its file could hold
_MISFIT = "its tensors do not fit the architecture that it names"
_HINT = "copy the file again, or use the model in one of its run's checkpoints"


@dataclass(frozen=True)
class Offsets:
    """Holds the part of a model's energy that depends on a frame's composition, head and state alone, in eV."""

    elements: tuple[int, ...]
    conditions: Conditions
    of_elements: np.ndarray  # [heads, elements], for a bound atom
    of_knots: np.ndarray | None  # [heads, knots], with several states

    def of_heads(self, heads: list[int]) -> "Offsets":
        of_knots = None if self.of_knots is None else self.of_knots[heads]
        return replace(self, of_elements=self.of_elements[heads], of_knots=of_knots)

    def of_frames(self, batch: Batch) -> np.ndarray:
        """Return the sum over each frame's atoms, for a batch on the CPU. It leaves out the energy of the state."""
        frame_of_atom = batch.frame_of_atom.numpy()
        species = (batch.numbers.numpy()[:, None] == self.elements).argmax(1)
        heads = 0 if batch.head is None else batch.head.numpy()[frame_of_atom]
        return np.bincount(frame_of_atom, self.of_elements[heads, species], len(batch.sizes))


@dataclass(frozen=True)
class ModelFile:
    spec: ModelSpec
    tensors: Mapping[str, Tensor]
    provenance: Mapping[str, Any]
    path: Path | None = None  # from which it was read
    uncertainty: Uncertainty | None = None  # it is true of these very weights, and of no others

    def potential(self, precision: str = "float32", device: torch.device | str = "cpu", **options: Any) -> Potential:
        """Return the model ready to predict: in evaluation mode, with frozen weights."""
        with explained(lambda: f"loading a model with {self.spec.size}; use a smaller one, or more memory"):
            potential = Potential(self.spec, precision, **options)
            potential.load_state_dict(self.tensors)
            return potential.to(device).eval().requires_grad_(False)

    def offsets(self) -> Offsets:
        shape = self.spec.conditions.head_count, -1
        references, binding = (self.tensors[f"{name}_energies"].cpu().view(shape) for name in ("reference", "binding"))
        states = self.tensors["state_energies"].cpu().numpy() if "state_energies" in self.tensors else None
        return Offsets(self.spec.elements, self.spec.conditions, (references + binding).numpy(), states)

    def recorded(self, name: str) -> Mapping[str, Any]:
        """Return a table of the provenance, such as the run's `data` settings. It is empty if the file has none."""
        table = self.provenance.get(name)
        return table if isinstance(table, Mapping) else {}

    def needed_uncertainty(self) -> Uncertainty:
        if self.uncertainty is None:
            raise UserError(
                f"{self.path or 'the model'} holds no uncertainty, as older files and those of unfinished runs do not; "
                f"add one with `mlip calibrate {self.path or 'MODEL'} --output FILE`"
            )
        return self.uncertainty

    def save(self, path: Path) -> None:
        metadata = write_spec(self.spec) | {"provenance": self.provenance}
        tensors = {**self.tensors, **(self.uncertainty.tensors() if self.uncertainty else {})}
        tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        write_atomically(path, save(tensors, {"mlip": json.dumps(metadata)}))


def find_model(path: str | os.PathLike[str]) -> Path:
    """Return the model file that a file, run folder or checkpoint folder stands for."""
    hint = "give a model file, a run folder or a checkpoint folder"
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"an object of type {type(path).__name__} is not a model; {hint}")
    path = Path(path).expanduser()
    if not (file := path / MODEL_NAME if path.is_dir() else path).is_file():
        raise UserError(f"{file} does not exist; {hint}")
    return file


def read_model(path: str | os.PathLike[str]) -> ModelFile:
    path = find_model(path)
    with explained(lambda: f"reading {path} ({path.stat().st_size / 1e6:,.0f} MB); use a machine with more memory"):
        text, tensors = _contents(path)
        try:
            spec, provenance = read_metadata(text)
            expected = Potential(spec, most=SPARE + path.stat().st_size).state_dict()
        except TooLarge:
            raise UserError(f"{path} is damaged: {_MISFIT}; {_HINT}") from None
        except UserError as error:
            raise UserError(f"{path}: {error}") from error
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, ArithmeticError) as error:
            if is_out_of_memory(error):
                raise
            cause = error if isinstance(error, ValueError) else repr(error)
            raise UserError(f"{path}: the model's metadata is damaged ({cause}); {_HINT}") from error
        fitted = {name: tensors.pop(name) for name in list(tensors) if name.startswith(PREFIX)}
        if fault := _fault(tensors, expected):
            raise UserError(f"{path} is damaged: {fault}; {_HINT}")
        try:
            uncertainty = Uncertainty.read(fitted, spec) if fitted else None
        except ValueError as error:
            raise UserError(f"{path} is damaged: {error}; {_HINT}") from None
    return ModelFile(spec, tensors, provenance, path.resolve(), uncertainty)


def _contents(path: Path) -> tuple[str, dict[str, Tensor]]:
    """Return the metadata's JSON, and the tensors."""
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("mlip")
            if text is None:
                raise UserError(f"{path} is a safetensors file, but not an mlip model")
            return text, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"{path} is truncated, unreadable or not an mlip model ({error})") from error


def _fault(tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str | None:
    """Return what is wrong with `tensors`, compared with those of a new model in float32."""
    if tensors.keys() != expected.keys() or any(tensors[name].shape != new.shape for name, new in expected.items()):
        return _MISFIT
    for name, new in expected.items():
        allowed = [new.dtype, torch.float64] if new.dtype == torch.float32 else [new.dtype]
        if (dtype := tensors[name].dtype) not in allowed:
            return f"its tensor {name} is of type {dtype}, and must be {' or '.join(map(str, allowed))}"
        if not tensors[name].isfinite().all() and new.isfinite().all():  # a plugin's mask may hold inf by design
            return f"its tensor {name} holds NaN or inf"
    return None
