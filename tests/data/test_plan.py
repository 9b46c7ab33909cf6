import numpy as np
import pytest

from mlip.data.sampling.plan import BatchPlan, deal, default_batch_size


def test_an_epoch_holds_every_frame_once_in_an_order_set_by_seed_and_epoch():
    def epoch(number, seed=0):
        return np.concatenate([BatchPlan(23, 5, seed).batch(5 * number + step) for step in range(5)]).tolist()

    assert sorted(epoch(0)) == sorted(epoch(3)) == list(range(23))
    assert epoch(3) == epoch(3) != epoch(4)
    assert epoch(3) != epoch(3, seed=1)


@pytest.mark.parametrize("ranks", [1, 3, 50])
def test_dealing_keeps_every_frame_balances_cost_and_respects_max_atoms(ranks):
    sizes = np.random.default_rng(0).integers(1, 60, 40)
    sizes[7] = 150
    shares = deal(np.arange(40), sizes, 10 * sizes, ranks, max_atoms=100)
    pieces = [piece for share in shares for piece in share]
    assert sorted(frame for piece in pieces for frame in piece) == list(range(40))
    assert len({len(share) for share in shares}) == 1
    assert all(sizes[piece].sum() <= 100 or piece == [7] for piece in pieces)
    assert max(sum(sizes[piece].sum() for piece in share) for share in shares) <= max(150, 1.05 * sizes.sum() / ranks)


@pytest.mark.parametrize(("atoms", "expected"), [(15, 4), (64, 1), (500, 1)])
def test_default_batch_size(atoms, expected):
    assert default_batch_size(np.full(100, atoms)) == expected
