"""A new engine is one class, and a new term is one class and its registration."""

from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.calculators.singlepoint import SinglePointCalculator

from mlip import MLIPCalculator
from mlip.config.schema import DataConfig
from mlip.inference import chunks
from mlip.models.potential import Potential
from mlip.models.spec import TERMS
from mlip.parallel.world import World
from mlip.preparation.evaluation_sets import load_sets
from mlip.scoring.scores import score_sets
from tests.integrations.additions import CUTOFF, REGISTRATION, PairEngine
from tests.integrations.lammps_runs import MEASURE, SCRIPT, assert_matches_ase, mpirun, needs_lammps
from tests.integrations.tiny import alloy, tiny_model
from tests.samples import mixed_frames

ONE_LAYER = {"name": "tesseral", "layers": 1}  # without the new term, it would run from tables


def test_a_new_engine_drives_ase():
    atoms = alloy()
    atoms.calc = MLIPCalculator(PairEngine())
    assert np.abs(atoms.get_forces()).max() > 1e-3
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-7)
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), atol=1e-7)


@needs_lammps
def test_a_new_engine_drives_lammps(run, either_way, monkeypatch):
    monkeypatch.setattr("mlip.integrations.lammps.script.select_engine", lambda *_, **__: PairEngine())
    assert run(SCRIPT + MEASURE) == 0
    assert_matches_ase(PairEngine())


def test_a_new_engine_is_scored(tmp_path):
    frames, calculator = mixed_frames(5), MLIPCalculator(PairEngine())
    for atoms in frames:
        labels = {"energy": calculator.get_potential_energy(atoms) + 0.5, "forces": calculator.get_forces(atoms)}
        atoms.calc = SinglePointCalculator(atoms, **labels)
    ase.io.write(tmp_path / "test.xyz", frames)
    (scores,) = score_sets(PairEngine(), load_sets(DataConfig(str(tmp_path)), CUTOFF).sets, World(), 1000)
    assert scores.metrics()["energy_mae"] == pytest.approx(0.5) and scores.metrics()["forces_mae"] < 1e-6


@pytest.fixture
def models(run, monkeypatch):
    """Return one model without the term and with it. The second is the one that `SCRIPT` names."""
    plain = tiny_model(Path("plain.safetensors"), **ONE_LAYER)
    for name, place in REGISTRATION.items():
        monkeypatch.setitem(TERMS, name, place)
    return plain, tiny_model(Path("a model.safetensors"), **ONE_LAYER)


@pytest.mark.parametrize(("dtype", "in_chunks"), [("float32", False), ("float64", True)])
def test_a_term_that_reaches_beyond_the_network_adds_its_forces(models, dtype, in_chunks, monkeypatch):
    (plain, longer), atoms, sizes, forward = models, alloy().repeat((6, 1, 1)), [], Potential.forward
    expected = sum(MLIPCalculator(one, dtype="float64").get_forces(atoms) for one in (plain, PairEngine()))
    monkeypatch.setattr(Potential, "forward", lambda *given: sizes.append(len(given[1].numbers)) or forward(*given))
    if in_chunks:
        monkeypatch.setattr(chunks, "MOST_BYTES", 5e6)
    found = MLIPCalculator(longer, dtype=dtype).get_forces(atoms)
    np.testing.assert_allclose(found, expected, atol=1e-10 if dtype == "float64" else 1e-5)
    assert (max(sizes) < len(atoms)) == in_chunks


@needs_lammps
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_so_it_does_in_lammps(ranks, models, run, tmp_path):
    if ranks == 1:
        assert run(SCRIPT + MEASURE) == 0
    else:
        Path("in.test").write_text(SCRIPT + MEASURE)
        registered = f"import mlip.cli.main as m, mlip.models.spec as s; s.TERMS |= {REGISTRATION}; exit(m.main())"
        result = mpirun(2, "in.test", "--dtype", "float64", cwd=tmp_path, program=("-c", registered))
        assert result.returncode == 0, result.stderr
    assert_matches_ase()
