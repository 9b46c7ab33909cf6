"""mlip on a device that is not the CPU. The stand-in refuses mixed operands, and counts the host's waits."""

import json

import numpy as np
import pytest

from tests.ranks import python


@pytest.fixture(scope="module")
def record(small_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("second_device")
    done = python("-m", "tests.devices.second_device", small_data, folder)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "record.json").read_text())


def test_the_stand_in_refuses_a_tensor_of_the_host(record):
    assert "got tensors on standin:0 and on the CPU" in record["mixing"]


def test_training_a_resume_evaluation_and_the_calculator_give_what_the_cpu_gives(record):
    assert (record["cpu"]["device"], record["stand-in"]["device"]) == ("cpu", "standin:0")
    assert record["weights differ by"] < 1e-8
    np.testing.assert_allclose(record["stand-in"]["numbers"], record["cpu"]["numbers"], rtol=0, atol=1e-4)


def test_a_step_of_the_default_model_waits_once_even_when_it_refreshes_the_preconditioner(record):
    assert record["waits"][1:] == [1, 1]  # steps 9 and 10


def test_replayed_passes_in_fixed_shapes_give_the_same_model(record):
    replayed = record["replayed"]
    assert 1 < replayed["graphs"] < 6 and replayed["differs by"] < 1e-8
    assert max(replayed["waits"][1:]) == 1


def test_where_recording_fails_the_run_says_so_once_and_goes_on(record):
    assert record["unrecorded"]["warnings"] == [
        "going on without CUDA graphs, because recording one failed: capture failed"
    ]
    assert record["unrecorded"]["differs by"] < 1e-8


def test_a_step_that_is_not_finite_names_its_frame_and_leaves_the_weights(record):
    assert "on bad.xyz frame 2." in record["refusal"]["message"] and record["refusal"]["is_untouched"]


def test_tf32_is_for_the_training_passes_alone(record):
    assert record["precisions"] == [[False, "ieee"], [True, "tf32"]]
