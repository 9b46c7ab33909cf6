"""Compute the reference energies and scales of the training frames, from the cache's summary of each."""

from dataclasses import dataclass

import numpy as np

from mlip.core.conditions import Conditions, LoneAtom
from mlip.data.frames import Frames
from mlip.data.references import fit_reference_energies, fit_state_energies, knot_weights


@dataclass(frozen=True)
class References:
    """These are the energies of one head that depend on composition and state alone."""

    elements: tuple[int, ...]  # those in its frames
    energies: np.ndarray  # [elements], eV
    pinned: tuple[int, ...]  # the elements whose reference energy is that of an isolated atom
    state_energies: np.ndarray  # [knots], eV

    def residuals(self, frames: Frames, conditions: Conditions) -> np.ndarray:
        """Return each frame's energy less these references, in eV. It means nothing for a frame with no energy."""
        fitted = frames.composition()[:, list(self.elements)] @ self.energies
        return _less_states(frames, conditions, self.state_energies) - fitted


@dataclass(frozen=True)
class Statistics:
    elements: tuple[int, ...]
    references: dict[int, References]  # by the index of each head that has training frames
    lone_atoms: list[LoneAtom]
    forces_rms: float | None  # eV/Å, per component
    energy_residual_rms: float | None  # eV per atom, after the fit
    mean_neighbors: float
    mean_atoms: float


def compute_statistics(train: Frames, lone: list[LoneAtom], conditions: Conditions) -> Statistics:
    lone = [atom for atom in lone if atom.element in train.elements]
    references, residuals = {}, [np.zeros(0)]
    for head in range(conditions.head_count):
        if len(frames := train.of_head(head)):
            references[head] = fit = _references(frames, [atom for atom in lone if atom.head == head], conditions)
            counts = frames.has("energy") & (frames.weights > 0)
            residuals.append((fit.residuals(frames, conditions) / frames.sizes)[counts])
    squares = np.concatenate(residuals) ** 2
    return Statistics(
        elements=train.elements,
        references=references,
        lone_atoms=lone,
        forces_rms=forces_rms(train.select(train.weights > 0)),
        energy_residual_rms=float(np.sqrt(squares.mean())) if len(squares) else None,
        mean_neighbors=float(2 * train.pairs.sum() / max(train.sizes.sum(), 1)),
        mean_atoms=float(train.sizes.sum() / max(len(train), 1)),
    )


def _references(frames: Frames, lone: list[LoneAtom], conditions: Conditions) -> References:
    # An atom that leaves a molecule is neutral, so an ion's energy is its element's reference only among ions alone.
    if len({atom.charge for atom in lone} | {state.charge for state in conditions.states}) > 1:
        lone = [atom for atom in lone if not atom.charge]
    isolated = {atom.element: atom.energy for atom in sorted(lone, key=lambda atom: -atom.energy)}
    pinned = tuple(element for element in frames.elements if element in isolated)
    of_states = fit_state_energies(frames, conditions, frames.column("energy"))
    # Beside a pinned element the residuals hold its binding energy. A new model fits that, robustly, as a second step.
    rest = _less_states(frames, conditions, of_states)
    energies = fit_reference_energies(frames, frames.elements, rest, pinned=isolated, robust=not pinned)
    return References(frames.elements, energies, pinned, of_states)


def _less_states(frames: Frames, conditions: Conditions, state_energies: np.ndarray) -> np.ndarray:
    energies = frames.column("energy")
    return energies - knot_weights(frames, conditions) @ state_energies if state_energies.any() else energies


def forces_rms(frames: Frames) -> float | None:
    atoms = frames.labelled("forces").sum()
    return float(np.sqrt(frames.column("force_squares").sum() / (3 * atoms))) if atoms else None
