"""Energies and their gradient as one compiled graph, for all batch shapes.

torch.compile cannot differentiate twice. So the forward and force passes are first traced into a plain graph,
whose ordinary backward pass is then the double backward. NequIP does the same (arXiv:2504.16068).
"""

import copy
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from mlip.models.potential import Potential
from mlip.models.terms import Network, Outputs
from mlip.nn.neighborhood import Neighborhood
from mlip.nn.paired import PairedNeighborhood, pair_tables

TOLERANCES = {"float64": 1e-9, "float32": 5e-4, "bf16": 0.2}  # of a compiled result against the eager one, relative


class CompiledNetwork:
    """Stands in for `Network.eager`, but for the descriptors. Make it before the potential is wrapped."""

    def __init__(self, potential: Potential, backend: str | Callable[..., Any] = "inductor") -> None:
        tensors = dict(potential.named_parameters()) | dict(potential.named_buffers())
        self.fetch = operator.attrgetter(*tensors)  # at each call: FSDP swaps the parameters
        eager = copy.deepcopy(potential)
        species, neighborhood = _example(potential)
        traced = _trace(eager, tensors, (species, neighborhood.edge_vectors, *pair_tables(neighborhood)))
        options: Any = {"assert_indirect_indexing": False} if backend == "inductor" else None  # the indices are ours
        self.graph: Callable[..., Any] = torch.compile(traced, backend=backend, fullgraph=True, options=options)

        # Inductor can get a graph wrong without a word: torch 2.13 has been seen to read a sum before adding to it.
        found = _results(self._run(potential, species, neighborhood), potential, neighborhood)
        expected = _results(_with_gradient(eager, species, neighborhood), eager, neighborhood)
        floor = 0.01 * expected[0].norm()  # for a gradient that is all rounding
        tf32 = species.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        tolerance = TOLERANCES["bf16" if tf32 else potential.precision]
        for ours, theirs in zip(found, expected, strict=True):
            if not (ours - theirs).norm() <= tolerance * (theirs.norm() + floor):
                raise RuntimeError("the compiled graph does not give the model's energies and gradients")

    def __call__(self, potential: Potential, species: Tensor, neighborhood: Neighborhood) -> Outputs:
        outputs, vectors = self._run(potential, species, neighborhood), neighborhood.edge_vectors
        # Zero in value, and with the graph's gradient: the energies can then be differentiated like any term's.
        change = ((vectors - vectors.detach()) * outputs.pop("gradient")).sum((1, 2))
        return outputs | {"energies": outputs["energies"] + change}

    def _run(self, potential: Potential, species: Tensor, neighborhood: Neighborhood) -> Outputs:
        vectors, (slots, pairs) = neighborhood.edge_vectors, pair_tables(neighborhood)
        if min(len(pairs), *vectors.shape[:2]) < 2:  # the graph holds for sizes from 2
            return _with_gradient(potential, species, neighborhood)
        inputs = species, vectors.detach(), slots, pairs
        for tensor in inputs:
            for axis in range(max(1, tensor.ndim - 1)):
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
        return dict(self.graph(*inputs, *self.fetch(potential)))


def _with_gradient(potential: Potential, species: Tensor, neighborhood: Neighborhood) -> Outputs:
    """The network's outputs, and the `gradient` of the energies' sum by edge vector [atoms, slots, 3]."""
    (network,) = (term for term in potential.spec.terms if isinstance(term, Network))
    with torch.enable_grad():
        vectors = neighborhood.edge_vectors.detach().requires_grad_()
        outputs = network.eager(potential, species, dataclasses.replace(neighborhood, edge_vectors=vectors))
        (gradient,) = torch.autograd.grad(outputs["energies"].sum(), vectors, create_graph=True)
    del outputs["descriptors"]
    return outputs | {"gradient": gradient}


def _example(potential: Potential) -> tuple[Tensor, Neighborhood]:
    """61 atoms, 23 slots and 673 pairs: sizes that occur nowhere in a model, or tracing would confuse them."""
    atoms, device, cutoff = 61, potential.reference_energies.device, potential.spec.cutoff
    pairs = [(atom, (atom + step) % atoms) for atom in range(atoms) for step in range(1, 12)] + [(0, 30), (1, 31)]
    generator = torch.Generator().manual_seed(0)
    directions = nn.functional.normalize(torch.randn(len(pairs), 3, generator=generator, dtype=torch.float32))
    vectors = directions * cutoff * (0.45 + 0.6 * torch.rand(len(pairs), 1, generator=generator, dtype=torch.float32))
    edge_index = torch.tensor(pairs, device=device).T
    species = torch.arange(atoms, device=device) % len(potential.spec.elements)
    return species, Neighborhood.from_pairs(edge_index, vectors.to(device, potential.dtype), atoms, cutoff)


def _results(outputs: Outputs, potential: Potential, neighborhood: Neighborhood) -> list[Tensor]:
    """Pair forces, the other outputs, and the gradient of a loss on them all for each trainable parameter."""
    gradient = outputs.pop("gradient")
    forces = gradient - neighborhood.flip(gradient)  # a pair's two edges may divide the gradient in any way
    loss = forces.norm() + sum(values.mean() for values in outputs.values())
    trainable = [parameter for parameter in potential.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, trainable) if trainable else ()
    return [tensor.detach().double() for tensor in (forces, *outputs.values(), *gradients)]


def _trace(potential: Potential, tensors: dict[str, Tensor], example: tuple[Tensor, ...]) -> torch.fx.GraphModule:
    """`potential` is a copy made for this, and its forward is replaced."""

    def forward(species: Tensor, vectors: Tensor, slots: Tensor, pairs: Tensor) -> Outputs:
        neighborhood = PairedNeighborhood(vectors, slots[..., 0].flatten(), slots[..., 1].flatten(), slots, pairs)
        return _with_gradient(potential, species, neighborhood)

    def function(*inputs: Tensor) -> Outputs:
        return torch.func.functional_call(potential, dict(zip(tensors, inputs[4:], strict=True)), inputs[:4])

    vars(potential)["forward"] = forward
    mode = FakeTensorMode(shape_env=ShapeEnv())
    inputs = [mode.from_tensor(tensor) for tensor in example]
    inputs += [mode.from_tensor(tensor, static_shapes=True) for tensor in tensors.values()]
    traced = make_fx(function, tracing_mode="symbolic")(*inputs)
    # Autograd detaches the outputs that it saves. Left in, these nodes cut the second derivative, silently.
    for node in list(traced.graph.nodes):
        if node.target is torch.ops.aten.detach.default:
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced
