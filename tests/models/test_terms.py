"""The sum of terms: owned atoms, a term that takes positions, and the constants in a file."""

import dataclasses
import json
import sys

import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress

import mlip
from mlip.core.periodic_table import LAST_ELEMENT
from mlip.graph.batch import build_batch
from mlip.models.file.metadata import read_metadata
from mlip.models.file.model_file import ModelFile, read_model
from mlip.models.potential import Potential
from mlip.models.spec import Reach, Term
from tests.models.files import metadata
from tests.models.potentials import CUTOFF, close, crystal, geometries, make
from tests.paths import FIXTURES
from tests.samples import train


def test_the_results_of_disjoint_owners_add_up_to_the_whole():
    potential, batch = make("tesseral"), build_batch(geometries(), CUTOFF)
    mine = torch.arange(len(batch.numbers)) % 3 == 0
    whole, first, second = (potential(dataclasses.replace(batch, owned=owned)) for owned in (None, mine, ~mine))
    assert not first["energies"][~mine].any() and first["forces"][~mine].any()
    for name, values in whole.items():
        close(first[name] + second[name], values)


def test_the_caller_asks_for_the_outputs_that_cost_something():
    potential, batch = make("tesseral"), build_batch([crystal()], CUTOFF)
    assert potential(batch).keys() == {"energy", "energies", "forces", "stress"}
    assert potential(batch, {"descriptors"}).keys() == {"energy", "energies", "descriptors"}
    assert potential(batch, {"virials"})["virials"].shape == (4, 3, 3)


def test_no_other_module_assigns_an_attribute_of_a_potential(conditioned_data, tmp_path, monkeypatch):
    def guarded(potential, name, value):
        assigners.add(sys._getframe(1).f_globals["__name__"])
        torch.nn.Module.__setattr__(potential, name, value)

    assigners = set()
    monkeypatch.setattr(Potential, "__setattr__", guarded)
    assert train(conditioned_data, tmp_path, "trainer.max_steps=1", "model.layers=1") == 0
    mlip.load(tmp_path).calculator(head="a", uncertainty=True).get_forces(ase.io.read(conditioned_data / "test.xyz"))
    assert {name for name in assigners if name.startswith("mlip")} == {"mlip.models.potential"}


@dataclasses.dataclass(frozen=True)
class FarReaching(Term):
    """Depends on positions and cell, and on what the network gave, as electrostatics would."""

    def reach_in(self, spec):
        return Reach(needs_whole_frames=True)

    def __call__(self, given, own):
        (positions, cells), charges = given.geometry.placed, given.earlier["descriptors"][:, 0]
        squares = (positions[:, None] - positions).square().sum(2)
        return {
            "energies": charges * ((1 + squares).rsqrt() @ charges) + 50 / torch.linalg.det(cells),
            "charges": charges,
        }


def test_a_term_may_take_positions_the_cell_and_the_networks_outputs():
    potential, atoms = make("painn"), crystal()
    spec = dataclasses.replace(potential.spec, terms=(*potential.spec.terms, FarReaching()))
    plain, model = (
        mlip.Model(ModelFile(one, potential.state_dict(), {}), dtype="float64") for one in (potential.spec, spec)
    )
    atoms.calc = model.calculator()
    for name in ("forces", "stress"):
        assert np.abs(model.predict(atoms)[name] - plain.predict(atoms)[name]).max() > 1e-2
    assert model.predict(atoms)["charges"].shape == (4,)
    close(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), 1e-6)
    close(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), 1e-7)
    pair = [atoms.copy(), atoms.copy()]
    pair[0].positions[0, 0], pair[1].positions[0, 0] = -1e-5, 1e-5
    before, after = (result["forces"].ravel() for result in map(model.predict, pair))
    close(model.hessian(atoms)[0], (before - after) / 2e-5, 1e-4)


def numbers_in(values, unused):
    """The container and key of each real number. Of a table by atomic number, only those of the fixtures' elements."""
    for key, value in values.items() if isinstance(values, dict) else enumerate(values):
        if key in unused:
            continue
        if isinstance(value, list) and len(value) > LAST_ELEMENT:
            yield from ((value, number) for number in (1, 6, 8, 29))
        elif isinstance(value, dict | list) and key != "f_counts":  # they have no f shell; see test_elements.py
            yield from numbers_in(value, unused)
        elif isinstance(value, float):
            yield values, key


@pytest.mark.parametrize(
    ("run", "unused"),
    [
        ("format-2-tesseral-2/runs/soap", {"chemistry", "message_gain", "spare_neighbors", "readout_scale"}),
        ("format-2-tesseral-2/runs/adamw", ()),
        ("format-2-tesseral-2/runs/muon", ()),
        ("format-5-tesseral-3/runs/klsoap", {"switch_steepness", "switch_envelope", "states"}),  # it has cohesion
    ],
    ids=["tesseral-2", "painn", "schnet", "tesseral"],
)
def test_every_constant_in_a_file_is_read_and_counts_in_the_fixtures(run, unused, tmp_path):
    path, probes = tmp_path / "model.safetensors", ase.io.read(FIXTURES / "format-1/runs/probes.xyz", ":")
    mlip.load(FIXTURES / run / "final.safetensors").save(path)
    header, file = metadata(path), read_model(path)
    batch = build_batch(probes, 1.02 * file.spec.cutoff)

    def energies():
        spec, _ = read_metadata(json.dumps(header))
        return dataclasses.replace(file, spec=spec).potential("float64")(batch, {"energy"})["energy"].numpy()

    expected, places = energies(), list(numbers_in(header | {"provenance": {}}, unused))
    assert len(places) > 25
    for values, key in places:
        old, values[key] = values[key], values[key] * 1.01
        assert np.abs(energies() - expected).max() > 1e-8, key
        values[key] = old
