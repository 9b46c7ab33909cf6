"""Wrap the long-range sum and its derivatives in one operator, which a compiled graph calls and does not look into."""

from typing import Any

import torch
from torch import Tensor

from mlip.models.terms.ewald import smeared_energies

_AUTOGRAD = "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"


def opaque_energies(charges: Tensor, positions: Tensor, cells: Tensor, *others: Any) -> Tensor:
    """Stands in for `smeared_energies`."""
    return _derivative([charges, positions, cells], [], *others)[0]


@torch.library.custom_op("mlip::smeared_derivative", mutates_args=())
def _derivative(
    inputs: list[Tensor], counts: list[int], frame_of_atom: Tensor, pbc: Tensor, width: float, spacing: float
) -> list[Tensor]:
    """Return the energies, or after one backward pass for each of `counts`, the gradients by so many first `inputs`.

    The inputs that follow those are the gradients that the pass starts from.
    """
    # Inside an operator torch switches autograd off, in a way that only these private calls undo.
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in _AUTOGRAD:
        excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        inputs = [tensor.detach().requires_grad_(bool(counts)) for tensor in inputs]
        outputs = [smeared_energies(inputs[0], inputs[1], inputs[2], frame_of_atom, pbc, width, spacing)]
        for order, count in enumerate(counts, 1):
            starts = zip(outputs, inputs[count:], strict=False)
            total = torch.stack([(output * start).sum() for output, start in starts]).sum()
            is_last = order == len(counts)
            outputs = [*torch.autograd.grad(total, inputs[:count], create_graph=not is_last, materialize_grads=True)]
        return [output.detach().clone(memory_format=torch.contiguous_format) for output in outputs]


@_derivative.register_fake
def _shapes(inputs: list[Tensor], counts: list[int], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs[: counts[-1] if counts else 1]]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.counts, frame_of_atom, pbc, *ctx.constants = inputs
    ctx.save_for_backward(*tensors, frame_of_atom, pbc)


def _differentiate_again(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    *tensors, frame_of_atom, pbc = ctx.saved_tensors
    found = _derivative([*tensors, *gradients], [*ctx.counts, len(tensors)], frame_of_atom, pbc, *ctx.constants)
    return found, None if ctx.counts else [], None, None, None, None


_derivative.register_autograd(_differentiate_again, setup_context=_keep_inputs)
