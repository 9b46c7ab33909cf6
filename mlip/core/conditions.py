"""Describe what an energy depends on beside the atoms: the head (a level of theory), the charge and the spin."""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mlip.core.errors import UserError
from mlip.core.text import first_few

DEFAULT_HEAD = "default"  # the head of frames that name none
MAX_HEADS = 100
MAX_VALUES = 32  # distinct charges, or spins, that a set of frames may give a model; more are rounded to a grid
DIGITS = 3  # decimals to which a charge or a spin is rounded
HEAD_AXIS, CHARGE_AXIS, SPIN_AXIS = range(3)


class State(NamedTuple):
    charge: float = 0.0  # e
    spin: float = 1.0  # the multiplicity, 2S+1

    def __str__(self) -> str:
        return f"charge={self.charge:g} spin={self.spin:g}"


class LoneAtom(NamedTuple):
    head: int
    element: int
    charge: float
    spin: float
    energy: float  # eV


class Knot(NamedTuple):
    """A knot is a head, a charge or a spin that has a row of its own in a model's tables."""

    axis: int
    value: float  # a head's index, a charge or a multiplicity


@dataclass(frozen=True)
class Conditions:
    """These are the heads and states that a model has seen. All are empty if its file does not record them."""

    heads: tuple[str, ...] = ()
    states: tuple[State, ...] = ()
    lone_atoms: tuple[LoneAtom, ...] = ()  # kept only where the data has more than one state

    def joined(self, heads: Iterable[str] = (), states: Iterable[State] = ()) -> "Conditions":
        """Return a copy with these heads and states added at the end, so that every head keeps its index."""
        heads, states = dict.fromkeys([*self.heads, *heads]), dict.fromkeys([*self.states, *states])
        return replace(self, heads=tuple(heads), states=tuple(states))

    @property
    def head_count(self) -> int:
        return max(len(self.heads), 1)

    @functools.cached_property
    def knots(self) -> tuple[Knot, ...]:
        """Return a knot for each head, charge and spin. An axis with only one value has none."""
        axes = range(len(self.heads)), {one.charge for one in self.states}, {one.spin for one in self.states}
        varied = {axis: sorted(values) for axis, values in enumerate(axes) if len(values) > 1}
        return tuple(Knot(axis, float(value)) for axis, values in varied.items() for value in values)

    @functools.cached_property
    def hats(self) -> tuple[tuple[float, float, float], ...]:
        """Return each knot's value, and how steeply its weight falls toward the knot below and the knot above."""

        def slope(knot: Knot, other: Knot | None) -> float:
            return 1 / abs(knot.value - other.value) if other and other.axis == knot.axis else 0.0

        around = zip((None, *self.knots), self.knots, (*self.knots[1:], None), strict=False)
        return tuple((knot.value, slope(knot, below), slope(knot, above)) for below, knot, above in around)

    def weights(self, points: np.ndarray) -> np.ndarray:
        """Return the knots' weights, `[points, knots]`, from each point's head, charge and spin, `[points, 3]`."""
        return interpolation(points[:, [knot.axis for knot in self.knots]], np.reshape(self.hats, (-1, 3)))

    def head_index(self, name: str | None, setting: str = "head=NAME") -> int:
        """Return the index of the named head. `setting` is how an error tells the user to choose one."""
        heads = self.heads or (DEFAULT_HEAD,)
        if name is None and len(heads) > 1:
            raise UserError(f"the model has the heads {first_few(heads, 20)}; choose one with {setting}")
        if name is not None and str(name) not in heads:
            raise UserError(f"the model has no head named {str(name)[:100]!r}; it has {first_few(heads, 20)}")
        return 0 if name is None else heads.index(str(name))

    def as_info(self, head: int, state: State) -> dict[str, Any]:
        """Return the `info` that tells whoever labels a frame its head, and its charge and spin if they are unusual."""
        info = {"head": self.heads[head]} if len(self.heads) > 1 else {}
        return info | (state._asdict() if state != State() or len(self.states) > 1 else {})

    def as_comment(self, head: int, state: State) -> str:
        """Return the same as words for the comment line of an extended XYZ file."""
        return " ".join(
            f"{key}={json.dumps(one, ensure_ascii=False)}" for key, one in self.as_info(head, state).items()
        )

    def completed(self, charge: float | None, spin: float | None) -> State | None:
        """Return the state that is meant where the charge or the spin is not given, or None if that is ambiguous."""
        states = self.states or (State(),)
        if charge is None:
            charge = states[0].charge if len(states) == 1 else 0.0
            if not any(state.charge == charge for state in states):
                return None
        if spin is None:
            spins = {state.spin for state in states if state.charge == charge} or {state.spin for state in states}
            return State(charge, *spins) if len(spins) == 1 else None
        return State(charge, spin)

    def covers(self, state: State) -> bool:
        """Return whether the state's charge and its spin were each seen, though perhaps not together."""
        return all(_is_among(value, seen) for value, *seen in zip(state, *self.states, strict=True))

    @property
    def listed_states(self) -> str:
        return first_few([f"({state})" for state in sorted(self.states or [State()])], 12)


def _is_among(value: float, seen: Sequence[float]) -> bool:
    """Return whether `value` was seen or, if those seen are fractions (at constant potential), is in their range."""
    if all(one % 1 == 0 for one in seen):
        return value in seen
    step = (max(seen) - min(seen)) / (MAX_VALUES - 1)  # `on_grid` treats values this close as alike
    return min(seen) - step <= value <= max(seen) + step


def interpolation(values: Any, hats: Any) -> Any:
    """Return the weights, `[points, knots]`, of a linear interpolation that is flat beyond the ends.

    `values`, `[points, knots]`, has each point's value on each knot's axis, and `hats` is `[knots, 3]`. Both are
    arrays, or both are tensors.
    """
    offsets = values - hats[:, 0]
    return (1 + offsets.clip(max=0) * hats[:, 1] - offsets.clip(min=0) * hats[:, 2]).clip(min=0)


def distinct_states(charges: np.ndarray, spins: np.ndarray) -> tuple[list[State], np.ndarray]:
    """Return the distinct states in rising order, and each frame's index among them."""
    if len(charges) and not (np.ptp(charges) or np.ptp(spins)):  # spares a large set the sort
        return [State(float(charges[0]), float(spins[0]))], np.zeros(len(charges), np.int64)
    pairs, places = np.unique(charges + 1j * spins, return_inverse=True)
    return [State(pair.real, pair.imag) for pair in pairs.tolist()], places


def on_grid(values: np.ndarray) -> np.ndarray:
    """Round charges or spins to a grid if they are too many for a knot each, as in constant-potential DFT."""
    if len(np.unique(values)) <= MAX_VALUES:
        return values
    step = np.ptp(values) / (MAX_VALUES - 1)
    return (values.min() + step * np.rint((values - values.min()) / step)).round(DIGITS) + 0.0


def with_lone_atoms(conditions: Conditions, atoms: Sequence[LoneAtom]) -> Conditions:
    """Return the conditions with `atoms` added. Each replaces a known atom of the same head, element and state."""
    joined = {atom[:-1]: atom for atom in (*conditions.lone_atoms, *atoms)}
    states = {*conditions.states, *(State(atom.charge, atom.spin) for atom in joined.values())}
    return replace(conditions, lone_atoms=tuple(sorted(joined.values())) if len(states) > 1 else ())
