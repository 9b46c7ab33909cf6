"""One training run in its folder: resume or begin, train, report."""

import contextlib
import json
import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, replace

import numpy as np
import yaml

from mlip.audit.overview import summary_lines
from mlip.core.errors import Stopped
from mlip.core.findings import Finding, Level, stored
from mlip.data.cache.frames import Frames
from mlip.data.cache.reservations import reserve
from mlip.data.dataset import Dataset
from mlip.data.sampling.heads import commonest_head
from mlip.data.sampling.plan import BatchPlan, Share, default_batch_size, head_shares
from mlip.evaluation.evaluate import evaluate
from mlip.evaluation.label_audit.audit import audit_by_model
from mlip.evaluation.tables import error_tables
from mlip.integrations.calculator import MLIPCalculator
from mlip.models.file.model_file import ModelFile, read_model
from mlip.nn.layers import Role, parameter_roles
from mlip.optim.schedule import Schedule
from mlip.parallel.storage import load_slices, stored_names
from mlip.parallel.world import World
from mlip.scoring.scores import score_sets
from mlip.system.allocator import keep_freed_memory, return_freed_memory
from mlip.system.atomic import write_atomically
from mlip.system.log import StartLog
from mlip.training.checkpoints import Checkpoint, Progress, newest_checkpoint
from mlip.training.compiling import compile_if_wanted
from mlip.training.loop import Loop, is_over
from mlip.training.records import Record, provenance
from mlip.training.start import new_model, trainable_potential
from mlip.training.trainer import Trainer
from mlip.workflows.calibrate.calibration import calibrated
from mlip.workflows.finetune.adaptation import adapted_model
from mlip.workflows.finetune.rate import finetuning_rate
from mlip.workflows.finetune.replay import replay_tests, replay_validation
from mlip.workflows.train.run_folder import RunFolder
from mlip.workflows.train.settings import Settings

log = logging.getLogger(__name__)


class Run:
    def __init__(self, settings: Settings, preset: str | None, dataset: Dataset, world: World) -> None:
        config, self.dataset, self.source, self.world = settings.config, dataset, settings.source, world
        self.chooses_rate, self.weighted_labels = settings.chooses_rate, settings.weighted_labels
        self.folder = world.on_main(lambda: RunFolder.create(config.run_dir))
        batch_size = config.data.batch_size or default_batch_size(dataset.train.sizes)
        data = replace(dataset.config, batch_size=batch_size)
        self.config = replace(config, run_dir=str(self.folder.path), data=data)
        self.record = Record.of_run(self.config, preset, dataset, settings.source_checksum)
        self.plan = BatchPlan(len(dataset.mixed), batch_size, config.seed, _shares(dataset))
        self.schedule = Schedule.from_config(config.trainer, self.plan.steps_per_epoch)
        self.valid = dataset.valid if len(dataset.valid) else dataset.train
        self.tests = dataset.tests or {"valid" if len(dataset.valid) else "train": self.valid}
        self.tests = self.tests | (replay_tests(dataset.replay) if dataset.replay else {})

    def carry_out(self, start_log: StartLog, is_command: bool) -> None:
        config, world, folder = self.config, self.world, self.folder
        if world.on_main(self._is_finished):
            log.info("The run in %s is finished; nothing was changed. A longer budget carries it on.", folder.path)
            return
        with contextlib.ExitStack() as held:
            try:
                checkpoint = world.on_main(lambda: self._claim_folder(held, start_log))
                for line in summary_lines(self.dataset):
                    log.info(line)
                self._loop(checkpoint, is_command).run()
                best = calibrated(world.on_main(self._best_model), self.dataset, world, config.inference_precision)
                calculator = self._calculator(best)
                found = audit_by_model(calculator.committee, self.dataset, world, config.data.max_atoms)
                # The best model may date from before a resume, and so from a release that found less in the data.
                best = _with_findings(best, [*self.dataset.findings, *found, *_of_training(best)])
                world.on_main(lambda: folder.keep(best))
                log.info("Errors of the best model, from step %d:", best.provenance["step"])
                calculator = self._calculator(best)
                evaluate(calculator, self.tests, folder.path, world, config.data.max_atoms, confirm=folder.confirm)
            except Stopped as stop:
                reason = str(stop).partition(";")[0]
                raise type(stop)(f"{reason}; repeat the command with run_dir={folder.path} to resume") from None
            log.info("Model: %s", folder.model)

    def _best_model(self) -> ModelFile:
        self.folder.confirm()
        return read_model(self.folder.model)

    def _calculator(self, model: ModelFile) -> MLIPCalculator:
        head = commonest_head(self.tests.values()) if len(model.spec.conditions.heads) > 1 else None
        device, dtype = str(self.world.device), self.config.inference_precision
        return MLIPCalculator(model, device=device, dtype=dtype, head=head, uncertainty=model.uncertainty is not None)

    def _is_finished(self) -> bool:
        """Reads only."""
        has_results = self.folder.results.exists()
        if not has_results or not (checkpoint := newest_checkpoint(self.folder.checkpoints, set_aside_damaged=False)):
            return False
        self._compare(checkpoint)
        return self.folder.model.exists() and is_over(checkpoint.progress, self.schedule, self.config.trainer.patience)

    def _compare(self, checkpoint: Checkpoint) -> list[str]:
        return checkpoint.record.check_resume(self.record, self.dataset, self.folder.path)

    def _claim_folder(self, held: contextlib.ExitStack, start_log: StartLog) -> Checkpoint | None:
        folder = self.folder
        held.enter_context(folder.locked())
        checkpoint = newest_checkpoint(folder.checkpoints)
        if checkpoint and (changes := self._compare(checkpoint)):
            log.warning("the run carries on with other settings (%s)", "; ".join(changes))
        folder.rewind(checkpoint)
        for dataset in filter(None, (self.dataset, self.dataset.replay)):
            reserve(dataset.frames.store, folder.path)
        start_log(folder.path / "train.log")
        self._write_config()
        write_atomically(folder.path / "split.json", json.dumps(self.dataset.split))
        return checkpoint

    def _write_config(self) -> None:
        self.folder.confirm()
        settings = yaml.safe_dump(asdict(self.config), sort_keys=False, allow_unicode=True)
        write_atomically(self.folder.path / "config.yaml", settings)

    def _begin_finetuning(self, source: ModelFile) -> ModelFile:
        config, world = self.config, self.world
        model = adapted_model(source, config, self.dataset, world)
        committee = self._calculator(model).committee
        before = score_sets(committee, self.tests, world, config.data.max_atoms)
        log.info("Errors before fine-tuning, with refitted reference energies:\n%s", error_tables(before)[0])
        if self.chooses_rate:  # it goes into the record, so a resume has it as if the user had given it
            rate = finetuning_rate(committee, config, self.dataset, world)
            self.config = replace(config, optimizer=replace(config.optimizer, lr=rate))
            self.record = replace(self.record, settings=self.record.settings | {"optimizer.lr": rate})
            world.on_main(self._write_config)
        return model

    def _loop(self, checkpoint: Checkpoint | None, is_command: bool) -> Loop:
        """Build, load weights, wrap, and only then make the optimizer and the average."""
        dataset, world = self.dataset, self.world
        if checkpoint:
            log.info("Resuming from %s", checkpoint.folder)
            model = read_model(checkpoint.folder)
        elif self.source:
            model = self._begin_finetuning(self.source)
        else:
            model = new_model(self.config, dataset)
        config, has_new_elements = self.config, self._has_new_elements(model, checkpoint)
        self.source = None  # or every rank would keep a whole model beside its shard
        potential = trainable_potential(model, config, has_new_elements).to(world.device)
        compile_if_wanted(potential, config, self.schedule, world)
        trainer = Trainer(config, potential, dataset.mixed, self.plan, world)
        if is_command and world.device.type == "cpu":
            (return_freed_memory if config.parallel.is_fsdp else keep_freed_memory)()
        if checkpoint:
            load_slices(checkpoint.folder, trainer.state())
        self._describe(trainer)
        progress = checkpoint.progress if checkpoint else Progress()
        valid = _weighted_by_head(self.valid, dataset)
        replayed = replay_validation(dataset.replay) if dataset.replay else None
        about = provenance(config, dataset)
        return Loop(trainer, self.schedule, progress, valid, self.folder, self.record, about, replayed)

    def _has_new_elements(self, model: ModelFile, checkpoint: Checkpoint | None) -> bool:
        """Beyond those of `init_from`, where that decides what is trained. A checkpoint averages only what is."""
        if self.source is None or self.config.finetune == "full":
            return False
        if checkpoint is None:
            return model.spec.elements != self.source.spec.elements
        tables = [name for name, role in parameter_roles(model.potential()).items() if role is Role.TABLE]
        return {f"average/{name}" for name in tables} <= stored_names(checkpoint.folder)

    def _describe(self, trainer: Trainer) -> None:
        config, world, shards = self.config, self.world, trainer.strategy.shards
        count = sum(shard.shape.numel() for shard in shards)
        trainable = sum(shard.shape.numel() for shard in trainer.strategy.trainable)
        log.info("Model: %s, %s parameters, %s of them trained", config.model.name, f"{count:,}", f"{trainable:,}")
        if replay := self.dataset.replay:
            drawn = f"{self.plan.shares[-1][1]:,} of the {len(replay.train):,} training frames of {config.replay}"
            log.info("Replay: each epoch also has %s", drawn)
        for label in (label for label in self.weighted_labels if label not in self.dataset.mixed.labels):
            log.warning(
                f"loss.{label}={config.loss.weight(label):g} has no effect, since no frame that is trained on has "
                f"that label; name its key with data.{label}_key, or drop the setting"
            )
        if not len(self.dataset.valid):
            log.warning("there are no validation frames, so the best model is chosen on the training frames")
        if self.plan.batch_size < world.size:
            log.warning("data.batch_size=%d leaves some of the %d ranks idle", self.plan.batch_size, world.size)
        limits = {"steps": self.schedule.steps, "s": self.schedule.seconds}
        budget = " or ".join(f"{limit:,.0f} {unit}" for unit, limit in limits.items() if limit < math.inf)
        layout = config.parallel.name.replace("auto", "ddp") if world.size > 1 or config.parallel.is_fsdp else "alone"
        log.info(
            f"Training: {budget} with {config.optimizer.name}, batch size {self.plan.batch_size}, {config.precision}, "
            f"on {world.size} × {world.device.type} ({layout}), in {self.folder.path}"
        )


def _of_training(best: ModelFile) -> Iterator[Finding]:
    if not best.provenance["step"]:
        text = (
            "No step beat the starting model on the validation frames, so that model is kept, with refitted "
            "reference energies. Try a lower optimizer.lr, or more steps."
        )
        yield Finding(Level.CAUTION, text, name="no_progress")


def _with_findings(model: ModelFile, findings: list[Finding]) -> ModelFile:
    kept = {finding.text: finding.to_json() for finding in (*stored(model.provenance), *findings)}
    return replace(model, provenance={**model.provenance, "findings": list(kept.values())})


def _head_weights(dataset: Dataset) -> list[float]:
    return [(dataset.config.head_weights or {}).get(name, 1.0) for name in dataset.train.heads]


def _shares(dataset: Dataset) -> list[Share]:
    """Of `dataset.mixed`. An epoch has as many replayed frames as new ones."""
    if not dataset.replay and set(_head_weights(dataset)) == {1}:
        return []
    shares = head_shares(dataset.train.column("head"), _head_weights(dataset))
    if dataset.replay:
        shares.append((np.arange(len(dataset.train), len(dataset.mixed)), sum(draws for _, draws in shares)))
    return shares


def _weighted_by_head(valid: Frames, dataset: Dataset) -> Frames:
    """A head counts in the choice of the best model as it does in training."""
    if not dataset.config.head_weights:
        return valid
    whole = dataset.frames
    return valid.changed({"weight": whole.weights * np.array(_head_weights(dataset))[whole.column("head")]})
