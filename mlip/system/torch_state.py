"""Run inside someone else's program, without depending on its torch settings or changing them."""

import contextlib
import math
import threading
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
    """Undo the caller's `no_grad`, `inference_mode`, autocast, TF32 and default device, in a block or a function."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(full_precision())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


def full_precision() -> contextlib._GeneratorContextManager[None]:
    """Keep float32 matrix products from being rounded to TF32 or bf16, in a block or a function."""
    return _PRECISION.borrowed(wants_tf32=False)


def tf32(wanted: bool, device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Round a GPU's float32 matrix products to TF32 if that is wanted, and otherwise none."""
    return _PRECISION.borrowed(wants_tf32=wanted and device.type != "cpu")


class _Precision:
    """This lends out torch's settings, which all threads share. The first user saves them, and the last restores."""

    def __init__(self) -> None:
        self._backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        self._lock, self._hosts = threading.Lock(), list[str]()
        self._wishes: dict[object, tuple[int, bool]] = {}  # a thread, and whether it wants TF32. Its latest counts

    @contextlib.contextmanager
    def borrowed(self, wants_tf32: bool) -> Iterator[None]:
        with self._lock:
            if not self._wishes:
                self._hosts = [backend.fp32_precision for backend in self._backends]
            self._wishes[ticket := object()] = threading.get_ident(), wants_tf32
            self._apply()
        try:
            yield
        finally:
            with self._lock:
                del self._wishes[ticket]
                self._apply()

    def _apply(self) -> None:
        by_thread = dict(self._wishes.values())
        values = ["tf32" if all(by_thread.values()) else "ieee", "ieee"] if by_thread else self._hosts
        for backend, value in zip(self._backends, values, strict=True):
            if not by_thread:  # a value that the host left to `torch.backends.fp32_precision` must follow that again
                backend.fp32_precision = "none"
            if backend.fp32_precision != value:
                backend.fp32_precision = value


_PRECISION = _Precision()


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
