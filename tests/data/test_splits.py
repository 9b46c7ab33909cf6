import json
import shutil

import pytest

from mlip.config.schema import DataConfig
from mlip.data.sampling import draw
from mlip.preparation.evaluation_sets import load_sets
from mlip.readers.sources import Source
from tests.data.samples import CUTOFF, crystals, load, molecules, refusal, warnings_of, write


def origins(frames):
    return [frames.origin(index) for index in range(len(frames))]


def energies(frames):
    return sorted(frames.column("energy"))


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("Training_set.xyz", "train"),
        ("val.xyz", "valid"),
        ("validation/run1/OUTCAR", "valid"),
        ("testA.xyz", "test"),
        ("si-test.xyz", "test"),
        ("train/test_run.xyz", "train"),
        ("my_test_data/train.xyz", "train"),
        ("valine.xyz", None),
        ("testosterone.xyz", None),
        ("latest_strained.xyz", None),
    ],
)
def test_names_give_roles(name, role):
    assert Source("", name, "xyz").role == role


def test_named_files_and_folders_are_those_splits(tmp_path):
    sizes = {"train/a.xyz": 5, "more.xyz": 2, "val.xyz": 3, "test_hot.xyz": 4, "test/x/a.xyz": 1, "test/y/a.xyz": 2}
    for seed, (name, size) in enumerate(sizes.items()):
        write(tmp_path / name, crystals(size, seed))
    dataset = load(tmp_path)
    assert (len(dataset.train), len(dataset.valid)) == (7, 3)
    assert {name: len(test) for name, test in dataset.tests.items()} == {"test/x/a": 1, "test/y/a": 2, "test_hot": 4}
    sets = load_sets(DataConfig(path=str(tmp_path)), CUTOFF).sets
    assert list(sets) == ["more", "test/x/a", "test/y/a", "test_hot", "train/a", "val"]


def test_a_train_file_gives_up_validation_frames_only(tmp_path):
    dataset = load(write(tmp_path / "train.xyz", molecules(30)))
    assert (len(dataset.train), len(dataset.valid), dataset.tests) == (27, 3, {})


def test_a_seeded_split_is_recorded_and_depends_on_the_frames_alone(tmp_path):
    frames = molecules(40)
    dataset = load(write(tmp_path / "one" / "all.xyz", frames))
    assert (len(dataset.train), len(dataset.valid), len(dataset.tests["test"])) == (32, 4, 4)

    record = json.loads(json.dumps(dataset.split))
    for part, ranges in ((dataset.train, record["train"]), (dataset.tests["test"], record["tests"]["test"])):
        spans = [[int(end) for end in span.split("-")] for span in ranges["all.xyz"].split(",")]
        assert origins(part) == [f"all.xyz frame {i}" for span in spans for i in range(span[0], span[-1] + 1)]

    write(tmp_path / "two" / "b.xyz", frames[:15])
    write(tmp_path / "two" / "a.xyz", frames[:14:-1])
    shuffled = load(tmp_path / "two")
    assert energies(shuffled.valid) == energies(dataset.valid)
    assert energies(shuffled.tests["test"]) == energies(dataset.tests["test"])
    assert energies(load(tmp_path / "one", split_seed=1).valid) != energies(dataset.valid)


@pytest.mark.parametrize("count", [1, 2, 6])
def test_very_few_frames_still_train(tmp_path, count):
    dataset = load(write(tmp_path / "a.xyz", molecules(count)), valid_fraction=0.9, test_fraction=0.9)
    assert len(dataset.train) == 1
    assert len(dataset.valid) + sum(map(len, dataset.tests.values())) == count - 1


def test_held_out_sets_are_capped(tmp_path, monkeypatch):
    monkeypatch.setattr(draw, "MAX_HELD_OUT", 2)
    assert len(load(write(tmp_path / "a.xyz", molecules(40))).train) == 36


def test_a_seeded_split_keeps_every_element_in_training(tmp_path):
    write(tmp_path / "a.xyz", molecules(5) + molecules(1, name="NH3") + molecules(1, name="HCl"))
    for seed in range(6):
        assert load(tmp_path, split_seed=seed, valid_fraction=0.4).statistics.elements == (1, 6, 7, 8, 17)


@pytest.mark.parametrize("group_by", ["file", "run"])
def test_groups_stay_together(tmp_path, group_by):
    for run in range(10):
        frames = molecules(4, seed=run)
        for atoms in frames:
            atoms.info["run"] = run // 2
        write(tmp_path / f"md{run}.xyz", frames)
    dataset = load(tmp_path, group_by=group_by)
    groups = [
        {frames.origin(i).split()[0] if group_by == "file" else frames.info(i)["run"] for i in range(len(frames))}
        for frames in (dataset.train, dataset.valid, dataset.tests["test"])
    ]
    assert list(map(len, groups)) == ([8, 1, 1] if group_by == "file" else [3, 1, 1])
    assert "md0.xyz frame 0 has no such key; choose among file, formula, run" in refusal(tmp_path, group_by="walk")


def test_one_group_is_never_held_out(tmp_path):
    dataset = load(write(tmp_path / "a.xyz", molecules(20)), group_by="file")
    assert len(dataset.train) == 20
    assert "too few groups" in warnings_of(dataset)[0]


def test_a_folder_of_test_files_cannot_train_but_one_file_is_split(tmp_path):
    write(tmp_path / "test_a.xyz", molecules(10))
    write(tmp_path / "test_b.xyz", molecules(2, seed=1))
    assert "nothing to train on" in refusal(tmp_path)
    assert len(load(tmp_path / "test_a.xyz").train) == 8


def test_other_files_are_passed_over_and_listed(tmp_path):
    data = write(tmp_path / "a.xyz", molecules(3))
    others = ["._a.xyz", "LICENSE", "README.md", "Thumbs.db", "slurm-12.out", "run/config.yaml", "run/train.log"]
    for name in others:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\x00\xff job 12\n")
    shutil.copy(data, tmp_path / "a.xyz.bak")
    (tmp_path / "loop").symlink_to(tmp_path)
    dataset = load(tmp_path)
    assert len(dataset.frames) == 3
    assert set(dataset.passed_over) == {*others, "a.xyz.bak", "loop"}
    assert len(load(tmp_path / "a.xyz.bak").frames) == 3


def test_a_path_with_no_data_is_refused(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent")
    assert f"{tmp_path}: no data file found (it is empty)" in refusal(tmp_path)
    (tmp_path / "notes.txt").write_text("to do")
    assert "no data file found among notes.txt" in refusal(tmp_path)
    (tmp_path / "a.xyz").symlink_to(tmp_path / "absent")
    assert "a.xyz is a broken link" in refusal(tmp_path)


def sizes(dataset):
    return {name: len(frames) for name, frames in dataset.named().items()}


def test_a_frame_in_several_files_is_in_one_set_and_the_test_set_stays_whole(tmp_path):
    frames = molecules(30)
    write(tmp_path / "train.xyz", frames[:22])
    write(tmp_path / "valid.xyz", frames[19:26])
    write(tmp_path / "test.xyz", [*frames[25:], *frames[:2]])
    dataset = load(tmp_path)
    assert sizes(dataset) == {"train": 17, "valid": 6, "test": 7} and not warnings_of(dataset)
    assert dataset.split["left_out"] == {"train.xyz": "0-1,19-21", "valid.xyz": "6"}
    assert "Left 2 frames out of training, since a test set has the same" in dataset.notes
    accepted = load(tmp_path, accept=["shared_frames"])
    assert sizes(accepted) == {"train": 22, "valid": 7, "test": 7} and not len(accepted.left_out)


@pytest.mark.parametrize(
    ("name", "stop", "expected"),
    [
        ("test", 30, {"train": 18, "valid": 2, "test": 10}),
        ("test", 20, {"train": 16, "valid": 2, "test": 2}),
        ("valid", 20, {"train": 18, "valid": 2}),
    ],
)
def test_a_file_that_holds_all_training_frames_gives_them_up(tmp_path, name, stop, expected):
    frames = molecules(30)
    write(tmp_path / "train.xyz", frames[:20])
    write(tmp_path / f"{name}.xyz", frames[:stop][::-1])
    dataset = load(tmp_path)
    assert sizes(dataset) == expected
    assert len({energy for part in dataset.named().values() for energy in energies(part)}) == stop


def test_one_geometry_in_two_states_is_no_copy(tmp_path):
    for name, charge in ("train", 0), ("test", 1):
        frames = molecules(4)
        for index, atoms in enumerate(frames):
            atoms.info["charge"] = (index + charge) % 2
        write(tmp_path / f"{name}.xyz", frames)
    assert sizes(load(tmp_path)) == {"train": 4, "valid": 0, "test": 4}


def test_groups_that_share_a_frame_do_not_share_it_between_sets(tmp_path):
    for run in range(10):
        write(tmp_path / f"md{run}.xyz", molecules(1) + molecules(4, seed=run + 1))
    assert sizes(load(tmp_path, group_by="file")) == {"train": 32, "valid": 4, "test": 5}


def test_the_test_frames_of_an_n2p2_file_are_not_trained_on(tmp_path):
    frame = "begin set={}\natom 0 0 0 H 0 0 0.01 0 0\natom {} 0 0 H 0 0 -0.01 0 0\nenergy -1.1\nend\n"
    names = ["train", "test", "train", "train", "test"]
    (tmp_path / "input.data").write_text("".join(frame.format(name, 1.4 + n / 50) for n, name in enumerate(names)))
    assert load(tmp_path).split["tests"] == {"test": {"input.data": "1,4"}}


@pytest.mark.parametrize("group_by", ["auto", None])
def test_frames_that_are_marked_as_tests_are_the_test_set(tmp_path, group_by):
    frames = molecules(23)
    for index, atoms in enumerate(frames):
        atoms.info["set"] = "test" if index in (3, 4, 9) else "train"
    dataset = load(write(tmp_path / "a.xyz", frames), group_by=group_by)
    assert dataset.split["tests"] == {"test": {"a.xyz": "3-4,9"}}
    assert sizes(dataset) == {"train": 18, "valid": 2, "test": 3}
    write(tmp_path / "test.xyz", molecules(2, seed=1))
    assert sizes(load(tmp_path, group_by=group_by)) == {"train": 18, "valid": 2, "test": 2, "test marked": 3}
