"""Gather a round's returned or computed labels, judge them before training, and replace those that are corrected."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms

from mlip.audit.plausibility.mends import overrides_between
from mlip.audit.plausibility.sample import spread_over
from mlip.config.learning import LearnConfig
from mlip.config.schema import DataConfig
from mlip.core.errors import TrainingError, UserError
from mlip.core.findings import Finding, Level, accepting, refuse
from mlip.core.quantities import ENERGY, FORCES, STRESS
from mlip.core.text import counted, first_few
from mlip.integrations.model import Model
from mlip.models.file.model_file import read_model
from mlip.preparation.prepare import prepare
from mlip.workflows.active_learning.folder import LoopFolder, Round
from mlip.workflows.active_learning.given import Given
from mlip.workflows.active_learning.history import RoundSummary
from mlip.workflows.active_learning.labelling import checks, controls
from mlip.workflows.active_learning.labelling.labeller import Labeller
from mlip.workflows.active_learning.labelling.returned import Labels, Returned, find_returned, with_scopes
from mlip.workflows.teaching.structures import agree, labelled_structure, with_labels, write_trajectory

log = logging.getLogger(__name__)

OWN_FRAMES = 30  # on which the model shows how good a witness it is
HELD_OUT_EVERY = 7  # one new frame in so many is kept for validation and calibration


@dataclass(frozen=True)
class Gathering:
    folder: LoopFolder
    learn: LearnConfig
    given: Given
    labeller: Labeller | None
    device: str
    cutoff: float
    scoped: Mapping[str, Any]  # the units and signs that the user has set for the results of some rounds
    _model_by_round: dict[int, Model] = field(default_factory=dict, init=False)

    def own(self) -> Given:
        """Return the frames whose labels new ones must agree with: the user's, or else those of the first round."""
        if self.given.dataset:
            return self.given
        config = DataConfig(valid_fraction=0, head=self.given.config.head, cache_dir=self.given.config.cache_dir)
        return Given.labelled(prepare(config, self.cutoff, {"train": self.folder.round(1).labels()}))

    @cached_property
    def returned(self) -> Returned:
        """Return the results in the folders of all rounds. Each may answer a frame of any round."""
        rounds = self.folder.begun_rounds()
        if not (folders := [one.path for one in rounds if one.has_results() or one.has_job_output()]):
            return Returned()
        wanted = {(one.number, index): atoms for one in rounds for index, atoms in one.structures().items()}
        return find_returned(folders, wanted, self.given.config, self.cutoff, self.scoped)

    def findings(self, rounds: Sequence[Round]) -> Iterator[Finding]:
        """Yield what a model that is trained after these rounds must tell of their labels."""
        for one in rounds:
            yield from one.read_findings()
        if strays := self.returned.strays:
            text = f"Passed over {counted(len(strays), 'result')} of no selected frame, such as {strays[0]}"
            yield Finding(Level.NOTE, text, name="unmatched_results")

    def model_before(self, current: Round) -> Model | None:
        """Return the model that selects the round's frames. It is loaded once for all that the round asks of it."""
        if current.number not in self._model_by_round and current.number > self.folder.first:
            self._model_by_round.clear()
            path = self.folder.round(current.number - 1).run.model
            self._model_by_round[current.number] = Model(read_model(path), self.device)
        return self._model_by_round.get(current.number)

    def head_for(self, model: Model) -> str | None:
        return self.given.head if len(model.heads) > 1 else None

    def predictions(self, current: Round, frames: Sequence[Atoms]) -> list[dict[str, Any]]:
        """Return what the model before the round says of each frame: nothing, if it lacks an element or the state."""
        said: list[dict[str, Any]] = [{} for _ in frames]
        if model := self.model_before(current):
            for index, atoms in enumerate(frames):
                with contextlib.suppress(UserError):
                    said[index] = model.predict(atoms, head=self.head_for(model))
        return said

    def take_corrections(self) -> None:
        """Bring the loop's data up to date with results and calculators that have changed since it was written."""
        for one in self.folder.filled_rounds():
            if self.labeller and not self.labeller.answers_for(one.computed):
                if not one.is_trained:
                    self.folder.reopen(one)
                    return self.folder.set_aside(one.computed.path)
                text = f"The calculator no longer gives the labels of round {one.number}. {one.how_to_redo}"
                changed = self._refused([Finding(Level.FAIL, text, name="other_calculator")])
                self.folder.write_findings(one, [*one.read_findings(), *changed])
                self.labeller.sign(one.computed)
            held = dict(zip(RoundSummary.of(one).keys, one.labels(), strict=True))
            results = {key: atoms for key, atoms in self.returned.labels.items() if key in held}
            if corrected := sum(not agree(results[key], held[key]) for key in results):
                log.info("Taking %s of round %d", counted(corrected, "corrected label"), one.number)
                of_others = one.read_findings() if len(results) < len(held) else []
                self._add(one, held | results, [*of_others, *self._judged(one, results, {})])

    def gather(self, current: Round) -> bool:
        """Add the round's labels to the loop's data. Return False if they must come from the user, and none has."""
        taken = {key for one in self.folder.filled_rounds() for key in RoundSummary.of(one).keys}
        results = {key: atoms for key, atoms in self.returned.labels.items() if key not in taken}
        due = {index: atoms for index, atoms in current.structures().items() if (current.number, index) not in results}
        computed = self._computed(current, due)
        if not any(number == current.number for number, _ in results | computed):
            if not self.labeller:
                return False
            # More likely the calculator's fault than the frames', so the round must not be used up.
            reason, kept_in = current.computed.failure(0), self.folder.abandon(current)
            raise TrainingError(
                f"every label of round {current.number} failed, the first with {reason}. The reasons are in "
                f"{kept_in}. Mend the calculator or lower learn.temperature; the command then selects other frames"
            )
        if missing := [str(index) for index in due if (current.number, index) not in computed]:
            log.warning("round %d goes on with no label for frame %s", current.number, first_few(missing, 10))
        if late := sum(number < current.number for number, _ in results):
            log.info("Also taking %s of earlier rounds", counted(late, "late label"))
        try:
            findings = self._judged(current, results, computed)
        except UserError:
            current.computed.mark_refused(self.folder)
            raise
        self._add(current, results | computed, findings)
        return True

    def _computed(self, current: Round, due: Mapping[int, Atoms]) -> Labels:
        if self.labeller:
            kept = self._shifted(current, current.computed.labelled(due))
            is_doubted = bool(kept and self.given.dataset) and self._look_wrong(current, kept)
            if not self.labeller.answers_for(current.computed, is_doubted):
                self.folder.set_aside(current.computed.path)
                if not self.labeller.answers_for(self.folder.alignment, is_doubted=True):
                    self.folder.set_aside(self.folder.alignment.path)
            self.labeller.label_all(due, current.computed)
        return self._shifted(current, current.computed.labelled(due))

    def _shifted(self, current: Round, computed: Mapping[int, Atoms]) -> Labels:
        shifts = self._controls(current).shifts if computed and self.learn.align_energies else {}
        return {(current.number, index): controls.shifted(atoms, shifts) for index, atoms in computed.items()}

    def _controls(self, current: Round) -> controls.Controls:
        assert self.labeller
        if not self.learn.align_energies:
            return controls.checked(self.own(), self.labeller, current.controls)
        if not self.labeller.answers_for(self.folder.alignment):
            self.folder.set_aside(self.folder.alignment.path)
        return controls.aligned(self.given, self.labeller, self.folder.alignment)

    def _add(self, current: Round, labels: Labels, findings: Sequence[Finding]) -> None:
        """Make the labels the round's part of the loop's data, after the last model has been tested on them."""
        trained_on, held_out = _split(labels)
        frames = [*trained_on.values(), *held_out.values()]
        selected, answered = len(current.structures()), sum(number == current.number for number, _ in labels)
        summary = RoundSummary(selected, selected - answered, [list(key) for key in trained_on | held_out])
        summary = summary.tested(self._compared(current, frames))
        self.folder.discard_last_training(current)
        self.folder.write_findings(current, findings)
        self.folder.write(current.summary, json.dumps(asdict(summary)))
        if held_out:
            write_trajectory(self.folder, current.held_out, held_out.values())
        write_trajectory(self.folder, current.new_frames, trained_on.values())

    def _judged(self, current: Round, returned: Labels, computed: Labels) -> list[Finding]:
        """Refuse labels that are wrong, and return the doubts about others."""
        found = list(checks.repeats([*returned.values(), *computed.values()]))
        for labels in filter(None, (returned, computed)) if not found else ():
            judged = self._by_model(current, labels)
            if labels is computed and self.labeller and (self.learn.align_energies or self._has_doubts(judged)):
                judged |= self._by_controls(current)
            elif labels is computed and not self.given.dataset:
                continue
            doubts = [one for one in self._heeded(judged) if one.level >= Level.CAUTION]
            found += [replace(one, mend=self._mend(one, current, labels, labels is computed)) for one in doubts]
        if computed and self.labeller:
            hint = "Correct the calculator and repeat the command, and the new labels count"
        else:
            example = f"'data.energy_unit={{{current.path.name}:Hartree}}'"
            hint = f"Correct the results, or say how they are written, as in {example}, and repeat the command"
        texts = (f"In round {current.number}, {one.text}. {hint}. {current.how_to_redo}" for one in found)
        return self._refused([replace(one, text=text) for one, text in zip(found, texts, strict=True)])

    def _mend(self, finding: Finding, current: Round, labels: Labels, are_computed: bool) -> tuple[str, ...]:
        if are_computed:
            can_align = finding.name == "energy_zero" and self.given.dataset and not self.learn.align_energies
            return ("learn.align_energies=true",) if can_align else ()
        if not (label := {"forces_sign": FORCES, "stress_sign": STRESS}.get(finding.name)):
            return ()
        turned = {key: _negated(atoms, label.name) for key, atoms in labels.items()}
        if self._by_model(current, turned)[label].level == Level.FAIL:  # only some have the wrong sign
            return ()
        config, scope = with_scopes(self.given.config, self.scoped), current.path.name
        signs = getattr(with_scopes(config, {finding.name: {}}), finding.name)
        sign = signs.get(scope, signs.get("*", 1))
        return overrides_between(config, with_scopes(config, {finding.name: {scope: -sign}}))

    def _refused(self, findings: Sequence[Finding]) -> list[Finding]:
        refuse(findings := accepting(findings, self.given.config.accept), self.given.config.accept)
        return findings

    def _look_wrong(self, current: Round, labels: Labels) -> bool:
        findings = [*checks.repeats(list(labels.values())), *self._heeded(self._by_model(current, labels))]
        return any(one.level == Level.FAIL for one in findings)

    def _has_doubts(self, judged: checks.Judged) -> bool:
        """Return whether to pay for controls. A calculator that gave all labels so far needs a grave accusation."""
        least = Level.INCOMPLETE if self.given.dataset else Level.FAIL
        return any(one.level >= least for one in self._heeded(judged))

    def _heeded(self, judged: checks.Judged) -> list[Finding]:
        return [one for label, one in judged.items() if label is not ENERGY or self.learn.align_energies is not False]

    def _by_model(self, current: Round, labels: Labels) -> checks.Judged:
        if not self.model_before(current):  # the audit of the first training is their only judge
            return {}
        own = self.own()
        sample = spread_over(np.arange(len(own.frames)), OWN_FRAMES).tolist()
        known = [labelled_structure(own.frames, n, self.given.needs_state) for n in sample]
        return checks.by_model(self._compared(current, list(labels.values())), self._compared(current, known))

    def _by_controls(self, current: Round) -> checks.Judged:
        labelled = self._controls(current)
        compared = checks.Comparison(labelled.computed, [atoms.calc.results for atoms in labelled.own])
        if labelled.shifts:
            residual, count = 1000 * np.sqrt(np.mean(compared.energy_gaps**2)), len(labelled.own)
            log.info(
                "With shifted energies, the calculator is within %.1f meV/atom of %d of your frames", residual, count
            )
        return checks.by_controls(compared)

    def _compared(self, current: Round, frames: Sequence[Atoms]) -> checks.Comparison:
        return checks.Comparison(frames, self.predictions(current, frames))


def _split(labels: Labels) -> tuple[Labels, Labels]:
    """Return the labels to train on, and those to hold out. The latter have no element or state of their own."""

    def conditions(atoms: Atoms) -> set[Any]:
        return {*atoms.numbers, (atoms.info.get("charge"), atoms.info.get("spin"))}

    is_held = {key: (key[1] + key[0]) % HELD_OUT_EVERY == HELD_OUT_EVERY - 1 for key in sorted(labels)}
    known = {one for key in is_held if not is_held[key] for one in conditions(labels[key])}
    held_out = {key: labels[key] for key in is_held if is_held[key] and conditions(labels[key]) <= known}
    return {key: labels[key] for key in is_held if key not in held_out}, held_out


def _negated(atoms: Atoms, label: str) -> Atoms:
    return with_labels(atoms, {name: -one if name == label else one for name, one in atoms.calc.results.items()})
