import pytest
import torch

from mlip.optim.optimizer import Optimizer
from tests.samples import train


@pytest.fixture
def first_gradient(small_data, tmp_path, monkeypatch):
    """The whole gradient that reaches the optimizer in the first step, for a given limit."""
    seen = []
    monkeypatch.setattr(Optimizer, "step", lambda self, *_: seen.append(torch.cat([s.gradient for s in self.rates])))

    def gradient(limit):
        settings = ["trainer.max_steps=1", "trainer.precision=float64", f"trainer.clip_norm={limit}"]
        assert train(small_data, tmp_path / str(limit), *settings) == 0
        return seen[-1]

    return gradient


def test_a_long_gradient_is_cut_to_the_limit_and_a_short_one_is_left(first_gradient):
    whole = first_gradient(1e9)
    norm = float(whole.norm())
    assert first_gradient(1.01 * norm).equal(whole)
    torch.testing.assert_close(first_gradient(0.9 * norm), 0.9 * whole, rtol=1e-12, atol=0)
