"""Save and load sharded state with torch.distributed.checkpoint, in safetensors files and without pickle.

Each part is stored under `name@start`. A reader takes the elements that it needs from whichever slices
cover them, so state written on one layout loads on any other.
"""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from mlip.parallel.shards import Slice
from mlip.parallel.world import World
from mlip.system.atomic import write_to_disk


def save_slices(folder: Path, slices: Mapping[str, Slice], world: World) -> dict[str, int]:
    """Write each rank's slices, those that several ranks hold only once. Rank 0 gets each file's checksum."""
    tensors = {f"{name}@{part.start}": part.values.reshape(-1) for name, part in slices.items() if part.values.numel()}
    writer = _Writer(folder / f"rank-{world.rank}.safetensors")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save(tensors, storage_writer=writer, no_dist=world.size == 1)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        if not isinstance(cause, OSError):
            raise cause from None
        raise OSError(cause.errno, f"{cause.strerror} on rank {rank}") from None
    return writer.checksums


def stored_names(folder: Path) -> set[str]:
    names = set()
    for path in folder.glob("rank-*.safetensors"):
        with safe_open(path, "pt") as file:
            names |= {key.rpartition("@")[0] for key in file.keys()}  # noqa: SIM118
    return names


def load_slices(folder: Path, slices: Mapping[str, Slice]) -> None:
    """Fill `slices` in place."""
    with ExitStack() as stack:
        stored = defaultdict(list)
        for path in folder.glob("rank-*.safetensors"):
            file = stack.enter_context(safe_open(path, "pt"))
            for key in file.keys():  # noqa: SIM118
                name, _, start = key.rpartition("@")
                stored[name].append((int(start), file.get_slice(key)))
        for name, part in slices.items():
            values, filled = part.values.view(-1), 0
            for start, source in stored[name]:
                low, high = max(start, part.start), min(start + source.get_shape()[0], part.start + len(values))
                if low < high:
                    values[low - part.start : high - part.start] = source[low - start : high - start]
                    filled += high - low
            if filled != len(values):
                raise ValueError(f"{folder} does not hold all of {name}")


class _Writer(dcp.FileSystemWriter):
    """This writer makes one safetensors file a rank, and none of the pickled metadata."""

    def __init__(self, file: Path) -> None:
        super().__init__(file.parent)
        self.file = file
        self.checksums: dict[str, int] = {}

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        content = save({item.index.fqn: planner.resolve_data(item).to("cpu", copy=True) for item in plan.items})
        write_to_disk(self.file, content)
        written = (self.file.name, zlib.crc32(content))
        future: Future[list[WriteResult]] = Future()
        future.set_result([WriteResult(dcp.metadata.MetadataIndex(self.file.name), len(content), written)])
        return future

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        self.checksums = dict(result.storage_data for of_rank in results for result in of_rank)
