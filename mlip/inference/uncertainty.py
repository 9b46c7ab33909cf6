"""Add a model's expected errors to the results of any engine that runs it."""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from mlip.core.outputs import ENERGY_UNCERTAINTY, FORCES_UNCERTAINTY, UNCERTAINTIES, Results
from mlip.core.periodic_table import LAST_ELEMENT
from mlip.inference.engine import Engine, System
from mlip.models.file.model_file import ModelFile
from mlip.models.uncertainty import features_of


class UncertaintyEngine:
    """Works the uncertainty out on the host, from the descriptors and the whole forces of the owned atoms."""

    def __init__(self, engine: Engine, file: ModelFile) -> None:
        self._engine, self._uncertainty = engine, file.needed_uncertainty()
        self.capabilities = replace(engine.capabilities, outputs=engine.capabilities.outputs | UNCERTAINTIES)
        self._species_of_number = np.zeros(LAST_ELEMENT + 1, int)
        self._species_of_number[list(file.spec.elements)] = range(len(file.spec.elements))

    def compute(self, system: System, outputs: Set[str]) -> Results:
        if UNCERTAINTIES.isdisjoint(outputs):
            return self._engine.compute(system, outputs)
        results = self._engine.compute(system, outputs - UNCERTAINTIES | {"forces", "descriptors"})
        descriptors = results["descriptors"] if "descriptors" in outputs else results.pop("descriptors")
        atoms = system.owned_atoms(results["forces"])
        features, species = features_of(descriptors[: len(atoms.numbers)]), self._species_of_number[atoms.numbers]
        of_atoms = self._uncertainty.of_atoms(features, atoms.forces, species, atoms.heads[atoms.frame_of_atom])
        of_frames = self._uncertainty.of_frames(of_atoms, atoms.frame_of_atom, atoms.heads)
        return results | {FORCES_UNCERTAINTY: of_atoms, ENERGY_UNCERTAINTY: of_frames}
