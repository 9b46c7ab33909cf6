import numpy as np
import pytest

from benchmarks.padding import peak_megabytes
from mlip.graph.microbatches import ATOM_COST, Cutter


def mixed(count=40, max_atoms=1000, device_type="cpu"):
    rng = np.random.default_rng(0)
    return Cutter(rng.integers(1, 60, count), rng.lognormal(3.6, 0.5, count).astype(int), max_atoms, device_type)


def slots(cutter, microbatch):
    return cutter.sizes[microbatch].sum() * cutter.most_neighbors[microbatch].max(initial=0)


@pytest.mark.parametrize("ranks", [1, 3, 50])
def test_dealing_keeps_every_frame_balances_cost_and_respects_max_atoms(ranks):
    cutter = mixed(max_atoms=100)
    cutter.sizes[7] = 150
    shares = cutter.deal(np.arange(40), ranks)
    microbatches = [microbatch for share in shares for microbatch in share]
    assert sorted(frame for microbatch in microbatches for frame in microbatch) == list(range(40))
    assert len({len(share) for share in shares}) == 1
    assert all(
        len(microbatch) == 1
        for microbatch in microbatches
        if cutter.sizes[microbatch].sum() > 100 or slots(cutter, microbatch) > 6400
    )
    costs = cutter.sizes * (ATOM_COST + cutter.most_neighbors)
    loads = [sum(costs[microbatch].sum() for microbatch in share) for share in shares]
    assert max(loads) <= max(costs.max(), 1.05 * costs.sum() / ranks)


def test_a_dense_cell_does_not_pad_the_molecules_beside_it():
    cutter = Cutter(np.array([9] * 50 + [1] + [9] * 50), np.array([8] * 50 + [250] + [8] * 50), 1000)
    assert cutter.deal(np.arange(101), 1) == [[[50], [*range(50), *range(51, 101)]]]
    assert cutter.cut(range(101)) == [list(range(50)), [50], list(range(51, 101))]


def test_padding_is_bounded_and_a_gpu_gets_fewer_microbatches():
    cutter = mixed(64, 10**6)
    (microbatches,) = cutter.deal(np.arange(64), 1)
    needed = cutter.sizes @ cutter.most_neighbors
    assert (
        sum(slots(cutter, microbatch) for microbatch in microbatches)
        < 1.2 * needed
        < 0.6 * slots(cutter, list(range(64)))
    )
    assert len(mixed(64, 10**6, "cuda").deal(np.arange(64), 1)[0]) < len(microbatches) < 16


def test_frames_of_one_system_stay_together():
    assert Cutter(np.full(10, 64), np.array([28, 30] * 5), 1000).cut(range(10)) == [list(range(10))]


@pytest.mark.slow
def test_a_dense_cell_adds_little_to_the_memory_of_a_run(tmp_path):
    assert peak_megabytes(True, tmp_path / "mixed") < 1.2 * peak_megabytes(False, tmp_path / "alone")
