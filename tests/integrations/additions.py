"""An engine and a term that mlip does not have. Both give two atoms the energy `STRENGTH * (1 - r²/CUTOFF²)²`."""

from dataclasses import dataclass

import numpy as np
import torch

from mlip.core.quantities import in_voigt_order
from mlip.inference.engine import Capabilities
from mlip.models.spec import Reach, Term

CUTOFF, STRENGTH = 6.5, 0.3  # Å, eV
REGISTRATION = {"far_pairs": f"{__name__}:FarPairs"}


class PairEngine:
    """Uses neither torch's autograd nor a model file."""

    capabilities = Capabilities((1, 29, 79), Reach(CUTOFF, depth=1))

    def compute(self, system, outputs):
        batch = {name: tensor.numpy() for name, tensor in system.batch.tensors().items()}
        (first, second), frames, atoms = batch["edge_index"], len(batch["sizes"]), len(batch["numbers"])
        offsets = np.einsum("pi,pij->pj", batch["shifts"], batch["cell"][batch["frame_of_atom"][first]])
        vectors = batch["positions"][second] - batch["positions"][first] + offsets
        closeness = 1 - (vectors**2).sum(1) / CUTOFF**2
        slopes = -4 * STRENGTH * closeness[:, None] * vectors / CUTOFF**2
        energies, forces, virials = np.zeros(atoms), np.zeros((atoms, 3)), np.zeros((atoms, 3, 3))
        for end, sign in (first, 1), (second, -1):
            np.add.at(energies, end, STRENGTH * closeness**2 / 2)
            np.add.at(forces, end, sign * slopes)
            np.add.at(virials, end, vectors[:, :, None] * slopes[:, None] / 2)
        in_frame = np.eye(frames)[:, batch["frame_of_atom"]]
        volumes = np.where(batch["volume"] > 0, batch["volume"], np.inf)[:, None]
        stress = in_frame @ in_voigt_order(virials.reshape(-1, 9)) / volumes
        return {
            "energy": in_frame @ energies,
            "energies": energies,
            "forces": forces,
            "stress": stress,
            "virials": virials,
        }


@dataclass(frozen=True)
class FarPairs(Term):
    name = "far_pairs"
    cutoff: float = CUTOFF

    def reach_in(self, spec):
        return Reach(self.cutoff, depth=1)

    def new_parts(self, spec):
        return {"far_strength": torch.tensor([STRENGTH], dtype=torch.float64)}

    def __call__(self, given, own):
        assert own.keys() == {"far_strength"}
        edge_index, vectors = given.geometry.pairs(within=self.cutoff)
        half = own["far_strength"] * (1 - vectors.square().sum(1) / self.cutoff**2).relu().square() / 2
        return {"energies": given.geometry.to_atoms(edge_index, half, half)}
