"""Outliers, fixed atoms, weights by config_type and subsets, as the data layer gives them."""

import ase.io
import numpy as np
import pytest
from ase.constraints import FixAtoms, FixBondLength, FixCartesian, FixedPlane

from mlip.audit.summary import summary_lines
from mlip.preparation.prepare import load_dataset
from tests.data.samples import CUTOFF, config, crystals, load, molecules, read, refusal, warnings_of, write


def rows(frames):
    return set(frames.rows.tolist())


def spoiled(frames, *indices):
    for index in indices:
        frames[index].calc.results["forces"][0, 0] = 500.0
    return frames


def typed(frames, name):
    for atoms in frames:
        atoms.info["config_type"] = name
    return frames


def masked_atoms(frames):
    return frames.batch(range(len(frames))).masked.nonzero().ravel().tolist()


def test_test_frames_are_dropped_as_outliers_only_when_asked(tmp_path, caplog):
    write(tmp_path / "train.xyz", spoiled(molecules(20), 3, 7))
    write(tmp_path / "valid.xyz", spoiled(molecules(4, seed=1), 0))
    write(tmp_path / "test.xyz", spoiled(molecules(4, seed=2), 2))
    assert "4 outliers kept in the data" in warnings_of(load(tmp_path))[0]

    dataset = load(tmp_path, drop_outliers=True)
    assert list(map(len, dataset.named().values())) == [18, 3, 4]
    assert dataset.split["left_out"] == {"train.xyz": "3,7", "valid.xyz": "0"}
    assert dataset.statistics.forces_rms < 1
    assert "data.drop_outliers=true leaves out 2 training, 1 validation and 0 test frames" in summary_lines(dataset)
    assert warnings_of(dataset)[0].startswith("1 outlier kept in the test frames (test.xyz frame 2")

    dataset = load(tmp_path, drop_outliers="all")
    assert (len(dataset.tests["test"]), warnings_of(dataset)) == (3, [])
    assert "and 1 test frames" in dataset.notes[0]
    assert len(read(tmp_path / "train.xyz", drop_outliers=True)) == 20
    assert len(read(tmp_path / "train.xyz", drop_outliers="all")) == 18
    assert "data.drop_outliers=all leaves out 2 frames" in caplog.text


def test_dropping_outliers_moves_no_other_frame(tmp_path):
    write(tmp_path / "a.xyz", spoiled(molecules(40), 1, 5, 20))
    kept, dropped = load(tmp_path), load(tmp_path, drop_outliers="all")
    for before, after in zip(kept.named().values(), dropped.named().values(), strict=True):
        assert rows(after) == rows(before) - {1, 5, 20}


def test_an_element_keeps_a_training_frame_that_is_no_outlier(tmp_path):
    write(tmp_path / "train.xyz", molecules(8) + spoiled(molecules(2, name="HCl"), 0))
    for seed in range(8):
        assert 9 in rows(load(tmp_path, drop_outliers=True, valid_fraction=0.5, split_seed=seed).train)


@pytest.mark.parametrize("suffix", ["xyz", "traj", "db"])
def test_fixed_atoms_are_masked_in_counts_and_statistics(tmp_path, suffix):
    frames = crystals(4)
    frames[0].set_constraint(FixAtoms([0, 2]))
    frames[1].set_constraint(FixCartesian([1], [False, False, True]))
    frames[2].set_constraint(FixAtoms(range(4)))
    ase.io.write(path := tmp_path / f"train.{suffix}", frames)
    plain, dataset = load(path, valid_fraction=0), load(path, valid_fraction=0, mask_fixed_atoms=True)
    masked = dataset.train
    assert masked_atoms(masked) == [0, 2, 5, 8, 9, 10, 11]
    assert (masked.labelled("forces").tolist(), plain.train.labelled("forces").tolist()) == ([2, 3, 0, 4], [4] * 4)
    assert masked.has("forces").tolist() == masked.batch(range(4)).has["forces"].tolist() == [True, True, False, True]
    free = np.delete(np.vstack([atoms.calc.results["forces"] for atoms in frames]), masked_atoms(masked), axis=0)
    assert masked.column("force_squares").sum() == pytest.approx(np.square(free).sum())
    assert dataset.notes == ["data.mask_fixed_atoms=true masks the forces on 7 fixed atoms in 3 frames"]
    assert masked.store.folder == plain.train.store.folder
    assert masked.fingerprint != plain.train.fingerprint
    assert masked.select([3]).fingerprint == plain.train.select([3]).fingerprint


@pytest.mark.parametrize(
    ("column", "held", "free"),
    [("move_mask:I:1", "0", "1"), ("selective_dynamics:L:3", "T T False", "T True T"), ("fixed:L:1", "T", "F")],
)
def test_columns_that_mark_fixed_atoms(tmp_path, column, held, free):
    text = f"2\nProperties=species:S:1:pos:R:3:forces:R:3:{column}\nH 0 0 0 0 0 1 {free}\nH 0 0 1 0 0 -1 {held}\n"
    (tmp_path / "a.xyz").write_text(text)
    assert masked_atoms(read(tmp_path, mask_fixed_atoms=True)) == [1]


def test_constraints_of_frames_in_memory():
    frames = molecules(1)
    frames[0].set_constraint([FixedPlane(4, [0, 0, 1]), FixBondLength(0, 1)])
    assert masked_atoms(load_dataset(config("", {"mask_fixed_atoms": True}), CUTOFF, structures=frames).train) == [4]


def test_zeros_that_symmetry_explains_are_not_masked(tmp_path):
    frames = crystals(4)
    for atoms in frames:
        atoms.set_constraint(FixAtoms([0, 1]))
    frames[0].calc.results["forces"][:] = 0  # a perfect crystal
    frames[1].calc.results["forces"][:, :2] = 0  # a symmetric slab
    assert load(write(tmp_path / "a.xyz", frames)).frames.labelled("forces").tolist() == [4, 4, 4, 4]
    frames[2].calc.results["forces"][:2] = 0
    assert load(write(tmp_path / "a.xyz", frames)).frames.labelled("forces").tolist() == [4, 4, 2, 4]


def test_weights_by_config_type(tmp_path):
    frames = typed(molecules(2), "hot") + typed(molecules(2, seed=1, name="HCl"), "bad") + molecules(1, seed=2)
    frames[0].info["config_weight"] = 0.5
    write(tmp_path / "train.xyz", frames)
    write(tmp_path / "test.xyz", typed(molecules(1, name="HCl"), "bad") + molecules(1, seed=3))
    dataset = load(tmp_path, config_type_weights={"hot": 4, "bad": 0})
    assert dataset.train.weights.tolist() == dataset.train.batch(range(3)).weight.tolist() == [2, 4, 1]
    assert (len(dataset.tests["test"]), dataset.statistics.elements) == (1, (1, 6, 8))
    assert dataset.notes == [
        "data.config_type_weights weighs 2 frames of hot by 4, leaves 3 frames of bad out of all sets"
    ]
    prints = [load(tmp_path, config_type_weights=one).fingerprint for one in (None, {"hot": 1}, {"hot": 2}, {"hot": 3})]
    assert prints[0] == prints[1] and len(set(prints)) == 3
    assert "no frame has config_type=Hot; choose among bad, hot" in refusal(tmp_path, config_type_weights={"Hot": 2})
    assert "each value a number of at least 0" in refusal(tmp_path, config_type_weights={"hot": -1})


def test_leaving_out_too_much_names_the_key(tmp_path):
    write(tmp_path / "train.xyz", typed(molecules(2), "a") + typed(molecules(1, name="HCl"), "b"))
    write(tmp_path / "test.xyz", molecules(1, seed=1, name="HCl"))
    assert "nothing to train on: data.config_type_weights" in refusal(tmp_path, config_type_weights={"a": 0, "b": 0})
    assert "Such frames were left out (data.config_type_weights" in refusal(tmp_path, config_type_weights={"b": 0})
    assert "data.train_size=4, but there are only 3 frames" in refusal(tmp_path, train_size=4)


def test_subsets_are_nested_hold_every_element_and_share_their_validation(tmp_path):
    frames = molecules(38) + molecules(2, name="HCl")
    frames[0].info["config_weight"] = 0
    whole, smaller = load(write(tmp_path / "a.xyz", frames)), set()
    for size in (2, 5, 31):
        dataset = load(tmp_path, train_size=size)
        assert len(dataset.train) == size and smaller < rows(dataset.train) <= rows(whole.train) - {0}
        assert dataset.train.elements == whole.train.elements
        assert (rows(dataset.valid), rows(dataset.tests["test"])) == (rows(whole.valid), rows(whole.tests["test"]))
        assert f"data.train_size={size} keeps {size} of 32 training frames" in summary_lines(dataset)
        smaller = rows(dataset.train)
