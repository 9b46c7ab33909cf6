"""`model.safetensors`: tensors and JSON metadata, with no pickle and no class paths. See docs/formats.md."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mlip.atomic import write_atomically
from mlip.errors import UserError
from mlip.models.backbone import ModelSpec
from mlip.models.metadata import read_spec, write_spec
from mlip.models.potential import Potential

MODEL_NAME = "model.safetensors"
SPARE = 50_000_000  # elements that a model may allocate beyond what its file could hold


@dataclass(frozen=True)
class ModelFile:
    spec: ModelSpec
    tensors: Mapping[str, Tensor]
    provenance: Mapping[str, Any]
    path: Path | None = None  # from which it was read

    def potential(self, precision: str = "float32", device: torch.device | str = "cpu") -> Potential:
        """Ready to predict: in evaluation mode, with frozen weights."""
        potential = Potential(self.spec, precision)
        potential.load_state_dict(self.tensors)
        return potential.to(device).eval().requires_grad_(False)

    def save(self, path: Path) -> None:
        metadata = write_spec(self.spec) | {"provenance": self.provenance}
        tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in self.tensors.items()}
        write_atomically(path, save(tensors, {"mlip": json.dumps(metadata)}))


def find_model(path: str | os.PathLike[str]) -> Path:
    """The model file that a file, run folder or checkpoint folder stands for."""
    mend = "give a model file, a run folder or a checkpoint folder"
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"an object of type {type(path).__name__} is not a model; {mend}")
    path = Path(path).expanduser()
    if not (file := path / MODEL_NAME if path.is_dir() else path).is_file():
        raise UserError(f"{file} does not exist; {mend}")
    return file


def read_model(path: str | os.PathLike[str]) -> ModelFile:
    path = find_model(path)
    try:
        with safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get("mlip")
            if header is None:
                raise UserError(f"{path} is a safetensors file, but not an mlip model")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is truncated, unreadable or not an mlip model ({error})") from error
    try:
        metadata = json.loads(header)
        spec = read_spec(metadata)
        model = ModelFile(spec, tensors, dict(metadata["provenance"]), path.resolve())
        fits = _shapes(tensors) == _shapes(Potential(spec, most=SPARE + path.stat().st_size).state_dict())
    except MemoryError:
        fits = False
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, ArithmeticError) as error:
        raise UserError(f"{path}: the model's metadata is damaged ({error!r})") from error
    if not fits:
        raise UserError(f"{path} is damaged: its tensors do not fit the architecture that it names")
    return model


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
