"""μP's coordinate check: do activations, and their change in a few steps, keep their size as the model widens?

    python benchmarks/coordinate_check.py [key=value ...]
    torchrun --nproc-per-node=2 benchmarks/coordinate_check.py parallel=fsdp2

Prints, with and without μP, how far each layer's size moves between the widths.
"""

import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.trainers import make_trainer, read_config
from mlip.graph.batch import Batch
from mlip.models.file.model_file import ModelFile
from mlip.parallel.world import World, join
from mlip.system.launcher import detect_launch

WIDTHS = (32, 64, 128, 256)
STEPS = 5
RATE = 2e-4


def activations(model: ModelFile, batch: Batch) -> dict[str, torch.Tensor]:
    potential, found = model.potential(), {}
    layers = {f"block {n}": block for n, block in enumerate(potential.backbone.blocks)}
    for name, layer in (layers | {"output": potential.backbone.readout}).items():

        def keep(module: Any, inputs: Any, output: Any, name: str = name) -> None:
            found[name] = (output[0] if isinstance(output, tuple) else output).detach()

        layer.register_forward_hook(keep)
    potential(batch)
    return found


def sizes(arguments: Sequence[str], world: World, seeds: int) -> dict[str, float]:
    """Root mean squares, averaged over seeds. The output's starts near zero under μP by design, so it is left out."""
    totals: dict[str, float] = {}
    for seed in range(seeds):
        settings = [f"optimizer.lr={RATE}", "trainer.ema_decay=0", "data.batch_size=4", f"seed={seed}"]
        trainer = make_trainer(read_config([*arguments, *settings]), world)
        batch, model = trainer.frames.batch(range(8)), trainer.model({})
        for step in range(STEPS):
            trainer.step(step, step / (STEPS - 1))  # warmed up from zero, as in a run
        before, after = activations(model, batch), activations(trainer.model({}), batch)
        measured = {name: after[name] for name in after if name != "output"}
        measured |= {f"{name} change": after[name] - before[name] for name in after}
        for name, values in measured.items():
            totals[name] = totals.get(name, 0.0) + float(values.square().mean().sqrt()) / seeds
    return totals


# The same with μP and without. It gets more seeds, since a narrow model varies most and every ratio depends on it.
_narrowest = functools.cache(sizes)


def relative_sizes(
    arguments: Sequence[str], world: World, mup: bool, widths: Sequence[int] = WIDTHS, seeds: int = 5
) -> dict[str, list[float]]:
    """For each layer, its size at each width over that at the first."""
    base = f"model.base_width={widths[0] if mup else 'null'}"
    first = _narrowest((*arguments, f"model.width={widths[0]}"), world, 5 * seeds)
    found = [first, *(sizes([*arguments, base, f"model.width={width}"], world, seeds) for width in widths[1:])]
    return {name: [at_width[name] / found[0][name] for at_width in found] for name in found[0]}


if __name__ == "__main__":
    is_fsdp = read_config(sys.argv[1:]).parallel.is_fsdp
    with join(detect_launch(os.environ), needs_group=is_fsdp) as ranks:
        for with_mup in (True, False):
            for layer_name, ratios in relative_sizes(sys.argv[1:], ranks, with_mup).items():
                if ranks.is_main:
                    print(f"{'μP' if with_mup else 'plain':6}{layer_name:16}", *(f"{ratio:6.2f}" for ratio in ratios))
