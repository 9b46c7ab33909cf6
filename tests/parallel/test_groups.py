"""What the ranks must have in common beyond their numbers: the timeout of every group, and whether they compile."""

import pytest

from tests.ranks import run_ranks

TIMEOUTS = """
import os, sys
import torch, torch.distributed as dist
from mlip.system.launcher import detect_launch
from mlip.parallel.world import join
from tests.parallel.cases import Case, make_trainer

with join(detect_launch(os.environ), "cpu", timeout=77) as world:
    for strategy in ("fsdp1", "fsdp2"):
        for case in (Case(strategy), Case(strategy, "hybrid", group_size=2)):
            make_trainer(case, sys.argv[1], world).step(0, 1.0)
    groups = list(dist.distributed_c10d._world.pg_map)
    timeouts = {group._get_backend(torch.device("cpu")).options._timeout for group in groups}
    assert len(groups) > 4
print([timeout.total_seconds() for timeout in timeouts])
"""

ONE_COMPILES = """
import os, sys
from mlip.cli.main import main
from mlip.training import compiling

# What rank 0 gets cannot be called.
compiling.try_compiling = lambda *_, **__: object() if os.environ["RANK"] == "0" else None
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_fsdps_own_groups_have_the_timeout_of_the_job(small_data, tmp_path):
    run_ranks(4, "-c", TIMEOUTS, small_data, logs=tmp_path)
    assert [log.read_text().splitlines()[-1] for log in tmp_path.iterdir()] == ["[77.0]"] * 4


@pytest.mark.slow
def test_where_one_rank_cannot_compile_none_does(small_data, tmp_path):
    settings = ["model.width=8", "trainer.max_steps=2", "trainer.compile=true", "parallel=fsdp2"]
    run_ranks(
        2,
        "-c",
        ONE_COMPILES,
        "train",
        "--datadir",
        small_data,
        f"run_dir={tmp_path}/run",
        *settings,
        logs=tmp_path / "logs",
    )
    assert (tmp_path / "logs/0").read_text().count("not compiling, because it failed on rank 1") == 1
