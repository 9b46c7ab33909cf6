"""Carry a trained model's tensors over to a potential that has further elements, heads, states or outputs."""

import numpy as np
import torch

from mlip.core.conditions import HEAD_AXIS
from mlip.models.file.model_file import ModelFile
from mlip.models.potential import Potential
from mlip.nn.layers import parameter_roles

_BY_CONDITION = ("conditioning.table", "state_energies", "reference_energies", "binding_energies")


def take_over(potential: Potential, source: ModelFile) -> None:
    """Set the potential's tensors so that it computes what `source` did, wherever that had an answer."""
    roles, tensors = parameter_roles(potential), potential.state_dict()
    if "conditioned_readout.2.weight" in tensors and not source.spec.conditions.knots:
        tensors["conditioned_readout.2.weight"].zero_()
    for name, old in source.tensors.items():
        if name not in _BY_CONDITION:
            if name in roles and roles[name].is_table:  # a new element starts near the average one
                tensors[name].mul_(0.1).add_(old.mean(0).to(tensors[name].device))
            tensors[name][tuple(map(slice, old.shape))] = old
    _take_over_conditions(potential, source)


def _take_over_conditions(potential: Potential, source: ModelFile) -> None:
    """Start a new charge or spin between the old ones, and a new head as the first."""
    old, new, tensors = source.spec.conditions, potential.spec.conditions, potential.state_dict()
    parents = [head if head < old.head_count else 0 for head in range(new.head_count)]
    for name in ("reference_energies", "binding_energies"):
        by_head = source.tensors[name].view(old.head_count, -1)
        tensors[name].view(new.head_count, -1)[:, : by_head.shape[1]] = by_head[parents]
    if not new.knots:
        return
    points = np.array([[parents[int(value)] if axis == HEAD_AXIS else value] * 3 for axis, value in new.knots], float)
    is_same_axis = np.equal.outer([knot.axis for knot in new.knots], [knot.axis for knot in old.knots])
    mixing = torch.from_numpy(old.weights(points) * is_same_axis)  # [new knots, old knots]
    table = source.tensors.get("conditioning.table", torch.zeros(0, source.spec.width))
    tensors["conditioning.table"].copy_(mixing @ table.double())
    if "state_energies" in source.tensors:
        tensors["state_energies"].copy_(source.tensors["state_energies"][parents] @ mixing.T)


def copy_head(potential: Potential, source: int, target: int) -> None:
    for name, tensor in potential.state_dict().items():
        if name in _BY_CONDITION:  # the heads' knots come first
            tensor[target] = tensor[source]
