"""Running inside someone else's program: neither depend on its torch settings, nor change them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_SIZED = {"empty", "zeros", "ones", "rand", "randn"}
_FLOATING = {*_SIZED, "eye", "linspace"}
_RANDOM = {"rand", "randn", "rand_like", "randn_like", "randint", "randperm", "normal", "bernoulli", "multinomial"}
_RANDOM |= {"normal_", "uniform_", "bernoulli_", "exponential_", "random_"}


@contextlib.contextmanager
def ordinary_torch() -> Iterator[None]:
    """Undo the caller's `no_grad`, `inference_mode`, autocast and default device, in this thread. Also a decorator."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextlib.contextmanager
def tf32(wanted: bool, device: torch.device) -> Iterator[None]:
    """The setting is the whole process's, so it is left alone where it would do nothing."""
    if device.type == "cpu":
        yield
        return
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if wanted else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class TooLarge(Exception):
    pass


class Seeded(TorchFunctionMode):
    """Modules that are built inside get float32 weights from a generator of their own.

    `manual_seed` and `set_default_dtype` would do the same, but for every thread of the process. Beyond `most`
    elements in all, TooLarge is raised before they are allocated.
    """

    def __init__(self, seed: int, most: float = math.inf) -> None:
        super().__init__()
        self.generator, self.room = torch.Generator().manual_seed(seed), most

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, dict(kwargs or {})
        if name in _SIZED and args:
            self.room -= math.prod(args[0] if isinstance(args[0], Sequence) else args)
            if self.room < 0:
                raise TooLarge
        if name in _FLOATING and kwargs.get("dtype") is None:
            kwargs["dtype"] = torch.float32
        if (name in _RANDOM or "generator" in kwargs) and kwargs.get("generator") is None:
            kwargs["generator"] = self.generator
        return function(*args, **kwargs)
