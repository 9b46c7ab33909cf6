"""Test what the default optimizer does beside its matrices."""

import pytest
import torch

from mlip.config.schema import build_config
from mlip.models.file.model_file import read_model
from tests.samples import train, weights


@pytest.mark.parametrize(
    ("overrides", "beta1"),
    [
        (["trainer.max_steps=2"], 0.9),
        (["trainer.max_steps=300", "trainer.max_time=0.01"], 0.96),
        (["trainer.max_time=0.01"], 0.98),
        (["trainer.max_steps=2", "optimizer.beta1=0.98"], 0.98),
        (["trainer.max_steps=2", "optimizer=soap"], 0.95),
    ],
)
def test_a_short_run_gets_a_shorter_momentum_unless_one_is_given(overrides, beta1, small_data, tmp_path):
    assert train(small_data, tmp_path, *overrides) == 0
    assert read_model(tmp_path).provenance["optimizer"]["beta1"] == beta1


def test_offsets_move_faster_than_the_rate_and_biases_slower(small_data, tmp_path):
    # Adam's first step has the size of its rate, and the only step of a run has half the peak rate.
    one_step = ["trainer.max_steps=1", "trainer.warmup=0", "trainer.ema_decay=0", "optimizer.lr=0.002"]
    assert train(small_data, tmp_path, *one_step) == 0
    for name, share in {"backbone.pairs.offsets.weight": 5, "backbone.radial.0.bias": 0.35}.items():
        assert float(torch.max(weights(tmp_path)[name].abs())) == pytest.approx(share * 0.001, rel=1e-3)


def test_a_fine_tune_takes_soap_unless_told_otherwise():
    assert build_config({"init_from": "a"}).optimizer.name == "soap"
    assert build_config({"init_from": "a", "optimizer.name": "klsoap"}).optimizer.beta1 == 0.98
