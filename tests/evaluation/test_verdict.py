import numpy as np
import pytest
from ase.io import write

from mlip import MLIPCalculator
from mlip.config.schema import DataConfig
from mlip.core.findings import Level
from mlip.evaluation.verdict import headline, judge_errors
from mlip.parallel.world import World
from mlip.preparation.evaluation_sets import load_sets
from mlip.scoring.scores import score_sets
from tests.integrations.tiny import alloy, tiny_model


@pytest.mark.parametrize(
    ("name", "force_error", "energy_errors", "level", "words"),
    [
        ("test", 0.012, (0.001, -0.001), Level.PASS, "Force RMSE on test is 12.0 meV/Å"),
        ("test", 5.0, (0.001, -0.001), Level.FAIL, "of the reference forces' RMS"),
        ("test", 0.01, (0.02, -0.02), Level.CAUTION, "Energy RMSE on test is 20.0 meV/atom."),
        ("test", 0.01, (0.2, -0.2), Level.FAIL, "Energy RMSE on test is 200.0 meV/atom."),
        ("test", 0.01, (0.201, 0.199), Level.CAUTION, "a constant 200.0 meV/atom"),
        ("train", 0.01, (0.001, -0.001), Level.CAUTION, "Only training frames"),
    ],
)
def test_known_errors_get_their_verdict(tmp_path, name, force_error, energy_errors, level, words):
    calculator, frames = MLIPCalculator(tiny_model(tmp_path / "model.safetensors")), [alloy(0), alloy(1)]
    for atoms, energy_error in zip(frames, energy_errors, strict=True):
        atoms.info["REF_energy"] = calculator.get_potential_energy(atoms) - energy_error * len(atoms)
        atoms.arrays["REF_forces"] = calculator.get_forces(atoms) + force_error * np.resize([1, -1], (8, 1))
    write(tmp_path / f"{name}.xyz", frames)
    sets = load_sets(DataConfig(str(tmp_path / f"{name}.xyz")), calculator.engine.capabilities.reach.cutoff).sets
    findings = judge_errors([], score_sets(calculator.engine, sets, World(), 1000))
    assert headline(findings, checked=False).level == level
    assert words in " ".join(finding.text for finding in findings)
