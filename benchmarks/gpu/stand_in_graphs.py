"""CUDA graphs for the stand-in device: recording changes no tensor and refuses a wait, and a replay runs no Python."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu import stand_in


class Graph(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator._schema.is_mutable:
            self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(args[0])]
        result = operator(*args, **kwargs or {})
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self) -> None:
        with stand_in.counting():  # apart from what the host starts itself
            for operator, args, kwargs, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(old, Tensor) and old is not new:
                        old.copy_(new)


@contextlib.contextmanager
def _recording(graph: Graph, *_: Any) -> Iterator[None]:
    try:
        with stand_in.counting() as counts, graph:
            yield
    finally:
        with torch.no_grad():
            for tensor, before in reversed(graph.overwritten):
                tensor.copy_(before)
    if counts.waits or counts.copies:
        raise RuntimeError(f"operation not permitted when stream is capturing: {counts.waits}")


def in_place_of_cuda() -> contextlib.AbstractContextManager[Any]:
    idle = {name: mock.MagicMock() for name in ("Stream", "stream", "current_stream", "graph_pool_handle")}
    return mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph=_recording, **idle)
