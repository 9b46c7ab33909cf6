"""Tables and pieces change no result."""

import numpy as np
import pytest
import torch
from ase import Atoms

import mlip
from mlip.interfaces import pieces
from mlip.models import tabulated
from mlip.models.potential import Potential
from mlip.registry import ARCHITECTURES
from tests.interfaces.tiny import alloy, tiny_model
from tests.samples import train


def assert_same(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(
            found[name], values, atol=tolerance * (1 + np.abs(values).max() ** 0.5), rtol=0, err_msg=name
        )


def structures():
    crystal, slab, cluster = alloy().repeat((2, 3, 2)), alloy(1), alloy(2)
    crystal.positions[::5] += crystal.cell[0] * 3 - crystal.cell[2]  # unwrapped
    slab.pbc, cluster.pbc = (True, True, False), False
    cluster.positions[1] = cluster.positions[0] + (1.0, 0.7, 0.3)  # within the repulsion
    cluster.positions[2] += 30
    return [crystal, slab, cluster, Atoms("CuAu", [(0, 0, 0), (0, 0, 20)])]


@pytest.fixture(scope="module")
def model(conditioned_data, tmp_path_factory):
    """With heads, states and lone atoms."""
    folder = tmp_path_factory.mktemp("md")
    settings = ["experiment=md", "trainer.max_steps=30", "optimizer.lr=0.03", "loss.charges=0", "loss.dipole=0"]
    assert train(conditioned_data, folder, *settings) == 0
    return folder


@pytest.mark.parametrize(("head", "charge"), [("a", 0), ("b", 1)])
def test_the_tables_give_what_the_network_does_while_atoms_and_cell_move(head, charge, model, monkeypatch):
    monkeypatch.setitem(tabulated.SLOTS_IN_PIECE, "cpu", 700)
    exact, calculator = mlip.load(model, "cpu", "float64"), mlip.MLIPCalculator(model, device="cpu", head=head)
    for atoms in structures():
        atoms.info["charge"] = charge
        for step in range(5):
            expected = exact.predict(atoms, head=head)
            with monkeypatch.context() as patch, torch.no_grad():
                patch.delattr(Potential, "forward")
                calculator.calculate(atoms)
            assert_same(calculator.results, expected, 1e-4)
            atoms.rattle(0.05, seed=step)
            atoms.set_cell(atoms.cell * 1.004, scale_atoms=True)


@pytest.mark.parametrize("name", ARCHITECTURES.built_in)
def test_a_frame_beyond_the_memory_is_cut_into_pieces(name, tmp_path, monkeypatch):
    model, atoms = (
        mlip.load(tiny_model(tmp_path / "a.safetensors", name=name), "cpu", "float64"),
        alloy().repeat((12, 2, 2)),
    )
    atoms.positions[::7] -= atoms.cell[0]
    whole, sizes, forward = model.predict(atoms), [], Potential.forward
    monkeypatch.setattr(pieces, "MOST_BYTES", 1.5e7)
    monkeypatch.setattr(
        Potential, "forward", lambda self, batch: sizes.append(len(batch.numbers)) or forward(self, batch)
    )
    assert_same(model.predict(atoms), whole, 1e-11)
    assert len(sizes) > 3 and max(sizes) < 0.6 * len(atoms)
    np.testing.assert_allclose(whole["stresses"].sum(0), whole["stress"], atol=1e-14)
