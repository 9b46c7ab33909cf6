"""Model files, and the promise that those of every released format keep opening."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mlip.core.errors import UserError
from mlip.core.registry import ARCHITECTURES
from mlip.models.file import model_file as file
from mlip.models.file.upgrades import FORMAT_VERSION, upgraded
from mlip.workflows.upgrades import CHECKPOINT_VERSION
from tests.fixtures.make import SETTINGS, probed
from tests.models.files import metadata
from tests.paths import FIXTURES
from tests.samples import difference, train

MODEL = FIXTURES / "format-1/tesseral.safetensors"


def test_the_current_formats_have_fixtures():
    for name in ARCHITECTURES.built_in:
        assert list(FIXTURES.glob(f"format-*/{name}.safetensors"))
    assert FORMAT_VERSION in {metadata(path)["format_version"] for path in FIXTURES.glob("*/*.safetensors")}
    manifests = FIXTURES.glob("*/run/checkpoints/*/manifest.json")
    assert CHECKPOINT_VERSION in {json.loads(path.read_text())["format_version"] for path in manifests}


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format-*/*.safetensors")), ids=lambda path: path.stem)
def test_released_model_files_predict_what_they_did(path):
    found = probed(path)
    for name, expected in json.loads(path.with_suffix(".json").read_text()).items():
        np.testing.assert_allclose(np.ravel(found[name]), np.ravel(expected), rtol=0, atol=1e-9)


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_released_checkpoints_resume_to_the_model_they_did(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    assert train(folder / "data", run, *SETTINGS) == 0
    assert "Resuming from" in (run / "train.log").read_text()
    assert difference(*(file.read_model(path).tensors for path in (run, folder / "tesseral.safetensors"))) < 1e-7


def rewritten(**changes):
    return lambda path: save_file(load_file(MODEL), path, {"mlip": json.dumps(metadata(MODEL) | changes)})


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.write_bytes(MODEL.read_bytes()[:-100]), "truncated"),
        (lambda path: torch.save({"weight": torch.ones(3)}, path), "not an mlip model"),
        (lambda path: save_file({"weight": torch.ones(3)}, path), "not an mlip model"),
        (rewritten(format_version=99), "newer mlip"),
        (rewritten(architecture="file"), "no architecture named 'file'"),
        (rewritten(units={"energy": "Hartree", "length": "Angstrom"}), "its units are .*Hartree"),
        (rewritten(arguments={}), "metadata is damaged"),
        (rewritten(arguments=metadata(MODEL)["arguments"] | {"width": 10**4}), "do not fit"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(write, message, tmp_path):
    write(tmp_path / "bad.safetensors")
    with pytest.raises(UserError, match=message):
        file.read_model(tmp_path / "bad.safetensors")


@pytest.mark.parametrize("version", [1, 2])
def test_an_upgrade_leaves_the_metadata_that_it_is_given_as_it_was(version):
    stored = metadata(path := FIXTURES / f"format-{version}/tesseral.safetensors")
    assert upgraded(stored, version).keys() >= metadata(FIXTURES / "format-4/tesseral.safetensors").keys()
    assert stored == metadata(path)
