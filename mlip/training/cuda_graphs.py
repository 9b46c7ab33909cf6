"""Record a pass as a CUDA graph, once for each shape, and then start all its kernels with one call."""

import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from mlip.core.errors import first_line

log = logging.getLogger(__name__)

Named = dict[str, Tensor]
Pass = Callable[[Named], Tensor]


class CudaGraphs:
    """Records and replays a pass. It must never wait for the device, and all that it touches must stay in place."""

    def __init__(self) -> None:
        self._recordings: dict[Hashable, tuple[Any, Named, Tensor]] = {}  # a graph, and the tensors that it uses
        self._stream = torch.cuda.Stream()
        # The graphs share their memory. That is safe because each output is copied before the next replay.
        self._pool = torch.cuda.graph_pool_handle()
        self._has_failed = False

    @property
    def count(self) -> int:
        return len(self._recordings)

    def run(self, function: Pass, inputs: Named) -> Tensor:
        """Return `function(inputs)`, which must be the same function each time."""
        shape = tuple(tensor.shape for tensor in inputs.values())
        if shape in self._recordings:
            graph, its_inputs, its_output = self._recordings[shape]
            for dtype in {tensor.dtype for tensor in inputs.values()}:  # a list of one dtype is one kernel
                names = [name for name, tensor in inputs.items() if tensor.dtype == dtype]
                torch._foreach_copy_([its_inputs[name] for name in names], [inputs[name] for name in names])
            graph.replay()
            return its_output.clone()
        if self._has_failed:
            return function(inputs)
        # The real pass comes first, on the stream that records: libraries set themselves up on their first call.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = function(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._record(shape, function, {name: tensor.clone() for name, tensor in inputs.items()})
        return output

    def _record(self, shape: Hashable, function: Pass, inputs: Named) -> None:
        """Record the pass for this shape, which computes nothing."""
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context restores the stream if the inner one fails. NCCL's threads may go on calling CUDA.
            with torch.cuda.stream(self._stream), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                output = function(inputs)
        except RuntimeError as error:
            self._has_failed = True
            log.warning("going on without CUDA graphs, because recording one failed: %s", first_line(error))
        else:
            self._recordings[shape] = graph, inputs, output
