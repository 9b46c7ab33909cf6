"""A second device for a machine that has none. It computes on the CPU, and behaves as a GPU does towards the host.

It refuses an operation on tensors of both devices, and notes each kernel, each copy and each wait. It takes torch's
slot for another accelerator for the rest of the process, so a test must start a process of its own for it.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE = torch.device("standin", 0)
torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16]

# Under CUDA, these hand the host a value or a size that the device computed.
_WAITING = {"_local_scalar_dense", "nonzero", "bincount", "masked_select", "equal", "_unique2", "unique_dim"}
_WAITING |= {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


@dataclass
class Counts:
    """By operator."""

    kernels: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)
    copies: int = 0  # from the host


class OnDevice(Tensor):
    held: Tensor

    @staticmethod
    def __new__(cls: Any, held: Tensor) -> "OnDevice":
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = Tensor._make_wrapper_subclass(cls, held.shape, **layout, device=DEVICE)
        tensor.held = held
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self) -> str:
        return f"OnDevice({self.held})"

    def tolist(self) -> Any:
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(operator, args, kwargs or {})


_counts = [Counts()]


def _run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, counts = operator.overloadpacket.__name__, _counts[-1]
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    on_device, on_host = ([t for t in tensors if isinstance(t, OnDevice) == wanted] for wanted in (True, False))
    target = kwargs.get("device") or (args[0].device if name == "copy_" else DEVICE if on_device else None)
    stays = target is not None and target.type == DEVICE.type
    if not on_device and not stays:
        return operator(*args, **kwargs)

    if name in ("_to_copy", "copy_") and (on_host or not stays):
        is_async = stays and (kwargs.get("non_blocking") or args[2:] == (True,)) and hasattr(on_host[0], "is_locked")
        counts.copies += stays
        counts.waits.update([] if is_async else ["copy to the device" if stays else "copy to the host"])
    elif any(tensor.ndim for tensor in on_host):  # CUDA takes a host's scalar as a number
        raise RuntimeError(f"{operator} got tensors on {DEVICE} and on the CPU")
    elif not operator.is_view and name not in _NO_KERNEL:
        is_masking = name in _INDEXING and any(index.dtype == torch.bool for index in args[1] if index is not None)
        counts.waits.update([name] if name in _WAITING or is_masking else [])
        counts.kernels[name] += _kernels(name, args)

    held_args, held_kwargs = tree_map(lambda x: x.held if isinstance(x, OnDevice) else x, (args, kwargs))
    if "device" in kwargs:
        held_kwargs["device"] = torch.device("cpu")
    result = operator(*held_args, **held_kwargs)
    if not stays or result is None:
        return result
    result = tree_map(lambda x: OnDevice(x) if isinstance(x, Tensor) else x, result)
    return return_and_correct_aliasing(operator, args, kwargs, result)


def _kernels(name: str, args: Any) -> int:
    if name == "linalg_qr":  # cuSOLVER has no batched form
        return args[0].shape[:-2].numel()
    if name.startswith("_foreach"):  # one kernel for all, if their dtypes and strides allow it
        lists = [tensors for tensors in args if isinstance(tensors, list) and isinstance(tensors[0], Tensor)]
        dtypes = {tensor.dtype for tensors in lists for tensor in tensors}
        return 1 if len(dtypes) == 1 and all(t.is_contiguous() for ts in lists for t in ts) else len(lists[0])
    return 1


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(operator, args, kwargs or {})


class _AboveDispatch(TorchFunctionMode):
    """What torch does not show to a dispatch mode."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.pin_memory:
            copy = args[0].clone()
            copy.is_locked = True
            return copy
        if function is Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device"):
            return function(*args, **kwargs | {"device": None}).to(kwargs["device"])
        return function(*args, **kwargs)


@contextlib.contextmanager
def plugged_in() -> Iterator[torch.device]:
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # `.data` cannot change a tensor's class
    with torch.autograd.set_multithreading_enabled(False), _AboveDispatch(), _Mode():
        yield DEVICE


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """What happens inside counts here, and not in an enclosing count."""
    _counts.append(Counts())
    try:
        yield _counts[-1]
    finally:
        _counts.pop()
