"""Test what an evaluation says of a model's uncertainty."""

import json

import ase.io
import numpy as np
import pytest
from scipy.stats import spearmanr

import mlip
from mlip.config.schema import DataConfig
from mlip.evaluation.uncertainty import uncertainty_charts, uncertainty_findings
from mlip.inference.select import select_engine
from mlip.parallel.world import World
from mlip.preparation.evaluation_sets import load_sets
from mlip.scoring.scores import score_sets
from tests.integrations.tiny import tiny_model, with_uncertainty
from tests.samples import mixed_frames


@pytest.fixture
def model(tmp_path):
    return with_uncertainty(tiny_model(tmp_path / "model.safetensors"))


def test_the_files_hold_what_predict_gives_and_how_well_it_matches(model, tmp_path):
    frames, unlabelled = mixed_frames(12), [atoms.copy() for atoms in mixed_frames(2, seed=1)]
    mlip.evaluate(model, {"a": frames, "b": unlabelled}, "data.max_atoms=20", output=tmp_path, dtype="float64")
    results = mlip.load(model, dtype="float64").predict(frames + unlabelled, uncertainty=True)
    for found, atoms in zip(results, ase.io.read(tmp_path / "predictions.xyz", ":"), strict=True):
        np.testing.assert_allclose(atoms.arrays["MLIP_forces_uncertainty"], found["forces_uncertainty"], atol=1e-7)
        assert atoms.info["MLIP_energy_uncertainty"] == pytest.approx(found["energy_uncertainty"])

    pairs = [
        (found["forces_uncertainty"].mean(), np.linalg.norm(found["forces"] - atoms.get_forces(), axis=1).mean())
        for found, atoms in zip(results, frames, strict=False)
        if "forces" in atoms.calc.results
    ]
    expected, true = np.transpose(pairs)
    metrics = json.loads((tmp_path / "metrics.json").read_text(), parse_constant=pytest.fail)
    assert metrics["a"]["forces_uncertainty_ratio"] == pytest.approx(expected.mean() / true.mean())
    assert metrics["a"]["forces_uncertainty_spearman"] == pytest.approx(spearmanr(expected, true).statistic)
    assert metrics["b"].keys() == {"frames", "forces_uncertainty", "energy_per_atom_uncertainty"}


def judged(path, uncertainty):
    engine = select_engine(path, "cpu", "float32", uncertainty=uncertainty)
    scores = score_sets(engine, load_sets(DataConfig(path=""), 4.0, {"a": mixed_frames(12)}).sets, World(), 1000)
    return scores[0].metrics(), uncertainty_charts(scores), uncertainty_findings(engine.capabilities.files, scores)


def test_the_report_gets_a_point_for_each_labelled_frame_and_a_note(model):
    metrics, (forces, energy), (note,) = judged(model, True)
    expected, true = forces.series["a"].T
    assert (len(true), len(energy.series["a"])) == (11, 11)
    assert expected.sum() / true.sum() == pytest.approx(ratio := metrics["forces_uncertainty_ratio"])
    assert f"On a the model expects {ratio:.2f} times its true force error" in note.text


def test_of_a_model_that_has_none_it_says_how_to_add_one(tmp_path):
    metrics, charts, (note,) = judged(tiny_model(tmp_path / "old.safetensors"), False)
    assert not charts and not any("uncertainty" in key for key in metrics)
    assert "mlip calibrate" in note.text
