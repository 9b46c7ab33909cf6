"""A trainer as a run would set it up, for the benchmarks that take its steps themselves."""

import argparse
from collections.abc import Sequence

from mlip.cli.train import compose_jobs
from mlip.config.schema import Config
from mlip.data.sampling.plan import BatchPlan, default_batch_size
from mlip.optim.schedule import Schedule
from mlip.parallel.world import World
from mlip.preparation.prepare import load_dataset
from mlip.system.allocator import tune_allocator
from mlip.training.compiling import compile_if_wanted
from mlip.training.start import new_model, trainable_potential
from mlip.training.trainer import Trainer
from mlip.workflows.train.settings import resolve


def read_config(arguments: Sequence[str]) -> Config:
    """From the arguments of train.py."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--datadir")
    options, words = parser.parse_known_args(arguments)
    (job,) = compose_jobs(words, options.datadir)
    return resolve(job).config


def make_trainer(config: Config, world: World) -> Trainer:
    dataset = load_dataset(config.data, config.model.cutoff)
    plan = BatchPlan(len(dataset.train), config.data.batch_size or default_batch_size(dataset.train.sizes), config.seed)
    potential = trainable_potential(new_model(config, dataset), config).to(world.device)
    compiled = compile_if_wanted(potential, config, Schedule.from_config(config.trainer, plan.steps_per_epoch), world)
    trainer = Trainer(config, potential, dataset.train, plan, world, compiled)
    tune_allocator(config.parallel.is_fsdp)
    return trainer
