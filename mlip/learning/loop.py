"""Rounds of exploring, selecting, labelling and training."""

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms
from tqdm import tqdm

from mlip.atomic import write_atomically
from mlip.config.learning import LearnConfig
from mlip.config.overrides import Request
from mlip.data.cache.frames import Frames
from mlip.data.dataset import Dataset
from mlip.errors import TrainingError, UserError
from mlip.interfaces.model import Model
from mlip.learning.energy_zero import check_zero, fit_shifts, shifted
from mlip.learning.exploration import Exploration
from mlip.learning.folder import LoopFolder, Round
from mlip.learning.history import History, Yield
from mlip.learning.labelling import Labeller
from mlip.learning.returned import find_returned
from mlip.learning.round_settings import round_request
from mlip.learning.structures import (
    ORIGIN,
    UNCERTAINTY,
    as_xyz,
    bare_structure,
    read_trajectory,
    with_labels,
    write_trajectory,
    write_xyz,
)
from mlip.models.file import read_model
from mlip.progress import read_note
from mlip.text import counted, first_few
from mlip.training.job import run_training

log = logging.getLogger(__name__)

Selector = Callable[[Model, Iterable[Atoms], int], list[Atoms]]
Labels = dict[tuple[int, int], Atoms]  # by the round that selected a frame, and its index there


@dataclass(frozen=True)
class Loop:
    folder: LoopFolder  # locked, and with its data
    request: Request
    learn: LearnConfig
    first: Dataset  # the user's
    head: str  # of the new labels
    labeller: Labeller | None
    selector: Selector

    def run(self) -> None:
        if trained := self.folder.trained_rounds():
            self._publish(trained)  # a kill may have come between the end of a training and this
        for current in map(self.folder.round, range(len(trained), self.learn.rounds + 1)):
            if current.number and not current.new_frames.exists() and not self._add_frames(current, trained):
                return self._ask_for_labels(current)
            self._train(current, trained)
            trained.append(current)
            self._publish(trained)
        log.info("The loop has finished %s; a higher learn.rounds carries it on.", counted(len(trained) - 1, "round"))
        log.info("Plot: %s\nModel: %s", self.folder.path / "rounds.png", self.folder.model)

    def _add_frames(self, current: Round, earlier: Sequence[Round]) -> bool:
        """False if the labels must come from the user, and none has."""
        model = Model(read_model(earlier[-1].run.model), self.request.values.get("trainer.device", "auto"))
        shifts = self._energy_shifts()
        if not current.selected.exists():
            self._select(current, earlier, model)
        selected = dict(enumerate(read_trajectory(current.selected)))
        if not current.to_label.exists():
            write_xyz(current.to_label, selected.values())
        labels = self._label(current, selected, model.cutoff)
        if not labels:
            return False
        if missing := [str(index) for index in selected if (current.number, index) not in labels]:
            log.warning("round %d goes on with no label for frame %s", current.number, first_few(missing, 10))
        labels |= self._late_labels(earlier, model.cutoff)
        frames = [shifted(atoms, shifts) for atoms in labels.values()]
        expected, true = self._judge(model, frames)
        self.folder.confirm()
        Yield(len(selected), len(missing), [list(key) for key in labels], expected, true).save(current.summary)
        write_trajectory(current.new_frames, frames)
        return True

    def _select(self, current: Round, earlier: Sequence[Round], model: Model) -> None:
        learn, number = self.learn, current.number
        log.info("Round %d of %d: exploring at %g K", number, learn.rounds, learn.temperature)
        attempt = len(self.folder.abandoned(current))
        random = np.random.default_rng([self.request.values.get("seed", 0), number, attempt])
        next_start = self._starts(earlier, random)
        exploration = Exploration(model, self._head_for(model), next_start, learn.temperature, random)
        with tqdm(exploration.samples(learn.frames, learn.steps), unit=" frames", leave=False, disable=None) as samples:
            chosen = self.selector(model, samples, learn.frames)
        if not chosen:
            raise TrainingError(f"{model.path} gives no finite result; train it with other settings, in a new run_dir")
        if exploration.restarts:
            log.info("A trajectory went wrong, and was begun anew, %s", counted(exploration.restarts, "time"))
        self.folder.confirm()
        current.path.mkdir(exist_ok=True)
        write_trajectory(current.selected, chosen)
        log.info("Selected %s: %s", counted(len(chosen), "frame"), current.to_label)

    def _starts(self, earlier: Sequence[Round], random: np.random.Generator) -> Callable[[], Atoms]:
        """It gives the training frames in a random order, again and again. No test frame is ever a start."""
        own, learned = self._own_frames(), list[Atoms]()
        for one in earlier[1:]:
            for index, atoms in enumerate(read_trajectory(one.new_frames)):
                atoms.info[ORIGIN] = f"{one.new_frames.name} frame {index}"
                learned.append(atoms)
        order = itertools.cycle(random.permutation(len(own) + len(learned)).tolist())
        return lambda: (
            bare_structure(own, n, self._needs_state) if (n := next(order)) < len(own) else learned[n - len(own)]
        )

    def _own_frames(self) -> Frames:
        frames = self.first.train.of_head(self.first.train.heads.index(self.head))
        if not (frames.weights > 0).any():
            raise UserError(f"every training frame of the head {self.head} has the weight 0; choose another data.head")
        return frames.select(frames.weights > 0)

    def _energy_shifts(self) -> dict[str, float]:
        if not (self.labeller and self.learn.align_energies):
            return {}
        return fit_shifts(self._own_frames(), self.labeller, self.folder.alignment, self._needs_state)

    def _label(self, current: Round, selected: Mapping[int, Atoms], cutoff: float) -> Labels:
        labels = self._returned(current, selected, cutoff)
        due = {index: atoms for index, atoms in selected.items() if (current.number, index) not in labels}
        if self.labeller:
            self.labeller.label_all(due, current.computed)
        for index, atoms in due.items():
            if computed := current.computed.labels(index):
                labels[current.number, index] = with_labels(atoms, computed)
        if self.labeller and not labels:
            # More likely the calculator's fault than the frames', so the round must not be used up.
            reason, kept_in = current.computed.failure(0), self.folder.abandon(current)
            raise TrainingError(
                f"every label of round {current.number} failed, the first with {reason}. The reasons are in "
                f"{kept_in}. Mend the calculator or lower learn.temperature; the command then selects other frames"
            )
        return dict(sorted(labels.items()))

    def _returned(self, of_round: Round, wanted: Mapping[int, Atoms], cutoff: float) -> Labels:
        """Those that the user has put in the round's folder."""
        wanted = {index: atoms for index, atoms in wanted.items() if not of_round.computed.file(index).exists()}
        if not wanted or not _has_results(of_round):
            return {}
        found = find_returned(of_round.path, wanted, self.first.config, cutoff)
        return {(of_round.number, index): atoms for index, atoms in found.items()}

    def _late_labels(self, earlier: Sequence[Round], cutoff: float) -> Labels:
        """Those that came back after their round had gone on without them."""
        taken, late = {tuple(key) for one in earlier for key in Yield.of(one).taken}, Labels()
        for one in earlier[1:]:
            selected = enumerate(read_trajectory(one.selected))
            late |= self._returned(one, {n: atoms for n, atoms in selected if (one.number, n) not in taken}, cutoff)
        if late:
            log.info("Also taking %s of earlier rounds", counted(len(late), "late label"))
        return late

    def _judge(self, model: Model, frames: Sequence[Atoms]) -> tuple[float, float]:
        """The force error that the model expected on the new frames, and the one that it has."""
        predictions = model.predict(frames, head=self._head_for(model))
        pairs = [(predicted, atoms.calc.results) for predicted, atoms in zip(predictions, frames, strict=True)]
        sizes = np.array([len(atoms) for atoms in frames])
        if self.learn.align_energies is None and self._own_frames().has("energy").any():
            check_zero(np.array([one["energy"] - label["energy"] for one, label in pairs]) / sizes, bool(self.labeller))
        errors = np.concatenate([np.linalg.norm(one["forces"] - label["forces"], axis=1) for one, label in pairs])
        expected = np.average([atoms.info.get(UNCERTAINTY, np.nan) for atoms in frames], weights=sizes)
        return float(expected), float(errors.mean())

    def _train(self, current: Round, earlier: Sequence[Round]) -> None:
        new_frames = sum(len(Yield.of(one).taken) for one in (*earlier, current))
        log.info(
            "Round %d of %d: training, with %s", current.number, self.learn.rounds, counted(new_frames, "new label")
        )
        self.folder.confirm()
        try:
            run_training(round_request(self.request, self.first, new_frames, self.folder, current), None, True)
        except UserError as error:
            if not current.run.checkpoints.exists():
                raise
            raise UserError(f"{error}\nOr remove {current.run.path}, and the loop trains this round anew") from error

    def _publish(self, trained: Sequence[Round]) -> None:
        self.folder.confirm()
        write_atomically(self.folder.model, trained[-1].run.model.read_bytes())
        history = History(trained)
        history.write(self.folder.path)
        log.info("%s", history.table())

    def _ask_for_labels(self, current: Round) -> None:
        if _has_results(current):
            raise UserError(
                f"no frame in {current.path} is one of those in {current.to_label.name} with an energy and forces. "
                "Compute each at the geometry that it has, with no relaxation"
            )
        current.labelled.mkdir(exist_ok=True)
        log.info(
            f"Round {current.number} of {self.learn.rounds} waits for labels.\n"
            f"  1. Compute the energy and forces of each frame in {current.to_label}, with no relaxation, and with "
            "the settings of your first frames.\n"
            f"  2. Put the results in {current.labelled}, in any format that mlip reads and in any order.\n"
            "  3. Repeat this command. It goes on with the results that are there."
        )

    @property
    def _needs_state(self) -> bool:
        return len(self.first.conditions.states) > 1

    def _head_for(self, model: Model) -> str | None:
        return self.head if len(model.heads) > 1 else None


def _has_results(of_round: Round) -> bool:
    """Whether the user has put anything in its folder, or has changed the file to label."""
    own, to_label = {of_round.to_label, of_round.labelled, of_round.computed.path, of_round.run.path}, of_round.to_label
    if any(path not in own for folder in (of_round.path, of_round.labelled) for path in folder.glob("[!.]*")):
        return True
    return to_label.exists() and read_note(to_label) != as_xyz(read_trajectory(of_round.selected))
