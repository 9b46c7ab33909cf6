"""Lay out a model's exported arrays as kernel.cpp reads them.

In a model of one layer, all that an edge contributes is a harmonic times a function of its length and its two elements,
so those functions go into a table. No atom needs another's features, so each is finished before the next is begun.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mlip.core.conditions import State
from mlip.core.periodic_table import LAST_ELEMENT
from mlip.models.potential import Potential
from mlip.nn.spherical import fewest_axes

EXPORT_VERSION = 1  # of the arrays that the kernel was written for
INTERVALS = 512  # up to the cutoff. In each, a function is a cubic
NUDGE = 1e-5  # of an interval, for the slopes by finite differences
FURTHER = 8  # functions of an edge beside its message, padded
_MATRICES = "mix", "left", "right", "hidden", "update"
_KNOWN = {*_MATRICES, "version", "block_constants", "energy_constants", "to_grid", "from_grid", "hidden_bias"}
_KNOWN |= {"update_bias", "readout", "scalars", "learned_offsets", "binding_energies", "edge_functions", "closeness"}
_KNOWN |= {"pair_energies", "atom_energies", "frame_energy", "bond_functions", "gates", "cohesion_constants"}


def padded_width(width: int) -> int:
    return max(4, 1 << (width - 1).bit_length())


class Tables:
    """Holds a potential, which must be in float64, for some of its elements and for one head and state."""

    def __init__(self, potential: Potential, elements: tuple[int, ...], head: int, state: State) -> None:
        spec, step = potential.spec, potential.spec.cutoff / INTERVALS
        grid = step * torch.arange(INTERVALS + 1, dtype=torch.float64).clamp(min=1e-3)[:, None]
        grids = [grid + shift * step for shift in (0, -NUDGE, NUDGE)]
        exported = [potential.export(elements, head, state, lengths) for lengths in grids]
        arrays, self.width, self.max_l = exported[0], padded_width(spec.width), spec.arguments.max_l
        if arrays["version"] != EXPORT_VERSION or not arrays.keys() <= _KNOWN:  # it would leave a term out in silence
            raise NotImplementedError("the model exports other arrays than the kernel was written for")
        self.kind_of_number = np.zeros(LAST_ELEMENT + 1, np.int32)
        self.kind_of_number[list(elements)] = range(len(elements))
        # These two stay in float64, and the rest is in float32.
        self.atom_energies = arrays.get("atom_energies", torch.zeros(len(elements))).numpy()
        self.frame_energy = float(arrays.get("frame_energy", 0))

        of_elements = self._padded(arrays["scalars"]), arrays["learned_offsets"], arrays["binding_energies"][:, None]
        gates = arrays.get("gates", torch.zeros(len(elements), 3))
        pairs = np.ndindex(len(elements), len(elements))
        cubics = (self._cubics(*map(_functions, exported, grids, [pair] * 3)) for pair in pairs)
        parts = self._weights(arrays), [torch.cat([*of_elements, gates], 1)], cubics
        self._memory = [torch.cat([part.flatten().float() for part in group]) for group in parts]
        self.arguments = *(tensor.data_ptr() for tensor in self._memory), len(elements)  # the kernel's first four

    def _weights(self, arrays: dict[str, Tensor]) -> list[Tensor]:
        """Return the fields of the kernel's `Weights`, in their order."""
        axes, from_powers = map(torch.tensor, fewest_axes(self.max_l))
        of_grid = arrays["to_grid"], arrays["from_grid"].T / len(axes)
        of_sphere = F.pad(axes.T, (0, 16 - len(axes))), from_powers, *of_grid
        *matrices, update = (self._padded(self._padded(arrays[name]).mT) for name in _MATRICES)
        vectors = map(self._padded, (arrays["hidden_bias"], arrays["readout"], arrays["readout"] @ arrays["update"]))
        numbers = (arrays.get(f"{name}_constants", torch.zeros(3)) for name in ("block", "energy", "cohesion"))
        transposed = (one.mT for one in matrices)
        return [*numbers, *of_sphere, *matrices, *transposed, *vectors, update, self._padded(arrays["update_bias"])]

    def _cubics(self, here: Tensor, below: Tensor, above: Tensor) -> Tensor:
        """Return the kernel's `Cubic` for each interval, through the functions' values and slopes at its ends."""
        slopes = (above - below) / (2 * NUDGE)
        rise, first, second = here.diff(dim=0), slopes[:-1], slopes[1:]
        cubics = torch.stack([here[:-1], first, 3 * rise - 2 * first - second, first + second - 2 * rise], 1)
        return torch.cat([self._padded(cubics[..., :-FURTHER]).flatten(1), cubics[..., -FURTHER:].flatten(1)], 1)

    def _padded(self, values: Tensor) -> Tensor:
        return F.pad(values, (0, self.width - values.shape[-1]))


def _functions(arrays: dict[str, Tensor], lengths: Tensor, pair: tuple[int, ...]) -> Tensor:
    """Return the functions of an edge from one kind of atom to another, [lengths, width + FURTHER]."""
    # Times the length, the repulsion stays finite.
    repulsion = lengths * (arrays["pair_energies"][pair] if "pair_energies" in arrays else 0)
    bonds = arrays["bond_functions"][pair] if "bond_functions" in arrays else torch.zeros(len(lengths), 2)
    return F.pad(torch.cat([arrays["edge_functions"][pair], arrays["closeness"], repulsion, bonds], 1), (0, 2))
