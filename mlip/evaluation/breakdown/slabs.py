"""Compare the surface energies of the data's own slabs, by their labels and by the model.

Slabs differ in thickness and area, so their energies per atom do not say which surface is the lowest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mlip.core.findings import Finding, Level
from mlip.core.text import Table, counted
from mlip.data.frames import Frames
from mlip.evaluation.grouping import energies_per_atom, group_numbers, lowest_in_groups, substances
from mlip.evaluation.properties.shapes import J_PER_M2, has_vacuum, surface_area
from mlip.evaluation.tables import short_formula

CLEAR_GAP = 0.03  # a share of the lowest surface energy: the order of closer surfaces is not judged
ERROR_LIMIT, SMALL_ERROR = 0.2, 0.1  # the allowed error as a share of a surface energy, and one in J/m² that always is
SLAB_EXPANSION = 1.15  # a slab's least volume per atom, over that of the densest frame of its composition
MOST_SEARCHED = 500  # the most frames that are searched for slabs, and again for their bulk
MOST_SLABS, MOST_ATOMS = 30, 1000


@dataclass(frozen=True)
class Slab:
    origin: str
    formula: str
    bulk: str  # the origin of the frame that gives the energy of the bulk
    data: float  # J/m²
    model: float


@dataclass(frozen=True)
class Cut:
    """A cut is a slab whose energy has yet to be predicted."""

    index: int
    bulk: int  # the index of the lowest frame without vacuum that has the same composition, head and state
    area: float  # Å², of both faces

    def energy(self, per_atom: np.ndarray, sizes: np.ndarray) -> float:
        """Return the surface energy in J/m², from the energies per atom and the sizes of all frames."""
        return float((per_atom[self.index] - per_atom[self.bulk]) * sizes[self.index] / self.area / J_PER_M2)


def surface_energies(frames: Frames, predict: Callable[[Frames], np.ndarray]) -> list[Slab]:
    """Return the data's slabs, the lowest first. `predict` gives the energies of a few of the `frames`, in eV."""
    cuts = find_cuts(frames)
    if not cuts:
        return []
    needed = np.unique([[cut.index, cut.bulk] for cut in cuts])
    reference, predicted = energies_per_atom(frames), np.full(len(frames), np.nan)
    predicted[needed] = predict(frames.select(needed)) / frames.sizes[needed]
    slabs = []
    for cut in cuts:
        formula = short_formula(frames.atoms(cut.index))
        data, model = cut.energy(reference, frames.sizes), cut.energy(predicted, frames.sizes)
        slabs.append(Slab(frames.origin(cut.index), formula, frames.origin(cut.bulk), data, model))
    return slabs


def find_cuts(frames: Frames) -> list[Cut]:
    """Find the slabs. Among those of one formula and cell only the lowest counts: the rest may be its dynamics."""
    usable = np.flatnonzero(frames.has("energy") & (frames.column("pbc").sum(1) > 1) & (frames.sizes <= MOST_ATOMS))
    if not len(usable):
        return []
    some = frames.select(usable)
    groups, energies, is_open = substances(some), energies_per_atom(some), ~some.column("pbc").all(1)
    volumes = np.where(is_open, np.inf, some.column("volume") / some.sizes)
    densest = volumes[lowest_in_groups(groups, volumes)][groups]
    sparse = np.flatnonzero(np.isfinite(densest) & (volumes > SLAB_EXPANSION * densest))
    if not len(sparse):
        return []
    lengths = np.linalg.norm(some.select(sparse).column("cell"), axis=2).round(1)
    sparse = sparse[lowest_in_groups(group_numbers(groups[sparse], some.sizes[sparse], *lengths.T), energies[sparse])]
    sparse = sparse[np.argsort(densest[sparse] / volumes[sparse], kind="stable")[:MOST_SEARCHED]]

    cuts, bulks = [], dict[int, int | None]()
    for index in sparse.tolist():
        if has_vacuum(atoms := some.atoms(index)).sum() == 1 and (area := surface_area(atoms)):
            if (group := groups[index]) not in bulks:
                members = np.flatnonzero((groups == group) & ~is_open)
                members = members[np.argsort(energies[members], kind="stable")[:MOST_SEARCHED]]
                bulks[group] = next((usable[n] for n in members if not has_vacuum(some.atoms(int(n))).any()), None)
            if (bulk := bulks[group]) is not None:
                cuts.append(Cut(usable[index], bulk, 2 * area))
    reference = energies_per_atom(frames)
    # A slab that lies below its bulk only shows that the data has no good frame of the bulk.
    cuts = [cut for cut in cuts if cut.energy(reference, frames.sizes) > 0]
    return sorted(cuts, key=lambda cut: cut.energy(reference, frames.sizes))[:MOST_SLABS]


def judge_slabs(slabs: Sequence[Slab]) -> list[Finding]:
    """Return one finding, on the worst material. Surfaces are ranked among those of one bulk."""
    findings = [_judge([slab for slab in slabs if slab.bulk == bulk]) for bulk in {slab.bulk: 0 for slab in slabs}]
    return [max(findings, key=lambda finding: finding.level)] if findings else []


def _judge(slabs: Sequence[Slab]) -> Finding:
    lowest, chosen = slabs[0], min(slabs, key=lambda slab: slab.model)
    if chosen.data > (1 + CLEAR_GAP) * lowest.data:
        return Finding(
            Level.CAUTION,
            f"The model has the wrong lowest surface: it puts {chosen.origin} at {chosen.model:.2f} J/m², below "
            f"{lowest.origin} at {lowest.model:.2f}. The data has them at {chosen.data:.2f} and {lowest.data:.2f}.",
        )
    for slab in slabs:
        if not abs(slab.model - slab.data) <= max(ERROR_LIMIT * slab.data, SMALL_ERROR):
            text = f"The surface energy of {slab.origin} is {slab.model:.2f} J/m², where the data has {slab.data:.2f}."
            return Finding(Level.CAUTION, text)
    largest = max(abs(slab.model - slab.data) for slab in slabs)
    order = ", and no clearly higher one comes out lowest" if slabs[1:] else ""
    text = f"On {counted(len(slabs), 'slab')} of the data, the surface energy is within {largest:.2f} J/m²{order}."
    return Finding(Level.PASS, text)


def slab_table(slabs: Sequence[Slab]) -> Table:
    columns = [("slab", ""), ("formula", ""), ("bulk", ""), ("data", "J/m²"), ("model", "J/m²")]
    rows = [[slab.origin, slab.formula, slab.bulk, f"{slab.data:.3f}", f"{slab.model:.3f}"] for slab in slabs]
    return Table("Surface energies of the data's slabs", columns, rows, 3)
