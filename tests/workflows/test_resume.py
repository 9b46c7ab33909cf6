"""Stopping and resuming in one process. test_interruptions.py does it to real ranks."""

import errno
import itertools
import json
import os
import shutil
import signal

import ase.io
import pytest
from filelock import FileLock

import mlip
from mlip.cli.main import main
from mlip.config import overrides
from mlip.models.file.model_file import read_model
from mlip.readers.discovery import files
from mlip.training import loop
from tests import faults
from tests.ranks import ROOT
from tests.samples import arguments, difference, mixed_frames, train, weights
from tests.workflows.fit_only import left_out
from tests.workflows.runs import checkpoints, contents, history, signal_at

pytestmark = pytest.mark.usefixtures("fit_only")

BUDGET = ["trainer.max_steps=14", "trainer.checkpoint_every=3"]


@pytest.fixture(scope="module")
def undisturbed(small_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    with left_out():
        assert train(small_data, folder, *BUDGET) == 0
    assert checkpoints(folder) == [9, 12, 14]
    return folder


@pytest.fixture
def finished(undisturbed, tmp_path):
    return shutil.copytree(undisturbed, tmp_path / "run")


@pytest.fixture(scope="module")
def at_step_10(small_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch:
        signal_at(patch, 10)
        assert train(small_data, folder, *BUDGET) == 75
    return folder


@pytest.fixture
def stopped(at_step_10, tmp_path):
    return shutil.copytree(at_step_10, tmp_path / "run")


@pytest.mark.parametrize(("number", "step"), [(signal.SIGTERM, 1), (signal.SIGUSR1, 7), (signal.SIGINT, 8)])
def test_a_stopped_run_resumes_to_the_same_bytes(number, step, small_data, undisturbed, tmp_path, monkeypatch):
    signal_at(monkeypatch, step, number)
    assert train(small_data, tmp_path, *BUDGET) == 75
    assert checkpoints(tmp_path)[-1] == step
    assert train(small_data, tmp_path, *BUDGET) == 0
    for name in ("model.safetensors", "checkpoints/step-14/rank-0.safetensors"):
        assert (tmp_path / name).read_bytes() == (undisturbed / name).read_bytes()
    assert history(tmp_path) == history(undisturbed)


@pytest.mark.parametrize("step", [4, 14])
def test_a_long_validation_gives_way_to_a_signal_and_is_repeated(step, small_data, undisturbed, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loop, "VALIDATION_GRACE", 0)
        signal_at(patch, step)
        assert train(small_data, tmp_path, *BUDGET) == 75
    assert checkpoints(tmp_path)[-1] == step and str(step) not in [row[0] for row in history(tmp_path)]
    assert train(small_data, tmp_path, *BUDGET) == 0
    assert (tmp_path / "model.safetensors").read_bytes() == (undisturbed / "model.safetensors").read_bytes()
    assert history(tmp_path) == history(undisturbed)


def test_a_run_keeps_the_files_that_an_earlier_release_chose(small_data, tmp_path, monkeypatch, capsys):
    data, run = shutil.copytree(small_data, tmp_path / "data"), tmp_path / "run"
    (data / "train-again.xyz").symlink_to("train.xyz")
    with monkeypatch.context() as patch:
        patch.setattr(files, "find_copies", lambda *_: {})
        assert train(data, run, "trainer.max_steps=1") == 0
    capsys.readouterr()
    assert train(data, run, "trainer.max_steps=2") == 0
    printed = capsys.readouterr()
    assert "train 28," in printed.out and "keeps the files that it began with" in printed.err


def test_a_stopped_run_resumes_without_its_cache(small_data, undisturbed, tmp_path):
    caches, run = tmp_path / "caches", tmp_path / "run"
    words = ["train", *arguments(small_data, run, *BUDGET, f"data.cache_dir={caches}")]
    assert faults.finished(words, logs=tmp_path, fault=faults.Fault("step", signal.SIGTERM)).status() == 75
    shutil.rmtree(caches)
    assert main(words) == 0
    assert difference(weights(run), weights(undisturbed)) == 0


def test_a_finished_run_says_so_and_changes_nothing(small_data, finished, capsys):
    before = contents(finished)
    assert train(small_data, finished, *BUDGET) == 0
    assert "is finished" in capsys.readouterr().out
    assert contents(finished) == before


@pytest.mark.slow
def test_the_uncertainty_and_the_report_are_the_same_after_a_stop_or_a_kill_before_the_report(
    small_data, stopped, fit_only, tmp_path
):
    fit_only.close()
    assert train(small_data, whole := tmp_path / "whole", *BUDGET) == 0
    for _ in range(2):
        assert train(small_data, stopped, *BUDGET) == 0
        for name in ("model.safetensors", "metrics.json"):
            assert (stopped / name).read_bytes() == (whole / name).read_bytes()
        assert history(stopped) == history(whole)
        (stopped / "metrics.json").unlink()


def test_a_longer_budget_a_new_layout_and_moved_data_are_accepted(small_data, finished, tmp_path):
    moved = shutil.copytree(small_data, tmp_path / "moved")
    assert train(moved, finished, "trainer.max_steps=17", "parallel=fsdp2", "trainer.device=cpu") == 0
    assert [row[0] for row in history(finished)[1:]] == ["4", "8", "12", "14", "16", "17"]


def test_the_time_budget_is_summed_over_restarts(small_data, stopped):
    used = json.loads((stopped / "checkpoints/step-10/state.json").read_text())["progress"]["seconds"]
    assert train(small_data, stopped, f"trainer.max_time={used + 1e-4}") == 0
    assert checkpoints(stopped)[-1] == 11


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("model.width=9", "model.width: was 8, now 9"),
        ("optimizer=adamw", "optimizer: was klsoap, now adamw"),
        ("data.batch_size=2", "data.batch_size: was 4, now 2"),
        ("data.energy_unit=kcal/mol", "data fingerprint: was"),
    ],
)
def test_a_changed_run_is_refused_with_the_difference(change, shown, small_data, finished, capsys):
    before = contents(finished)
    assert train(small_data, finished, "trainer.max_steps=99", change) == 2
    assert shown in capsys.readouterr().err
    assert contents(finished) == before


def test_added_frames_are_refused(small_data, stopped, tmp_path, capsys):
    changed = shutil.copytree(small_data, tmp_path / "changed")
    ase.io.write(changed / "train.xyz", mixed_frames(1, seed=9), append=True)
    assert train(changed, stopped, *BUDGET) == 2
    assert "training frames: was 14, now 15" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["rank-0.safetensors", "manifest.json", "state.json", "best.safetensors"])
def test_a_damaged_checkpoint_falls_back_with_a_warning(name, small_data, stopped, undisturbed, capsys):
    path = stopped / "checkpoints/step-10" / name
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    assert train(small_data, stopped, *BUDGET) == 0
    assert "falling back to step-9" in capsys.readouterr().err
    assert "step-10 is damaged" in (stopped / "train.log").read_text()
    assert difference(weights(stopped), weights(undisturbed)) == 0
    assert (stopped / "checkpoints/damaged-step-10" / name).exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "state.json").unlink(), "every checkpoint"),
        (lambda folder: (folder / "manifest.json").write_text('{"format_version": 99}'), "newer mlip"),
        (shutil.rmtree, "no checkpoint to resume from"),
    ],
)
def test_a_run_with_no_usable_checkpoint_is_not_overwritten(spoil, message, small_data, finished, undisturbed, capsys):
    for folder in finished.glob("checkpoints/step-*"):
        spoil(folder)
    assert train(small_data, finished, *BUDGET) == 2
    assert message in capsys.readouterr().err
    assert difference(weights(finished), weights(undisturbed)) == 0


def test_a_full_disk_at_any_write_loses_nothing(small_data, stopped, undisturbed, monkeypatch, capsys):
    def fsync(descriptor):
        if next(room, None) is None:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        for writes in itertools.takewhile(lambda _: checkpoints(stopped)[-1] == 10, itertools.count()):
            room = iter(range(writes))
            assert train(small_data, stopped, *BUDGET) == 1
            assert "No space left" in (message := capsys.readouterr().err) and "damaged" not in message
            assert read_model(stopped).tensors.keys() == read_model(undisturbed).tensors.keys()
    assert writes >= 10  # the last one has got through the next checkpoint
    assert train(small_data, stopped, *BUDGET) == 0
    assert "damaged" not in capsys.readouterr().err
    assert difference(weights(stopped), weights(undisturbed)) == 0


def test_a_second_live_job_is_refused(small_data, stopped, monkeypatch, capsys):
    monkeypatch.setattr("mlip.workflows.train.run_folder.CLAIM_SECONDS", 0)
    with FileLock(stopped / ".lock"):
        assert train(small_data, stopped, *BUDGET) == 2
    assert "another job" in capsys.readouterr().err
    assert checkpoints(stopped)[-1] == 10


def test_what_the_command_leaves_unsaid_comes_from_the_record(stopped, undisturbed, capsys):
    assert main(["train", f"run_dir={stopped}"]) == 0
    assert (stopped / "model.safetensors").read_bytes() == (undisturbed / "model.safetensors").read_bytes()
    assert "other settings" not in capsys.readouterr().err


def test_keys_that_do_not_bear_on_the_run_are_not_compared(tmp_path, monkeypatch, capsys):
    molecules, settings = ROOT / "data/methanol/test.xyz", ["optimizer=adamw", "trainer.max_steps=4"]
    assert train(molecules, tmp_path / "whole", *settings) == 0
    signal_at(monkeypatch, 2)
    assert train(molecules, tmp_path / "run", *settings) == 75
    unused = ["lora_rank=3", "optimizer.block_size=7", "optimizer.precondition_every=2", "loss.stress=9"]
    assert train(molecules, tmp_path / "run", *settings, *unused) == 0
    assert difference(weights(tmp_path / "run"), weights(tmp_path / "whole")) == 0
    assert "other settings" not in capsys.readouterr().err


def test_a_change_that_is_allowed_is_remarked_and_then_kept(small_data, stopped, capsys):
    assert train(small_data, stopped, *BUDGET, "optimizer.beta2=0.9") == 0
    assert "optimizer.beta2: was 0.95, now 0.9" in capsys.readouterr().err
    assert "optimizer.beta2: was 0.95, now 0.9" in (stopped / "train.log").read_text()
    assert train(small_data, stopped, "trainer.max_epochs=4") == 0  # a new limit replaces the old one
    assert checkpoints(stopped)[-1] == 16
    assert "beta2: 0.9\n" in (stopped / "config.yaml").read_text()


def test_a_shipped_preset_may_change_but_another_one_is_another_run(small_data, tmp_path, monkeypatch):
    conf = shutil.copytree(ROOT / "conf", tmp_path / "conf")
    monkeypatch.setattr(overrides, "shipped", lambda name: tmp_path / name)

    def fast(*others):
        return mlip.train(
            small_data, f"run_dir={tmp_path / 'run'}", "experiment=fast", "trainer.compile=false", *others
        )

    (conf / "experiment/fast.yaml").write_text("# @package _global_\nmodel: {width: 4}\ntrainer: {max_epochs: 1}\n")
    fast()
    (conf / "experiment/fast.yaml").write_text("# @package _global_\nmodel: {width: 6}\ntrainer: {max_epochs: 3}\n")
    (tmp_path / "run/metrics.json").unlink()
    assert fast().descriptors(mixed_frames(1)[0]).shape[1] == 4
    assert "the run keeps its model.width=4; experiment=fast has 6" in (tmp_path / "run/train.log").read_text()
    assert checkpoints(tmp_path / "run") == [2]
    with pytest.raises(mlip.UserError, match=r"model\.width: was 4, now 64"):
        fast("experiment=accurate")


def test_the_users_own_preset_can_lengthen_a_run(small_data, tmp_path):
    (tmp_path / "experiment").mkdir()
    for steps in (2, 3):
        (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\ntrainer: {{max_steps: {steps}}}\n")
        assert train(small_data, tmp_path / "run", "--config-dir", str(tmp_path), "experiment=mine") == 0
    assert checkpoints(tmp_path / "run") == [2, 3]
