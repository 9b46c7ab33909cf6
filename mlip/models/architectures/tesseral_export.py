"""Turn a Tesseral model of any version into the arrays that the native engine reads, which knows only one form.

What an older version lacks becomes zeros, and constant factors are folded into the matrices. A matrix is
[..., inputs, outputs]. A change of a name or of its meaning needs a new format of the potential file.
"""

from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mlip.nn.layers import conditioned


def export_tesseral(model: Any, conditions: Tensor | None) -> dict[str, Any]:
    """Return the arrays, with a row for each of the model's elements where they depend on it."""
    spec, constants, species = model.spec, model.spec.constants, torch.arange(len(model.spec.elements))
    scalars, first = conditioned(model.embedding(species), conditions), model.blocks[0].messages
    senders, receivers = first.source(scalars).chunk(2, -1)
    later = [_whole(block)[2] for block in model.blocks[1:]]
    of_edges = [first.radial.weight]
    of_edges += [
        torch.cat([block.messages.radial.weight, one]) for block, one in zip(model.blocks[1:], later, strict=True)
    ]
    shares = model.radial_shares(species) if spec.version >= 3 else torch.zeros(len(species), constants.radial_width)
    arrays = {
        "max_l": spec.arguments.max_l,
        "layers": len(model.blocks),
        "width": spec.width,
        "whole": len(later[0]) if later else 0,
        "cutoff": spec.cutoff,
        "scalars": scalars,
        "senders": senders,
        "receivers": 1 + constants.branch_scale * receivers,
        "readout": model.readout.weight * model.readout.multiplier,
        "radii": [constants.elements.radii[element] for element in spec.elements],
        "bessel_sizes": constants.basis.sizes(scalars)[1],
        "contact_rate": constants.contacts.rate,
        "envelope": astuple(constants.envelope),
        "radial_width": constants.radial_width,
        "radial_gain": constants.radial_gain,
        "radial_shares": shares + 0.5,
        **{f"radial.{n}": torch.cat([one.bias[None], one.weight.T]) for n, one in enumerate(model.radial[::2])},
        "radial.2": F.pad(torch.cat(of_edges).T, (0, 0, 1, 0)),
        "density_scale": constants.density_scale / max(spec.mean_neighbors, 1),
        "pair_steepness": constants.pair_steepness,
    }
    if spec.version >= 2:
        arrays |= {"contact_sizes": constants.contacts.sizes(scalars)[1], "density": model.density.weight}
        arrays |= {"pair_weights": constants.pair_scale * model.pairs.weights(species)}
        arrays |= {"offsets": model.pairs.offsets(species)}
    for index, block in enumerate(model.blocks):
        arrays |= {f"blocks.{index}.{name}": values for name, values in _of_block(block).items()}
    return arrays


def _of_block(block: Any) -> dict[str, Tensor]:
    (hidden, _, update), branch, width = block.update, block.branch_scale, block.left.outputs
    mix, scales = _by_degree(block.mix), torch.ones_like(update.bias)
    arrays = {"factors": torch.cat([_by_degree(block.left), _by_degree(block.right)], -1)}
    if not block.first:
        source, whole_mix, _ = _whole(block)
        arrays["source"] = torch.cat([_by_degree(block.messages.source), source], -1)
        mix = torch.cat([branch * mix[:, -width:], whole_mix], 1)
    if block.output is not None:  # so that the engine only adds the update of the scalars, and the product
        scales[:width], scales[width:] = branch, 1 / branch
        arrays["output"] = branch**2 * _by_degree(block.output)
    arrays |= {"mix": block.message_scale * mix, "hidden": hidden.weight.T, "hidden_bias": hidden.bias}
    return arrays | {"update": scales * update.weight.T, "update_bias": scales * update.bias}


def _whole(block: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return a later block's source, mixing and radial weights for the channels that it sends whole."""
    messages, mix = block.messages, _by_degree(block.mix)
    if messages.sends_all_degrees:
        return _by_degree(messages.whole_source), mix[:, : -block.left.outputs], messages.whole_radial.weight
    is_vector = (torch.arange(len(mix)) == 1)[:, None, None]
    return is_vector * messages.vector_source.weight.T, is_vector * mix, messages.vector_radial.weight


def _by_degree(layer: Any) -> Tensor:
    return torch.stack([linear.weight.T for linear in layer.degrees])
