"""Run every GPU test and benchmark on one GPU, within ten minutes, and write the figures to a file.

python -m benchmarks.gpu [--output gpu.json] [--datadir DIR] [trainer.device=cpu] [key=value ...]
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import mlip

ROOT = Path(__file__).parents[2]
SECONDS = 590


def run(words: list[str], deadline: float, **environment: str) -> dict[str, Any]:
    """A part that runs out of time keeps what it has printed."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        options = {"cwd": ROOT, "env": os.environ | environment, "stdout": output, "stderr": output}
        with subprocess.Popen([sys.executable, "-m", *words], start_new_session=True, **options) as process:
            try:
                outcome = "failed" if process.wait(max(deadline - start, 0)) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "ran out of time"
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        lines = output.read().splitlines()
    figures = [json.loads(line) for line in lines if line.startswith('{"')]
    rest = [line for line in lines if not line.startswith('{"')]
    return {"outcome": outcome, "seconds": round(time.monotonic() - start), "figures": figures, "output": rest[-60:]}


def main() -> int:
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__.partition("\n")[0])
    parser.add_argument("--output", type=Path, default="gpu.json")
    parser.add_argument("--datadir", type=Path, default=ROOT / "data/copper_gold")
    options, overrides = parser.parse_known_args()
    on_cpu = "trainer.device=cpu" in overrides
    if not on_cpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU; trainer.device=cpu runs the same on the CPU")
    arguments = ["--datadir", str(options.datadir.resolve()), "data.batch_size=32", *overrides]
    device = "CPU" if on_cpu else torch.cuda.get_device_name()
    record = {"mlip": mlip.__version__, "torch": torch.__version__, "device": device, "arguments": arguments}
    parts = {
        "tests": ["pytest", "-m", "gpu", "-n0", "-q", "--tb=short", "--show-capture=no"],
        "timings": ["benchmarks.gpu.timings", *arguments],
    }
    for name, words in parts.items():
        record[name] = run(words, deadline, MLIP_TEST_DEVICE="cpu" if on_cpu else "cuda")
        options.output.write_text(json.dumps(record, indent=2) + "\n")
        print(f"{name}: {record[name]['outcome']} in {record[name]['seconds']} s", *record[name]["figures"], sep="\n  ")
    print(f"Figures: {options.output}")
    return int(any(record[name]["outcome"] != "passed" for name in parts))


if __name__ == "__main__":
    sys.exit(main())
