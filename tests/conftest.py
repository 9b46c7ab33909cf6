import gc
import os
import signal

import pytest

from tests.paths import ROOT

# The models here are tiny: more threads only add overhead, and would change the order of sums.
os.environ["OMP_NUM_THREADS"] = "1"
# Torch keeps many objects alive. Searching them for cycles as often as Python does takes a twentieth of a run.
gc.set_threshold(50_000)
# Under nohup, the processes that the tests start would ignore SIGHUP too. They do not inherit a handler.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Start with the files that have slow tests, so that no worker is left alone with one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Only the compiled libraries outlast a run. Their names hold a digest of their sources."""
    os.environ["MLIP_CACHE_DIR"] = str(cache := tmp_path_factory.mktemp("cache"))
    (built := ROOT / ".pytest_cache/built").mkdir(parents=True, exist_ok=True)
    (cache / ".built").symlink_to(built)


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    from tests.samples import write_conditioned_data, write_data

    parent = tmp_path_factory.mktemp("small_data")
    write_conditioned_data(parent / "conditioned")
    return write_data(parent / "plain")


@pytest.fixture(scope="session")
def conditioned_data(small_data):
    return small_data.with_name("conditioned")


@pytest.fixture(autouse=True)
def blank_charts(request, monkeypatch):
    """Leave out the charts, which take a third of a tiny run, except in the tests that look at reports."""
    if request.path.parent.name != "evaluation" and request.path.name != "test_tutorial.py":
        monkeypatch.setattr("mlip.evaluation.plots.Chart.image", lambda chart: "")
