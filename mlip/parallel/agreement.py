"""Compare the ranks' data, settings and code, since ranks that differ would compute nonsense together."""

import socket
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from safetensors.torch import save

from mlip.core.errors import UserError
from mlip.core.text import counted
from mlip.core.version import __version__
from mlip.models.file.model_file import ModelFile
from mlip.parallel.world import World
from mlip.system.installation import CODE_DIGEST


def check_agreement(world: World, values: Mapping[str, Any], models: Sequence[ModelFile] = ()) -> None:
    """Raise on all ranks if any differs from rank 0. All must call this. `values` are settings and digests of data."""
    if world.size == 1:
        return
    mine: dict[str, Any] = {"mlip version": __version__, "mlip source checksum": CODE_DIGEST}
    mine |= {"torch version": torch.__version__.partition("+")[0], **values}
    mine |= {f"model {number} (checksum)": _model_checksum(model) for number, model in enumerate(models, 1)}
    first = world.on_main(lambda: mine)
    differences = [
        f"  {key}: rank 0 has {first.get(key, 'none')}, rank {world.rank} has {mine.get(key, 'none')}"
        for key in first | mine
        if first.get(key) != mine.get(key)
    ]
    text = f"rank {world.rank} on {socket.gethostname()} differs from rank 0:\n" + "\n".join(differences)
    if found := [text for text in world.gather(text if differences else "") if text]:
        others = f"\nSo do {counted(len(found) - 1, 'more rank')}." if found[1:] else ""
        raise UserError(f"{found[0]}{others}\nGive every rank the same data, command and installation")


def _model_checksum(model: ModelFile) -> int:
    tensors = save({name: tensor.cpu().clone() for name, tensor in model.tensors.items()})
    return zlib.crc32(repr(model.spec).encode() + tensors)
