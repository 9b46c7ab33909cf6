"""torch-sim needs Python 3.12, so .ci/run has a second environment for these tests."""

import numpy as np
import pytest
from ase.build import bulk
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS

import mlip
from tests.integrations.tiny import alloy
from tests.paths import ROOT
from tests.samples import labelled

ts = pytest.importorskip("torch_sim")


def crystals(count, seed):
    rng, frames = np.random.default_rng(seed), []
    for index in range(count):
        atoms = bulk("Cu", a=3.75 + 0.2 * rng.random(), cubic=True).repeat((1 + index % 2, 1, 1))
        atoms.symbols[rng.permutation(len(atoms))[: 1 + index % 3]] = "Au"
        atoms.set_cell(atoms.cell + rng.normal(0, 0.05, (3, 3)), scale_atoms=True)
        atoms.rattle(0.06, rng=rng)
        frames.append(atoms)
    return frames


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    frames = [labelled(atoms, "energy", "forces", "stress") for atoms in crystals(60, 0)]
    settings = ["experiment=md", "trainer.max_epochs=30", "model.cutoff=4.5", "trainer.precision=float64"]
    return mlip.train(frames, f"run_dir={tmp_path_factory.mktemp('run')}", *settings)


def test_it_passes_torch_sims_own_checks(tmp_path):
    from torch_sim.models.interface import validate_model_outputs

    from tests.integrations.tiny import tiny_model

    batched = mlip.load(
        tiny_model(tmp_path / "a.safetensors", elements=(1, 6, 12, 14, 26)), dtype="float64"
    ).torch_sim()
    validate_model_outputs(batched, batched.device, batched.dtype)


def test_a_batched_relaxation_ends_where_ase_does_one_by_one(model):
    frames, expected = crystals(8, 1), []
    final = ts.optimize(
        frames,
        model.torch_sim(),
        optimizer=ts.Optimizer.fire,
        convergence_fn=ts.generate_force_convergence_fn(1e-3, include_cell_forces=True),
        cell_filter=ts.CellFilter.frechet,
    )
    for atoms in frames:
        atoms.calc = model.calculator()
        start = atoms.get_potential_energy()
        BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=1e-3)
        expected.append(atoms.get_potential_energy())
        assert expected[-1] < start - 0.02
    np.testing.assert_allclose(final.energy.cpu(), expected, atol=1e-4, rtol=0)


def test_the_head_and_each_structures_charge_reach_the_model():
    model, frames = mlip.load(ROOT / "tests/fixtures/format-3/schnet.safetensors", dtype="float64"), [alloy(), alloy()]
    for charge, atoms in enumerate(frames):
        atoms.info |= {"charge": charge, "spin": 1 + charge}
    batched = model.torch_sim(head="b")
    state = ts.io.atoms_to_state(
        frames, batched.device, batched.dtype, system_extras_map={"charge": "charge", "spin": "spin"}
    )
    assert batched(state)["energy"].tolist() == pytest.approx(
        [one["energy"] for one in model.predict(frames, head="b")]
    )
