"""The libraries that are built at first use: the pair style and the native engine."""

import functools

import pytest

from mlip import MLIPCalculator
from mlip.inference.native import engine
from mlip.inference.native.compiler import CannotBuild, built, compiler
from tests.inference.libraries import copy_of_cache, needs_compiler
from tests.integrations.tiny import alloy, tiny_model

pytestmark = needs_compiler
DAMAGES = {
    "cut short": lambda content: content[: len(content) // 2],
    "zeroed block": lambda content: content[:4096] + bytes(4096) + content[8192:],
    "empty": lambda _: b"",
}


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Return a function that builds or finds a small library, and calls it."""
    monkeypatch.setenv("MLIP_CACHE_DIR", str(tmp_path))
    (source := tmp_path / "small.cpp").write_text('extern "C" int answer() { return ANSWER; }\n')
    return lambda value=42: built(source, [*compiler("c++"), f"-DANSWER={value}"], None).answer()


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_library_is_built_again_and_never_loaded(damage, answer, tmp_path, monkeypatch):
    assert answer() == 42
    copy_of_cache(monkeypatch, tmp_path / "copy", damage)
    with monkeypatch.context() as patch, pytest.raises(CannotBuild, match="there is no compiler"):
        patch.setenv("CXX", "no-such-compiler")
        answer()
    assert answer() == 42


def test_without_a_compiler_only_a_build_with_the_same_options_is_used(answer, monkeypatch):
    assert (answer(1), answer(2)) == (1, 2)
    monkeypatch.setenv("PATH", "")
    assert (answer(1), answer(2)) == (1, 2)
    with pytest.raises(CannotBuild, match="there is no compiler"):
        answer(3)


def test_the_engine_is_used_without_a_compiler_unless_it_is_damaged(tmp_path, monkeypatch, caplog):
    def runs_natively():
        monkeypatch.setattr("mlip.inference.select.library", functools.cache(engine.library.__wrapped__))
        calculator = MLIPCalculator(model, device="cpu")
        assert calculator.get_potential_energy(alloy()) == pytest.approx(exact, abs=1e-4)
        return isinstance(calculator.engine, engine.NativeEngine)

    model = tiny_model(tmp_path / "model.safetensors", name="tesseral", layers=1)
    exact = MLIPCalculator(model, device="cpu", dtype="float64").get_potential_energy(alloy())
    assert runs_natively()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert runs_natively()
    copy_of_cache(monkeypatch, tmp_path, DAMAGES["zeroed block"])
    assert not runs_natively()
    monkeypatch.setenv("CXX", "g++ '-O2")
    assert not runs_natively() and "CXX=g++ '-O2 cannot be split into words" in caplog.text
