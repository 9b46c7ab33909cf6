import ase.io
import numpy as np
import pytest
from ase.build import bulk

from mlip.config.schema import DataConfig
from mlip.data.sampling.plan import BatchPlan
from mlip.graph.padding import padded
from mlip.preparation.evaluation_sets import load_sets
from mlip.training.cuda_graphs import Shapes
from tests.samples import labelled, mixed_frames


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """From no neighbour to over a hundred."""
    folder, rng = tmp_path_factory.mktemp("densities"), np.random.default_rng(0)
    crystals = [bulk("Cu", a=rng.uniform(2.6, 5.0)).repeat((rng.integers(1, 5), 2, 2)) for _ in range(186)]
    ase.io.write(folder / "all.xyz", mixed_frames(14) + [labelled(atoms, "energy") for atoms in crystals])
    return load_sets(DataConfig(str(folder)), 5.0).sets["all"]


def test_batches_of_mixed_density_are_one_microbatch_each_of_a_few_tight_shapes(frames):
    shapes, plan = Shapes.of(frames, 25, 1), BatchPlan(len(frames), 25, 0)
    microbatches = [microbatch for step in range(8) for microbatch in shapes.cutter(frames, 1000).cut(plan.batch(step))]
    found = [shapes.holding(frames.batch(microbatch)) for microbatch in microbatches]
    assert len(microbatches) == 8 and len(set(found)) <= 4
    assert sum(shape.rows * shape.slots for shape in found) < 1.6 * 2 * frames.pairs.sum()
    assert frames.sizes.sum() * frames.most_neighbors.max() > 2.5 * 2 * frames.pairs.sum()  # with one row an atom


def test_a_shape_fixes_every_tensor_and_no_pair_joins_two_frames(frames):
    shapes, seen = Shapes.of(frames, 4, 1), {}
    for microbatch in [[], [6], *np.arange(200).reshape(-1, 4)]:
        shape = shapes.holding(batch := frames.batch(microbatch))
        grown = padded(batch, 29, shape)
        sizes = {name: tensor.shape for name, tensor in grown.tensors().items()}
        assert seen.setdefault(shape, sizes) == sizes
        assert grown.frame_of_atom[grown.edge_index].diff(dim=0).eq(0).all()
        assert grown.edge_index[:, ~grown.is_padding].equal(batch.edge_index)


def test_microbatches_in_rows_keep_to_the_limit_of_atoms(frames):
    microbatches = Shapes.of(frames, 200, 1).cutter(frames, 50).cut(range(200))
    assert [frame for microbatch in microbatches for frame in microbatch] == list(range(200))
    assert max(frames.sizes[microbatch].sum() for microbatch in microbatches) <= 50
