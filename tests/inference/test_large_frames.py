"""Tables and chunks change no result."""

import functools

import numpy as np
import pytest
import torch
from ase import Atoms

import mlip
from mlip.core.registry import ARCHITECTURES
from mlip.inference import chunks
from mlip.inference.native import tabulated
from mlip.models.potential import Potential
from tests.inference.libraries import needs_compiler
from tests.integrations.tiny import alloy, tiny_model, with_uncertainty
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
    settings = ["experiment=md", "trainer.max_steps=15", "optimizer.lr=0.03", "loss.charges=0", "loss.dipole=0"]
    assert train(conditioned_data, folder, *settings) == 0
    return folder


@needs_compiler
@pytest.mark.parametrize(("head", "charge"), [("a", 0), ("b", 1)])
def test_the_tables_give_what_the_network_does_while_atoms_and_cell_move(head, charge, model, monkeypatch):
    monkeypatch.setattr(tabulated, "ATOMS_FOR_A_THREAD", 10)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    asked = {"head": head, "uncertainty": head == "b"}
    exact, calculator = mlip.load(model, "cpu", "float64"), mlip.MLIPCalculator(model, device="cpu", **asked)
    for atoms in structures():
        atoms.info["charge"] = charge
        for step in range(4):
            expected = exact.predict(atoms, **asked)
            with monkeypatch.context() as patch, torch.no_grad():
                patch.delattr(Potential, "forward")
                calculator.calculate(atoms)
            assert_same(calculator.results, expected, 1e-4)
            atoms.rattle(0.05, seed=step)
            atoms.set_cell(atoms.cell * 1.004, scale_atoms=True)


@needs_compiler
@pytest.mark.parametrize(("max_l", "width", "registers"), [(1, 3, "AVX2"), (2, 20, "AVX512"), (3, 8, "DEFAULT")])
def test_so_they_do_for_other_sizes_and_processors(max_l, width, registers, small_data, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: registers)
    monkeypatch.setattr(tabulated, "_kernel", functools.cache(tabulated._kernel.__wrapped__))
    settings = [f"model.max_l={max_l}", f"model.width={width}", "model.base_width=8", "optimizer.lr=0.05"]
    assert train(small_data, tmp_path, "experiment=md", *settings, "trainer.max_steps=10") == 0
    exact, calculator = mlip.load(tmp_path, "cpu", "float64"), mlip.load(tmp_path, "cpu").calculator(uncertainty=True)
    for atoms in structures():
        calculator.calculate(atoms)
        assert_same(calculator.results, exact.predict(atoms, uncertainty=True), 1e-4)
    assert calculator.engine._engine._tables
    with pytest.raises(mlip.UserError, match="atoms 0 and 1 coincide"):
        calculator.calculate(Atoms("Cu2"))


def test_without_a_compiler_the_network_itself_runs(model, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("MLIP_CACHE_DIR", str(tmp_path))  # a kernel that is built would be used
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(tabulated, "_kernel", functools.cache(tabulated._kernel.__wrapped__))
    calculator = mlip.MLIPCalculator(model, device="cpu", head="a")
    for atoms in structures():
        calculator.calculate(atoms)
        assert_same(calculator.results, mlip.load(model, "cpu").predict(atoms, head="a"), 1e-5)
    assert caplog.text.count("slower than it could, because there is no compiler") == 1


@pytest.mark.parametrize("name", ARCHITECTURES.built_in)
def test_a_frame_beyond_the_memory_is_cut_into_chunks(name, tmp_path, monkeypatch):
    model, atoms = (
        mlip.load(with_uncertainty(tiny_model(tmp_path / "a.safetensors", name=name)), "cpu", "float64"),
        alloy().repeat((12, 2, 2)),
    )
    atoms.positions[::7] -= atoms.cell[0]
    whole, sizes, forward = model.predict(atoms, uncertainty=True), [], Potential.forward
    monkeypatch.setattr(chunks, "MOST_BYTES", 1.5e7)
    monkeypatch.setattr(
        Potential, "forward", lambda self, batch, asked: sizes.append(len(batch.numbers)) or forward(self, batch, asked)
    )
    assert_same(model.predict(atoms, uncertainty=True), whole, 1e-11)
    assert len(sizes) > 3 and max(sizes) < 0.6 * len(atoms)
    np.testing.assert_allclose(whole["stresses"].sum(0), whole["stress"], atol=1e-14)
