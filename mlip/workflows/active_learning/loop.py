"""The loop explores, selects, labels and trains, round after round, until new frames no longer surprise the model."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlip.config.learning import LearnConfig
from mlip.config.overrides import Request
from mlip.config.schema import BUDGET as TRAINING_BUDGET
from mlip.config.schema import DEFAULT_EPOCHS, Config, dotted
from mlip.core.errors import UserError
from mlip.core.findings import Level, accepting, logged, refuse, stored
from mlip.core.text import counted
from mlip.data.sampling.plan import default_batch_size
from mlip.models.file.model_file import read_model
from mlip.workflows.active_learning.choice import FrameChooser, Selector
from mlip.workflows.active_learning.folder import BUDGET, CONVERGED, RUNNING, WAITING, LoopFolder, Round
from mlip.workflows.active_learning.gathering import Gathering
from mlip.workflows.active_learning.history import History, RoundSummary
from mlip.workflows.active_learning.labelling.elsewhere import lay_out
from mlip.workflows.active_learning.page import outcome, write_page
from mlip.workflows.teaching.structures import as_xyz, read_trajectory, write_trajectory
from mlip.workflows.train.run import run_training

log = logging.getLogger(__name__)

LEAST_STEPS = 400  # the default epochs on a handful of frames give a model that is of no use in dynamics
EPOCHS_BETWEEN = 15  # for a model that starts from the last, and will itself only explore
_AS_IF_NEW = ("optimizer.name", "optimizer.lr", "loss.energy", "loss.forces")  # a fine-tune would be more cautious
# The other `data.*` keys say how to read, split and choose frames. They had their effect when the copy was made.
_STILL_APPLY = ("batch_size", "max_atoms", "cache_dir", "head", "head_weights", "mask_fixed_atoms", "accept")


@dataclass(frozen=True)
class LearningLoop:
    folder: LoopFolder  # owned, and with its data
    request: Request
    config: Config  # that the request gives a new run
    gathering: Gathering
    selector: Selector

    @property
    def learn(self) -> LearnConfig:
        return self.gathering.learn

    def run(self) -> None:
        self.folder.forget_removed_rounds()
        self.gathering.take_corrections()
        if trained := self.folder.trained_rounds():
            self._publish(trained)  # a kill may have come between the end of a training and this
        while not trained or self._status_after(trained[-1]) == RUNNING:
            self.folder.update_record(status=RUNNING)
            current = self.folder.round(self.folder.first + len(trained))
            if current.number and not current.new_frames.exists() and not self._add_frames(current):
                return self._ask_for_labels(current)
            self._train(current, trained)
            trained.append(current)
            self._publish(trained)
        ending = outcome(self._status_after(trained[-1]), History(trained, self.learn.tolerance))
        log.info("%s\nReport: %s\nModel: %s", ending[1], self.folder.path / "report.html", self.folder.model)

    def _status_after(self, last: Round) -> str:
        if self.folder.round(last.number + 1).new_frames.exists():  # labels that were paid for are trained on
            return RUNNING
        test = RoundSummary.of(last)
        # If the calculator failed on many frames, then the hard ones are missing from the test.
        if test.force_rmse is not None and test.force_rmse < self.learn.tolerance and 2 * test.missing < test.selected:
            return CONVERGED
        return RUNNING if last.number < (self.learn.rounds or 0) else BUDGET

    def _add_frames(self, current: Round) -> bool:
        """Select frames and add their labels. Return False if those must come from the user, and none has."""
        if not current.selected.exists():
            chosen = FrameChooser(self.gathering, current, self.config.seed, self.selector).frames()
            self.folder.make_folder(current.path)
            write_trajectory(self.folder, current.selected, chosen)
            log.info("Selected %s: %s", counted(len(chosen), "frame"), current.to_label)
        if not current.to_label.exists():
            self.folder.write(current.to_label, as_xyz(current.structures().values()))
        return self.gathering.gather(current)

    def _train(self, current: Round, earlier: Sequence[Round]) -> None:
        new_labels = sum(len(RoundSummary.of(one).taken) for one in (*earlier, current))
        log.info(f"Round {current.number} of {self.learn.rounds}: training, with {counted(new_labels, 'new label')}")
        findings = list(self.gathering.findings([*earlier, current]))
        logged(findings)
        if first := self.gathering.given.dataset:  # the copy no longer shows some of its findings
            findings += [one for one in first.findings if one.level > Level.NOTE]
        self.folder.make_folder(current.path)
        try:
            request = self._round_request(current, earlier)
            run_training(request, None, True, findings, is_sequel=not self.config.init_from)
        except UserError as error:
            if not current.run.checkpoints.exists():
                if current.number:  # the new labels may be what was refused
                    self.folder.reopen(current)
                    current.computed.mark_refused(self.folder)
                    reason = str(error).partition("To mend it, add:")[0].strip()  # it names the loop's own files
                    hint = "Correct the labels and repeat the command, and the new ones count"
                    raise UserError(f"{reason}\n{hint}. {current.how_to_redo}") from error
                raise
            raise UserError(f"{error}\nOr remove {current.run.path}, and the loop trains this round anew") from error

    def _round_request(self, current: Round, earlier: Sequence[Round]) -> Request:
        """Return the user's settings, for the loop's copy of their data and the labels that it has added."""
        values: dict[str, Any] = {
            key: value
            for key, value in self.request.values.items()
            if not key.startswith("data.") or key.removeprefix("data.") in _STILL_APPLY
        }
        values |= {"run_dir": str(current.run.path), "data.path": str(self.folder.data.resolve())}
        values["data.valid_fraction"] = 0.0  # the loop holds frames out itself
        if weights := values.get("data.head_weights"):  # a head of weight 0 was not copied
            values["data.head_weights"] = {name: weight for name, weight in weights.items() if weight} or None
        if current.run.glance_at_newest():  # its record has what the loop chose when it began
            return replace(self.request, values=values)
        epochs, last = DEFAULT_EPOCHS, earlier[-1].run.model if earlier else None
        # A fine-tune begins at the user's model each time, so that it forgets no more in each round.
        if last and not self.config.init_from and read_model(last).spec.arguments == self.config.model:
            values |= {key: dotted(self.config)[key] for key in _AS_IF_NEW}
            values |= {"init_from": str(last.resolve()), "replay": None}
            epochs = EPOCHS_BETWEEN if self._status_after(current) == RUNNING else epochs
        if all(values.get(key) is None for key in TRAINING_BUDGET):
            given = self.gathering.given.dataset
            sizes = [len(atoms) for one in self.folder.filled_rounds() for atoms in read_trajectory(one.new_frames)]
            sizes += given.train.sizes.tolist() if given else []
            per_epoch = math.ceil(len(sizes) / (self.config.data.batch_size or default_batch_size(np.array(sizes))))
            few = {"trainer.max_steps": LEAST_STEPS, "trainer.validate_every": LEAST_STEPS // 10}
            budget = few if epochs * per_epoch < LEAST_STEPS else {"trainer.max_epochs": epochs}
            values |= {key: value for key, value in budget.items() if values.get(key) is None}
        return replace(self.request, values=values)

    def _publish(self, trained: Sequence[Round]) -> None:
        self._refuse_misreadings(trained[-1])
        history, model = History(trained, self.learn.tolerance), trained[-1].run.model.read_bytes()
        status, record = self._status_after(trained[-1]), self.folder.read_record() or {}
        log.info("%s", history.table())
        if status == record["status"] != RUNNING and self.folder.has_published(model):
            return
        self.folder.update_record(status=RUNNING)
        self.folder.write(self.folder.model, model)
        history.write(self.folder)
        write_page(self.folder, status, history, self.gathering)
        self.folder.update_record(status=status)

    def _refuse_misreadings(self, last: Round) -> None:
        """Stop before more labels are paid for, if the model has proved that those which it was given are wrong."""
        accepted = self.gathering.given.config.accept
        findings = accepting(stored(read_model(last.run.model).provenance), accepted)
        hint = f"Correct those labels. {last.how_to_redo}" if last.number else "Mend it, in a new run_dir"
        # Overrides would name the files of the loop's copy of the data, which no command of the loop reads by them.
        refuse([replace(one, text=f"{one.text.removesuffix('.')}. {hint}", mend=()) for one in findings], accepted)

    def _ask_for_labels(self, current: Round) -> None:
        returned = self.gathering.returned
        has_strays = any(place.startswith(f"{current.path.name}/") for place in returned.strays)
        if (current.has_results() or has_strays) and current.path not in returned.answering:
            raise UserError(
                f"no frame in {current.path} is one of those in {current.to_label.name} with an energy and forces. "
                "Compute each at the geometry that it has, with no relaxation"
            )
        self.folder.make_folder(current.labelled)
        if not current.frames.exists():
            lay_out(self.folder, current.frames, current.job_script, current.structures(), self.learn.workers)
        self.folder.update_record(status=WAITING)
        log.info(
            f"Round {current.number} of {self.learn.rounds} waits for labels.\n"
            f"  1. Compute the energy, forces and stress of each frame in {current.to_label}, with no relaxation, and "
            f"with the same settings in every round. Each frame also has a folder in {current.frames}, and "
            f"{current.job_script.name} runs a command in each.\n"
            f"  2. Leave the results there, or put them in {current.labelled}, in any format that mlip reads.\n"
            "  3. Repeat this command. It goes on with the results that are there."
        )
