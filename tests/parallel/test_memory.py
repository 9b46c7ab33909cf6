import json

import pytest

from tests.ranks import run_ranks


def measure(logs, ranks, *overrides):
    run_ranks(ranks, "-m", "benchmarks.memory", "model.width=32", "trainer.device=cpu", *overrides, logs=logs)
    return json.loads(next(line for line in (logs / "0").read_text().splitlines() if line.startswith("{")))


@pytest.mark.slow
def test_state_is_sharded_and_fsdp2_gathers_a_few_blocks_at_a_time(tmp_path):
    alone, first, second = (
        measure(tmp_path, 1),
        measure(tmp_path, 2, "parallel=fsdp1"),
        measure(tmp_path, 2, "parallel=fsdp2"),
    )
    assert alone["gathered_fraction"] == 1
    assert 0.1 < second["gathered_fraction"] < 0.4
    assert max(first["state_mb"], second["state_mb"]) < 0.52 * alone["state_mb"]
