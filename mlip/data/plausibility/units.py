"""Warnings of a wrong unit or sign. The size of forces or stresses is no evidence: any size is right somewhere."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlip.data.cache.frames import Frames
from mlip.data.plausibility.sample import spread_over
from mlip.data.plausibility.stiffness import NOBLE_GASES, Stiffness, bond_stiffness, bulk_modulus
from mlip.data.plausibility.work import force_work_ratio, stress_work_ratio
from mlip.data.readers.units import PRESSURE_UNITS

STRESS_UNITS = {name: PRESSURE_UNITS[name] for name in ("GPa", "kbar", "bar")}  # those of data.stress_unit

# Work over the change of energy. A long step is off by a third at most, and the Bohr by a factor of 1.89.
SOUND_FORCE_WORK = (0.62, 1.7)
# Stiffnesses, in eV·Å. Those of DFT sets lie between 30 and 110, and alkali metals and tungsten widen that.
TYPICAL_STIFFNESS, SOFTEST, STIFFEST = 60.0, 4.5, 600.0
MOST_UNSTABLE = -25.0  # of a crystal that is pulled apart, while its bonds are not yet loose
COMPRESSED, LOOSE = 0.88, 1.1  # bonds over their covalent radii: shorter ones may be stiffer, and longer ones softer
# A bulk modulus times the volume of an atom, in eV: 1.5 for sodium, 30 for tungsten, and more under pressure.
TYPICAL_MODULUS, MODULUS_RANGE = 10.0, 50.0

BOHR_BONDS = (1.45, 2.3)  # a frame's shortest bond over its covalent radii, if Bohr are read as Å
LONG_BONDED = {1, 4, 12, 30, 48, 80}  # among themselves, these elements are truly so far apart
MOST_FRAMES = 10_000

GRADIENTS = "so the forces look like gradients; forces are minus the gradient, so change their sign in the file"


@dataclass(frozen=True)
class _StressEvidence:
    seen: str
    factor: float  # of the stress that was read to the true one
    doubt: float  # the factor may be off by this factor


def check_units(frames: Frames) -> list[str]:
    """Of frames that were presumably written alike."""
    stiffness = bond_stiffness(frames)
    of_lengths, of_forces = list(_check_lengths(frames)), list(_check_forces(frames, stiffness))
    # The stress is judged by the lengths and the forces, so it waits until those are mended.
    return [*of_lengths, *of_forces] or list(_check_stress(frames, stiffness))


def _check_lengths(frames: Frames) -> Iterator[str]:
    frames = frames.select(spread_over(np.flatnonzero(frames.sizes > 2), MOST_FRAMES))
    frames = frames.select(frames.composition()[:, NOBLE_GASES].sum(axis=1) == 0)
    if set(frames.elements) <= LONG_BONDED:
        return
    ratios, pushes = frames.column("shortest_ratio"), frames.column("push")
    is_long = (BOHR_BONDS[0] < ratios) & (ratios < BOHR_BONDS[1])
    # Bonds that are truly so long pull. Where symmetry hides that from the forces, only a stress can deny it.
    is_tense = np.where(frames.has("stress"), frames.column("stress")[:, :3].sum(axis=1) > 0, frames.has("forces"))
    pulls = np.where(np.abs(pushes) > 1e-6, pushes < 0, is_tense)
    if is_long.mean() >= 0.9 and (~pulls[is_long]).mean() >= 0.1:
        yield (
            f"even the closest atoms of a frame are about {np.median(ratios):.2g} times a bond length apart, and not "
            "because they were pulled apart, which looks like Bohr; if so, set data.length_unit=Bohr"
        )


def _check_forces(frames: Frames, stiffness: Stiffness) -> Iterator[str]:
    ratio, found = force_work_ratio(frames), stiffness.by_forces
    if ratio is not None:
        seen = f"between neighbouring frames the forces do {_rounded(ratio, 3)} times the work that the energies show"
        if ratio < 0:
            yield f"{seen}, {GRADIENTS}"
        if not SOUND_FORCE_WORK[0] < abs(ratio) < SOUND_FORCE_WORK[1]:
            yield f"{seen}, so forces and energies seem to be in different units; convert one of them in the file"
            return
    elif found is not None and _is_reversed(found, stiffness):
        yield f"the closer two atoms are, the more they attract each other, {GRADIENTS}"
    if found is not None:
        yield from _check_force_unit(abs(found), stiffness)


def _is_reversed(found: float, stiffness: Stiffness) -> bool:
    if stiffness.may_be_stretched:
        return found < MOST_UNSTABLE and stiffness.length_ratio < LOOSE
    return found < 0


def _check_force_unit(found: float, stiffness: Stiffness) -> Iterator[str]:
    factor = found / TYPICAL_STIFFNESS
    if found < SOFTEST and stiffness.length_ratio < LOOSE and not stiffness.may_be_stretched:
        yield (
            f"the bonds are about {_rounded(1 / factor)} times softer than is usual at their length, which looks like "
            "Hartree; if so, set data.energy_unit=Hartree. Forces in Hartree/Bohr beside lengths in Å must be "
            "converted in the file"
        )
    elif found > STIFFEST * max(1, COMPRESSED / stiffness.length_ratio) ** 6:
        yield (
            f"the bonds are about {_rounded(factor)} times stiffer than is usual at their length, which looks like "
            "another unit such as kcal/mol (23 times) or kJ/mol (96 times); if so, set data.energy_unit"
        )


def _check_stress(frames: Frames, stiffness: Stiffness) -> Iterator[str]:
    has = frames.has("stress")
    if has.sum() > 1 and not frames.column("stress").any():
        yield "every stress is exactly zero, which looks like a placeholder; remove the key or it is trained on"
    elif has.any() and (evidence := _stress_evidence(frames, stiffness)):
        volume = float(np.median(frames.column("volume")[has]))
        if abs(np.log(abs(evidence.factor))) > np.log(evidence.doubt):
            yield f"{evidence.seen}, {_stress_mend(evidence, volume)}"
        elif evidence.factor < 0:
            yield f"{evidence.seen}, which looks like a pressure; ASE's sign is positive in tension, so change it"


def _stress_evidence(frames: Frames, stiffness: Stiffness) -> _StressEvidence | None:
    """The best that there is, whether it speaks for the stress or against it."""
    if (ratio := stress_work_ratio(frames)) is not None:
        seen = f"between neighbouring frames the stress does {_rounded(ratio, 3)} times the work that the energies show"
        return _StressEvidence(seen, ratio, doubt=4.0)
    if (found := stiffness.by_stress) is not None and (found > 0 or _is_reversed(found, stiffness)):
        factor = found / abs(stiffness.by_forces or TYPICAL_STIFFNESS)
        seen = f"the stress is about {_rounded(factor)} times what the stretch of the bonds accounts for"
        # Bonds resist some shears hardly at all, so a stress that is too small says less than one that is too large.
        return _StressEvidence(seen, factor, doubt=20.0 if abs(factor) > 1 else 100.0)
    # Soft matter has any small modulus, and a small slope of the other sign is found between relaxed phases.
    if (modulus := bulk_modulus(frames)) is not None and abs(modulus) > 1:
        trend = "falls" if modulus < 0 else "rises"
        factor = modulus / TYPICAL_MODULUS
        seen = f"the stress {trend} as the volume grows, at about {_rounded(abs(factor))} times a typical solid's rate"
        return _StressEvidence(seen, factor, MODULUS_RANGE)
    return None


def _stress_mend(evidence: _StressEvidence, volume: float) -> str:
    """For a stress whose size is wrong. Every reading that comes near is named, the nearest first."""
    if abs(evidence.factor) < 1:
        return "which looks like another unit such as Hartree/Bohr³; convert it to eV/Å³, positive in tension"
    readings = {"for a virial, name its key with data.virial_key": -volume}
    for unit, size in STRESS_UNITS.items():
        readings[f"for {unit}, set data.stress_unit={unit}"] = 1 / size
        readings[f"for a pressure in {unit}, change its sign and set data.stress_unit={unit}"] = -1 / size
    gaps = {mend: abs(np.log(evidence.factor / size)) for mend, size in readings.items() if evidence.factor * size > 0}
    near = sorted((mend for mend in gaps if gaps[mend] < np.log(evidence.doubt) / 2), key=gaps.__getitem__)
    return f"which looks like GPa, kbar or a virial; {'; '.join(near) or 'convert it to eV/Å³, positive in tension'}"


def _rounded(factor: float, digits: int = 2) -> str:
    return f"{float(f'{factor:.{digits}g}'):,.10g}"
