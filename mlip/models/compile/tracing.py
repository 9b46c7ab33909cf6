"""Record a function of tensors, with any backward pass inside it, as a plain graph, and compile that for all sizes.

torch.compile cannot differentiate twice. But the ordinary backward pass of a graph that holds the force pass is the
double backward. NequIP does the same (arXiv:2504.16068).
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext, is_concrete_int

Named = dict[str, Tensor]
Backend = str | Callable[..., Any]

# The indices are ours, and need no check. The other two fuse more operations into each kernel.
INDUCTOR = {"assert_indirect_indexing": False, "force_pointwise_cat": True, "aggressive_fusion": True}


def trace(function: Callable[[Named], Named], example: Named, sizes: Collection[int], fixed: Named) -> fx.GraphModule:
    """Trace `function(example | fixed)`. An input has its name in `meta["name"]`.

    Those axes of the example may vary that have one of these `sizes`.
    """
    mode, inputs, varying = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), [], []
    example = example | fixed
    for name, tensor in example.items():
        varies = [size in sizes and name not in fixed for size in tensor.shape]
        context: Any = StatelessSymbolicContext([DimDynamic.DUCK if one else DimDynamic.STATIC for one in varies])
        inputs.append(mode.from_tensor(tensor, symbolic_context=context))
        varying += [size for size, one in zip(inputs[-1].shape, varies, strict=True) if one]

    def positional(*tensors: Tensor) -> Named:
        return function(dict(zip(example, tensors, strict=True)))

    traced = make_fx(positional, tracing_mode="symbolic")(*inputs)
    if any(map(is_concrete_int, varying)):
        raise RuntimeError("the code fixes a size of the batch, as len(x) does; x.shape[0] does not")
    for node, name in zip(traced.graph.find_nodes(op="placeholder"), example, strict=True):
        node.meta["name"] = name
    # Autograd detaches the outputs that it saves. Left in, these nodes cut the second derivative, silently.
    for node in traced.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
        traced.graph.erase_node(node)
    traced.graph.eliminate_dead_code()
    return traced


def results_of(traced: fx.GraphModule) -> dict[str, fx.Node]:
    graph: Any = traced.graph
    return graph.process_outputs(graph.output_node().args[0])


class Compiled:
    """Runs the part of a traced function that computes `outputs`, from the `known` nodes or from its inputs.

    It is called with the values of `inputs`. The first call compiles it.
    """

    def __init__(
        self, traced: fx.GraphModule, outputs: list[fx.Node], backend: Backend, known: Collection[fx.Node] = ()
    ) -> None:
        needed = set(outputs)
        for node in reversed(traced.graph.nodes):
            if node in needed and node not in known:
                needed.update(node.all_input_nodes)
        nodes = [node for node in traced.graph.nodes if node in needed]
        self.inputs, self.outputs = [node for node in nodes if node in known or node.op == "placeholder"], outputs
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in self.inputs}
        for node in nodes:
            if node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        options: Any = INDUCTOR if backend == "inductor" else None
        self._function = torch.compile(fx.GraphModule(traced, graph), backend=backend, fullgraph=True, options=options)
        self._varying = [
            [axis for axis, size in enumerate(node.meta["val"].shape) if not is_concrete_int(size)]
            for node in self.inputs
        ]

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        for tensor, axes in zip(tensors, self._varying, strict=True):
            for axis in axes:
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
        return self._function(*tensors)
