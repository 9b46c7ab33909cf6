import contextlib
import shutil

import ase.io
import pytest

from mlip.config.overrides import shipped
from tests.workflows.active_learning.learning import Learning, without_reports


@pytest.fixture(scope="package")
def begun(tmp_path_factory):
    """A loop that has trained its first model, on one file that mlip splits."""
    parent = tmp_path_factory.mktemp("begun")
    ase.io.write(parent / "frames.xyz", ase.io.read(shipped("data/copper_gold/train.xyz"), ":10"))
    learning = Learning(parent / "frames.xyz", parent)
    assert learning.by_hand("learn.rounds=0") == 0
    return learning


@pytest.fixture
def learning(begun, tmp_path):
    shutil.copytree(begun.folder, tmp_path / "loop")
    return Learning(begun.data, tmp_path)


@pytest.fixture
def quick():
    """Leave out the plot and the reports, unless the test calls `quick.close()`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_reports())
        yield stack


@pytest.fixture
def unbegun(tmp_path):
    return Learning(tmp_path / "dft", tmp_path)
