"""Every layout gives the gradients and weights of one process."""

import functools

import pytest
from safetensors.torch import load_file

from mlip.parallel.world import World
from tests.parallel.cases import LAUNCHES, outcome, step_from_saved
from tests.ranks import run_ranks
from tests.samples import difference

ALL = [
    pytest.param(ranks, tier, case, id=f"{ranks}-{case}", marks=[] if tier == "quick" else [pytest.mark.slow])
    for (ranks, tier), cases in LAUNCHES.items()
    for case in cases
]


@pytest.fixture(scope="module")
def results(small_data, tmp_path_factory):
    @functools.cache
    def folder_or_failure(ranks, wanted):
        folder = tmp_path_factory.mktemp(f"ranks{ranks}")
        try:
            run_ranks(
                ranks, "-m", "tests.parallel.cases", small_data, folder, wanted, logs=folder / "logs", timeout=900
            )
        except Exception as failure:  # kept, or every case would start the ranks again
            return failure
        return folder

    def folder(ranks, tier):
        if isinstance(found := folder_or_failure(ranks, tier), Exception):
            raise found
        return found

    return folder


@pytest.fixture(scope="module")
def alone(small_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return functools.cache(lambda case: outcome(case, small_data, World(), folder)), folder


def part(tensors, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


@pytest.mark.parametrize(("ranks", "tier", "case"), ALL)
def test_same_as_one_process(ranks, tier, case, results, alone, small_data):
    expected, folder = alone[0](case.alone()), results(ranks, tier)
    found = load_file(folder / f"{case}.0")
    for rank in range(1, ranks):
        assert difference(load_file(folder / f"{case}.{rank}"), found) == 0
    start, weights, gradients = (part(found, prefix) for prefix in ("start/", "weights/", "gradients/"))
    for name in start:
        assert (weights[name] != start[name]).any() == (name in gradients), f"{name}: frozen and changed, or neither"

    if case.precision == "bf16":
        exact = part(expected, "gradients/")
        assert difference(gradients, exact) < 0.1 * max(float(tensor.abs().max()) for tensor in exact.values())
    else:
        # A matrix optimizer magnifies the rounding in its gradients; with the same gradients it is exact.
        assert difference(found, expected) < (1e-10 if case.optimizer == "adamw" or case.given_gradients else 1e-7)
    if case.given_gradients:
        states = [folder / f"{case}.state", alone[1] / f"{case.alone()}.state"]
        assert difference(*(step_from_saved(case.alone(), small_data, World(), state) for state in states)) < 1e-10
