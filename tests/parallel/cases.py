"""The cases of test_exactness.py. Run as a module, it is one rank that works through them in one process group."""

import contextlib
import dataclasses
import itertools
import os
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from mlip.config.schema import (
    Config,
    DataConfig,
    LossConfig,
    OptimizerConfig,
    ParallelConfig,
    TrainerConfig,
)
from mlip.core.registry import ARCHITECTURES
from mlip.data.sampling.plan import BatchPlan
from mlip.models.compile.compiled import CompiledPotential
from mlip.parallel.fsdp import sharding_units
from mlip.parallel.storage import load_slices, save_slices
from mlip.parallel.world import join
from mlip.preparation.prepare import load_dataset
from mlip.system.launcher import detect_launch
from mlip.training.start import new_model, trainable_potential
from mlip.training.trainer import Trainer

STEPS = 4  # an epoch: the last batch has two frames, so on three or four ranks some have none
BF16 = {"precision": "bf16"}
FSDP = ("fsdp1", "fsdp2")
STRATEGIES = ("ddp", *FSDP)


@dataclasses.dataclass(frozen=True)
class Case:
    strategy: str = "ddp"
    sharding: str = "full"
    wrap: str = "block"
    group_size: int | None = None
    max_atoms: int = 1000
    compiled: bool | str = False  # "rows": in the shapes of a GPU
    # The fields below change the result; those above must not.
    model: str = "tesseral"
    forces_only: bool = False
    batch_size: int = 4
    base_width: int | None = None
    finetune: str = "full"
    precision: str = "float64"
    optimizer: str = "adamw"
    given_gradients: bool = False
    # Either takes the data with two heads and two charges. "side": its charges are only read off the features.
    charges: str = ""  # or "coulomb"

    def __str__(self):
        changed = [f"{key}={value}" for key, value in vars(self).items() if value != getattr(Case, key)]
        return ",".join(changed) or "ddp"

    def alone(self):
        layout = ("strategy", "sharding", "wrap", "group_size", "max_atoms", "compiled")
        return dataclasses.replace(self, **{key: getattr(Case, key) for key in layout})


# With these few atoms in a piece, the ranks also have unequal numbers of pieces.
COMPILED = [
    Case("ddp", compiled="rows", model="schnet", max_atoms=10),
    Case("fsdp1", wrap="root", compiled=True, model="schnet"),
    Case("fsdp1", compiled=True, model="schnet", max_atoms=10),
    Case("fsdp2", compiled="rows", max_atoms=10),
    Case("ddp", compiled="rows", model="schnet", charges="side"),
    Case("fsdp1", compiled=True, model="schnet", charges="coulomb", batch_size=1),
    Case("fsdp2", compiled="rows", model="schnet", charges="coulomb", max_atoms=10),
]


def cases(ranks):
    layouts = [Case(), *(Case(strategy) for strategy in FSDP)]
    if ranks == 2:
        policies = itertools.product(FSDP, ("full", "grad_op", "hybrid", "none"), ("block", "size", "root"))
        layouts = [Case(), *(Case(*policy) for policy in policies)]
    elif ranks == 4:
        layouts = [Case(strategy, "hybrid", wrap, 2) for strategy in FSDP for wrap in ("block", "size")]
    found = [dataclasses.replace(case, forces_only=only) for case in layouts for only in (False, True)]
    bases = [Case(strategy, "hybrid", group_size=2) for strategy in FSDP] if ranks == 4 else map(Case, STRATEGIES)
    for base in bases:
        changes = [{"max_atoms": 5}, {"batch_size": 1}, {"finetune": "lora"}, {"charges": "coulomb"}]
        if ranks > 1:
            changes += [{"optimizer": name, "given_gradients": True} for name in ("adamw", "soap", "shampoo", "muon")]
        if ranks == 2:
            changes += [{"model": name, "wrap": wrap} for name in ARCHITECTURES.built_in for wrap in ("block", "size")]
            changes += [{"base_width": 4}, {"finetune": "readout"}, {"optimizer": "soap"}, {"precision": "bf16"}]
            changes += [{"finetune": "lora", "precision": "bf16", "wrap": wrap} for wrap in ("block", "root")]
            changes += [{"charges": kind, "batch_size": 1} for kind in ("side", "coulomb")]
            changes += [{"charges": kind, "wrap": "size"} for kind in ("side", "coulomb")]
            changes += [{"charges": "coulomb", "wrap": "size", **more} for more in ({"finetune": "lora"}, BF16)]
        found += [dataclasses.replace(base, **change) for change in changes]
    return list(dict.fromkeys(found))


def tier(ranks, case):
    """The default tests have the default layouts on two ranks; all others are slow tests."""
    return "quick" if ranks == 2 and (case.sharding, case.wrap) == (Case.sharding, Case.wrap) else "slow"


def make_trainer(case, data, world):
    data = data.with_name("conditioned") if case.charges else data
    config = Config(
        finetune=case.finetune,
        lora_rank=2,
        model=ARCHITECTURES[case.model].Arguments(
            case.model,
            width=7,
            layers=2 if case.finetune == "lora" else 3,
            cutoff=4.0,
            base_width=case.base_width,
            electrostatics=case.charges == "coulomb",
        ),
        data=DataConfig(str(data), max_atoms=case.max_atoms),
        loss=LossConfig(energy=0.0, stress=0.0) if case.forces_only else LossConfig(),
        optimizer=OptimizerConfig(case.optimizer, lr=1e-3, weight_decay=0.1, precondition_every=2, block_size=16),
        trainer=TrainerConfig(precision=case.precision, clip_norm=0.3),
        parallel=ParallelConfig(case.strategy, case.sharding, case.wrap, 150, case.group_size),
    )
    dataset = load_dataset(config.data, config.model.cutoff)
    potential = trainable_potential(new_model(config, dataset), config)
    if case.compiled:
        torch.compiler.reset()
        units = sharding_units(potential, config.parallel) if config.parallel.is_fsdp else []
        potential.compiled = CompiledPotential(potential.to(world.device), units, case.compiled == "rows", "aot_eager")
    return Trainer(config, potential, dataset.train, BatchPlan(len(dataset.train), case.batch_size, 0), world)


def give_gradients(trainer, step):
    """The same random gradients on any layout, written over real ones so that they have the strategy's form."""
    generator = torch.Generator().manual_seed(step)
    for shard in trainer.strategy.trainable:
        whole = torch.randn(shard.shape.numel(), generator=generator, dtype=torch.float64)
        shard.gradient.copy_(whole[shard.start : shard.stop])


def outcome(case, data, world, folder):
    """First gradients, and weights and their average after some steps."""
    trainer = make_trainer(case, data, world)
    with torch.compiler.set_stance("fail_on_recompile") if case.compiled else contextlib.nullcontext():
        return trained(trainer, case, world, folder)


def trained(trainer, case, world, folder):
    strategy = trainer.strategy
    start = strategy.gather(strategy.shards, [shard.value for shard in strategy.shards])
    trainer.passes.run(trainer.plan.batch(0))
    strategy.reduce(torch.zeros(0, device=world.device))
    gradients = strategy.gather(strategy.trainable, [shard.gradient for shard in strategy.trainable])
    for step in range(STEPS):
        if case.given_gradients:
            give_gradients(trainer, step)
            trainer.optimizer.step(step + 1)
        else:
            trainer.step(step, 1.0)
    if case.given_gradients:
        (folder / f"{case}.state").mkdir(exist_ok=True)
        save_slices(folder / f"{case}.state", trainer.state(), world)
    parts = {
        "start": start,
        "gradients": gradients,
        "weights": strategy.gather(strategy.shards, [shard.value for shard in strategy.shards]),
        "model": trainer.model({}).tensors,
    }
    return {f"{part}/{name}": tensor.cpu() for part, tensors in parts.items() for name, tensor in tensors.items()}


def step_from_saved(case, data, world, state):
    trainer = make_trainer(case, data, world)
    load_slices(state, trainer.state())
    trainer.passes.run(trainer.plan.batch(0))
    for step in range(STEPS, STEPS + 3):
        give_gradients(trainer, step)
        trainer.optimizer.step(step + 1)
    shards = trainer.strategy.shards
    return trainer.strategy.gather(shards, [shard.value for shard in shards])


if __name__ == "__main__":
    data, output, wanted = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    launch = detect_launch(os.environ)
    device = "cuda" if torch.cuda.device_count() >= launch.size else "cpu"  # NCCL where there are enough GPUs
    with join(launch, device, timeout=60, needs_group=True) as world:
        of_tier = [case for case in cases(world.size) if tier(world.size, case) == wanted]
        for case in COMPILED if wanted == "compiled" else of_tier:
            print(f"{time.process_time():.1f} s: {case}", flush=True)
            tensors = outcome(case, data, world, output)
            save_file(tensors, output / f"{case}.{world.rank}")
