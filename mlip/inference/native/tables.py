"""The arrays that kernel.cpp reads, from a model.

In a model of one layer, all that an edge contributes is a harmonic times a function of its length and its two elements,
so those functions go into a table. No atom needs another's features, so each is finished before the next is begun.
"""

import numpy as np
import torch
from torch import Tensor, nn

from mlip.models.architectures.tesseral import Tesseral
from mlip.models.backbone import ModelSpec
from mlip.models.potential import Potential
from mlip.models.terms.basic import Network, Repulsion
from mlip.nn.spherical import fewest_axes

INTERVALS = 512  # up to the cutoff. In each, a function is a cubic
MOST_ELEMENTS = 12  # each pair of them has a table
MOST_WIDTH = 128
_TERMS = {"network", "references", "repulsion", "state_energies", "lone_atoms"}


def can_tabulate(spec: ModelSpec) -> bool:
    is_fit = spec.arguments.name == "tesseral" and spec.version == 2 and spec.arguments.layers == 1
    return is_fit and spec.width <= MOST_WIDTH and not spec.outputs and {term.name for term in spec.terms} <= _TERMS


def padded_width(spec: ModelSpec) -> int:
    return max(4, 1 << (spec.width - 1).bit_length())


class Tables:
    """Of a potential in float64, for some elements, and the head and state at `point`. All arrays are in float32."""

    def __init__(self, potential: Potential, elements: tuple[int, ...], point: tuple[float, ...]) -> None:
        assert isinstance(potential.backbone, Tesseral)
        self._spec, self._backbone = spec, backbone = potential.spec, potential.backbone
        (self._network,) = (term for term in spec.terms if isinstance(term, Network))
        self._numbers = torch.tensor(elements)
        self._species = species = potential.species_of_number[self._numbers]
        knots, head = torch.from_numpy(spec.conditions.weights(np.array([point]))), int(point[0])
        self._scalars = backbone.embedding(species) + (potential.conditioning(knots) if potential.conditioning else 0)
        references, binding = (offsets[species] for offsets in potential.offsets_of(head))
        self.reference_energies = references.numpy()  # these two stay in float64
        self.state_energy = float(knots[0] @ potential.state_energies[head]) if spec.conditions.states[1:] else 0.0

        block = backbone.get_submodule("blocks.0")
        offsets = backbone.pairs.offsets(species) + backbone.readout(block.get_parameter("update.2.bias"))
        self.weights = _flat(self._weights(block))
        self.elements = _flat([torch.cat([self._padded(self._scalars), offsets, binding[:, None]], 1)])
        self.cubics = _flat([self._cubics(pair) for pair in torch.cartesian_prod(*[torch.arange(len(elements))] * 2)])

    def _weights(self, block: nn.Module) -> list[Tensor]:
        """In the order of the kernel's `Weights`."""
        spec, backbone, network, max_l = self._spec, self._backbone, self._network, self._spec.arguments.max_l
        neighbors, sphere = max(spec.mean_neighbors, 1), backbone.sphere
        numbers = [
            spec.cutoff,
            neighbors**-0.5,
            spec.constants.density_scale / neighbors,
            1 / ((max_l + 3) * spec.width),
        ]
        numbers += [network.energy_limit, spec.energy_scale, network.switch_steepness]
        axes, from_powers = map(torch.tensor, fewest_axes(max_l))
        of_sphere = [self._padded(axes.T, 16), from_powers, sphere.to_grid, sphere.from_grid.T / len(axes)]
        by_degree = [torch.stack([*block.get_submodule(name).parameters()]) for name in ("mix", "left", "right")]
        hidden = block.get_parameter("update.0.weight").unflatten(1, (max_l + 3, -1)).transpose(0, 1)
        matrices = [self._padded(self._padded(stack).mT) for stack in (*by_degree, hidden)]
        readout = backbone.readout(torch.eye(spec.width, dtype=torch.float64))
        vectors = block.get_parameter("update.0.bias"), readout, readout @ block.get_parameter("update.2.weight")
        return [
            torch.tensor(numbers),
            *of_sphere,
            *matrices,
            *(one.mT for one in matrices),
            *map(self._padded, vectors),
            self._padded(self._padded(block.get_parameter("update.2.weight")).mT),
            self._padded(block.get_parameter("update.2.bias")),
        ]

    def _cubics(self, pair: Tensor) -> Tensor:
        """The kernel's `Cubic` for each interval, through the functions' values and slopes at its ends."""
        step = self._spec.cutoff / INTERVALS
        lengths = step * torch.arange(INTERVALS + 1, dtype=torch.float64).clamp(min=1e-3)[:, None]
        here, below, above = (self._functions(lengths + shift * step, pair) for shift in (0, -1e-5, 1e-5))
        slopes = (above - below) / 2e-5
        rise, first, second = here.diff(dim=0), slopes[:-1], slopes[1:]
        cubics = torch.stack([here[:-1], first, 3 * rise - 2 * first - second, first + second - 2 * rise], 1)
        return torch.cat([self._padded(cubics[..., :-4]).flatten(1), cubics[..., -4:].flatten(1)], 1)

    def _functions(self, lengths: Tensor, pair: Tensor) -> Tensor:
        """[lengths, width + 4], for the edges from an atom of one kind to its neighbours of another."""
        cutoff, repulsion = self._spec.cutoff, torch.zeros_like(lengths)
        for term in (term for term in self._spec.terms if isinstance(term, Repulsion)):
            numbers = self._numbers[pair, None].expand(2, len(lengths))
            repulsion = lengths * term.halves(numbers, lengths[:, 0], term.ends(numbers, cutoff))[:, None]
        learned = self._backbone.edge_functions(lengths, self._scalars[pair], self._species[pair])
        return torch.cat([learned, self._network.switch_envelope((lengths / cutoff).square()), repulsion], 1)

    def _padded(self, values: Tensor, size: int = 0) -> Tensor:
        return nn.functional.pad(values, (0, (size or padded_width(self._spec)) - values.shape[-1]))


def _flat(parts: list[Tensor]) -> np.ndarray:
    return torch.cat([part.flatten().float() for part in parts]).numpy()
