import numpy as np
import pytest

from mlip.data.sampling.plan import BatchPlan, default_batch_size


def test_an_epoch_holds_every_frame_once_in_an_order_set_by_seed_and_epoch():
    def epoch(number, seed=0):
        return np.concatenate([BatchPlan(23, 5, seed).batch(5 * number + step) for step in range(5)]).tolist()

    assert sorted(epoch(0)) == sorted(epoch(3)) == list(range(23))
    assert epoch(3) == epoch(3) != epoch(4)
    assert epoch(3) != epoch(3, seed=1)


@pytest.mark.parametrize(("atoms", "expected"), [(15, 4), (64, 1), (500, 1)])
def test_default_batch_size(atoms, expected):
    assert default_batch_size(np.full(100, atoms)) == expected
