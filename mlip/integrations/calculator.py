"""A model, or a committee of them, as an ASE calculator."""

import threading
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes

from mlip.core.conditions import State
from mlip.graph.batch import join_structures
from mlip.graph.neighbors import periodic_volume
from mlip.graph.skin import SKIN, SkinList
from mlip.inference.committee import SMALLER_MODEL, Committee, as_results
from mlip.inference.finite import check_finite
from mlip.inference.native.images import Images
from mlip.inference.native.kernel import Tabulated
from mlip.models.uncertainty import ENERGY_UNCERTAINTY, FORCES_UNCERTAINTY, features_of
from mlip.system.memory import explained
from mlip.system.torch_state import ordinary_torch


class MLIPCalculator(Calculator):
    """Energy, free_energy, energies, forces, stress and stresses, in eV and Å.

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
        self.committee = Committee(model, device, dtype, uncertainty)
        self.head_index = self.committee.conditions.head_index(head)
        outputs = self.committee.members[0].spec.outputs
        dipole = ["dipole"] if "charges" in outputs else []
        expected_errors = [FORCES_UNCERTAINTY, ENERGY_UNCERTAINTY] if uncertainty else []
        self.implemented_properties = [*self.implemented_properties, *outputs, *dipole, *expected_errors]
        self._state: State | None = None
        self.virials = np.zeros((0, 6))  # eV: `stresses` times the volume, also where there is none
        self._start_afresh()
        if compile:
            self.committee.compile()

    def _start_afresh(self) -> None:
        """Make the parts that a copy must not share."""
        self._lock = threading.RLock()  # ASE keeps the structure and its results in the calculator, so calls take turns
        self._neighbors = SkinList(self.committee.cutoff)
        # For the tables, a pair beyond the cutoff costs so little that a thicker skin pays.
        self._thick_list = SkinList(self.committee.cutoff, 2 * SKIN)
        self._images: tuple[int, Images] | None = None  # and the search that they are from

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return vars(self) | dict.fromkeys(["_lock", "_neighbors", "_thick_list", "_images"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        with self._lock:
            return super().get_property(name, atoms, allow_calculation)

    def calculate_properties(self, atoms: Atoms, properties: Any) -> Any:
        with self._lock:
            return super().calculate_properties(atoms, properties)

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """ASE's own check does not look at `info`."""
        changes = super().check_state(atoms, tol)
        if not changes and self.committee.state_of(atoms, "the structure") != self._state:
            return ["info"]
        return changes

    @ordinary_torch()
    def calculate(self, atoms: Atoms | None = None, properties: Any = None, system_changes: Any = all_changes) -> None:
        with self._lock:
            super().calculate(atoms, properties, system_changes)
            assert self.atoms is not None
            self.results = {}  # a failure must not leave the last structure's results
            self.results = self._results(self.atoms, by_atom="stresses" in (properties or ()))

    def _results(self, atoms: Atoms, by_atom: bool) -> dict[str, Any]:
        elements = np.unique(atoms.numbers).tolist()
        self.committee.check_elements(elements, "the structure")
        self._state = state = self.committee.state_of(atoms, "the structure")
        count = len(atoms)
        with explained(lambda: f"on a structure of {count:,} atoms; use a smaller one, {SMALLER_MODEL}"):
            if tabulated := self.committee.tabulated(elements, count, self.head_index, state):
                results, self.virials = self._by_table(tabulated, atoms)
            else:
                pairs = self._neighbors.pairs(atoms.positions, atoms.cell.array, atoms.pbc)
                batch = self.committee.prepared(join_structures([atoms], [pairs]), self.head_index, [state])
                ((results, self.virials),) = self.committee.results_and_virials(batch, by_atom)
                if self.committee.is_compiled and not by_atom:
                    results.pop("stresses", None)
        check_finite(results, atoms, "the structure")
        return results

    def _by_table(self, tabulated: Tabulated, atoms: Atoms) -> tuple[dict[str, Any], np.ndarray]:
        pairs = self._thick_list.listed(atoms.positions, atoms.cell.array, atoms.pbc)
        if not self._images or self._images[0] != self._thick_list.searches:
            self._images = self._thick_list.searches, Images(len(atoms), *pairs)
        table, volume = np.zeros((len(atoms), 13)), periodic_volume(atoms.cell.array, atoms.pbc)
        descriptors = tabulated.empty_descriptors(len(atoms)) if self.committee.gives_uncertainty else None
        tabulated(self._images[1].rows(atoms, tabulated.elements), len(atoms), table, descriptors)
        found = {"energy": float(table[:, 0].sum()), "energies": table[:, 0].copy(), "forces": table[:, 1:4].copy()}
        if descriptors is not None:
            found |= self._uncertainty(features_of(descriptors), table[:, 1:4], atoms.numbers)
        results, virials = as_results(found, table[:, 4:], volume)
        return results | ({"stress": results["stresses"].sum(0)} if volume else {}), virials

    def _uncertainty(self, features: np.ndarray, forces: np.ndarray, numbers: np.ndarray) -> dict[str, Any]:
        of_atoms = self.committee.forces_uncertainty(features, forces, numbers, self.head_index)
        uncertainty, heads = self.committee.files[0].needed_uncertainty(), np.array([self.head_index])
        of_frame = uncertainty.of_frames(of_atoms, np.zeros_like(numbers), heads).item()
        return {FORCES_UNCERTAINTY: of_atoms, ENERGY_UNCERTAINTY: of_frame}
