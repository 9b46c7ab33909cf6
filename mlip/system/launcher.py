"""Work out this process's place in the job from what its launcher left in the environment."""

import dataclasses
import re
import socket
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlip.core.errors import UserError

LOOPBACK = "127.0.0.1"
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
# Only for the launcher that started the ranks: under mpirun, these describe its daemons, and differ between nodes.
_STEP_IDS = {"srun": "SLURM_STEP_ID", "PALS": "PALS_APID"}

# The file that PALS_APINFO names holds C structs. Its header begins the same in versions 1 to 5: the version, the
# file's size, and then (entry size, offset, count) for the tables of network profiles, commands, ranks and nodes.
_APINFO_HEADER = struct.Struct("iN" + "NNi" * 4)
_APINFO_RANK = struct.Struct("iii")  # local rank, command, node
_APINFO_NODE = struct.Struct("i64s")  # id, host name


@dataclass(frozen=True)
class Launch:
    launcher: str = "no launcher"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host: str = LOOPBACK  # of rank 0
    port: int = 0


def detect_launch(env: Mapping[str, str]) -> Launch:
    try:
        launch = _innermost(env)
        if launch.size == 1:
            return Launch(launch.launcher)
        if not 0 <= launch.rank < launch.size:
            raise ValueError(f"rank {launch.rank} of {launch.size}")
        port = int(env.get("MASTER_PORT") or _job_port(env, launch))
        return dataclasses.replace(launch, host=env.get("MASTER_ADDR") or _main_host(env, launch), port=port)
    except UserError:
        raise
    except (ValueError, IndexError, OSError, struct.error) as error:
        raise UserError(
            f"cannot tell this process's place in the job from the environment ({error}); "
            "set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT, or use torchrun"
        ) from error


def _innermost(env: Mapping[str, str]) -> Launch:
    """Return the ranks as given by the launcher that started this very process, with any host that it names.

    A process inherits the variables of all launchers above it: torchrun may run under mpirun, and either under srun.
    """
    if "RANK" in env and "WORLD_SIZE" in env:
        local = _number(env, "LOCAL_RANK", "SLURM_LOCALID", default=0), _number(env, "LOCAL_WORLD_SIZE", default=1)
        return Launch("torchrun", _number(env, "RANK"), _number(env, "WORLD_SIZE"), *local)
    if "OMPI_COMM_WORLD_SIZE" in env:
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        rank, size, local_rank, local_size = (_number(env, f"OMPI_COMM_WORLD_{name}") for name in names)
        return Launch("Open MPI", rank, size, local_rank, local_size)
    # srun and PALS can set PMI_RANK too, but only MPICH's mpiexec sets MPI_LOCALRANKID.
    if "MPI_LOCALRANKID" in env and "PMI_ID" in env:
        raise UserError("with -pmi-port, MPICH's mpiexec does not tell a rank the size of the job; leave that flag out")
    if "MPI_LOCALRANKID" in env and "PMI_RANK" in env:
        return _mpich(env)
    # A Cray's srun imitates PALS, and gives its step as the application's id.
    if "PALS_RANKID" in env and env.get("PALS_APID") != f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}":
        return _pals(env)
    # A batch script has SLURM_NTASKS and SLURM_PROCID too, but only a task of srun has a step.
    if "SLURM_STEP_NUM_TASKS" in env:
        return _srun(env)
    return _mpich(env) if "PMI_SIZE" in env else Launch()


def _number(env: Mapping[str, str], *names: str, default: int | None = None) -> int:
    for name in names:
        if name in env:
            return int(env[name])
    if default is None:
        raise ValueError(f"{names[0]} is not set")
    return default


def _mpich(env: Mapping[str, str]) -> Launch:
    local_rank = _number(env, "MPI_LOCALRANKID", "PMI_LOCAL_RANK", default=0)
    local_size = _number(env, "MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", default=1)
    return Launch("MPICH", _number(env, "PMI_RANK"), _number(env, "PMI_SIZE"), local_rank, local_size)


def _srun(env: Mapping[str, str]) -> Launch:
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    on_nodes = [int(tasks) for tasks, nodes in counts for _ in range(int(nodes or 1))]
    local_size = on_nodes[min(_number(env, "SLURM_NODEID", default=0), len(on_nodes) - 1)]
    rank, size = _number(env, "SLURM_PROCID"), _number(env, "SLURM_STEP_NUM_TASKS")
    return Launch("srun", rank, size, _number(env, "SLURM_LOCALID", default=0), local_size)


def _pals(env: Mapping[str, str]) -> Launch:
    """Return the place under PALS, from its file if possible: no variable names a host, or under PMIx the size.

    PBS's list of nodes is no substitute, since it has all nodes of the job.
    """
    rank = _number(env, "PALS_RANKID")
    if hosts := _pals_hosts(env):
        host = hosts[rank]
        return Launch("PALS", rank, len(hosts), hosts[:rank].count(host), hosts.count(host), hosts[0])
    if "PMI_SIZE" not in env:
        raise ValueError("PALS has set no PMI_SIZE, and PALS_APINFO names no file of a known version")
    local = _number(env, "PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"), _number(env, "PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE")
    return Launch("PALS", rank, _number(env, "PMI_SIZE"), *local)


def _pals_hosts(env: Mapping[str, str]) -> list[str]:
    """Return each rank's host, or none if the file is of another version or out of sight, as in a container."""
    path = Path(env.get("PALS_APINFO", ""))
    if not path.is_file():
        return []
    apinfo = path.read_bytes()
    version, *_, rank_size, ranks_at, ranks, node_size, nodes_at, nodes = _APINFO_HEADER.unpack_from(apinfo)
    if not 1 <= version <= 5:
        return []
    padded = [_APINFO_NODE.unpack_from(apinfo, nodes_at + node * node_size)[1] for node in range(nodes)]
    names = [name.partition(b"\0")[0].decode() for name in padded]
    return [names[_APINFO_RANK.unpack_from(apinfo, ranks_at + rank * rank_size)[2]] for rank in range(ranks)]


def _main_host(env: Mapping[str, str], launch: Launch) -> str:
    if launch.local_size == launch.size:
        return LOOPBACK
    if launch.host != LOOPBACK:
        return launch.host
    hosts = _scheduler_hosts(env, launch)
    # The launcher may have been given only some of these nodes. Rank 0 alone can tell, and all would wait in vain.
    first, *others = (host.partition(".")[0] for host in hosts)
    here = socket.gethostname().partition(".")[0]
    if launch.rank == 0 and here != first and here in others:
        raise UserError(
            f"rank 0 runs on {here}, but the other ranks will look for it on {hosts[0]}, the job's first node, since "
            f"{launch.launcher} does not tell them where it is; set MASTER_ADDR to the first host of this launch"
        )
    return hosts[0]


def _scheduler_hosts(env: Mapping[str, str], launch: Launch) -> list[str]:
    # Under mpirun a Slurm step holds only the MPI daemons: it may leave out rank 0's node.
    of_step = env.get("SLURM_STEP_NODELIST") if launch.launcher == "srun" else None
    if nodes := of_step or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST"):
        return slurm_hosts(nodes)
    if "PBS_NODEFILE" in env:
        return Path(env["PBS_NODEFILE"]).read_text().split()
    raise ValueError("the job spans several nodes and no scheduler names the first")


def slurm_hosts(node_list: str) -> list[str]:
    """Expand a compressed Slurm list: `n[08-09,12],gpu2` gives n08, n09, n12 and gpu2."""
    hosts = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", node_list):
        if not (parts := re.fullmatch(r"(.*?)\[(.*?)\](.*)", pattern)):
            hosts.append(pattern)
            continue
        prefix, spans, rest = parts.groups()
        for span in spans.split(","):
            low, _, high = span.partition("-")
            for number in range(int(low), int(high or low) + 1):
                hosts += slurm_hosts(f"{prefix}{number:0{len(low)}}{rest}")
    return hosts


def _job_port(env: Mapping[str, str], launch: Launch) -> int:
    """Return a port that all ranks of a job agree on, unlikely to be another job's and below the ephemeral ones."""
    names = (*_JOB_IDS, _STEP_IDS.get(launch.launcher, ""))
    return 15000 + zlib.crc32("/".join(env.get(name, "") for name in names).encode()) % 15000
