"""Offer a model to torch-sim, which relaxes or moves many structures at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_stress
from torch_sim.models.interface import ModelInterface


class TorchSimModel(ModelInterface):
    """Keeps its state in float64 whatever the network is in, or the reference energies would round the rest away."""

    def __init__(self, predict: Callable[[list[Atoms]], list[dict[str, Any]]], device: str) -> None:
        super().__init__()
        self._predict, self._device, self._dtype = predict, torch.empty(0, device=device).device, torch.float64
        self._compute_forces = self._compute_stress = True

    def forward(self, state: Any, **_: Any) -> dict[str, torch.Tensor]:
        results = self._predict(_structures(state))
        arrays = {
            "energy": np.array([found["energy"] for found in results]),
            "forces": np.concatenate([found["forces"] for found in results]),
            "stress": voigt_6_to_full_3x3_stress(np.array([found.get("stress", np.zeros(6)) for found in results])),
        }
        return {name: torch.from_numpy(values).to(self._device, state.dtype) for name, values in arrays.items()}


def _structures(state: Any) -> list[Atoms]:
    def on_host(tensor: torch.Tensor) -> np.ndarray:
        return tensor.detach().cpu().numpy()

    cuts = on_host(state.n_atoms_per_system).cumsum()[:-1]
    numbers, positions = (np.split(on_host(tensor), cuts) for tensor in (state.atomic_numbers, state.positions))
    cells, periodic = on_host(state.row_vector_cell), np.broadcast_to(on_host(state.pbc), (len(numbers), 3))
    structures = [Atoms(z, r, cell=c, pbc=p) for z, r, c, p in zip(numbers, positions, cells, periodic, strict=True)]
    for name in ("charge", "spin"):
        if (values := getattr(state, name, None)) is not None:
            for atoms, value in zip(structures, on_host(values).ravel().tolist(), strict=True):
                if value or name == "charge":  # torch-sim has zero for a spin that was not given
                    atoms.info[name] = value
    return structures
