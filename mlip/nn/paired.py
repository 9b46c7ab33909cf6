"""This is the neighbourhood that the compiler sees: it computes a filter once a pair, and never scatters features.

The gradients of the operators here are again these operators. They only gather, so the compiler fuses each
into one loop, at any order of derivative. Uncompiled they would be slower than those of `Neighborhood`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

from mlip.nn.neighborhood import Neighborhood


class PairedNeighborhood(Neighborhood):
    def of_neighbors(self, values: Tensor) -> Tensor:
        return self.flip(self.to_rows(values)[:, None].expand(*self.slots.shape[:2], *values.shape[1:]))

    def flip(self, values: Tensor) -> Tensor:
        return _move(_FLIP, values, self.slots, self.pairs)

    def per_pair(self, values: Tensor) -> Tensor:
        return _move(_TO_PAIRS, values, self.slots, self.pairs)

    def convolve(self, filters: Tensor, values: Tensor) -> Tensor:
        return self.to_atoms(_derivative(_RECEIVERS, [self.to_rows(values), filters[:, None]], self.slots, self.pairs))

    def convolve_along(self, directions: Tensor, filters: Tensor, values: Tensor) -> Tensor:
        factors = [self.to_rows(values)[:, None], filters[:, None], directions[..., None]]
        return self.to_atoms(_derivative(_RECEIVERS, factors, self.slots, self.pairs))


def _operator(function: Callable[..., Tensor]) -> Any:
    """Make an operator that tracing keeps whole, and that the compiler opens once both passes are settled.

    Opened any earlier, its gradient would be a scatter, or the forward pass would save all that it gathered.
    """
    operator = torch.library.custom_op(f"mlip::{function.__name__.strip('_')}", function, mutates_args=())
    operator.register_fake(function)
    opened = register_graph_pattern(CallFunctionVarArgs(operator._opoverload), pass_dict=pass_patterns[0])
    opened(lambda match, *inputs: match.replace_by_example(function, inputs))
    return operator


_FLIP, _TO_PAIRS, _TO_SLOTS = 0, 1, -1  # the gradient of each is its negative


@_operator
def _move(how: int, values: Tensor, slots: Tensor, pairs: Tensor) -> Tensor:
    """Move values to each edge's other end, from each pair's first slot to the pair, or back with zeros elsewhere."""
    if how == _FLIP:
        return values[slots[..., 0], slots[..., 1]].contiguous()
    if how == _TO_PAIRS:
        return values[pairs[:, 0], pairs[:, 2]].contiguous()
    return (values[slots[..., 2]] * slots[..., 3, None].clamp(min=0)).contiguous()


_RECEIVERS, _SENDERS, _FILTERS, _DIRECTIONS = range(4)


@_operator
def _derivative(by: int, others: list[Tensor], slots: Tensor, pairs: Tensor) -> Tensor:
    """Differentiate the sum over edges of `receiver * sender * filter`, perhaps times `direction`, by one factor.

    A convolution is the derivative by the receivers. The sum is linear in each factor, so every further derivative
    is this operator again. `others` are the rest, in that order, as [atoms or pairs, components or 1, channels or 1].
    """
    has_direction = len(others) == 3  # then a pair's two edges differ in sign
    if by in (_RECEIVERS, _SENDERS):
        return _sum_over_slots(by, others[0], others[1:], slots, has_direction).contiguous()
    (receivers, senders, *of_pairs), (first, second, _) = others, pairs.unbind(-1)
    along, against = receivers[first] * senders[second], receivers[second] * senders[first]
    terms = math.prod(of_pairs, start=torch.add(along, against, alpha=-1 if has_direction else 1))
    # A filter has no components, and a direction no channels.
    return terms.sum(1 if by == _FILTERS else 2, keepdim=True).contiguous()


def _sum_over_slots(by: int, of_atoms: Tensor, of_pairs: list[Tensor], slots: Tensor, has_direction: bool) -> Tensor:
    neighbors, _, pair, signs = slots.unbind(-1)
    signs = signs if has_direction else signs.abs()  # zero in an unused slot
    terms = math.prod((factor[pair] for factor in of_pairs), start=of_atoms[neighbors] * signs[..., None, None])
    if has_direction and by == _SENDERS:  # a sender is a scalar, and sees each edge from its other end
        terms = -terms.sum(2, keepdim=True)
    return terms.sum(1)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.mode, operands, *tables = inputs
    ctx.save_for_backward(*(operands if isinstance(operands, list) else ()), *tables)  # a move needs only the tables


def _move_back(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return None, _move(-ctx.mode, gradient, *ctx.saved_tensors), None, None


def _differentiate_again(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    *factors, slots, pairs = ctx.saved_tensors
    factors.insert(ctx.mode, gradient)
    others = (by for by in range(len(factors)) if by != ctx.mode)
    return None, [_derivative(by, factors[:by] + factors[by + 1 :], slots, pairs) for by in others], None, None


_move.register_autograd(_move_back, setup_context=_keep_inputs)
_derivative.register_autograd(_differentiate_again, setup_context=_keep_inputs)
