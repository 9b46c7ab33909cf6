"""Cut a traced potential into stages, each of which needs the weights of only one of FSDP's units.

A block then has two stages, for the energy and for the forces, and each runs as a call of that block. To FSDP this is
an ordinary model that calls a module twice, so it gathers and frees the weights as it always does.
"""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import SymInt, Tensor, fx, nn

from mlip.models.compile.tracing import Backend, Compiled, Named, results_of


class Stages:
    def __init__(self, traced: fx.GraphModule, model: nn.Module, units: Sequence[nn.Module], backend: Backend) -> None:
        """Cut `traced`. An input that is named as a parameter or buffer of `model` is taken from there."""
        self._results = results_of(traced)
        self._own = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
        names = {module: name for name, module in model.named_modules()}
        unit_of = {key: names[unit] for unit in units for key, _ in unit.named_parameters(names[unit])}
        self._stages: list[tuple[str, Compiled]] = []
        cut, wanted = _cut(traced.graph, self._own, unit_of), set(self._results.values())
        while cut:  # from the last, since a stage returns what the later ones take
            unit, nodes = cut.pop()
            earlier = {node for _, before in cut for node in before}
            stage = Compiled(traced, [node for node in nodes if node in wanted], backend, earlier)
            self._stages.insert(0, (unit, stage))
            wanted.update(stage.inputs)

    def install(self, model: nn.Module) -> None:
        """Let the units of `model`, or of a copy, run stages. Before FSDP wraps them."""
        for unit in {model.get_submodule(name) for name, _ in self._stages if name}:
            vars(unit)["forward"] = functools.partial(_stage_or_forward, unit.forward)

    def __call__(self, model: nn.Module, tensors: Named) -> Named:
        values: dict[fx.Node, Tensor] = {}

        def run(stage: Compiled, *given: Tensor) -> tuple[Tensor, ...]:
            # Looked up only now, because FSDP swaps the parameters when it has gathered them.
            earlier = iter(given)
            inputs = [next(earlier) if node in values else find(node.meta["name"]) for node in stage.inputs]
            return stage(*inputs)

        def find(name: str) -> Tensor:
            tensor = operator.attrgetter(name)(model) if name in self._own else tensors[name]
            # FSDP v1 puts views in the place of parameters, and torch would compile again for another type.
            return tensor[...] if isinstance(tensor, nn.Parameter) and tensor.requires_grad else tensor

        for unit, stage in self._stages:
            # As arguments, so that FSDP sees when the backward pass has left the stage.
            given = [values[node] for node in stage.inputs if node in values]
            call = _Call(run, stage)
            outputs = operator.attrgetter(unit)(model)(call, *given) if unit else call(*given)
            values.update(zip(stage.outputs, outputs, strict=True))
        return {name: values[node] for name, node in self._results.items()}


class _Call(functools.partial[tuple[Tensor, ...]]):
    """Runs in place of a unit's own forward when it is that unit's first argument."""


def _stage_or_forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return args[0](*args[1:]) if args and isinstance(args[0], _Call) else forward(*args, **kwargs)


def _cut(graph: fx.Graph, own: Collection[str], unit_of: dict[str, str]) -> list[tuple[str, list[fx.Node]]]:
    """Return each stage's unit and nodes. Every stage computes sizes, and what depends on weights alone, itself."""
    names = {node: node.meta["name"] for node in graph.find_nodes(op="placeholder")}
    of_batch = {node for node, name in names.items() if name not in own}
    units_behind = {node: {unit_of[name]} for node, name in names.items() if name in unit_of}
    stages: list[tuple[str, list[fx.Node]]] = [("", [])]
    for node in (node for node in graph.nodes if node.op == "call_function"):
        units = {unit for source in node.all_input_nodes for unit in units_behind.get(source, ())}
        is_left = isinstance(node.meta.get("val"), SymInt) or of_batch.isdisjoint(node.all_input_nodes)
        if is_left and all(user.op != "output" for user in node.users):
            units_behind[node] = units
            continue
        if len(units) > 1:
            raise RuntimeError(f"one operation takes the weights of {' and '.join(sorted(units))}")
        if units - {stages[-1][0]}:  # what came before the first unit joins its stage
            stages.append((units.pop(), [] if stages[-1][0] else stages.pop()[1]))
        stages[-1][1].append(node)
        of_batch.add(node)
    return stages
