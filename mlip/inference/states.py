"""The charge and the spin that a structure asks of a model, and whether the model has learned them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from mlip.config.schema import OFF
from mlip.core.conditions import State, distinct_states
from mlip.core.errors import UserError
from mlip.core.quantities import CHARGE, SPIN, Quantity
from mlip.data.cache.frames import Frames
from mlip.models.file.model_file import ModelFile
from mlip.readers.keys import candidates
from mlip.readers.labels import read_state


def stated(model: ModelFile, atoms: Atoms) -> tuple[float | None, float | None]:
    """Return the charge and the multiplicity in `atoms.info`. A key that the model's run named comes first."""
    charge, spin = (_stated(model, atoms.info, quantity) for quantity in (CHARGE, SPIN))
    # To such a run `spin` was 2S, and to the rest of mlip it is 2S+1. Only one of them fits the electrons.
    is_ambiguous = model.recorded("data").get("unpaired_key") == "spin" and "spin" in atoms.info
    if spin and is_ambiguous and (not len(atoms) or (atoms.numbers.sum() - (charge or 0) + spin) % 2 == 0):
        spin -= 1
    # No multiplicity is 0, and PySCF's singlet is. But an earlier release trained on such a spin as it stood.
    return charge, 1.0 if spin == 0 and all(state.spin for state in model.spec.conditions.states) else spin


def _stated(model: ModelFile, info: Mapping[str, Any], quantity: Quantity) -> float | None:
    named = {form.name: key for form in quantity.forms if (key := model.recorded("data").get(f"{form.name}_key"))}
    is_needed = len({getattr(state, quantity.name) for state in model.spec.conditions.states}) > 1
    if OFF in named.values() and not is_needed:
        return None
    keys = tuple(key for key in info if isinstance(key, str))
    detected = {key: info[key] for form in quantity.forms for key in candidates(form.name, None, keys)}
    found = {form: info[key] for form, key in named.items() if key in info} or detected
    try:
        return read_state(found)[quantity is SPIN] if found else None
    except UserError:
        if is_needed or all(isinstance(value, int | float | np.number) for value in found.values()):
            raise
        return None  # the key means something else, as in `spin=up`


def is_learned(model: ModelFile, state: State, protons: int, is_lone: bool) -> bool:
    """Return whether the model can answer for a structure in this state. One that records no states may."""
    known, keys = model.spec.conditions, model.recorded("keys")
    if not known.states or known.covers(state):
        return True
    # Data that gave no spins had its radicals and its lone atoms in their usual ones.
    had_no_spins = not any(keys.get(form.name) for form in SPIN.forms) and {one.spin for one in known.states} == {1}
    is_usual = is_lone or (state.spin == 2 and (protons - state.charge) % 2 == 1)
    return had_no_spins and is_usual and known.covers(State(state.charge))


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
        mend = f"leave them out; if the keys mean something else, set data.charge_key={OFF} data.spin_key={OFF}"
        raise never_seen(model, unlearned.origin(0), state, mend)


def never_seen(model: ModelFile, place: str, state: State, other_mend: str) -> UserError:
    return UserError(
        f"{place} has {state}, and {model.path or 'the model'} has only seen the states "
        f"{model.spec.conditions.listed_states}. Train or fine-tune it on such frames, or {other_mend}"
    )
