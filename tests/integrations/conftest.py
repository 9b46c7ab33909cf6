from pathlib import Path

import pytest

from mlip.cli.main import main
from tests.integrations.tiny import alloy, tiny_model


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(tmp_path / "a model.safetensors")
    alloy().write("alloy.data", format="lammps-data", specorder=["Au", "H", "Cu"], masses=True)

    Path("stresses").write_text("compute stresses all stress/atom NULL virial\n")

    def run(script, *words):
        Path("in.test").write_text(script)
        return main(["lammps", "in.test", "--dtype", "float64", "-screen", "none", *words])

    return run


@pytest.fixture
def without_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("MLIP_CACHE_DIR", str(tmp_path / "empty cache"))


@pytest.fixture(params=["pair style", "fix external"])
def either_way(request, caplog):
    if request.param == "fix external":
        request.getfixturevalue("without_compiler")
    yield
    said = [record.getMessage() for record in caplog.get_records("call")]
    assert any("no compiler no-such-compiler" in text for text in said) == (request.param == "fix external")
