"""Offer a model, or a committee of them, as an ASE calculator."""

import threading
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes

from mlip.core.conditions import State
from mlip.core.outputs import UNCERTAINTIES, USUAL, frame_results
from mlip.core.quantities import QUANTITIES
from mlip.graph.neighbors import periodic_volume
from mlip.inference.engine import SMALLER_MODEL
from mlip.inference.select import select_engine
from mlip.inference.states import StateReader
from mlip.integrations.heat_flux import virial_flux
from mlip.integrations.structure import NeighborLists, Structure, as_ase_results, check_finite
from mlip.system.memory import explained
from mlip.system.torch_state import ordinary_torch

FLUXES = "heat_flux", "virial_heat_flux"


class MLIPCalculator(Calculator):
    """Gives energy, free_energy, energies, forces, stress and stresses, in eV and Å.

    model: a `Model`, or a model file, run folder or checkpoint folder. Several are a committee: the results are its
        mean, and `results` also holds `energy_std` and `forces_std` [atoms, 3].
    device: "auto" (a GPU if there is one), "cpu", "cuda" or "cuda:N".
    dtype: "float32" or "float64", for the network. Positions and the sum of energies are always float64.
    compile: spend a minute or so now, once for all structures, on faster steps.
    head: the level of theory, for a model that has several.
    uncertainty: also give `forces_uncertainty` [atoms], the expected length of each atom's force error in eV/Å, and
        `energy_uncertainty`, the expected size of the energy's error in eV.

    The total charge and the multiplicity come from `atoms.info["charge"]` and `atoms.info["spin"]`. A model that was
    trained on dipoles or atomic charges also gives `charges`, and the `dipole` of a molecule.

    `get_property` also gives the `heat_flux` times the volume, and its part `virial_heat_flux`, without convection.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress", "stresses"]  # noqa: RUF012

    @ordinary_torch()
    def __init__(
        self,
        model: Any,
        *,
        device: str = "auto",
        dtype: str = "float32",
        compile: bool = False,
        head: str | None = None,
        uncertainty: bool = False,
    ) -> None:
        super().__init__()
        self.engine = select_engine(model, device, dtype, compile, uncertainty)
        capabilities = self.engine.capabilities
        self.head_index, self.states = capabilities.conditions.head_index(head), StateReader(capabilities)
        further = (capabilities.outputs & {*QUANTITIES, *UNCERTAINTIES}) - USUAL
        self.implemented_properties = [*self.implemented_properties, *sorted(further), *FLUXES]
        # A compiled graph cannot give each atom's virial, so then that is computed only on request.
        self._outputs = USUAL | further | (set() if compile else {"virials"})
        self._state: State | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Make the parts that a copy must not share."""
        self._lock = threading.RLock()  # ASE keeps the structure and its results in the calculator, so calls take turns
        self._lists = NeighborLists(self.engine.capabilities)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return vars(self) | dict.fromkeys(["_lock", "_lists"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        with self._lock:
            if name not in FLUXES:
                return super().get_property(name, atoms, allow_calculation)
            # ASE takes no notice of new velocities, so a flux is never kept among the results.
            return self._flux(name, self.atoms if atoms is None else atoms) if allow_calculation else None

    def calculate_properties(self, atoms: Atoms, properties: Any) -> Any:
        with self._lock:
            return super().calculate_properties(atoms, properties)

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """Return what has changed. ASE's own check does not look at `info`, which holds the charge and the spin."""
        changes = super().check_state(atoms, tol)
        if not changes and self.states.of_structure(atoms, "the structure") != self._state:
            return ["info"]
        return changes

    @ordinary_torch()
    def calculate(self, atoms: Atoms | None = None, properties: Any = None, system_changes: Any = all_changes) -> None:
        with self._lock:
            super().calculate(atoms, properties, system_changes)
            assert self.atoms is not None
            self.results = {}  # a failure must not leave the last structure's results
            self.results = self._results(self.atoms, needs_stresses="stresses" in (properties or ()))

    def _structure(self, atoms: Atoms) -> Structure:
        state = self.states.of_structure(atoms, "the structure")
        self.engine.capabilities.check_elements(np.unique(atoms.numbers).tolist(), "the structure")
        return Structure(atoms, self._lists, self.head_index, state, periodic_volume(atoms.cell.array, atoms.pbc))

    @ordinary_torch()
    def _flux(self, name: str, atoms: Any) -> np.ndarray:
        velocities = atoms.get_velocities()
        energies = self.get_property("energies", atoms) + (atoms.get_momenta() * velocities).sum(1) / 2
        convection = energies @ velocities if name == "heat_flux" else 0
        return convection + virial_flux(self.engine, atoms, self._structure(atoms))

    def _results(self, atoms: Atoms, needs_stresses: bool) -> dict[str, Any]:
        structure = self._structure(atoms)
        self._state, volume = structure.state, structure.volume
        with explained(lambda: f"on a structure of {len(atoms):,} atoms; use a smaller one, {SMALLER_MODEL}"):
            found = self.engine.compute(structure, self._outputs | {"virials"} if needs_stresses else self._outputs)
            results = as_ase_results(frame_results(found, 0, slice(None), volume, any(atoms.pbc)), volume)
        check_finite(results, atoms, "the structure")
        return results
