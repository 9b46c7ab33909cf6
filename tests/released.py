"""Compare a run with what an earlier release recorded in tests/fixtures."""

import json

import numpy as np
import pytest
from safetensors.torch import load_file

from tests.fixtures.runs import predictions
from tests.samples import difference, weights


def results(fixture):
    return json.loads((fixture / "results.json").read_text())


def assert_ends_as_it_did(fixture, run):
    tolerance = 2e-5 if fixture.name == "float32" else 1e-9  # another CPU rounds float32 differently
    assert difference(weights(run / "checkpoints/step-7"), load_file(fixture / "final.safetensors")) < tolerance
    progress, expected = json.loads((run / "checkpoints/step-7/state.json").read_text())["progress"], results(fixture)
    assert progress | {"seconds": 0} == pytest.approx(expected["progress"] | {"seconds": 0}, rel=tolerance)
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics.keys() == expected["metrics"].keys()
    for name, errors in expected["metrics"].items():  # later releases add figures
        assert {key: metrics[name][key] for key in errors} == pytest.approx(errors, rel=10 * tolerance)


def assert_predicts_as_it_did(fixture, model, tolerance):
    dtype, tolerance = ("float32", 2e-5) if fixture.name == "float32" else ("float64", tolerance)
    found = predictions(model, fixture.parent, dtype)
    for ours, theirs in zip(found, results(fixture)["predictions"], strict=True):
        for key, expected in theirs.items():
            np.testing.assert_allclose(ours[key], expected, rtol=tolerance / 10, atol=tolerance)
