"""Sum the Coulomb energy of Gaussian charges: directly in a molecule, and on a mesh in a periodic cell.

Charges are in e and lengths in Å, so energies are in e²/Å. All is in float64. The sizes here depend on each frame's
cell, so this runs on its own, frame by frame, also inside a compiled model.
"""

import math

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from mlip.core.errors import UserError

NODES = 5  # mesh points along each axis that a charge is spread over
SLAB_GAP = 2.0  # between a slab and its images, in lengths of its longer side. They then interact as e^(-2π × this)
MAX_MESH = 2**28  # points
NO_WIRES = "model.electrostatics=true needs no, two or three periodic directions; make a wire periodic in all three"


def smeared(distances: Tensor, width: float) -> Tensor:
    """Return the energy of two unit charges whose Gaussians have the standard deviation `width` between them."""
    return torch.erf(distances / (math.sqrt(2) * width)) / distances


def smeared_energies(
    charges: Tensor, positions: Tensor, cells: Tensor, frame_of_atom: Tensor, pbc: Tensor, width: float, spacing: float
) -> Tensor:
    """Return half of each atom's energy with all others and all images. A mesh has at most this `spacing`."""
    sizes = torch.bincount(frame_of_atom, minlength=len(cells)).tolist()
    potentials, frames = [charges[:0]], zip(charges.split(sizes), positions.split(sizes), strict=True)
    for (own, places), cell, is_periodic in zip(frames, cells, pbc.tolist(), strict=False):
        if not any(is_periodic) or not len(own):
            potentials.append(_in_molecule(own, places, width))
        elif all(is_periodic):
            potentials.append(_in_crystal(own, places, cell, width, spacing))
        elif sum(is_periodic) == 2:
            first, second = (side for side, repeats in zip(cell, is_periodic, strict=True) if repeats)
            potentials.append(_in_slab(own, places, first, second, width, spacing))
        else:
            raise UserError(NO_WIRES)
    return charges * torch.cat(potentials) / 2


def _in_molecule(charges: Tensor, positions: Tensor, width: float) -> Tensor:
    """Return the potential at each atom, by a sum over all others."""
    squares = (positions[:, None] - positions).square().sum(-1)
    is_other = squares > 0
    return smeared(squares.where(is_other, 1).sqrt(), width).where(is_other, 0) @ charges


def _in_crystal(charges: Tensor, positions: Tensor, cell: Tensor, width: float, spacing: float) -> Tensor:
    """Return the potential at each atom by particle-mesh Ewald. A charged cell has a uniform opposite background."""
    from torchpme.lib import MeshInterpolator  # slow to import

    # The allowance keeps a cell of a round length from lying on the edge between two meshes.
    counts = (cell.norm(dim=1) / spacing - 0.0123).ceil().clamp(1, MAX_MESH + 1).tolist()
    shape = [next_fast_len(int(count), real=True) for count in counts]
    if math.prod(shape) > MAX_MESH:
        raise UserError(f"electrostatics needs a mesh of {shape} points here, beyond the limit of {MAX_MESH:,} in all")
    mesh = MeshInterpolator(cell, torch.tensor(shape, device=cell.device), NODES, method="P3M")
    mesh.compute_weights(positions)
    density = torch.fft.rfftn(mesh.points_to_mesh(charges[:, None])[0])
    on_mesh = torch.fft.irfftn(density * _influence(cell, shape, width), shape, norm="forward")
    background = 2 * math.pi * width**2 * charges.sum()
    of_itself = charges * math.sqrt(2 / math.pi) / width
    return (mesh.mesh_to_points(on_mesh[None])[:, 0] - background) / torch.linalg.det(cell).abs() - of_itself


def _influence(cell: Tensor, shape: list[int], width: float) -> Tensor:
    """Return the Fourier transform of `smeared`, over the square of that of the spreading.

    torch-pme's own filter takes the latter along x, y and z, which is right only for a cell that lies along those.
    """
    like = {"dtype": cell.dtype, "device": cell.device}
    turns = [torch.fft.fftfreq(shape[0], **like), torch.fft.fftfreq(shape[1], **like)]
    turns = [turns[0][:, None, None], turns[1][:, None], torch.fft.rfftfreq(shape[2], **like)]  # for each mesh step
    h, k, l = (2 * math.pi * count * turn for count, turn in zip(shape, turns, strict=True))  # noqa: E741
    metric = torch.linalg.inv(cell @ cell.T)
    in_plane = metric[0, 0] * h**2 + 2 * metric[0, 1] * h * k + metric[1, 1] * k**2
    squares = in_plane + (2 * metric[0, 2] * h + 2 * metric[1, 2] * k + metric[2, 2] * l) * l
    is_wave = squares > 0
    factor = 4 * math.pi * is_wave / math.prod(turn.sinc() ** (2 * NODES) for turn in turns)
    return factor * torch.exp(-(width**2) / 2 * squares) / squares.where(is_wave, 1)


def _in_slab(charges: Tensor, positions: Tensor, first: Tensor, second: Tensor, width: float, spacing: float) -> Tensor:
    """Return the potential at each atom, less that of the slab's copies (Yeh and Berkowitz 1999; Ballenegger 2009)."""
    across = torch.linalg.cross(first, second)
    area = across.norm()
    heights = positions @ across / area
    heights = heights - heights.mean()
    gap = max(SLAB_GAP * max(first.norm().item(), second.norm().item()), 10 * width)
    length = 8 * math.ceil(((heights.max() - heights.min()).item() + gap) / 8)  # in steps, so the mesh seldom moves
    cell = torch.stack([first, second, across * (length / area)])
    total, dipole, spread = charges.sum(), charges @ heights, charges @ heights**2
    between = heights * dipole - (spread + total * heights**2) / 2 - total * length**2 / 12
    return _in_crystal(charges, positions, cell, width, spacing) + 4 * math.pi / (area * length) * between
