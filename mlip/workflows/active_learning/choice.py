"""Choose the frames that a round has labelled: rattled cells at first, and then the best that dynamics finds."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from ase import Atoms
from tqdm import tqdm

from mlip.config.learning import KINDS, LearnConfig
from mlip.core.text import counted
from mlip.integrations.model import Model
from mlip.models.file.model_file import read_model
from mlip.workflows.active_learning.exploring.cells import Cells
from mlip.workflows.active_learning.exploring.script import script_samples
from mlip.workflows.active_learning.exploring.walkers import Exploration, first_frame
from mlip.workflows.active_learning.folder import Round
from mlip.workflows.active_learning.gathering import Gathering
from mlip.workflows.teaching.structures import KIND, ORIGIN, read_trajectory

log = logging.getLogger(__name__)

Selector = Callable[[Model, Iterable[Atoms], int, bool], list[Atoms]]
MOST_STARTS = 200  # of the user's frames, in a round
CARRIED_ON = 4  # one walker in so many begins at a labelled frame, so that slow changes add up over the rounds
# Hot frames are the uncertain ones, but a crystal's elastic constants need cold cells that are squeezed and sheared.
COLD_ROUNDS, COLD_SHARE, STRESS_WEIGHT = (2, 3), 0.2, 20.0
COLD, SQUEEZE, COLD_STEPS = 30.0, (-1.0, 1.5), 100  # K, and GPa beyond the asked range


class FrameChooser:
    def __init__(self, gathering: Gathering, current: Round, seed: int, selector: Selector) -> None:
        self.gathering, self.current, self.selector = gathering, current, selector
        self.folder, self.learn, self.given = gathering.folder, gathering.learn, gathering.given
        self.random = np.random.default_rng([seed, current.number, len(self.folder.abandoned(current))])
        self.model_path = self.folder.round(current.number - 1).run.model

    def frames(self) -> list[Atoms]:
        learn, number, model = self.learn, self.current.number, self.gathering.model_before(self.current)
        some = self.random.permutation(len(self.given.frames))[:MOST_STARTS].tolist()
        starts = list(self.given.structures(some).values())
        said = self.gathering.predictions(self.current, starts)
        unknown = [atoms for atoms, results in zip(starts, said, strict=True) if not results]
        cells, chosen = Cells(unknown or starts, learn.explore or (), learn.atoms, self.random), list[Atoms]()
        if model and not unknown and (self.given.is_data_set or number > 1):
            log.info("Round %d of %d: exploring", number, learn.rounds)
            cold = self._cold(model, cells)
            found = self._scripted(cells) if learn.script else self._explored(model, self._starts(cells), learn)
            with tqdm(found, unit=" frames", leave=False, disable=None) as samples:
                chosen = self.selector(model, samples, learn.frames - len(cold), True) + cold
        else:
            log.info("Round %d of %d: making the first frames", number, learn.rounds)
        # Rattled cells need no model, so they also stand in where a poor one has found too few sound frames.
        missing = itertools.islice(cells.draw(relaxes=False), learn.frames - len(chosen))
        return chosen + [first_frame(atoms, learn, self.random) for atoms in missing]

    def _cold(self, model: Model, cells: Cells) -> list[Atoms]:
        count = int(COLD_SHARE * self.learn.frames) * (self.current.number in COLD_ROUNDS)
        if not (count and "bulk" in cells.kinds and cells.solids) or self.learn.script:
            return []
        pressures = tuple(np.add(self.learn.pressures, SQUEEZE))
        cold = replace(self.learn, frames=count, temperature=(COLD,), pressure=pressures, steps=COLD_STEPS)
        crystals = replace(cells, structures=cells.solids, kinds={"bulk", "alloys"} & set(cells.kinds))
        frames = list(self._explored(model, crystals.draw(relaxes=True), cold))[-count:]  # each is a walker's last
        for atoms in frames:
            atoms.info["config_stress_weight"] = STRESS_WEIGHT
        return frames

    def _explored(self, model: Model, starts: Iterator[Atoms], learn: LearnConfig) -> Iterator[Atoms]:
        head, typical_force = self.gathering.head_for(model), read_model(self.model_path).spec.energy_scale
        exploration = Exploration(model, head, starts, learn, self.random, typical_force)
        yield from exploration.samples()
        if exploration.restarts:
            log.info("%s left what the model knows, and began anew", counted(exploration.restarts, "run"))

    def _scripted(self, cells: Cells) -> Iterator[Atoms]:
        self.folder.remove(place := self.current.script_run)
        self.folder.make_folder(place)
        yield from script_samples(
            self.learn, self.model_path, place, int(self.random.integers(1, 10**8)), cells.structures
        )
        self.folder.remove(place / "samples.xyz")

    def _starts(self, cells: Cells) -> Iterator[Atoms]:
        """Yield new cells, and between them frames that earlier rounds were trained on."""
        learned, unwanted = list[Atoms](), {"script", *KINDS} - set(self.learn.explore or KINDS)
        for one in self.folder.filled_rounds():
            for index, atoms in enumerate(read_trajectory(one.new_frames)):
                atoms.info = {KIND: "bulk"} | atoms.info | {ORIGIN: f"{one.new_frames.name} frame {index}"}
                if atoms.info[KIND] not in unwanted:
                    learned.append(atoms)
        new = cells.draw(relaxes=True)
        for turn in itertools.count(1):
            yield learned[self.random.integers(len(learned))] if learned and turn % CARRIED_ON == 0 else next(new)
