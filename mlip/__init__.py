"""A trainer for machine-learned interatomic potentials.

The public names are those in `__all__`, here and in `mlip.plugins`. All else is internal and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mlip.core.errors import TrainingError, UserError
from mlip.core.version import __version__ as __version__
from mlip.system.allocator import keep_freed_memory

if TYPE_CHECKING:
    from mlip.api import Model, Watch, evaluate, load, train
    from mlip.integrations.calculator import MLIPCalculator

__all__ = [
    "MLIPCalculator",
    "Model",
    "TrainingError",
    "UserError",
    "Watch",
    "evaluate",
    "keep_freed_memory",
    "load",
    "train",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help and most config errors do not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'mlip' has no attribute {name!r}")
    module = "mlip.integrations.calculator" if name == "MLIPCalculator" else "mlip.api"
    return getattr(importlib.import_module(module), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
