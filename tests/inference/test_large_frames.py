"""Chunks change no result."""

import numpy as np
import pytest

import mlip
from mlip.core.registry import ARCHITECTURES
from mlip.inference import chunks
from mlip.models.potential import Potential
from tests.integrations.tiny import alloy, tiny_model, with_uncertainty


def assert_same(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(
            found[name], values, atol=tolerance * (1 + np.abs(values).max() ** 0.5), rtol=0, err_msg=name
        )


@pytest.mark.parametrize("name", ARCHITECTURES.built_in)
def test_a_frame_beyond_the_memory_is_cut_into_chunks(name, tmp_path, monkeypatch):
    model, atoms = (
        mlip.load(with_uncertainty(tiny_model(tmp_path / "a.safetensors", name=name)), "cpu", "float64"),
        alloy().repeat((12, 2, 2)),
    )
    atoms.positions[::7] -= atoms.cell[0]
    whole, sizes, forward = model.predict(atoms, uncertainty=True), [], Potential.forward
    monkeypatch.setattr(chunks, "MOST_BYTES", 1.5e7)
    monkeypatch.setattr(
        Potential, "forward", lambda self, batch, asked: sizes.append(len(batch.numbers)) or forward(self, batch, asked)
    )
    assert_same(model.predict(atoms, uncertainty=True), whole, 1e-11)
    assert len(sizes) > 3 and max(sizes) < 0.6 * len(atoms)
    np.testing.assert_allclose(whole["stresses"].sum(0), whole["stress"], atol=1e-14)
