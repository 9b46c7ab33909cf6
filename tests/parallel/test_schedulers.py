"""Under a real Slurm and a real mpirun, both on loopback."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import ase.io
import pytest
from ase.build import bulk

from tests.ranks import ROOT, free_port, run, wait_for
from tests.samples import TINY, arguments, difference, train, weights

pytestmark = pytest.mark.slow
QUICKLY = " trainer.max_steps=20 learn.steps=40"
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
            NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4096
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
        command.env = env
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


def test_the_tutorials_loop_of_dft_jobs_survives_kills_and_computes_no_label_twice(slurm, tmp_path):
    if not (shutil.which("pw.x") and Path("/usr/share/espresso/pseudo/Si.pz-vbc.UPF").exists()):
        pytest.skip("Quantum ESPRESSO and its pseudopotentials are not installed")
    module, commands = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.DOTALL)[-2:]
    (tmp_path / "espresso.py").write_text(module)
    script = ["sh", "-c", commands.replace("PYTHONPATH=. mlip", "exec env PYTHONPATH=. mlip").strip() + QUICKLY]
    loop, seen = tmp_path / "si", []

    def running():
        seen.append(slurm("squeue", "--noheader", "--states=RUNNING", "--format=%i").split())
        return seen[-1]

    def outputs(pattern):
        return list(loop.glob(f"{pattern}/try-*/espresso.pwo"))

    with subprocess.Popen(script, env=slurm.env, cwd=tmp_path) as driver:
        try:
            wait_for(lambda: outputs("round-1/computed/frame-0001") and len(running()) == 2)
            array = seen[-1][0].partition("_")[0]
            slurm("scancel", "--signal=KILL", "--full", f"{array}_1")
            slurm("scontrol", "hold", f"{array}_5")  # so that the next command finds a job of this one
            wait_for(lambda: len(running()) + len(list(loop.glob("round-1/computed/*.xyz"))) >= 4)
        finally:
            driver.send_signal(signal.SIGKILL)
    with subprocess.Popen(script, env=slurm.env, cwd=tmp_path) as driver:
        try:
            wait_for(lambda: "Waiting for the jobs of an earlier command" in (loop / "learn.log").read_text())
            slurm("scontrol", "release", f"{array}_5")
            assert driver.wait(600) == 0 and max(map(len, seen)) == 2
        finally:
            driver.kill()
    assert json.loads((loop / "learn.json").read_text())["status"] in ("budget", "converged")
    assert len(outputs("round-1/computed/frame-0001")) == 2 and len(outputs("round-*/computed/frame-*")) == 13
    assert sum("JOB DONE" in path.read_text() for path in outputs("round-*/computed/frame-*")) == 12
    labels = [atoms for file in loop.glob("data/*.traj") for atoms in ase.io.read(file, ":")]
    assert len(labels) == 12 and all(-108 < one.get_potential_energy() / len(one) < -106 for one in labels)


def test_the_job_array_of_a_waiting_loop_labels_its_frames(slurm, tmp_path):
    bulk("Cu").write(tmp_path / "POSCAR")
    words = ["mlip", "learn", "--datadir=POSCAR", "run_dir=loop", "learn.frames=3", "learn.rounds=1", *QUICKLY.split()]
    assert "waits for labels" in slurm(*words, cwd=tmp_path)
    emt = "import ase.io, ase.calculators.emt as m; a = ase.io.read('POSCAR'); a.calc = m.EMT(); a.get_forces(); "
    command = "sbatch", "--parsable", "label.sbatch", "python", "-c", emt + "a.write('result.xyz')"
    wait_until_done(slurm, slurm(*command, cwd=tmp_path / "loop/round-1"))
    assert "with 3 new labels in 1 round" in slurm(*words, cwd=tmp_path)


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
