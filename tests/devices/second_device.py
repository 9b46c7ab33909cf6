"""Run as a module, this uses mlip on the stand-in device, and writes down what happened for test_second_device.py."""

import json
import logging
import sys
from pathlib import Path
from unittest import mock

import ase.io
import numpy as np
import torch

import mlip
from benchmarks.gpu import stand_in, stand_in_graphs
from benchmarks.trainers import make_trainer, read_config
from mlip.models.potential import Potential
from mlip.parallel.world import World
from mlip.training.trainer import NonFiniteLoss
from tests.samples import TINY, difference, mixed_frames, weights

data, folder = map(Path, sys.argv[1:])
EXACT = [*TINY, "trainer.precision=float64", "optimizer.lr=0.001"]


def use_everything(run_dir):
    """Training, validation, a checkpoint and its resume, evaluation, and the calculator."""
    mlip.train(data, *EXACT, f"run_dir={run_dir}", "trainer.max_steps=4")
    model = mlip.train(data, *EXACT, f"run_dir={run_dir}", "trainer.max_steps=6")
    atoms = mixed_frames(1)[0]
    atoms.calc = model.calculator()
    errors = mlip.evaluate(model, data / "test.xyz").errors["test"]
    numbers = (
        atoms.get_forces(),
        atoms.get_stress(),
        model.descriptors(atoms),
        model.hessian(atoms),
        errors["forces_rmse"],
    )
    return {"device": model.device, "numbers": np.concatenate([np.ravel(part) for part in numbers]).tolist()}


def trainer_on(device, path, *overrides, graphs=False):
    trainer = make_trainer(read_config(["--datadir", str(path), *overrides]), World(device=device))
    if graphs:
        trainer.passes.use_shapes()
        trainer.passes.use_graphs()
    return trainer


def waits(trainer, steps):
    found = []
    for done in steps:
        with stand_in.counting() as counts:
            trainer.step(done, 0.1)
        found.append(counts.waits.total())
    return found


def tensors(trainer):
    return {name: tensor.cpu() for name, tensor in trainer.model({}).tensors.items()}


def refusal(device):
    frames = mixed_frames(4)
    frames[2].info["config_weight"] = 1e308
    ase.io.write(folder / "bad.xyz", frames)
    settings = "data.valid_fraction=0", "data.test_fraction=0", "loss.forces=1e6"
    trainer = trainer_on(device, folder / "bad.xyz", *EXACT, *settings, graphs=True)
    before = [shard.value.cpu() for shard in trainer.strategy.shards]
    try:
        trainer.step(0, 1.0)
    except NonFiniteLoss as error:
        is_untouched = all(old.equal(s.value.cpu()) for old, s in zip(before, trainer.strategy.shards, strict=True))
        return {"message": str(error), "is_untouched": is_untouched}


def precisions(run_dir):
    """Of a GPU's matrix products, in the passes of training and in all others."""
    seen, forward = set(), Potential.forward

    def noted(potential, *arguments):
        seen.add((potential.training, torch.backends.cuda.matmul.fp32_precision))
        return forward(potential, *arguments)

    with mock.patch.object(Potential, "forward", noted):
        mlip.train(data, *TINY, f"run_dir={run_dir}", "trainer.max_steps=1", "trainer.tf32=true")
    return sorted(seen)


def mixing_error(device):
    try:
        torch.ones(3, device=device) + torch.ones(3)
    except RuntimeError as error:
        return str(error)


def main():
    record = {"cpu": use_everything(folder / "cpu")}
    alone = trainer_on(torch.device("cpu"), data, *EXACT)
    waits(alone, range(8))
    expected = tensors(alone)
    with stand_in.plugged_in() as device, stand_in_graphs.in_place_of_cuda():
        holders = [
            module
            for name, module in sys.modules.items()
            if name.startswith("mlip") and "choose_device" in vars(module)
        ]
        for module in holders:
            module.choose_device = lambda *_: device
        record["stand-in"] = use_everything(folder / "stand-in")
        record["weights differ by"] = difference(weights(folder / "cpu"), weights(folder / "stand-in"))
        record["precisions"] = precisions(folder / "tf32")
        record["mixing"] = mixing_error(device)
        record["waits"] = waits(trainer_on(device, data), range(7, 10))

        replayed = trainer_on(device, data, *EXACT, graphs=True)
        record["replayed"] = {"waits": waits(replayed, range(8)), "graphs": replayed.passes.graphs.count}
        record["replayed"]["differs by"] = difference(tensors(replayed), expected)

        failing = trainer_on(device, data, *EXACT, graphs=True)
        with (
            mock.patch.object(torch.cuda, "graph", side_effect=RuntimeError("capture failed\nand more")),
            mock.patch.object(logging.getLogger("mlip.training.cuda_graphs"), "warning") as warning,
        ):
            waits(failing, range(8))
        record["unrecorded"] = {"warnings": [call.args[0] % call.args[1:] for call in warning.call_args_list]}
        record["unrecorded"]["differs by"] = difference(tensors(failing), expected)
        record["refusal"] = refusal(device)
    (folder / "record.json").write_text(json.dumps(record))


main()
