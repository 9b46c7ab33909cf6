"""Find the frames whose charge or spin a model cannot answer for."""

import numpy as np
from ase.data import chemical_symbols

from mlip.config.schema import OFF
from mlip.core.conditions import State, distinct_states
from mlip.data.frames import Frames
from mlip.inference.states import is_learned, never_seen
from mlip.models.file.model_file import ModelFile


def unlearned_frames(model: ModelFile, frames: Frames) -> np.ndarray:
    """Return which frames are in a state that the model cannot answer for, [frames]. No lone atom is among them."""
    states, places = distinct_states(frames.column("charge"), frames.column("spin"))
    learned = np.array([[is_learned(model, state, odd, False) for odd in (0, 1)] for state in states], bool)
    if learned.all():
        return np.zeros(len(frames), bool)
    protons = frames.composition() @ np.arange(len(chemical_symbols))
    return ~learned[places, protons.astype(int) % 2] & ~frames.column("lone")


def check_states(model: ModelFile, frames: Frames) -> None:
    if len(unlearned := frames.select(unlearned_frames(model, frames))):
        state = State(*(unlearned.column(name)[0] for name in State._fields))
        hint = f"leave them out; if the keys mean something else, set data.charge_key={OFF} data.spin_key={OFF}"
        raise never_seen(model, unlearned.origin(0), state, hint)
