import os
import re
import shutil
import sys
import tomllib

import pytest

from tests.ranks import ROOT, run
from tests.versions import lower_bounds


def succeed(*command, **options):
    result = run(command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("script", sorted(ROOT.glob("jobs/*")), ids=lambda path: path.name)
def test_job_scripts_are_valid_shell(script):
    assert run(["bash", "-n", script]).returncode == 0


@pytest.fixture
def job(tmp_path):
    """Runs a job script among stand-ins for the site's commands, each of which prints how it was called."""

    def stand_in(name, status=0):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'#!/bin/sh\necho {path.name} "$@" "(cache: $MLIP_CACHE_DIR)"\nexit {status}\n')
        path.chmod(0o755)

    def start(script, mpiexec="bin/mpiexec", module_status=0, **variables):
        stand_in("bin/srun")
        stand_in("bin/module", module_status)
        stand_in(mpiexec)
        (tmp_path / "nodes").write_text("a\na\nb\nb\n")
        env = {
            "PATH": f"{(tmp_path / mpiexec).parent}:{tmp_path / 'bin'}:{os.defpath}",
            "PBS_NODEFILE": "nodes",
            "PBS_O_WORKDIR": str(tmp_path),
            "SCRATCH": "/scratch",
            "SLURM_JOB_NUM_NODES": "1",
        }
        return run(["bash", ROOT / "jobs" / script], cwd=tmp_path, env=env | variables)

    return start


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("jobs/*.sbatch")))
def test_slurm_scripts_hand_the_cpus_of_a_task_to_srun(job, script):
    assert "--wait=120 --cpus-per-task=6 mlip " in job(script, SLURM_CPUS_PER_TASK="6").stdout
    assert "--wait=120 mlip " in job(script).stdout


def test_perlmutter_loads_the_nccl_plugin_where_it_is_needed_and_missing(job):
    assert job("perlmutter.sbatch", SLURM_JOB_NUM_NODES="2").stdout.startswith("module load nccl/")
    assert job("perlmutter.sbatch").stdout.startswith("srun")
    assert job("perlmutter.sbatch", SLURM_JOB_NUM_NODES="2", NCCL_NET="AWS Libfabric").stdout.startswith("srun")
    failed = job("perlmutter.sbatch", SLURM_JOB_NUM_NODES="2", module_status=1)
    assert failed.returncode == 2 and "module avail nccl" in failed.stderr and "srun" not in failed.stdout


def test_perlmutter_uses_the_cache_that_the_manual_has_the_login_node_build(job):
    (path,) = re.findall(r"export MLIP_CACHE_DIR=\$SCRATCH(\S+)", (ROOT / "docs/cluster.md").read_text())
    assert f"(cache: /scratch{path})" in job("perlmutter.sbatch").stdout
    assert "(cache: /mine)" in job("perlmutter.sbatch", MLIP_CACHE_DIR="/mine").stdout


@pytest.mark.parametrize(
    ("mpiexec", "binding"),
    [("bin/mpiexec", ""), ("cray/pals/1.8/bin/mpiexec", "--depth=8 --cpu-bind depth --env OMP_NUM_THREADS=8 ")],
)
def test_the_pbs_script_gives_each_mpiexec_only_flags_that_it_knows(job, mpiexec, binding):
    called = job("pbs.sh", mpiexec, DATADIR="frames", RUN_DIR="run").stdout
    assert called.startswith(f"mpiexec -n 8 -ppn 4 {binding}mlip train --datadir frames run_dir=run ")


def test_every_dependency_has_a_lower_bound_for_the_versions_script():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert len(lower_bounds()) == len(declared) and lower_bounds()["hydra-core"].startswith("1.3")


@pytest.mark.slow
def test_an_install_outside_the_checkout_trains_on_the_shipped_data(tmp_path):
    copy = tmp_path / "source"
    for name in succeed("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    succeed(sys.executable, "-m", "build", copy)  # from an sdist, which checks that too
    (requirement,) = copy.glob("dist/*.whl")
    target = tmp_path / "installed"
    succeed(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, requirement)
    shutil.rmtree(copy)
    env = os.environ | {"PYTHONPATH": str(target)}
    succeed(target / "bin/mlip", "train", "trainer.max_steps=2", "run_dir=run", cwd=tmp_path, env=env)
    assert str(target / "mlip/_shipped/data/methanol") in (tmp_path / "run/config.yaml").read_text()
    assert (tmp_path / "run/report.html").exists()
