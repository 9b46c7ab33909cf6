"""The checks far from the data pass EMT, give what plain ASE gives, and catch the faults that they look for."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.mixing import LinearCombinationCalculator
from ase.calculators.morse import MorsePotential
from ase.constraints import FixCartesian
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS

from mlip import MLIPCalculator
from mlip.core.findings import Level
from mlip.evaluation.checks import cohesion, paths
from mlip.evaluation.checks.cohesion import PULLS, check_cluster, check_cohesion, check_separation, judge_pull, particle
from mlip.evaluation.checks.paths import Paths
from mlip.evaluation.checks.property_checks import settle
from mlip.evaluation.checks.suite import SHARES, Suite, check_outside
from mlip.evaluation.properties.crystal import Crystal, at_rest
from mlip.evaluation.properties.probe import Probe
from mlip.evaluation.properties.samples import Sample
from tests.integrations.tiny import tiny_model, with_uncertainty


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(paths, "WIDTH", 7.0)
    monkeypatch.setattr(paths, "IMAGES", 5)
    monkeypatch.setattr(paths, "SHIFTS", 3)
    monkeypatch.setattr(cohesion, "PARTICLE_ATOMS", 13)
    monkeypatch.setattr(cohesion, "PARTICLE_STEPS", 250)


@pytest.fixture(scope="module")
def copper():
    return at_rest(Crystal.of(bulk("Cu")), EMT())


class Doubtful(EMT):
    """This is EMT, with a force uncertainty in eV/Å of each atom's energy in eV."""

    implemented_properties = (*EMT.implemented_properties, "forces_uncertainty")

    def calculate(self, *arguments):
        super().calculate(*arguments)
        self.results["forces_uncertainty"] = np.abs(self.results["energies"])


def probe(factor=1.0):
    return Probe(Doubtful() if factor == 1 else LinearCombinationCalculator([EMT()], [factor]), 1000, {})


def numbers(finding):
    return {value.name: value.model for value in finding.values}


def lowest_energy(atoms, with_cell=False):
    atoms.calc = EMT()
    BFGS(FrechetCellFilter(atoms) if with_cell else atoms, logfile=None).run(fmax=0.003)
    return atoms.get_potential_energy()


@pytest.mark.parametrize(
    ("factor", "level"),
    [(1.0, Level.PASS), (0.8, Level.PASS), (0.6, Level.CAUTION), (0.25, Level.FAIL), (2, Level.FAIL)],
)
def test_an_elements_cohesion_is_judged_by_experiment(copper, factor, level):
    finding, _ = check_cohesion(Sample("here", copper.primitive), False, probe(factor))
    expected = factor * (EMT().get_potential_energy(Atoms("Cu")) - EMT().get_potential_energy(copper.primitive))
    assert numbers(finding) == pytest.approx({"cohesion": expected, "reference": 3.49}, abs=0.011)
    assert finding.level == level


def test_the_datas_lone_atoms_win_over_experiment(copper):
    label = 0.25 * EMT().get_potential_energy(copper.primitive)
    finding, _ = check_cohesion(Sample("here", copper.primitive, label), True, probe(0.25))
    assert (finding.level, "lone atoms give 0.88" in finding.text) == (Level.PASS, True)
    assert check_cohesion(Sample("here", copper.primitive, label - 3), True, probe(0.25))[0].level == Level.FAIL


@pytest.mark.parametrize(
    ("atoms", "real"),  # eV/atom
    [
        (molecule("CH3CH2OH"), 3.9),
        (molecule("CO"), 5.6),
        (Atoms("Cu2", [(0, 0, 0), (0, 0, 2.2)]), 1.0),
        (bulk("MgO", "rocksalt", a=4.2), 5.1),
        (bulk("Au"), 3.0),  # by PBE, as is argon's
        (bulk("Ar"), 0.02),
    ],
)
def test_real_molecules_compounds_and_noble_gases_have_a_sound_cohesion(atoms, real):
    def binding_by(energy):
        pairs = MorsePotential(r0=3.5, rho0=0.5, rcut1=1.2, rcut2=1.3)
        return Probe(
            LinearCombinationCalculator([pairs], [-len(atoms) * energy / pairs.get_potential_energy(atoms)]), 10, {}
        )

    finding, _ = check_cohesion(Sample("here", atoms), False, binding_by(real))
    assert (finding.level, numbers(finding)["cohesion"]) == (Level.PASS, pytest.approx(real))
    assert check_cohesion(Sample("here", atoms), False, binding_by(-0.5))[0].level == Level.FAIL


def test_the_faults_of_a_separation_curve():
    def bump(at, height):
        return height * np.exp(-(((PULLS - at) / 0.5) ** 2))

    sound = 4.5 * (1 - np.exp(-2 * PULLS)) ** 2
    assert judge_pull("H", sound, 2.24) == (Level.PASS, "")
    assert judge_pull("Mo", 6.5 * (1 - np.exp(-((PULLS / 2) ** 3))), 6.8) == (Level.PASS, "")  # steepest at 1.7 Å
    for curve, level, words in [
        (sound / 20, Level.FAIL, "too easily"),
        (sound / 9, Level.CAUTION, "too easily"),
        (sound - bump(3, 5), Level.FAIL, "below its start"),
        (sound / 2 + 2 * (PULLS > 4), Level.CAUTION, "cliff of 16.0 eV/Å"),
        (sound + bump(3, 1.5), Level.CAUTION, "barrier of 1.5 eV"),
    ]:
        found, text = judge_pull("H", curve, 2.24)
        assert (found, words in text) == (level, True)


def test_an_atom_is_pulled_from_a_particle(copper):
    ball = particle(copper)
    finding, (chart,) = check_separation(ball, False, 3.49, probe())
    whole = lowest_energy(ball)
    expected = EMT().get_potential_energy(ball[:-1]) + EMT().get_potential_energy(Atoms("Cu")) - whole
    assert (finding.level, list(numbers(finding).values())) == (Level.PASS, pytest.approx([expected], abs=0.02))
    (curve,) = chart.series.values()
    assert (np.diff(curve[:, 1]) > -1e-3).all()  # the way leads outwards
    assert check_separation(ball, False, 3.49, probe(0.2))[0].level == Level.FAIL


def test_each_kind_of_atom_is_pulled_from_a_molecule(monkeypatch):
    monkeypatch.setattr(cohesion, "relaxed", lambda atoms, *_: atoms)  # EMT would change the molecule's bonds
    monkeypatch.setattr(cohesion, "PULLS", PULLS[::8])
    atoms = molecule("CH3CH2OH", cell=[9, 9, 9], pbc=True)
    atoms.wrap()
    finding, _ = check_separation(atoms, True, 3.4, probe())
    assert [name[0] for name in numbers(finding)] == list("HHHCCO")


def test_only_bonded_solids_give_a_particle(copper):
    assert particle(copper).get_distances(0, range(1, 13)) == pytest.approx(copper.bond)
    assert set(particle(Crystal.of(bulk("NaCl", "rocksalt", a=5.6))).symbols) == {"Na", "Cl"}
    assert particle(Crystal.of(bulk("Ar"))) is None
    assert particle(Crystal.of(Atoms("N2", [(0, 0, 0), (0, 0, 1.1)], cell=[3.5, 3.5, 4.5], pbc=True))) is None


@pytest.mark.parametrize(
    ("bond", "gold", "kelvin", "level", "words"),
    [
        (0.6, 0, None, Level.PASS, "No atom left a particle in 1 ps at 1010 K"),
        (0.01, 0, 1400, Level.FAIL, "A particle at 1400 K lost"),
        (0.01, 0, 3000, Level.CAUTION, "at 3000 K lost"),  # so would a real one
        (0.01, 1, 1400, Level.CAUTION, "lost"),
    ],
)
def test_a_hot_particle_must_keep_its_atoms(copper, bond, gold, kelvin, level, words):
    ball = particle(copper)
    ball.calc, ball.numbers[:gold] = MorsePotential(epsilon=bond, r0=copper.bond), 79
    finding, _ = check_cluster(ball, 3.49, 100, kelvin)
    assert (finding.level, words in finding.text) == (level, True)


def test_the_barrier_is_that_of_the_atom_halfway_and_a_guess_at_it_is_flagged(copper):
    start = copper.conventional.repeat(2)
    saddle = start[1:]
    saddle.positions[0] = start.positions[:2].mean(0)  # symmetry holds it there
    expected = lowest_energy(saddle) - lowest_energy(start[1:])
    finding, (chart,) = Paths(copper, 0.2).check_migration(probe())
    worst = np.abs(saddle.get_potential_energies()).max()
    assert numbers(finding) == pytest.approx({"barrier": expected, "uncertainty": worst}, abs=0.02)
    assert (finding.level, "Do not trust this result" in finding.text) == (Level.CAUTION, True)
    assert chart.series["uncertainty"][:, 1].argmax() == 2 and chart.image().startswith("data:image/png")


def test_the_interstitial_is_that_of_ase(copper):
    whole = copper.conventional.repeat(2)
    crowded = whole + Atoms("Cu", [whole.positions[0] + [0, 0, 1.1]])
    crowded.positions[0, 2] -= 1.1
    finding, _ = Paths(copper, 10.0).check_interstitial(probe())
    assert numbers(finding)["⟨100⟩"] == pytest.approx(lowest_energy(crowded) - 33 / 32 * lowest_energy(whole), abs=0.01)
    assert (finding.level, "Do not trust" in finding.text) == (Level.PASS, False)


def test_the_stacking_fault_is_that_of_a_slab_whose_half_slips(copper):
    energies, a = [], copper.conventional.cell[0, 0]
    for share in (0, 0.5, 1):
        slab = fcc111("Cu", (1, 1, 12), a=a, vacuum=6)
        step = (slab.positions[1] - slab.positions[0]) * [1, 1, 0]
        slab.positions[6:] += share * min(
            (step + i * slab.cell[0] + j * slab.cell[1] for i in (-1, 0, 1) for j in (-1, 0, 1)), key=np.linalg.norm
        )
        slab.set_constraint(FixCartesian(range(12), (True, True, False)))
        energies.append(lowest_energy(slab) / slab.cell.area(2) / (units.J / units.m**2))
    finding, (chart,) = Paths(copper, None).check_stacking_fault(Probe(EMT(), 1000, {}))
    expected = {"unstable": energies[1] - energies[0], "intrinsic": energies[2] - energies[0]}
    assert numbers(finding) == pytest.approx(expected, abs=0.003)
    assert list(chart.series) == ["energy"] and chart.image().startswith("data:image/png")


@pytest.mark.parametrize(("phase", "a"), [("bcc", 2.86), ("hcp", 2.54), ("diamond", 5.3)])
def test_slip_ends_where_neighbours_are_as_far_apart_as_before(phase, a, monkeypatch):
    monkeypatch.setattr(paths, "LAYERS", 3)
    monkeypatch.setattr(paths, "relaxed", lambda atoms, calculator, _: Atoms(atoms, calculator=calculator))
    crystal = Crystal.of(bulk("Cu", phase, a))
    neighbours = MorsePotential(r0=crystal.bond, rcut1=1.05, rcut2=1.1)
    _, (chart,) = Paths(crystal, None).check_stacking_fault(Probe(neighbours, 1000, {}))
    start, middle, end = chart.series["energy"][:, 1]
    assert (start, end) == pytest.approx((0, 0), abs=1e-6) and middle > 0.1


def test_phases_are_those_of_ase_and_only_a_guess_at_the_lowest_is_a_caution(copper):
    finding, _ = Paths(copper, 0.2).check_phases(probe())
    for name, a in ("bcc", 2.86), ("sc", 2.42):
        expected = lowest_energy(bulk("Cu", name, a), with_cell=True) - lowest_energy(copper.primitive.copy())
        assert numbers(finding)[name] == pytest.approx(expected, abs=1e-3)
    assert (finding.level, "Do not trust diamond, sc:" in finding.text) == (Level.PASS, True)


@pytest.mark.parametrize(("natural", "level"), [("fcc", Level.CAUTION), ("sc", Level.FAIL)])
def test_a_lower_phase_fails_only_if_the_datas_crystal_is_natures(natural, level, monkeypatch):
    monkeypatch.setattr(paths, "reference_states", {29: {"symmetry": natural}})
    finding, _ = Paths(Crystal.of(bulk("Cu", "sc", 2.42)), None).check_phases(probe())
    assert (finding.level, "to the data's crystal" in finding.text) == (level, True)


def test_each_check_runs_only_where_it_applies(copper, tmp_path):
    known = MLIPCalculator(with_uncertainty(tiny_model(tmp_path / "model"))).engine.capabilities

    def checks_of(atoms, is_crystal=True):
        start = Sample("here", atoms)
        solid = settle(Crystal.of(atoms), "here", [start], probe())[1] if is_crystal else None
        (suite := Suite(EMT(), 0)).run("cohesion", check_cohesion, start, False)
        check_outside(suite, known, solid, start, 500)
        assert list(suite.results) == [name for name in SHARES if name in suite.results]
        return " ".join(suite.results)

    assert checks_of(copper.primitive) == "cohesion separation phases stacking_fault interstitial migration cluster"
    assert checks_of(bulk("CuAu", "cesiumchloride", 3.05)) == "cohesion separation cluster"
    assert checks_of(molecule("H2O"), False) == "cohesion separation"
    assert checks_of(copper.primitive, False) == "cohesion"  # as for a liquid
