"""The default split of frames that follow each other in time."""

import numpy as np
import pytest
from ase.build import bulk

from tests.data.samples import crystals, labelled, load, molecules, write
from tests.ranks import ROOT

CELL = bulk("Cu", a=3.6).repeat(2)


def frame(moves, scale=1.0, **info):
    """Return a slanted cell of atoms on springs, wrapped as MD codes print it."""
    atoms = CELL.copy()
    atoms.positions += moves
    atoms.set_cell(atoms.cell * scale, scale_atoms=True)
    atoms.wrap()
    atoms.info.update(info)
    return labelled(atoms, energy=2.5 * (moves**2).sum(), forces=-5 * moves)


def dynamics(steps, seed=0, breathing=0.0, **info):
    random = np.random.default_rng(seed)
    rates, phases = random.uniform(0.5, 1.5, (8, 3)) / 8, random.uniform(0, 7, (8, 3))
    return [
        frame(0.1 * np.sin(rates * step + phases), 1 + breathing * np.sin(step / 9), step=step, run=seed, **info)
        for step in range(steps)
    ]


def relaxation(steps, seed):
    start = np.random.default_rng(seed).normal(0, 0.1, (8, 3))
    return [frame(start * 0.7**step, step=step, run=seed) for step in range(steps)]


def times(frames):
    """Return each frame's step, with the runs far apart."""
    return np.array([1000 * info["run"] + info["step"] for info in map(frames.info, range(len(frames)))])


def least_gap(dataset):
    """Return the fewest steps between frames of two sets."""
    train, valid, test = map(times, dataset.named().values())
    return min(np.abs(one[:, None] - other).min() for one, other in [(train, valid), (train, test), (valid, test)])


@pytest.mark.parametrize("breathing", [0.0, 0.02])
def test_a_trajectory_is_held_out_in_blocks_with_gaps(tmp_path, breathing):
    write(tmp_path / "md.xyz", dynamics(200, breathing=breathing))
    for seed in range(4):
        dataset = load(tmp_path, split_seed=seed)
        assert least_gap(dataset) > 2 and len(dataset.train) >= 140
        for held in (dataset.valid, dataset.tests["test"]):
            assert 14 <= len(held) <= 26 and (np.diff(times(held)) > 1).sum() < 3
    assert "The test set is 1 trajectory block; no set has the" in dataset.notes[0]
    assert least_gap(load(tmp_path, group_by=None)) == 1


def test_the_blocks_are_the_same_with_one_frame_a_file_and_with_copies(tmp_path):
    frames = dynamics(60)
    for step, atoms in enumerate(frames):
        write(tmp_path / "steps" / f"step{step}.xyz", [atoms])
    whole, steps = load(write(tmp_path / "md.xyz", frames)), load(tmp_path / "steps")
    assert least_gap(steps) > 1 and sorted(times(steps.valid)) == sorted(times(whole.valid))
    assert least_gap(load(write(tmp_path / "twice.xyz", frames + frames[::3]))) > 1


@pytest.mark.slow
def test_every_run_and_config_type_stays_in_training_whatever_the_order_of_the_files(tmp_path):
    runs = [dynamics(40, seed) for seed in range(4)] + [dynamics(10, 4, config_type="rare")]
    for index, frames in enumerate(runs):
        write(tmp_path / "one" / f"{index}.xyz", frames)
        write(tmp_path / "other" / f"{9 - index}.xyz", frames)
    for seed in range(6):
        one, other = (load(tmp_path / name, split_seed=seed, valid_fraction=0.3) for name in ("one", "other"))
        assert set(times(one.train) // 1000) == set(range(5)) and least_gap(one) > 1
        assert sorted(times(one.valid)) == sorted(times(other.valid))


@pytest.mark.parametrize(("make", "count"), [(dynamics, 30), (relaxation, 10)])
def test_many_short_runs_in_one_file_are_held_out_whole(tmp_path, make, count):
    dataset = load(write(tmp_path / "all.xyz", [atoms for seed in range(count) for atoms in make(10, seed)]))
    assert least_gap(dataset) > 900 and len(dataset.valid) == count


def test_short_runs_that_each_have_a_config_type_are_cut(tmp_path):
    frames = [atoms for seed in range(20) for atoms in dynamics(10, seed, config_type=f"T{seed}")]
    dataset = load(write(tmp_path / "all.xyz", frames))
    assert least_gap(dataset) > 1 and len(dataset.valid) >= 15 and len(dataset.train.config_types()[0]) == 20


@pytest.mark.parametrize("steps", [2, 6, 12])
def test_a_very_short_trajectory_still_trains_and_validates(tmp_path, steps):
    dataset = load(write(tmp_path / "md.xyz", dynamics(steps)))
    assert len(dataset.valid) == round(steps / 10) and len(dataset.train) >= steps / 3


def test_independent_frames_are_drawn_singly(tmp_path):
    random = np.random.default_rng(0)
    warming = [frame(random.normal(0, size, (8, 3))) for size in (0.01, 0.05, 0.2) for _ in range(30)]
    sets = [crystals(60), molecules(200, name="H2O"), warming]
    paths = [write(tmp_path / f"{index}.xyz", frames) for index, frames in enumerate(sets)]
    for path in (*paths, ROOT / "data/methanol", ROOT / "data/copper_gold"):
        dataset = load(path)
        assert dataset.fingerprint == load(path, group_by=None).fingerprint and not dataset.notes
