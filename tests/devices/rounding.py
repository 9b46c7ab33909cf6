"""TF32 is emulated on the CPU: while torch's setting is on, float32 matrix products round their factors."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

BACKENDS = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul


def settings():
    return [backend.fp32_precision for backend in BACKENDS]


class Emulation(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "bmm", "addmm", "matmul", "linear") and settings()[0] == "tf32":
            args = [*args[:-2], *map(self.rounded, args[-2:])]
        return function(*args, **(kwargs or {}))

    @staticmethod
    def rounded(factor):
        """Return it with the 10 bits of TF32's mantissa."""
        is_float32 = getattr(factor, "dtype", None) == torch.float32
        return ((factor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) if is_float32 else factor


@contextlib.contextmanager
def defaults_restored():
    """Put torch's defaults back after a test that plays the host."""
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend in (torch.backends, *BACKENDS):
            backend.fp32_precision = "none"
