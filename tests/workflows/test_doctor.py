"""`mlip doctor` as a user runs it: alone and on ranks, on a sound machine and on pretended faulty ones."""

import fcntl
import functools
import json
import os
import signal
import sys
import time
from types import SimpleNamespace

import ase.io
import pytest
import torch

from mlip.cli.main import main
from mlip.config.schema import DataConfig
from mlip.parallel.strategy import Strategy
from mlip.parallel.world import World
from mlip.workflows.doctor import folders, machine, sample, steps
from mlip.workflows.doctor.folders import Folder, check_folder
from tests.faults import Fault, finished, launched
from tests.file_systems import flock_of, mount
from tests.ranks import run, torchrun
from tests.samples import mixed_frames, train

# One batch size to time, and no compiler to try.
QUICK = ["model.width=8", "model.cutoff=4.0", "optimizer=adamw", "data.max_atoms=30", "trainer.compile=false"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MLIP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def doctor(capsys, tmp_path, monkeypatch):
    """Runs it in this process, in an empty folder. Returns its record, with the exit status."""
    monkeypatch.chdir(tmp_path)

    def examine(*words):
        capsys.readouterr()
        status = main(["doctor", "--json", *QUICK, *map(str, words)])
        return json.loads(capsys.readouterr().out) | {"status": status}

    return examine


def failures(record):
    return {name: check["message"] for name, check in record["checks"].items() if check["status"] == "failed"}


def on_two_ranks(tmp_path, *words, prepare=None):
    """The exit statuses, and the record that rank 0 printed among its other output."""
    command = ["doctor", "--json", *QUICK, f"run_dir={tmp_path / 'run'}", *words]
    job = finished(command, command, logs=tmp_path / "logs", prepare=prepare)
    assert "Traceback" not in job.log(0) + job.log(1) and '"checks"' not in job.log(1), job.log(0) + job.log(1)
    return job.statuses(), record_in(job.log())


def record_in(log):
    return json.JSONDecoder().raw_decode(log, log.index('{\n "ok"'))[0]


def test_alone_it_ends_with_a_rate_and_a_batch_size_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["doctor", *QUICK]) == 0
    text = capsys.readouterr().out
    assert "Fit to train" in text and "FAILED" not in text
    assert "data.batch_size=11" in text.splitlines()[-1] and "atoms a second, uncompiled" in text
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_the_whole_command_with_its_defaults_prints_one_record(tmp_path):
    result = run([sys.executable, "-m", "mlip", "doctor", "--json", f"run_dir={tmp_path / 'run'}"])
    record = json.loads(result.stdout)
    assert result.returncode == 0 and record["ok"], result.stderr
    assert record["checks"]["speed"]["facts"]["atoms_per_second"] > 0 and not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_two_ranks_match_one_process(layout, small_data, tmp_path):
    statuses, record = on_two_ranks(tmp_path, f"parallel={layout}", "--datadir", small_data)
    checks = {name: check["facts"] for name, check in record["checks"].items()}
    assert statuses == [0, 0] and record["ok"], failures(record)
    assert [rank["rank"] for rank in checks["devices"]["ranks"]] == [0, 1]
    assert checks["collective"]["bus_bytes_per_second"] > 0 and checks["steps"]["loss_error"] < 1e-5
    assert checks["cache"]["lock_of_rank_0"] == checks["run folder"]["lock_of_rank_0"] == {"refused": 1}
    assert os.listdir(tmp_path) == ["logs"]


@pytest.mark.slow
def test_under_torchrun_a_failure_still_gives_one_record(tmp_path, cache):
    cache.touch()
    result = torchrun(2, "-m", "mlip", "doctor", "--json", *QUICK, f"run_dir={tmp_path}")
    assert result.returncode == 1 and list(failures(json.loads(result.stdout))) == ["cache"]


def test_a_cache_folder_that_cannot_be_made(doctor, tmp_path):
    (tmp_path / "file").touch()
    record = doctor(f"data.cache_dir={tmp_path / 'file/cache'}")
    assert record["status"] == 1 and not record["ok"] and list(failures(record)) == ["cache"]
    assert "file/cache cannot be made (Not a directory); set data.cache_dir" in failures(record)["cache"]


@pytest.mark.parametrize("kind", ["dvs", pytest.param("noflock", marks=pytest.mark.slow)])
def test_a_file_system_without_locks(kind, doctor, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock_of(kind))
    record = doctor()
    assert record["status"] == 1 and list(failures(record)) == ["cache", "run folder"]
    assert "without locks" in failures(record)["cache"] and "set run_dir" in failures(record)["run folder"]


def show_one_gpu(launcher, rank):
    torch.cuda.device_count, torch.cuda.set_device = (lambda: 1), lambda _: None
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid="GPU-A")
    torch.backends.cuda.is_built = lambda: False
    if launcher == "srun":  # under which one visible GPU may be the task's own, so that the ranks must compare
        os.environ.update(SLURM_PROCID=os.environ.pop("RANK"), SLURM_STEP_NUM_TASKS="2", SLURM_LOCALID=str(rank))


@pytest.mark.parametrize("launcher", ["srun", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_two_ranks_on_one_gpu(launcher, tmp_path):
    statuses, record = on_two_ranks(tmp_path, prepare=functools.partial(show_one_gpu, launcher))
    assert statuses == [1, 1] and "would share 1 GPU(s); start one rank per GPU" in failures(record)["devices"]


@pytest.mark.slow
def test_locks_that_end_at_the_node_are_a_warning(tmp_path):
    statuses, record = on_two_ranks(tmp_path, prepare=functools.partial(mount, "localflock", "node"))
    check = record["checks"]["run folder"]
    assert statuses == [0, 0] and check["status"] == "warning" and "rank 1 on node1 got a lock" in check["message"]


def give_each_node_its_own_disk(home, rank):
    scratch = folders._scratch
    (home / str(rank)).mkdir()
    folders._scratch = lambda _: scratch(home / str(rank) / "folder")


@pytest.mark.slow
def test_each_node_may_have_its_own_cache_but_not_its_own_run_folder(tmp_path):
    statuses, record = on_two_ranks(tmp_path, prepare=functools.partial(give_each_node_its_own_disk, tmp_path))
    assert statuses == [1, 1] and list(failures(record)) == ["run folder"]
    assert "all nodes share" in failures(record)["run folder"] and "its own" in record["checks"]["cache"]["message"]


def keep_gradients_apart(rank):
    total = World.sum
    World.sum = lambda world, tensor: (
        tensor if sys._getframe(1).f_code is Strategy.reduce.__code__ else total(world, tensor)
    )


@pytest.mark.slow
def test_ranks_that_do_not_add_up_their_gradients_are_found_out(tmp_path):
    statuses, record = on_two_ranks(tmp_path, prepare=keep_gradients_apart)
    assert statuses == [1, 1] and "differ from one process" in failures(record)["steps"]


@pytest.mark.slow
def test_a_rank_that_freezes_is_named_in_the_record(tmp_path):
    command = ["doctor", "--json", *QUICK, f"run_dir={tmp_path / 'run'}", "parallel.timeout=30"]
    with launched(command, command, logs=tmp_path, fault=Fault("building", signal.SIGSTOP, 1), prepare=hurry) as job:
        assert job.status(0) == 1
    assert "rank 1 stopped answering" in failures(record_in(job.log()))["steps"]


def hurry(rank):
    sys.modules["mlip.parallel.heartbeat"].MOST_SILENCE = 4


def test_a_mistake_in_the_settings_or_the_launcher_exits_1(doctor, monkeypatch):
    record = doctor("trainer.precision=half")
    assert record["status"] == 1 and "allowed" in failures(record)["settings"]
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "2")
    record = doctor()
    assert record["status"] == 1 and "MASTER_ADDR" in failures(record)["launcher"]


@pytest.mark.slow
def test_a_run_folder_is_left_exactly_as_it_was_and_its_model_can_be_fine_tuned(doctor, small_data, tmp_path):
    assert train(small_data, tmp_path / "run", "trainer.max_steps=1") == 0

    def state():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "run", *(tmp_path / "run").rglob("*"))}

    before, record = state(), doctor("run_dir=run")
    assert record["status"] == 0 and record["checks"]["data"]["facts"]["path"] == str(small_data)
    assert doctor("init_from=run", "finetune=lora")["status"] == 0
    assert state() == before


def test_only_the_start_of_large_data_is_read_in_its_own_units(tmp_path, cache, monkeypatch):
    ase.io.write(path := tmp_path / "a.xyz", frames := mixed_frames(6))
    path.write_text(path.read_text() + "what follows would be refused\n")
    monkeypatch.setattr(sample, "MOST_ATOMS", len(frames[0]) + 1)
    result, taken = sample.take_sample(DataConfig(path=str(path), energy_unit="Hartree"), 4.0)
    assert result.status == "ok" and len(taken.structures) == 2 and not taken.is_whole and not cache.exists()
    assert taken.structures[0].info["energy"] == pytest.approx(frames[0].get_potential_energy() * ase.units.Hartree)


def test_data_that_is_missing_or_slow_gives_way_to_the_shipped_frames(tmp_path, monkeypatch):
    result, taken = sample.take_sample(DataConfig(path=str(tmp_path / "none")), 4.0)
    assert result.status == "failed" and "does not exist" in result.message and taken.is_shipped
    find = sample.find_sources
    monkeypatch.setattr(sample, "find_sources", lambda path: time.sleep(60) if path == "slow" else find(path))
    monkeypatch.setattr(sample, "SECONDS", 0.05)
    result, taken = sample.take_sample(DataConfig(path="slow"), 4.0)
    assert result.status == "warning" and taken.is_shipped


@pytest.mark.parametrize(("name", "expected"), [("no-such-compiler", "cannot be run"), ("false", "failed on a small")])
def test_a_compiler_that_does_not_work_is_a_warning(name, expected, monkeypatch):
    monkeypatch.setenv("CXX", name)
    result = machine.check_compiler(torch.device("cpu"), "auto")
    assert result.status == "warning" and expected in result.message and "CXX" in result.message


def test_little_room_is_a_warning(tmp_path):
    result = check_folder(Folder(tmp_path, "run_dir", is_shared=True, needs=1e20), World(), ["node"])
    assert result.status == "warning" and "make room" in result.message


def test_a_driver_whose_gpu_torch_does_not_see_is_a_warning(monkeypatch):
    monkeypatch.setattr(machine, "driver_version", lambda: "580.65.06")
    monkeypatch.setattr(torch.version, "cuda", None)
    result = machine.check_driver(torch.device("cpu"), "auto")
    assert result.status == "warning" and "install a CUDA build" in result.message


def test_the_advice_is_the_smallest_batch_that_is_nearly_the_fastest(monkeypatch):
    rates = {8: 1000, 16: 2000, 32: 3500, 64: 4000}
    monkeypatch.setattr(steps, "_batch_sizes", lambda *_: list(rates))
    monkeypatch.setattr(steps, "_rate", lambda _, size: steps.Rate(size, 8.0 * size, rates[size]))
    _, advice = steps.check_speed(SimpleNamespace(world=World()), SimpleNamespace(is_shipped=False))
    assert advice == "Start from data.batch_size=32: 3,500 atoms a second, uncompiled."
