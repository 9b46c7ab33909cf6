"""Declare the outputs of a model: their names, and whether each has a row for each atom or for each frame."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlip.core.quantities import ENERGY, FORCES, QUANTITIES, Quantity, in_voigt_order

FORCES_UNCERTAINTY, ENERGY_UNCERTAINTY = "forces_uncertainty", "energy_uncertainty"
UNCERTAINTIES = frozenset({FORCES_UNCERTAINTY, ENERGY_UNCERTAINTY})
FLUX_VIRIALS = "flux_virials"
USUAL = frozenset({"energy", "energies", "forces", "stress"})
DERIVATIVES = frozenset({"forces", "stress", "virials"})
TO_VOIGT = in_voigt_order(np.eye(9))  # as a product, which is the fastest way for many flattened virials

Results = dict[str, np.ndarray]  # by output: [atoms or frames, ...], in eV and Å


@dataclass(frozen=True)
class Output:
    name: str  # that the user sees
    per_atom: bool  # otherwise it has one row a frame
    quantity: Quantity | None = None  # that it is a value of, or the error of


OUTPUTS = {
    output.name: output
    for output in (
        *(Output(name, quantity.per_atom, quantity) for name, quantity in QUANTITIES.items()),
        Output("energies", per_atom=True),
        Output("descriptors", per_atom=True),  # [atoms, width]
        Output("virials", per_atom=True),  # [atoms, 3, 3], which sum to the energy's derivative by a strain
        Output(FLUX_VIRIALS, per_atom=True),  # likewise: for atom j, the sum over i of (r_j - r_i) ⊗ dE_i/dr_j
        Output("hessian", per_atom=True),  # [atoms, 3, 3 * atoms], of a single frame
        Output(FORCES_UNCERTAINTY, per_atom=True, quantity=FORCES),
        Output(ENERGY_UNCERTAINTY, per_atom=False, quantity=ENERGY),
        Output("forces_std", per_atom=True, quantity=FORCES),  # over the members of a committee
        Output("energy_std", per_atom=False, quantity=ENERGY),
    )
}
# An architecture may give an output of its own a name that is taken. Its values then travel under another key.
ARCHITECTURE_KEYS = {name: f"architecture's {name}" for name in OUTPUTS if name not in {*USUAL, "descriptors"}}
OUTPUTS |= {key: Output(name, per_atom=True) for name, key in ARCHITECTURE_KEYS.items()}


def output_of(key: str) -> Output:
    """Return the declaration of an output. One that is not declared has a row for each atom."""
    return OUTPUTS.get(key) or Output(key, per_atom=True)


def frame_results(
    results: Mapping[str, np.ndarray], frame: int, atoms: slice, volume: float, is_periodic: bool
) -> dict[str, Any]:
    """Return one frame's part of the results as floats and float64 arrays, leaving out what it cannot have."""
    found = {}
    for key, values in results.items():
        output = output_of(key)
        quantity = output.quantity
        if not (quantity and ((quantity.needs_volume and not volume) or (quantity.needs_isolation and is_periodic))):
            part = values[atoms if output.per_atom else frame]
            found[output.name] = part.astype(float) if part.ndim else float(part)
    return found
