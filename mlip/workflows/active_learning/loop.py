"""The loop explores, selects, labels and trains, round after round."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ase import Atoms
from tqdm import tqdm

from mlip.config.learning import LearnConfig
from mlip.config.overrides import Request
from mlip.config.schema import BUDGET, DEFAULT_EPOCHS
from mlip.core.errors import TrainingError, UserError
from mlip.core.findings import Level, accepting, logged, refuse, stored
from mlip.core.text import counted
from mlip.data.dataset import Dataset
from mlip.data.sampling.plan import default_batch_size
from mlip.integrations.model import Model
from mlip.models.file.model_file import read_model
from mlip.workflows.active_learning.exploration import Exploration
from mlip.workflows.active_learning.folder import LoopFolder, Round
from mlip.workflows.active_learning.gathering import Gathering
from mlip.workflows.active_learning.history import History, RoundSummary
from mlip.workflows.teaching.structures import ORIGIN, as_xyz, bare_structure, read_trajectory, write_trajectory
from mlip.workflows.train.run import run_training

log = logging.getLogger(__name__)

Selector = Callable[[Model, Iterable[Atoms], int], list[Atoms]]
LEAST_STEPS = 400  # the default epochs on a handful of frames give a model that is of no use in dynamics
# The other `data.*` keys say how to read, split and choose frames. They had their effect when the copy was made.
_STILL_APPLY = ("batch_size", "max_atoms", "cache_dir", "head_weights", "mask_fixed_atoms", "accept")


@dataclass(frozen=True)
class LearningLoop:
    folder: LoopFolder  # owned, and with its data
    request: Request
    learn: LearnConfig
    gathering: Gathering
    selector: Selector

    def run(self) -> None:
        self.folder.forget_removed_rounds()
        last = max(self.learn.rounds, len(self.folder.trained_rounds()) - 1)
        self.gathering.take_corrections()
        if trained := self.folder.trained_rounds():
            self._publish(trained)  # a kill may have come between the end of a training and this
        for current in map(self.folder.round, range(len(trained), last + 1)):
            if current.number and not current.new_frames.exists() and not self._add_frames(current, trained):
                return self._ask_for_labels(current)
            self._train(current, trained)
            trained.append(current)
            self._publish(trained)
        log.info("The loop has finished %s; a higher learn.rounds carries it on.", counted(len(trained) - 1, "round"))
        log.info("Plot: %s\nModel: %s", self.folder.path / "rounds.png", self.folder.model)

    def _add_frames(self, current: Round, earlier: Sequence[Round]) -> bool:
        """Select frames and add their labels. Return False if those must come from the user, and none has."""
        if not current.selected.exists():
            self._select(current, earlier)
        if not current.to_label.exists():
            self.folder.write(current.to_label, as_xyz(current.structures().values()))
        return self.gathering.gather(current)

    def _select(self, current: Round, earlier: Sequence[Round]) -> None:
        model = self.gathering.model_before(current)
        learn, number = self.learn, current.number
        log.info("Round %d of %d: exploring at %g K", number, learn.rounds, learn.temperature)
        attempt = len(self.folder.abandoned(current))
        random = np.random.default_rng([self.request.values.get("seed", 0), number, attempt])
        next_start = self._starts(earlier, random)
        exploration = Exploration(model, self.gathering.head_for(model), next_start, learn.temperature, random)
        with tqdm(exploration.samples(learn.frames, learn.steps), unit=" frames", leave=False, disable=None) as samples:
            chosen = self.selector(model, samples, learn.frames)
        if not chosen:
            raise TrainingError(f"{model.path} gives no finite result; train it with other settings, in a new run_dir")
        if exploration.restarts:
            log.info("A trajectory went wrong, and was begun anew, %s", counted(exploration.restarts, "time"))
        self.folder.make_folder(current.path)
        write_trajectory(self.folder, current.selected, chosen)
        log.info("Selected %s: %s", counted(len(chosen), "frame"), current.to_label)

    def _starts(self, earlier: Sequence[Round], random: np.random.Generator) -> Callable[[], Atoms]:
        """Return a function that gives the training frames in a random order, again and again, and no test frame."""
        own, learned = self.gathering.own, list[Atoms]()
        for one in earlier[1:]:
            for index, atoms in enumerate(read_trajectory(one.new_frames)):
                atoms.info[ORIGIN] = f"{one.new_frames.name} frame {index}"
                learned.append(atoms)
        needs_state = self.gathering.needs_state
        order = itertools.cycle(random.permutation(len(own) + len(learned)).tolist())
        return lambda: bare_structure(own, n, needs_state) if (n := next(order)) < len(own) else learned[n - len(own)]

    def _train(self, current: Round, earlier: Sequence[Round]) -> None:
        new_frames = sum(len(RoundSummary.of(one).taken) for one in (*earlier, current))
        log.info(f"Round {current.number} of {self.learn.rounds}: training, with {counted(new_frames, 'new label')}")
        first, findings = self.gathering.first, list(self.gathering.findings([*earlier, current]))
        logged(findings)
        findings += [one for one in first.findings if one.level > Level.NOTE]  # the copy no longer shows some of them
        self.folder.make_folder(current.path)
        try:
            run_training(_round_request(self.request, first, new_frames, self.folder, current), None, True, findings)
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

    def _publish(self, trained: Sequence[Round]) -> None:
        self._refuse_misreadings(trained[-1])
        self.folder.write(self.folder.model, trained[-1].run.model.read_bytes())
        history = History(trained)
        history.write(self.folder)
        log.info("%s", history.table())

    def _refuse_misreadings(self, last: Round) -> None:
        """Stop before more labels are paid for, if the model has proved that those which it was given are wrong."""
        accepted = self.gathering.first.config.accept
        findings = accepting(stored(read_model(last.run.model).provenance), accepted)
        hint = f"Correct those labels. {last.how_to_redo}" if last.number else "Mend it, in a new run_dir"
        # Overrides would name the files of the loop's copy of the data, which no command of the loop reads by them.
        refuse([replace(one, text=f"{one.text.removesuffix('.')}. {hint}", mend=()) for one in findings], accepted)

    def _ask_for_labels(self, current: Round) -> None:
        if current.has_results() and current.path not in self.gathering.returned.answering:
            raise UserError(
                f"no frame in {current.path} is one of those in {current.to_label.name} with an energy and forces. "
                "Compute each at the geometry that it has, with no relaxation"
            )
        self.folder.make_folder(current.labelled)
        log.info(
            f"Round {current.number} of {self.learn.rounds} waits for labels.\n"
            f"  1. Compute the energy and forces of each frame in {current.to_label}, with no relaxation, and with "
            "the settings of your first frames.\n"
            f"  2. Put the results in {current.labelled}, in any format that mlip reads and in any order.\n"
            "  3. Repeat this command. It goes on with the results that are there."
        )


def _round_request(request: Request, first: Dataset, new_frames: int, folder: LoopFolder, current: Round) -> Request:
    """Return the user's settings for the loop's copy of their data `first`, to which it has added `new_frames`."""
    values: dict[str, Any] = {
        key: value
        for key, value in request.values.items()
        if not key.startswith("data.") or key.removeprefix("data.") in _STILL_APPLY
    }
    # Every label that was paid for is trained on, so no further frames are held out.
    values |= {"run_dir": str(current.run.path), "data.path": str(folder.data.resolve()), "data.valid_fraction": 0.0}
    if weights := values.get("data.head_weights"):  # a head of weight 0 was not copied
        values["data.head_weights"] = {name: weight for name, weight in weights.items() if weight} or None
    if all(values.get(key) is None for key in BUDGET):
        batch_size = first.config.batch_size or default_batch_size(first.train.sizes)
        if DEFAULT_EPOCHS * math.ceil((len(first.train) + new_frames) / batch_size) < LEAST_STEPS:
            values["trainer.max_steps"] = LEAST_STEPS
            values.setdefault("trainer.validate_every", LEAST_STEPS // 20)
    return replace(request, values=values)
