"""The time of a whole training step. Takes the arguments of train.py, and runs under torchrun too.

python -m benchmarks.step --datadir DIR [key=value ...]
"""

import os
import sys
import time

from benchmarks.trainers import make_trainer, read_config
from mlip.parallel.world import join
from mlip.system.launcher import detect_launch

WARMUP = 10


def main() -> None:
    config = read_config(["trainer.max_steps=200", *sys.argv[1:]])
    with join(detect_launch(os.environ), config.trainer.device, needs_group=config.parallel.is_fsdp) as world:
        start = time.perf_counter()
        trainer, steps = make_trainer(config, world), range(WARMUP + config.trainer.max_steps)
        mode = f"compiled in {time.perf_counter() - start:.0f} s" if trainer.passes.is_compiled else "eager"
        for step in steps:
            if step == WARMUP:
                start = time.perf_counter()
            trainer.step(step, 0.1)
        seconds, frames = time.perf_counter() - start, sum(len(trainer.plan.batch(step)) for step in steps[WARMUP:])
        if world.is_main:
            print(f"{1000 * seconds / config.trainer.max_steps:.1f} ms a step, {frames / seconds:.1f} frames/s, {mode}")


if __name__ == "__main__":
    main()
