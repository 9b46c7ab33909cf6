"""Find the charge and the spin that a structure asks of a model, and check that the model has learned them."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from ase import Atoms

from mlip.config.schema import OFF
from mlip.core.conditions import Conditions, State
from mlip.core.errors import UserError
from mlip.core.keys import candidates, read_state
from mlip.core.quantities import CHARGE, SPIN, Quantity
from mlip.inference.engine import Capabilities
from mlip.models.file.model_file import ModelFile

log = logging.getLogger(__name__)


class StateReader:
    """Settles which state is meant, and refuses one that any of an engine's models cannot answer for."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._conditions, self._files, self._has_warned = capabilities.conditions, capabilities.files, False

    def of_structure(self, atoms: Atoms, place: str) -> State:
        """Return the state that its `info` asks for. `place` names the structure in a message."""
        try:
            given = [stated(file, atoms) for file in self._files] or [read_state(atoms.info)]
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        charge, spin = (next((one for one in values if one is not None), None) for values in zip(*given, strict=True))
        conditions = self._conditions
        for lone in sorted(conditions.lone_atoms, key=lambda lone: lone.energy) if len(atoms) == 1 else ():
            if lone.element == atoms.numbers[0] and lone.charge == (charge or 0) and spin in (None, lone.spin):
                return State(lone.charge, lone.spin)
        if (state := conditions.completed(charge, spin)) is None:
            fault = 'needs info["charge"] and info["spin"], the multiplicity 2S+1'
            raise UserError(f"{place} {fault}; the model has seen the states {conditions.listed_states}")
        hint = "give no charge and spin if they mean something else"
        return self._checked(state, int(atoms.numbers.sum()), len(atoms) == 1, place, hint)

    def of_setting(self, charge: float | None, spin: float | None, setting: str, dashes: str = "") -> State:
        """Return the state that the user asks for with `SETTING charge Q spin M`, either of which may be left out."""
        if (state := self._conditions.completed(charge, _multiplicity(spin, self._conditions))) is None:
            hint = f"choose one with `{setting} {dashes}charge Q {dashes}spin M`"
            raise UserError(f"the model has seen the states {self._conditions.listed_states}; {hint}")
        return self._checked(state, 0, False, setting, "name one of those")

    def _checked(self, state: State, protons: int, is_lone: bool, place: str, hint: str) -> State:
        for file in self._files:
            if not is_learned(file, state, protons, is_lone):
                raise never_seen(file, place, state, hint)
        if self._files and not (self._conditions.states or state == State() or self._has_warned):
            log.warning("%s has %s, and the model's file is too old to say whether its data had that", place, state)
            self._has_warned = True
        return state


def _multiplicity(spin: float | None, seen: Conditions) -> float | None:
    """Read a spin of 0, as PySCF writes a singlet, as 1, unless the model was trained on a spin of 0 as it stood."""
    return 1.0 if spin == 0 and all(state.spin for state in seen.states) else spin


def stated(model: ModelFile, atoms: Atoms) -> tuple[float | None, float | None]:
    """Return the charge and the multiplicity in `atoms.info`. A key that the model's run named comes first."""
    if not atoms.info:  # spares each step of most simulations the search
        return None, None
    charge, spin = (_stated(model, atoms.info, quantity) for quantity in (CHARGE, SPIN))
    # To such a run `spin` was 2S, and to the rest of mlip it is 2S+1. Only one of them fits the electrons.
    is_ambiguous = model.recorded("data").get("unpaired_key") == "spin" and "spin" in atoms.info
    if spin and is_ambiguous and (not len(atoms) or (atoms.numbers.sum() - (charge or 0) + spin) % 2 == 0):
        spin -= 1
    return charge, _multiplicity(spin, model.spec.conditions)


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


def never_seen(model: ModelFile, place: str, state: State, other_hint: str) -> UserError:
    return UserError(
        f"{place} has {state}, and {model.path or 'the model'} has only seen the states "
        f"{model.spec.conditions.listed_states}. Train or fine-tune it on such frames, or {other_hint}"
    )
