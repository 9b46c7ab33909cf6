"""Check that lone atoms share the energy zero of the frames whose reference they become."""

from collections.abc import Iterator

import numpy as np
from ase.data import chemical_symbols

from mlip.audit.plausibility.sample import spread_over
from mlip.config.schema import DataConfig
from mlip.core.conditions import LoneAtom
from mlip.core.findings import Finding, Level
from mlip.core.text import symbols
from mlip.data.frames import Frames
from mlip.data.sampling.lone_atoms import KEY

MOST_FRAMES = 10_000
# These are in eV/atom. Tungsten binds most strongly, by 9 eV, and by some more against an atom computed without spin.
MOST_BOUND, MOST_UNBOUND = 13.0, 3.0
CRUSHED = 0.7  # a pair over its covalent radii, below which a frame may have any energy
RELAXATION = 1.0  # Å over which a frame's forces might lower its energy


def check_energy_zero(known: list[LoneAtom], lone: Frames, frames: Frames, config: DataConfig) -> Iterator[Finding]:
    """Compare the lone atoms and the frames of one head. Ions are left out: an ionisation energy can have any size."""
    if not (known := [atom for atom in known if not atom.charge]):
        return
    references = np.full(len(chemical_symbols), np.inf)
    np.minimum.at(references, [atom.element for atom in known], [atom.energy for atom in known])
    is_usable = frames.has("energy") & (frames.column("charge") == 0) & (frames.column("shortest_ratio") > CRUSHED)
    frames = frames.select(spread_over(np.flatnonzero(is_usable & (frames.weights > 0)), MOST_FRAMES))
    frames = frames.select(np.isfinite(frames.composition() @ references))
    composition = frames.composition()
    above = (frames.column("energy") - composition @ references) / frames.sizes
    relaxed = above - _strain_energies(frames)

    suspects: dict[int, float] = {}
    for element in frames.elements:
        having = composition[:, [element]].nonzero()[0]
        if np.median(above[having]) < -MOST_BOUND or relaxed[having].min() > MOST_UNBOUND:
            suspects[element] = float(np.median(above[having]))
    if suspects:
        gap = max(suspects.values(), key=abs)
        if any(chemical_symbols[element] in (config.lone_atom_energies or ()) for element in suspects):
            example, mend = f"those of {KEY}", f"{KEY}=null"
        else:
            example = lone.origin(int(np.isin(lone.composition().indices, list(suspects)).argmax()))
            mend = "data.use_lone_atoms=false"
        text = (
            f"The frames with {symbols(suspects)} lie {abs(gap):,.1f} eV/atom {'above' if gap > 0 else 'below'} their "
            f"lone atoms, such as {example}, which no bonding explains, so the lone atoms seem to have another energy "
            "zero; compute them with the same code and settings, or have the reference energies fitted without them"
        )
        yield Finding(Level.FAIL, text, name="lone_atom_zero", mend=(mend,))


def _strain_energies(frames: Frames) -> np.ndarray:
    """Return a generous guess at what each frame would gain by relaxing, in eV/atom."""
    pressures = -frames.column("stress")[:, :3].mean(axis=1)
    forces = np.sqrt(frames.column("force_squares") / frames.sizes)
    return RELAXATION * forces + np.abs(pressures) * frames.column("volume") / frames.sizes
