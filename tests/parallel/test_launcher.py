import contextlib
import socket
import struct
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from mlip.core.errors import TrainingError, UserError
from mlip.parallel import world as world_module
from mlip.parallel.world import choose_device, join
from mlip.system.launcher import Launch, detect_launch, slurm_hosts
from tests.ranks import free_port, started


def env(text):
    return dict(word.split("=") for word in text.split())


BATCH = "SLURM_JOB_ID=77 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_JOB_NODELIST=nid[001-004,007] "
SRUN = BATCH + (
    "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=7 SLURM_LOCALID=1 SLURM_NODEID=2 "
    "SLURM_STEP_TASKS_PER_NODE=3(x2),2 SLURM_STEP_NODELIST=nid[002-004] "
)
OPEN_MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=3"
TORCHRUN = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=1234"
# What Slurm's cray_shasta plugin adds to SRUN: all that it set in 22.05, and then what later releases set.
OLD_CRAY = SRUN + "PALS_APID=77.0 PALS_APINFO=/nowhere PALS_NODEID=2 PALS_RANKID=7 PALS_SPOOL_DIR=/nowhere "
CRAY = OLD_CRAY + "PALS_LOCAL_RANKID=1 PMI_JOBID=77 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2 PMI_RANK=7 PMI_SIZE=8 "
MPICH = "PMI_FD=9 PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 "
# PALS under PMIx, and with Cray's own PMI.
PALS = "PALS_APID=5e1f PALS_RANKID=3 PALS_NODEID=1 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PALS_DEPTH=1 "
PALS_WITH_PMI = PALS + "PMI_RANK=3 PMI_SIZE=4 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2 "


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", ("no launcher", 0, 1, 0, 1, "127.0.0.1")),
        (BATCH, ("no launcher", 0, 1, 0, 1, "127.0.0.1")),
        (SRUN, ("srun", 7, 8, 1, 2, "nid002")),
        (SRUN + "PMI_RANK=7 PMI_SIZE=8", ("srun", 7, 8, 1, 2, "nid002")),
        (SRUN + TORCHRUN, ("torchrun", 3, 4, 1, 2, "head")),
        (SRUN + OPEN_MPI, ("Open MPI", 5, 6, 2, 3, "nid001")),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", ("MPICH", 1, 2, 1, 2, "127.0.0.1")),
        (MPICH, ("MPICH", 3, 4, 1, 2, "first")),
        (PALS_WITH_PMI, ("PALS", 3, 4, 1, 2, "first")),
        (OLD_CRAY, ("srun", 7, 8, 1, 2, "nid002")),
        (CRAY, ("srun", 7, 8, 1, 2, "nid002")),
        (SRUN + MPICH, ("MPICH", 3, 4, 1, 2, "nid001")),
        (OLD_CRAY + MPICH, ("MPICH", 3, 4, 1, 2, "nid001")),
        (CRAY + MPICH, ("MPICH", 3, 4, 1, 2, "nid001")),
        (CRAY + OPEN_MPI, ("Open MPI", 5, 6, 2, 3, "nid001")),
    ],
)
def test_launchers(variables, expected, tmp_path):
    (tmp_path / "nodes").write_text("first\nfirst\nsecond\nsecond\n")
    launch = detect_launch(env(variables) | {"PBS_NODEFILE": str(tmp_path / "nodes")})
    assert launch == Launch(*expected, launch.port)


@pytest.fixture
def pbs_job(tmp_path):
    """A job of four nodes, and a function that gives its variables once PALS has placed ranks on some of them."""
    (tmp_path / "nodes").write_text("a.site\nb.site\nc.site\nd.site\n")

    def placed(hosts="", version=5):
        nodes = sorted(set(hosts))
        ranks = [(hosts[:rank].count(host), 0, nodes.index(host)) for rank, host in enumerate(hosts)]
        start = 136 if version == 1 else 160  # the header's size
        tables = (0, start, 0, 12, start, 0, 12, start, len(ranks), 68, start + 12 * len(ranks), len(nodes))
        (tmp_path / "apinfo").write_bytes(
            struct.pack("<i4xQ" + "QQi4x" * 4, version, 0, *tables).ljust(start, b"\0")
            + b"".join(struct.pack("<3i", *rank) for rank in ranks)
            + b"".join(struct.pack("<i64s", -1, f"{node}.site".encode()) for node in nodes)
        )
        return {"PBS_NODEFILE": str(tmp_path / "nodes"), "PALS_APINFO": str(tmp_path / "apinfo")}

    return placed


@pytest.mark.parametrize("version", [1, 5])
@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        ("aabbccdd", (8, 1, 2, "a.site")),
        ("ccdd", (4, 1, 2, "c.site")),
        ("dcdc", (4, 1, 2, "d.site")),
        ("cccd", (4, 0, 1, "c.site")),
        ("cccc", (4, 3, 4, "127.0.0.1")),
    ],
)
def test_pals_on_part_of_a_pbs_job(pbs_job, hosts, version, expected):
    launch = detect_launch(env(PALS) | pbs_job(hosts, version))
    assert launch == Launch("PALS", 3, *expected, launch.port)


def test_one_rank_of_pals_waits_for_no_other(pbs_job):
    assert detect_launch(env(PALS + "PALS_RANKID=0") | pbs_job("b")) == Launch("PALS")


def test_pals_never_guesses_the_size(pbs_job, tmp_path):
    variables = env(PALS) | pbs_job("ccdd", version=6)
    assert detect_launch(env(PALS_WITH_PMI) | variables).size == 4
    for changed in ({}, {"PALS_APINFO": str(tmp_path / "hidden")}):
        with pytest.raises(UserError, match=r"no PMI_SIZE.*PALS_APINFO.*set RANK, WORLD_SIZE"):
            detect_launch(variables | changed)
    (tmp_path / "apinfo").write_bytes(b"\5")
    with pytest.raises(UserError, match="set RANK, WORLD_SIZE"):
        detect_launch(variables)


@pytest.mark.parametrize(
    "variables",
    [
        MPICH + "PMI_RANK=0",
        MPICH + "PMI_RANK=0 SLURM_JOB_NODELIST=a,b,c,d",
        OPEN_MPI + " OMPI_COMM_WORLD_RANK=0",
        PALS_WITH_PMI + "PALS_RANKID=0 PALS_APINFO=/nowhere",
    ],
)
def test_rank_0_stops_if_the_others_would_look_for_it_on_another_node(monkeypatch, pbs_job, variables):
    variables = pbs_job() | env(variables)
    monkeypatch.setattr(socket, "gethostname", lambda: "c")
    with pytest.raises(UserError, match=r"^rank 0 runs on c, .* look for it on a.*set MASTER_ADDR"):
        detect_launch(variables)
    assert detect_launch(variables | {"MASTER_ADDR": "c"}).host == "c"
    for name in ("a", "a.other-network", "a-name-that-the-scheduler-does-not-use"):
        monkeypatch.setattr(socket, "gethostname", lambda name=name: name)
        assert detect_launch(variables).host in ("a", "a.site")


def test_mpich_without_a_size_is_not_taken_for_lone_processes():
    with pytest.raises(UserError, match="-pmi-port"):
        detect_launch(env("MPI_LOCALNRANKS=2 MPI_LOCALRANKID=1 PMI_ID=1 PMI_PORT=node:39769"))


@pytest.mark.parametrize(
    ("nodes", "hosts"),
    [
        ("nid[008-010,017]", "nid008 nid009 nid010 nid017"),
        ("a1,b[9-10]", "a1 b9 b10"),
        ("r[1,3]n[07-08],x", "r1n07 r1n08 r3n07 r3n08 x"),
        ("gpu-a.site", "gpu-a.site"),
    ],
)
def test_compressed_node_lists(nodes, hosts):
    assert slurm_hosts(nodes) == hosts.split()


def test_the_port_follows_the_job_unless_given():
    port = detect_launch(env(SRUN)).port
    assert 1024 < port < 32768
    assert detect_launch(env(SRUN + "SLURM_PROCID=0 SLURM_NODEID=0")).port == port
    assert detect_launch(env(SRUN + "SLURM_JOB_ID=78")).port != port
    assert detect_launch(env(SRUN + "SLURM_STEP_ID=1")).port != port
    assert detect_launch(env(SRUN + "MASTER_PORT=4321")).port == 4321
    pals = PALS_WITH_PMI + "MASTER_ADDR=a "
    assert detect_launch(env(pals + "PALS_APID=77c0")).port != detect_launch(env(pals)).port


def test_ranks_agree_on_the_port_where_only_some_are_in_the_step_of_mpiruns_daemons():
    assert detect_launch(env(CRAY + OPEN_MPI)).port == detect_launch(env(BATCH + OPEN_MPI)).port


@pytest.mark.parametrize("variables", [OPEN_MPI, "RANK=x WORLD_SIZE=2", "RANK=2 WORLD_SIZE=2"])
def test_an_unusable_environment_says_what_to_set(variables):
    with pytest.raises(UserError, match="MASTER_ADDR"):
        detect_launch(env(variables))


@pytest.mark.parametrize(
    ("launcher", "gpus", "expected"), [("srun", 4, "cuda:2"), ("srun", 1, "cuda:0"), ("srun", 0, "cpu")]
)
def test_device_of_a_rank(monkeypatch, launcher, gpus, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert choose_device("auto", Launch(launcher, 2, 4, 2, 4)) == torch.device(expected)


@pytest.mark.parametrize(("launcher", "gpus"), [("srun", 2), ("torchrun", 1)])
def test_more_ranks_than_gpus_are_refused_on_every_rank(monkeypatch, launcher, gpus):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(UserError, match=f"4 ranks would share {gpus} GPU"):
        choose_device("auto", Launch(launcher, 0, 4, 0, 4))


@pytest.fixture
def calls(monkeypatch):
    """Rank 1 of 2 on a pretended machine with GPUs; rank 0 has the one called A."""
    calls, store = [], dist.HashStore()
    store.set("place/0", "node A")
    watchdog = SimpleNamespace(
        launch=Launch("srun", 1, 2, 1, 2),
        rendezvous=SimpleNamespace(connect=lambda: store),
        ask=lambda function: function(store),
        roll_call=lambda name, answer="": store.set(f"{name}/1", answer),
    )
    monkeypatch.setattr(world_module, "watched", lambda *_: contextlib.nullcontext(watchdog))
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="AB"[device.index]))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: calls.append(("set_device", device)))
    monkeypatch.setattr(
        dist, "init_process_group", lambda backend, **given: calls.append((backend, given["device_id"]))
    )
    return calls


def test_the_device_is_bound_before_the_group_is_made_and_passed_to_it(monkeypatch, calls):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with join(Launch("srun", 1, 2, 1, 2)) as world:
        assert calls == [("set_device", torch.device("cuda:1")), ("nccl", torch.device("cuda:1"))]
        assert world.device == torch.device("cuda:1")


def test_tasks_that_see_the_same_single_gpu_are_refused(monkeypatch, calls):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UserError, match="2 ranks would share 1 GPU"), join(Launch("srun", 1, 2, 1, 2)):
        pass
    assert [name for name, _ in calls] == ["set_device"]


def test_a_rank_without_the_others_gpu_is_refused(calls):
    with pytest.raises(UserError, match=r"rank 1 on .* has no GPU"), join(Launch("srun", 1, 2, 1, 2), "cpu"):
        pass
    assert not calls


def test_a_rank_that_never_comes_gives_a_timeout_with_a_hint(capsys):
    with pytest.raises(TrainingError, match="MASTER_ADDR"), join(Launch("srun", 0, 2, port=free_port()), "cpu", 0.5):
        pass
    assert "rank 0 of 2 (srun) waits for the other 1 rank(s)" in capsys.readouterr().err


LEAVES_AT_ONCE = """
import os, sys, torch.distributed
from mlip.system.launcher import detect_launch
from mlip.parallel.world import join
with join(detect_launch(os.environ), "cpu", 60):
    kept = torch.distributed.group.WORLD  # as FSDP does
    sys.setswitchinterval(10)  # gloo's threads then get the GIL only where this one waits
"""


@pytest.mark.slow
def test_ranks_that_exit_straight_after_parting_are_not_aborted(tmp_path):
    for _ in range(3):
        with started(2, "-c", LEAVES_AT_ONCE, logs=tmp_path, cold=True) as processes:
            assert [process.wait(60) for process in processes] == [0, 0]
