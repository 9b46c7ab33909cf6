"""Test which files are read, and what is said of the others."""

import bz2
import gzip
import json
import lzma
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from mlip.data.reading import found_sources
from mlip.preparation.evaluation_sets import load_sets
from mlip.readers.discovery import copies
from tests.data.commands import run_commands
from tests.data.samples import CUTOFF, config, crystals, load, lone_atom, molecules, refusal, warnings_of, write
from tests.ranks import python
from tests.readers.writers.deepmd import write_deepmd

OF_A_RUN = ["config.yaml", "train.log", "metrics.json", "metrics.csv", "report.html", "checkpoints/step-1/state.json"]


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("1\n")


def predictions(path):
    frames = molecules(3, seed=9)
    for atoms in frames:
        atoms.info |= {"MLIP_set": "test", "MLIP_origin": "a.xyz frame 0"}
    return write(path, frames)


def with_outputs(folder):
    write(folder / "a.xyz", molecules(4))
    write(folder / "more" / "b.xyz", molecules(4, seed=1))
    write(folder / "mine" / "predictions.xyz", molecules(4, seed=2))
    for output in (folder, folder / "more"):
        touch(output, OF_A_RUN)
        predictions(output / "predictions.xyz")
    touch(folder, ["README", "INCAR", "plot.png", ".hidden.xyz"])
    (folder / "WAVECAR").symlink_to("purged")


def with_doubts(folder):
    write(folder / "a.xyz", molecules(4))
    write(folder / "extended.txt", molecules(4, seed=1))
    (folder / "plain.txt").write_text("1\nan atom\nH 0.0 0.0 0.0\n", "utf-16")
    (folder / "gone").symlink_to("purged")
    (folder / "cut.out.gz").write_bytes(gzip.compress(b"text")[:12])
    touch(folder, [f"more{number}.tar.gz" for number in range(9)])


def with_copies(folder):
    real = write(folder / "real.xyz", molecules(20))
    (folder / "link.xyz").symlink_to(real)
    (folder / "hard_link.xyz").hardlink_to(real)
    shutil.copy(real, folder / "real copy.xyz")
    for suffix, module in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        (folder / f"a.xyz.{suffix}").write_bytes(module.compress(real.read_bytes()))
    write(folder / "same_start.xyz", molecules(19) + molecules(1, seed=1))


def with_lone_atoms(folder):
    box = {"cell": [20, 20, 20], "pbc": True}
    write(folder / "a.xyz", molecules(2) + [lone_atom("H", -13.0), lone_atom("O", -2000.0, **box)] * 20)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    root, commands = tmp_path_factory.mktemp("folders"), {}
    for fill in (with_outputs, with_doubts, with_copies, with_lone_atoms):
        fill(folder := root / fill.__name__)
        commands[fill.__name__] = ["inspect", "--json", "--datadir", folder, f"data.cache_dir={folder / 'cache'}"]
    commands["again"] = commands["with_outputs"]
    commands["short_cutoff"] = [*commands["with_lone_atoms"], "--cutoff=0.8"]
    return {name: json.loads(result.out) for name, result in run_commands(commands).items()}


def names(report):
    return [file["name"] for file in report["files"]]


def test_only_mlips_own_files_are_skipped_and_in_silence(reports):
    for report in (reports["with_outputs"], reports["again"]):
        assert names(report) == ["a.xyz", "mine/predictions.xyz", "more/b.xyz"]
        assert report["warnings"] == []


def test_what_may_be_frames_gets_one_short_warning(reports):
    (warning,) = reports["with_doubts"]["warnings"]
    for expected in (
        "13 paths",
        "cut.out.gz: not readable",
        "extended.txt: looks like XYZ; name it *.xyz",
        "gone: a broken link to purged",
        "lists 8 more",
    ):
        assert expected in warning
    assert "looks like XYZ" in reports["with_doubts"]["passed_over"]["plain.txt"]


def test_links_and_copies_count_once(reports):
    report = reports["with_copies"]
    assert names(report) == ["real.xyz", "same_start.xyz"]
    assert "6 duplicates" in report["warnings"][0]
    assert "a.xyz.gz is the same as real.xyz" in report["warnings"][0]


def test_a_cutoff_that_leaves_most_atoms_alone_is_named(reports):
    assert "neighbour" not in str(reports["with_lone_atoms"]["warnings"])
    (warning,) = [
        text for text in reports["short_cutoff"]["warnings"] if "no neighbour within the cutoff of 0.8 Å" in text
    ]
    assert "model.cutoff" in warning
    assert "data.length_unit" in warning


@pytest.mark.slow
def test_training_and_evaluation_warn_and_leave_their_own_output_alone(tmp_path):
    with_doubts(tmp_path)
    write(tmp_path / "a.xyz", molecules(10))
    train = ["train.py", "--datadir", tmp_path, f"run_dir={tmp_path}", "trainer.max_steps=1"]
    evaluate = ["-m", "mlip", "evaluate", tmp_path / "model.safetensors", "--datadir", tmp_path]
    for command in ([*train, "model.width=8"], [*evaluate, "--output", tmp_path / "evaluation"]):
        done = python(*command)
        assert done.returncode == 0, done.stderr
        assert "Passed over 13 paths" in done.stdout + done.stderr
    assert (tmp_path / "predictions.xyz").exists()
    assert [source.name for source in load(tmp_path).sources] == ["a.xyz"]


def test_predictions_are_data_when_the_user_means_them(tmp_path):
    own = predictions(tmp_path / "predictions.xyz")
    assert warnings_of(load(own)) == []
    assert "which mlip wrote" in warnings_of(load(tmp_path))[0]
    shutil.copy(own, tmp_path / "train.xyz")
    dataset = load(tmp_path)
    assert [source.name for source in dataset.sources] == ["train.xyz"]
    assert "rename the file" in warnings_of(dataset)[0]


def test_one_file_in_two_sets_is_read_twice(tmp_path):
    real = write(tmp_path / "a.xyz", molecules(10))
    for name in ("train.xyz", "test.xyz"):
        (tmp_path / name).symlink_to(real)
    dataset = load(tmp_path)
    assert [source.name for source in dataset.sources] == ["test.xyz", "train.xyz"]
    assert [len(frames) for frames in dataset.named().values()] == [8, 1, 1]


def test_a_copy_is_read_to_its_end_only_once_until_it_changes(tmp_path, monkeypatch):
    copy = Path(shutil.copy(write(tmp_path / "a.xyz", molecules(20)), tmp_path / "b.xyz"))
    assert len(load(tmp_path).sources) == 1
    with monkeypatch.context() as patch:
        patch.setattr(copies, "_digest", None)
        assert len(load(tmp_path).sources) == 1
    write(copy, molecules(19) + molecules(1, seed=1))
    assert len(load(tmp_path).sources) == 2


def test_folders_of_arrays_count_once_and_other_data_in_them_is_named(tmp_path):
    system = write_deepmd(tmp_path / "a", crystals(3))
    (tmp_path / "b").symlink_to(system)
    np.save(shutil.copytree(system, tmp_path / "c") / "set.001" / "energy.npy", [-14.0])
    shutil.copytree(system, tmp_path / "d")
    write(system / "extra.xyz", crystals(2))
    dataset = load(tmp_path)
    assert [source.name for source in dataset.sources] == ["a", "c"]
    assert "a/extra.xyz: in a folder that type.raw marks" in warnings_of(dataset)[0]


def test_files_that_are_asked_for_are_read_even_if_they_are_copies_or_predictions(tmp_path):
    with_outputs(tmp_path)
    shutil.copy(tmp_path / "a.xyz", tmp_path / "b.xyz")
    names = ["a.xyz", "b.xyz", "predictions.xyz"]
    assert [source.name for source in found_sources(config(tmp_path, {}), None, only=names)[0]] == names


def test_files_may_vanish_and_folders_be_closed_during_a_scan(tmp_path, monkeypatch, caplog):
    write(tmp_path / "a.xyz", molecules(3))
    touch(tmp_path, ["checkpoints/step-1/state.json", "private/b.xyz"])
    listing = Path.iterdir

    def iterdir(folder):
        if folder.name == "private":  # permissions do not stop root
            raise PermissionError(13, os.strerror(13))
        if folder.name == "step-1":
            shutil.rmtree(folder)
        return [*listing(folder), *([folder / "predictions.xyz"] if folder == tmp_path else [])]

    monkeypatch.setattr(Path, "iterdir", iterdir)
    assert list(load_sets(config(tmp_path, {}), CUTOFF).sets) == ["a"]
    assert "1 path that may hold frames. private: not readable (Permission denied)" in caplog.text


def test_a_refusal_says_what_was_passed_over(tmp_path, caplog):
    write(tmp_path / "train.txt", molecules(3))
    assert "train.txt (looks like XYZ; name it *.xyz" in refusal(tmp_path)
    write(tmp_path / "val.xyz", molecules(3, seed=1))
    write(tmp_path / "test.xyz", molecules(3, seed=2))
    assert "nothing to train on" in refusal(tmp_path)
    assert "train.txt: looks like XYZ" in caplog.text
