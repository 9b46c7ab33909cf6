"""Under a real Slurm and a real mpirun, both on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.ranks import ROOT, free_port, run, wait_for
from tests.samples import TINY, arguments, difference, train, weights

pytestmark = pytest.mark.slow
SETTINGS = ["optimizer=adamw", "trainer.precision=float64", "trainer.device=cpu", "trainer.max_steps=40"]


@pytest.fixture(scope="module")
def expected(small_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert train(small_data, folder, *SETTINGS) == 0
    return weights(folder)


@pytest.fixture(scope="module")
def slurm():
    """Runs a Slurm command against a one-node cluster of our own, and returns what it printed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch", "munged") if not shutil.which(name, path=path)]:
        pytest.skip(f"Slurm is not installed (no {', '.join(missing)})")
    if os.geteuid() != 0:
        pytest.skip("starting Slurm needs root")
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for the socket's sake
        home.chmod(0o755)
        env = os.environ | {"SLURM_CONF": str(home / "slurm.conf"), "PATH": path}
        host = socket.gethostname().split(".")[0]
        (home / "slurm.conf").write_text(f"""
            ClusterName=test
            SlurmctldHost={host}(127.0.0.1)
            SlurmctldPort={free_port()}
            SlurmdPort={free_port()}
            SlurmUser=root
            AuthInfo=socket={home}/munge,cred_expire=5
            CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            SelectType=select/cons_tres
            SlurmdParameters=config_overrides
            SchedulerParameters=sched_interval=1,batch_sched_delay=0
            StateSaveLocation={home}/state
            SlurmdSpoolDir={home}/spool
            SlurmctldPidFile={home}/slurmctld.pid
            SlurmdPidFile={home}/slurmd.pid
            NodeName={host} NodeAddr=127.0.0.1 CPUs=2
            PartitionName=all Nodes=ALL Default=YES State=UP
        """)
        (home / "key").touch(0o600)
        (home / "key").write_bytes(os.urandom(128))

        def daemon(*command):
            log = stack.enter_context((home / f"{command[0]}.out").open("w"))
            process = stack.enter_context(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            stack.callback(process.terminate)

        def command(*words, cwd=home):
            return run(words, 60, env=env, cwd=cwd).stdout.strip()

        files = [f"--{name}-file={home}/munge.{name}" for name in ("pid", "seed", "log")]
        daemon("munged", "--foreground", "--force", f"--socket={home}/munge", f"--key-file={home}/key", *files)
        wait_for((home / "munge").exists, 20)
        daemon("slurmctld", "-D")
        daemon("slurmd", "-D")
        stack.callback(command, "scancel", "--signal=KILL", "--full", "--partition=all")
        wait_for(lambda: command("sinfo", "--noheader", "--format=%T") == "idle", 60)
        yield command


def wait_until_done(slurm, job):
    wait_for(lambda: not slurm("squeue", "--noheader", f"--jobs={job}"), 240)
    return slurm("scontrol", "show", "job", job)


def test_the_shipped_script_requeues_after_a_signal_and_finishes(slurm, small_data, expected, tmp_path):
    words = ["--datadir", small_data, *TINY, *SETTINGS]
    job = slurm(
        "sbatch", "--parsable", "--ntasks=2", ROOT / "jobs/slurm.sbatch", *words, "parallel=fsdp2", cwd=tmp_path
    )
    folder = tmp_path / "runs" / job
    wait_for((folder / "model.safetensors").exists)
    slurm("scancel", "--signal=USR1", job)

    assert "Restarts=1" in (state := wait_until_done(slurm, job)), (tmp_path / f"slurm-{job}.out").read_text()
    assert "JobState=COMPLETED" in state
    log = (tmp_path / f"slurm-{job}.out").read_text()
    assert "with a checkpoint saved" in log and "Resuming from" in log and "on 2 × cpu (fsdp2)" in log
    assert difference(weights(folder), expected) < 1e-8

    job = slurm(
        "sbatch", "--parsable", "--ntasks=2", ROOT / "jobs/evaluate.sbatch", folder, "--output=out", cwd=tmp_path
    )
    assert "JobState=COMPLETED" in wait_until_done(slurm, job)
    assert (tmp_path / "out/metrics.json").exists()


def test_a_batch_script_without_srun_is_one_process(slurm, small_data, expected, tmp_path):
    line = " ".join(["mlip train", *arguments(small_data, tmp_path / "run", *SETTINGS)])
    job = slurm("sbatch", "--parsable", "--ntasks=2", f"--wrap={line}", cwd=tmp_path)
    assert "JobState=COMPLETED" in wait_until_done(slurm, job)
    assert "on 1 × cpu" in (tmp_path / "run/train.log").read_text()
    assert difference(weights(tmp_path / "run"), expected) < 1e-10


@pytest.mark.parametrize(
    ("name", "launcher"),
    [("Open MPI", "mpirun.openmpi --allow-run-as-root --oversubscribe"), ("MPICH", "mpiexec.hydra -hosts 127.0.0.1")],
)
def test_mpirun(name, launcher, small_data, expected, tmp_path):
    mpirun = [*launcher.split(), "-n", "2"]
    if not shutil.which(mpirun[0]):
        pytest.skip(f"{name} is not installed (no {mpirun[0]})")
    words = ["--datadir", small_data, *TINY, *SETTINGS]
    result = run([*mpirun, sys.executable, ROOT / "train.py", *words], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (folder,) = (tmp_path / "runs").iterdir()  # one for both ranks
    assert "on 2 × cpu (ddp)" in result.stdout and f"rank 1 of 2 ({name})" in result.stderr
    assert difference(weights(folder), expected) < 1e-8


def test_the_sweep_script_gives_each_task_its_own_run(slurm, small_data, tmp_path):
    words = ["--datadir", small_data, *TINY, "trainer.max_steps=2"]
    job = slurm("sbatch", "--parsable", "--array=0,3", "-c2", ROOT / "jobs/sweep.sbatch", *words, cwd=tmp_path)
    wait_until_done(slurm, job)
    assert sorted(path.parent.name for path in tmp_path.glob(f"runs/{job}/*/metrics.json")) == ["lr-0.002", "lr-0.016"]


SAYS_ITS_PLACE = """
import os
from mlip.system.launcher import detect_launch
launch = detect_launch(os.environ)
os.write(1, f"{launch.launcher} {launch.rank}/{launch.size} {launch.local_rank}/{launch.local_size}\\n".encode())
"""
MPICH = "mpiexec.hydra -launcher fork -hosts 127.0.0.1 -n 2"


@pytest.mark.parametrize(
    ("name", "launcher"),
    [
        ("srun", "srun -n2 --mpi=cray_shasta"),
        ("srun", "srun -n2 --mpi=pmi2"),
        ("MPICH", f"srun -n1 -c2 {MPICH}"),
        ("MPICH", f"srun -n1 -c2 --mpi=cray_shasta {MPICH}"),
        # Slurm's plugin writes the file of PALS, so with another id its tasks stand in for those of PALS.
        ("PALS", "srun -n2 --mpi=cray_shasta env PALS_APID=5e1f"),
    ],
)
def test_each_rank_knows_its_place(slurm, name, launcher):
    if name == "MPICH" and not shutil.which("mpiexec.hydra"):
        pytest.skip("MPICH is not installed (no mpiexec.hydra)")
    places = slurm(*launcher.split(), sys.executable, "-c", SAYS_ITS_PLACE, cwd=ROOT)
    assert sorted(places.splitlines()) == [f"{name} 0/2 0/2", f"{name} 1/2 1/2"]


def test_training_under_a_crays_srun(slurm, small_data, expected, tmp_path):
    words = arguments(small_data, tmp_path / "run", *SETTINGS)
    job = slurm("sbatch", "--parsable", "-n2", f"--wrap=srun --mpi=cray_shasta mlip train {' '.join(words)}")
    assert "JobState=COMPLETED" in wait_until_done(slurm, job)
    assert "on 2 × cpu" in (tmp_path / "run/train.log").read_text()
    assert difference(weights(tmp_path / "run"), expected) < 1e-8
