"""Compile a potential if that is possible here. Importing this module does not import torch's compiler."""

import logging
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from torch import nn

from mlip.core.errors import first_line
from mlip.core.outputs import USUAL
from mlip.models.potential import Potential

if TYPE_CHECKING:
    from mlip.models.compile.compiled import CompiledPotential

log = logging.getLogger(__name__)

BACKEND = "inductor"


def try_compiling(
    potential: Potential, outputs: Collection[str] = USUAL, units: Sequence[nn.Module] = (), in_rows: bool = False
) -> "CompiledPotential | None":
    """Return a `CompiledPotential` with these arguments, or warn and return None."""
    start = time.monotonic()
    try:
        from mlip.models.compile.compiled import CompiledPotential  # slow to import, and it uses torch's private hooks

        compiled = CompiledPotential(potential, outputs, units, in_rows, BACKEND)
    except Exception as error:  # no compiler, or any of the many ways in which compilation fails: eager still works
        log.warning("not compiling, because it failed: %s", first_line(error))
        return None
    log.info("Compiled in %.0f s", time.monotonic() - start)
    return compiled
