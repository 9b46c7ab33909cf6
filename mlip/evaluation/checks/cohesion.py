"""Check that matter holds together: what it costs to part its atoms or to pull one away, and that heat does not."""

import math
from dataclasses import replace

import numpy as np
from ase import Atoms, units
from ase.data import covalent_radii

from mlip.core.bonding import COHESIVE_ENERGIES
from mlip.core.findings import Finding, Level
from mlip.evaluation.checks.dynamics import BONDED, ParticleMonitor, bond_matrix, check_heating, largest_fragment
from mlip.evaluation.checks.property_checks import Result, listed
from mlip.evaluation.plots import COLORS, Chart
from mlip.evaluation.properties.crystal import Crystal
from mlip.evaluation.properties.probe import Probe, relaxed
from mlip.evaluation.properties.samples import Sample, Value
from mlip.evaluation.properties.shapes import has_vacuum, unwrapped
from mlip.evaluation.tables import short_formula
from mlip.evaluation.verdict import grade

SLACK = 0.3  # eV/atom that is always allowed, since DFT hardly binds noble gases or mercury
COHESION_LIMITS, PULL_LIMITS = (0.25, 0.45), (0.5, 0.7)  # misses beyond that, over the reference: caution, failure
FORMATION = 4.5  # eV/atom: no compound binds more than this beyond its elements
PULLS = np.linspace(0, 7, 57)  # Å
HOLE, BARRIER = 0.2, 1.0  # eV below a curve's start, and above its end
FAR, STEEP = 1.5, 2.0  # Å and eV/Å: a cliff lies so far out, is so steep, and twice as steep as anything nearer
PARTICLE_ATOMS, PARTICLE_STEPS = 169, 1250
HOT, TOO_HOT = 0.025, 0.035  # kT over the cohesive energy: a particle's usual heat, and one at which real ones boil
VOLATILE = 1.0  # eV/atom: DFT may give an element with less cohesion only a fraction of it


def check_cohesion(start: Sample, has_lone_atoms: bool, probe: Probe) -> Result:
    """Compare the energy that parts a frame's atoms with the labels' or, with no lone atoms, with experiment."""
    atoms, is_molecule, is_compound = start.atoms, has_vacuum(start.atoms).all(), len(set(start.atoms.numbers)) > 1
    parted = probe.get_potential_energy(Atoms(atoms.numbers, 200 * atoms.positions))  # one frame keeps its spin
    model = (parted - probe.get_potential_energy(atoms)) / len(atoms)
    if has_lone_atoms:
        low = high = reference = model if start.energy is None else (parted - start.energy) / len(atoms)
        source = "the data's lone atoms give"
    else:
        # A small fragment lacks many of a solid's bonds, and a compound gains its formation energy.
        reference = COHESIVE_ENERGIES[atoms.numbers].mean()
        low, high = reference * (1 - is_molecule / math.sqrt(len(atoms))), reference + FORMATION * is_compound
        source = "its elements, a rough guide, have" if is_molecule or is_compound else "experiment gives"
    level = grade((max(low - model, model - high) - SLACK) / max(low, SLACK), COHESION_LIMITS)
    text = f"{short_formula(atoms)} of {start.origin} is bound by {model:.2f} eV/atom; {source} {reference:.2f}."
    text += " Broken bonds will be wrong; train with data.lone_atom_energies." if level > Level.PASS else ""
    return Finding(level, text, [Value("cohesion", "eV/atom", model), Value("reference", "eV/atom", reference)]), []


def particle(crystal: Crystal) -> Atoms | None:
    """Return a ball that is cut from the crystal, or None if no bonds join it, as in a solid of molecules."""
    block = crystal.supercell(1.5 * np.cbrt(PARTICLE_ATOMS * crystal.primitive.get_volume() / len(crystal.primitive)))
    vectors = block.get_distances(0, range(len(block)), mic=True, vector=True)
    ball = Atoms(block.numbers, vectors)[np.square(vectors).sum(1).round(3).argsort(kind="stable")[:PARTICLE_ATOMS]]
    fragment = ball[largest_fragment(ball, BONDED)]
    return fragment if len(fragment) > 0.8 * PARTICLE_ATOMS else None


def check_cluster(atoms: Atoms, cohesion: float, seconds: float, kelvin: float | None = None) -> Result:
    """Heat a particle, which needs a calculator. It should be bound by `cohesion` eV/atom, which sets the heat."""
    kelvin = kelvin or max(10, round(HOT * cohesion / units.kB, -1))
    finding, charts = check_heating(atoms, PARTICLE_STEPS, seconds, kelvin, ParticleMonitor)
    # A compound's particle is cut without regard to its formula, and may rightly shed what is left over.
    must_hold = len(set(atoms.numbers)) == 1 and cohesion > max(VOLATILE, units.kB * kelvin / TOO_HOT)
    return replace(finding, level=Level.FAIL) if must_hold and finding.level == Level.CAUTION else finding, charts


def check_separation(body: Atoms, is_molecule: bool, cohesion: float, probe: Probe) -> Result:
    """Pull the outermost atom of each kind from a relaxed molecule or particle, whose other atoms stay in place."""
    body = relaxed(Atoms(body.numbers, (unwrapped(body) if body.pbc.any() else body).positions), probe, 0.05)
    bonds, numbers, curves, faults = bond_matrix(body, BONDED), body.numbers, {}, []
    # In a molecule, the atoms within two bonds tell the kinds of an element apart.
    kinds = np.column_stack([numbers, bonds @ numbers, bonds @ (bonds @ numbers)] if is_molecule else [numbers])
    inwards = np.argsort(-np.linalg.norm(body.positions - body.positions.mean(0), axis=1))
    pulled = inwards[np.unique(kinds[inwards], axis=0, return_index=True)[1]]
    for index in pulled[:: math.ceil(len(pulled) / len(COLORS))]:
        name, energies = f"{body.symbols[index]}({index})", _pull_curve(body, index, probe)
        curves[name] = np.column_stack([PULLS, energies])
        faults.append(judge_pull(name, energies, min(cohesion, COHESIVE_ENERGIES[numbers[index]])))
    values, (level, fault) = [Value(name, "eV", curve[-1, 1]) for name, curve in curves.items()], max(faults)
    text = f"Pulling an atom from {short_formula(body)} costs: {listed(values)}.{fault}"
    return Finding(level, text, values), [Chart("An atom is pulled away", "distance (Å)", "energy (eV)", curves)]


def _pull_curve(body: Atoms, index: int, probe: Probe) -> np.ndarray:
    """Return the energy in eV above the start at each of `PULLS`, along the straight way that keeps most clear."""
    ways = np.random.default_rng(0).standard_normal((500, 1, 3))
    ways = PULLS[:, None] * ways / np.linalg.norm(ways, axis=2, keepdims=True)  # [ways, pulls, 3]
    distances = np.linalg.norm(ways[:, ::4, None] + body.positions[index] - body.positions, axis=3)
    crowding = np.exp(-4 * distances / (covalent_radii[body.numbers] + covalent_radii[body.numbers[index]]))
    moves = ways[crowding.sum((1, 2)).argmin(), :, None] * (np.arange(len(body)) == index)[:, None]
    energies = np.array([probe.get_potential_energy(Atoms(body.numbers, body.positions + move)) for move in moves])
    return energies - energies[0]


def judge_pull(name: str, energies: np.ndarray, expected: float) -> tuple[Level, str]:
    """Return the level of a curve at `PULLS`, and a sentence on its worst fault. It should cost about `expected` eV."""
    slopes, is_far = np.abs(np.diff(energies) / np.diff(PULLS)), PULLS[:-1] >= FAR
    if energies.min() < -HOLE:
        return Level.FAIL, f" {name} falls to {-energies.min():.2f} eV below its start."
    if (level := grade(1 - (energies[-1] + SLACK) / max(expected, SLACK), PULL_LIMITS)) > Level.PASS:
        return level, f" {name} comes off too easily for an atom that is bound by about {expected:.1f} eV."
    if slopes[is_far].max() > max(STEEP, 2 * slopes[~is_far].max()):
        return Level.CAUTION, f" {name} meets a cliff of {slopes[is_far].max():.1f} eV/Å far from its place."
    if energies.max() > energies[-1] + BARRIER:
        return Level.CAUTION, f" {name} passes a barrier of {energies.max() - energies[-1]:.1f} eV above its end."
    return Level.PASS, ""
