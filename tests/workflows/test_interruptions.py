"""Signals, kills and changes of layout, done to real ranks."""

import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from tests.ranks import ROOT, run_ranks, started, wait_for
from tests.samples import arguments, difference, train, weights
from tests.soak import soak
from tests.workflows.fit_only import FIT_ONLY

pytestmark = pytest.mark.usefixtures("fit_only")

ON_CPU = ["trainer.device=cpu", "trainer.checkpoint_every=1"]
AT_END = "trainer.checkpoint_every=20"  # for a run that is not going to be stopped


def stop_soon(ranks, rank, number, words, folder):
    """Signal one rank once the run has saved a further step. Returns the step at which all stopped."""

    def newest():
        return max((int(path.name[5:]) for path in folder.glob("checkpoints/step-*")), default=0)

    before = newest()
    with started(ranks, *FIT_ONLY, *words, logs=folder.parent / "logs") as processes:
        wait_for(lambda: newest() > before or processes[0].poll() is not None)
        processes[rank].send_signal(number)
        assert [process.wait(60) for process in processes] == [75] * ranks, (folder.parent / "logs/0").read_text()
    return newest()


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "ranks"), [("fsdp2", 2), ("fsdp1", 2), ("ddp", 3)])
def test_resuming_mid_epoch_on_the_same_layout_is_bit_identical(strategy, ranks, small_data, tmp_path):
    settings = [
        *ON_CPU,
        f"parallel={strategy}",
        "trainer.max_steps=20",
        "trainer.validate_every=4",
        "data.batch_size=3",
    ]
    run_ranks(
        ranks, *FIT_ONLY, *arguments(small_data, tmp_path / "undisturbed", *settings, AT_END), logs=tmp_path / "logs"
    )
    words = arguments(small_data, tmp_path / "run", *settings)
    while stop_soon(ranks, ranks - 1, signal.SIGUSR1, words, tmp_path / "run") % 5 == 0:  # five steps an epoch
        pass
    run_ranks(ranks, *FIT_ONLY, *words, AT_END, logs=tmp_path / "logs")
    for name in ("model.safetensors", "checkpoints/step-20/model.safetensors"):
        assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "undisturbed" / name).read_bytes()


@pytest.mark.slow
def test_fsdp1_on_two_then_fsdp2_on_three_then_one_process(small_data, tmp_path):
    settings = [*ON_CPU, "optimizer=adamw", "trainer.precision=float64", "trainer.max_steps=20"]
    assert train(small_data, tmp_path / "undisturbed", *settings, AT_END) == 0
    folder = tmp_path / "run"
    stop_soon(2, 0, signal.SIGTERM, arguments(small_data, folder, *settings, "parallel=fsdp1"), folder)
    stop_soon(3, 1, signal.SIGINT, arguments(small_data, folder, *settings, "parallel=fsdp2"), folder)
    assert train(small_data, folder, *settings, AT_END) == 0
    for name in (".", "checkpoints/step-20"):
        assert difference(weights(folder / name), weights(tmp_path / "undisturbed" / name)) < 1e-8


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_killing_one_rank_ends_the_other_and_does_not_block_the_resume(victim, small_data, tmp_path):
    words = arguments(small_data, tmp_path / "run", *ON_CPU, "trainer.max_steps=9999", "parallel=fsdp2")
    with started(2, *FIT_ONLY, *words, logs=tmp_path / "logs") as processes:
        wait_for((tmp_path / "run/model.safetensors").exists)
        processes[victim].kill()
        assert processes[1 - victim].wait(60) == 1
    assert train(small_data, tmp_path / "run", "trainer.max_steps=6") == 0


@pytest.mark.slow
@pytest.mark.parametrize(("before", "status"), [([], 75), (["nohup"], 0)])
def test_a_closed_terminal_saves_and_stops_unless_under_nohup(before, status, small_data, tmp_path):
    folder, (screen, terminal) = tmp_path / "run", pty.openpty()
    words = [sys.executable, ROOT / "train.py", *arguments(small_data, folder, "trainer.max_steps=40")]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    command = ["setsid", "--ctty", *before, *words]
    with subprocess.Popen(command, cwd=tmp_path, **streams) as process:
        os.close(terminal)
        try:
            wait_for((folder / "model.safetensors").exists)
            os.close(screen)
            assert process.wait(60) == status
        finally:
            process.kill()
    assert list(folder.glob("checkpoints/step-*"))


@pytest.mark.slow
def test_a_repeated_signal_does_not_replace_the_status_while_python_shuts_down(small_data, tmp_path):
    words = arguments(small_data, tmp_path / "run", "trainer.max_steps=9999")
    with started(1, *FIT_ONLY, *words, logs=tmp_path, cold=True) as (process,):
        wait_for((tmp_path / "run/model.safetensors").exists)
        process.terminate()
        wait_for(lambda: "repeat the command" in (tmp_path / "0").read_text())
        time.sleep(0.1)
        process.terminate()
        assert process.wait(30) == 75


FAILS_ON_RANK_1 = """
import os, sys
from mlip.cli.main import main
from mlip.training.trainer import Trainer
if os.environ["RANK"] == "1":
    Trainer.validate = lambda *_: 1 / 0
sys.exit(main(["train", *sys.argv[1:]]))
"""


@pytest.mark.slow
def test_the_log_shows_the_first_cause_of_another_ranks_failure(small_data, tmp_path):
    words = arguments(small_data, tmp_path / "run", *ON_CPU)
    with started(2, "-c", FAILS_ON_RANK_1, *words, logs=tmp_path / "logs") as processes:
        assert [process.wait(90) for process in processes] == [1, 1]
    assert "first cause: rank 1: ZeroDivisionError" in (tmp_path / "run/train.log").read_text()


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    soak(tmp_path, 4, "trainer.device=cpu")
    assert (tmp_path / "run/train.log").read_text().count("Training:") == 5
