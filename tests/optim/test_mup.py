import pytest

from benchmarks.coordinate_check import relative_sizes
from mlip.core.registry import ARCHITECTURES
from mlip.models.file.model_file import read_model
from mlip.optim.roles import MUP_EXPONENTS
from mlip.parallel.world import World
from tests.samples import difference, train, weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "optimizer"),
    sorted({*((name, "adamw") for name in ARCHITECTURES.built_in), *(("tesseral", name) for name in MUP_EXPONENTS)}),
)
def test_coordinates_stay_flat_with_mup_and_grow_without(model, optimizer):
    arguments = [f"model={model}", f"optimizer={optimizer}", "model.layers=2"]
    with_mup, without = (relative_sizes(arguments, World(), mup, (32, 256), seeds=3) for mup in (True, False))
    assert all(0.5 < ratio < 2 for _, ratio in with_mup.values()), with_mup
    assert without["output change"][1] > 2, without


def test_at_the_base_width_it_is_the_ordinary_model(small_data, tmp_path):
    runs = ["model.base_width=null,8,4", "trainer.max_steps=3", "--multirun"]
    assert train(small_data, tmp_path, *runs) == 0
    assert difference(weights(tmp_path / "0"), weights(tmp_path / "1")) == 0
    assert difference(weights(tmp_path / "0"), weights(tmp_path / "2")) > 0
    assert read_model(tmp_path / "2").potential().backbone.readout.multiplier == 0.5 * 0.35
