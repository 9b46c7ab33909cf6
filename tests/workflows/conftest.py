import contextlib

import ase.io
import pytest

from tests.samples import train
from tests.workflows.alloys import alloys
from tests.workflows.fit_only import left_out


@pytest.fixture
def fit_only():
    """Leave out the stages after fitting. A test that wants them after all calls `fit_only.close()`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(left_out())
        yield stack


@pytest.fixture(scope="session")
def alloy_model(tmp_path_factory):
    """Return the folder of a run that has learnt Cu and Au, with its train.xyz beside it."""
    folder, settings = tmp_path_factory.mktemp("alloy"), ["trainer.max_steps=150", "trainer.validate_every=50"]
    ase.io.write(folder / "train.xyz", alloys("Cu4", "Cu2Au2", "Au4"))
    with left_out():
        assert train(folder / "train.xyz", folder / "run", "model.layers=1", "optimizer.lr=0.03", *settings) == 0
    return folder / "run"
