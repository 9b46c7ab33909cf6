"""With EMT in place of a model, the properties are those that ASE and phonopy give."""

from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc100, fcc110, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.mixing import LinearCombinationCalculator
from ase.filters import FrechetCellFilter
from ase.io import write
from ase.optimize import BFGS
from ase.phonons import Phonons as AsePhonons
from ase.vibrations import Vibrations

from mlip.config.schema import DataConfig
from mlip.core.findings import Level
from mlip.evaluation.checks import property_checks
from mlip.evaluation.checks.suite import Suite, check_crystal, check_molecule
from mlip.evaluation.properties.crystal import Crystal, at_rest, idealized
from mlip.evaluation.properties.defects import surface_energy, surface_values, vacancy_energy, vacancy_value
from mlip.evaluation.properties.elastic import elastic_tensor, elastic_values
from mlip.evaluation.properties.matching import match_bulk
from mlip.evaluation.properties.phonons import Phonons
from mlip.evaluation.properties.probe import Probe
from mlip.evaluation.properties.samples import Sample
from mlip.evaluation.properties.vibrations import minimum, vibration_values
from mlip.preparation.evaluation_sets import load_sets

STIFFER = 1.21  # the labels are EMT's times this, so their frequencies are 1.1 times as high


def sample(atoms, factor=STIFFER, origin="frame"):
    calculator = EMT()
    stress = factor * calculator.get_stress(atoms) if atoms.pbc.all() else None
    energy, forces = factor * calculator.get_potential_energy(atoms), factor * calculator.get_forces(atoms)
    return Sample(origin, atoms, energy, forces, stress)


def disturbed(atoms, seed, rattle=0.0, strain=0.0):
    """Return a strained and rattled copy, turned and shifted so that nothing can rest on the crystal's own axes."""
    atoms, random = atoms.copy(), np.random.default_rng(seed)
    atoms.set_cell(atoms.cell @ (np.eye(3) + random.uniform(-strain, strain, (3, 3))), scale_atoms=atoms.pbc.all())
    atoms.positions += random.normal(0, rattle, (len(atoms), 3)) + random.random(3)
    atoms.rotate(random.uniform(0, 360), random.normal(size=3), rotate_cell=True)
    return atoms


def relaxed_by_ase(atoms, with_cell=False):
    atoms.calc = EMT()
    BFGS(FrechetCellFilter(atoms) if with_cell else atoms, logfile=None).run(fmax=1e-5 if with_cell else 0.002)
    return atoms


def as_frames(samples, folder):
    for one in samples:
        one.atoms.info |= {"REF_energy": one.energy} | ({} if one.stress is None else {"REF_stress": one.stress})
        one.atoms.arrays["REF_forces"] = one.forces
    write(folder / "frames.xyz", [one.atoms for one in samples])
    return load_sets(DataConfig(str(folder / "frames.xyz")), 4.0).sets["frames"]


def results_of(check, frames, calculator=None):
    suite = Suite(calculator or EMT(), 10_000)
    check(suite, frames)
    return suite.results


@pytest.fixture(scope="module")
def copper():
    frame = disturbed(bulk("Cu", a=3.65).repeat((2, 3, 2)), 0, rattle=0.08, strain=0.02)
    return at_rest(idealized(sample(frame), EMT()), EMT())


@pytest.fixture(scope="module")
def by_ase():
    """Return copper's lattice constant, and its energy per atom."""
    atoms = relaxed_by_ase(bulk("Cu", cubic=True), with_cell=True)
    return atoms.cell[0, 0], atoms.get_potential_energy() / 4


@pytest.mark.parametrize(
    ("ideal", "name", "atoms"),
    [
        (bulk("Si", cubic=True).repeat(2), "Si (Fd-3m)", 2),
        (bulk("Mo", cubic=True).repeat((3, 3, 2)), "Mo (Im-3m)", 1),
        (bulk("Ti").repeat((3, 3, 2)), "Ti (P6_3/mmc)", 2),
        (bulk("NaCl", "rocksalt", a=5.6).repeat(3), "ClNa (Fm-3m)", 2),
    ],
)
def test_the_crystal_is_found_in_a_hot_and_strained_frame(ideal, name, atoms):
    frame = disturbed(ideal, 1, rattle=0.1, strain=0.02)
    crystal = idealized(Sample("", frame, None, np.ones((len(frame), 3)), np.full(6, 3 * units.GPa)), None)
    assert (crystal.name, len(crystal.primitive)) == (name, atoms)
    assert crystal.conventional.cell[0, 1:] == pytest.approx(0, abs=1e-9)


def test_a_distortion_at_rest_is_kept_and_disorder_is_no_crystal():
    def of(atoms, force):
        return idealized(Sample("", atoms, None, np.full((len(atoms), 3), force), np.zeros(6)), None)

    squeezed = bulk("Cu", cubic=True)
    squeezed.set_cell(squeezed.cell * [1, 1, 0.97], scale_atoms=True)
    assert of(squeezed, 0.0).space_group == "I4/mmm"
    mixed = bulk("Cu", cubic=True).repeat(2)
    assert of(disturbed(mixed, 0, rattle=0.9), 2.0) is None
    mixed.numbers[np.random.default_rng(0).permutation(32)[:16]] = 79
    assert of(disturbed(mixed, 0, rattle=0.05), 0.5) is None


def curvature(atoms, direction, step=0.004):
    """Return the stiffness along a strain in GPa, from ASE's energies alone, with the atoms relaxed."""
    energies = []
    for strain in (-step, 0, step):
        strained = atoms.copy()
        strained.set_cell(atoms.cell @ (np.eye(3) + strain * np.array(direction)), scale_atoms=True)
        strained.calc = EMT()
        BFGS(strained, logfile=None).run(fmax=1e-5)
        energies.append(strained.get_potential_energy())
    return np.diff(energies, 2).item() / step**2 / atoms.get_volume() / units.GPa


def test_cubic_elastic_constants(copper, by_ase):
    atoms, tensor = bulk("Cu", a=by_ase[0]), elastic_tensor(copper, EMT())
    assert copper.conventional.cell.array == pytest.approx(by_ase[0] * np.eye(3), abs=1e-3)
    c11 = curvature(atoms, np.diag([1, 0, 0]))
    c12 = curvature(atoms, np.diag([1, 1, 0])) / 2 - c11
    c44 = curvature(atoms, [[0, 0, 0], [0, 0, 0.5], [0, 0.5, 0]])
    values = elastic_values(copper, tensor, [], EMT())
    assert {one.name: one.model for one in values} == pytest.approx({"C11": c11, "C12": c12, "C44": c44}, rel=0.005)
    assert [one.data for one in values] == [None] * 3


def test_hexagonal_elastic_constants_let_the_atoms_relax():
    atoms = relaxed_by_ase(bulk("Cu", "hcp", a=2.54), with_cell=True)
    crystal = at_rest(Crystal.of(atoms), EMT())
    values = {one.name: one.model for one in elastic_values(crystal, elastic_tensor(crystal, EMT()), [], EMT())}
    assert list(values) == ["C11", "C12", "C13", "C33", "C44"]
    expected = [curvature(atoms, np.diag(direction)) for direction in ([1, 0, 0], [0, 0, 1])]
    assert [values["C11"], values["C33"]] == pytest.approx(expected, rel=0.01)


def test_the_datas_elastic_constants_come_from_its_stresses(copper):
    tensor, cell = elastic_tensor(copper, EMT()), copper.primitive.repeat((1, 2, 2))
    matches = [match_bulk(copper, sample(disturbed(cell, seed, strain=0.002 + seed / 5000))) for seed in range(12)]
    for value in elastic_values(copper, tensor, matches, EMT()):
        assert value.data == pytest.approx(STIFFER * value.model, rel=0.03)
        assert value.data == pytest.approx(STIFFER * value.model_as_data)

    stretched = [copper.conventional.copy() for _ in range(2)]
    for atoms, scale in zip(stretched, (0.99, 1.01), strict=True):
        atoms.set_cell(atoms.cell * [scale, 1, 1], scale_atoms=True)
    values = elastic_values(copper, tensor, [match_bulk(copper, sample(atoms)) for atoms in stretched], EMT())
    assert [value.data is not None for value in values] == [True, True, False]  # no frame is sheared


def test_neither_hot_frames_nor_faulty_shear_nor_the_models_cell_move_the_datas_constants(copper):
    def constants(crystal, samples):
        matches = [match_bulk(crystal, one) for one in samples]
        return [value.data for value in elastic_values(crystal, np.eye(6), matches, EMT())]

    def strained(index, strain, rattle=0.0):
        atoms = copper.conventional.repeat(2)
        atoms.rattle(rattle, seed=index)
        atoms.set_cell(atoms.cell @ (np.eye(3) + strain), scale_atoms=True)
        return sample(atoms, factor=1)

    directions = [np.diag([1, 0, 0]), np.array([[0, 0, 0], [0, 0, 1], [0, 1, 0]])]
    cold = [strained(0, size * direction) for size in (-0.02, -0.01, 0, 0.01, 0.02) for direction in directions]
    hot = [strained(seed, 0.006 * np.eye(3), rattle=0.06) for seed in range(20)]
    expected = constants(copper, cold)
    assert expected == pytest.approx(elastic_tensor(copper, EMT())[[0, 0, 3], [0, 1, 3]], rel=0.02)

    swapped = [replace(one, stress=one.stress[[0, 1, 2, 4, 3, 5]]) for one in cold]
    assert constants(copper, swapped + hot)[:2] == pytest.approx(expected[:2], rel=1e-3)
    larger = Crystal.of(bulk("Cu", a=1.008 * copper.conventional.cell[0, 0]))
    assert constants(larger, cold) == pytest.approx(expected, rel=0.01)
    warm = [strained(0, size * direction, rattle=0.035) for size in (-0.02, 0, 0.02) for direction in directions]
    assert constants(copper, warm + hot)[:2] == pytest.approx(expected[:2], rel=0.05)


@pytest.fixture(scope="module")
def phonons(copper):
    return Phonons(copper, EMT(), width=7)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_phonons_are_those_of_ase(copper, phonons, tmp_path):
    reference = AsePhonons(copper.primitive, EMT(), supercell=(4, 4, 4), name=str(tmp_path / "phonons"))
    reference.run()
    reference.read(acoustic=True)
    path = phonons.dispersion()
    points = [index for index, name in path.labels.items() if name in "XWL"]
    expected = reference.band_structure(path.wave_vectors[points], verbose=False) * units._e / units._hplanck / 1e12
    assert len(points) >= 3
    np.testing.assert_allclose(path.frequencies[points], expected, atol=0.02)


def test_phonons_are_those_of_phonopy(phonons, by_ase):
    from phonopy import Phonopy
    from phonopy.structure.atoms import PhonopyAtoms

    cube = bulk("Cu", a=by_ase[0], cubic=True)
    unit = PhonopyAtoms(list(cube.symbols), cell=cube.cell.array, scaled_positions=cube.get_scaled_positions())
    reference = Phonopy(unit, 2 * np.eye(3, dtype=int), primitive_matrix="F")
    reference.generate_displacements()
    moved = reference.supercells_with_displacements
    reference.forces = [EMT().get_forces(Atoms(one.symbols, one.positions, cell=one.cell, pbc=True)) for one in moved]
    reference.produce_force_constants()
    path = phonons.dispersion()
    wave_vectors = path.wave_vectors @ phonons.crystal.primitive.cell.reciprocal() @ reference.primitive.cell.T
    np.testing.assert_allclose(path.frequencies, reference.run_qpoints(wave_vectors).frequencies, atol=0.02)


def test_the_datas_phonons_come_from_its_rattled_frames(copper, phonons):
    cell = copper.conventional.repeat(2)
    matches = [match_bulk(copper, sample(disturbed(cell, seed, rattle=0.01))) for seed in range(5)]
    wave_vectors = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.3, 0, 0]]) / cell.cell[0, 0] * 2 @ copper.primitive.cell.T
    found, frames = phonons.of_data(wave_vectors, matches)
    assert frames == 5
    np.testing.assert_allclose(found[:2], 1.1 * phonons.frequencies(wave_vectors[:2]), rtol=0.01)
    assert np.isnan(found[2]).all()  # this wave does not fit the frames' cell


def test_the_vacancy_is_that_of_ase(copper, by_ase):
    damaged = relaxed_by_ase(bulk("Cu", a=by_ase[0], cubic=True).repeat(2)[1:])
    expected = damaged.get_potential_energy() - 31 * by_ase[1]
    assert vacancy_energy(copper, EMT(), width=7) == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize(("miller", "build"), [((1, 0, 0), fcc100), ((1, 1, 0), fcc110), ((1, 1, 1), fcc111)])
def test_surfaces_are_those_of_ase(copper, by_ase, miller, build):
    slab = relaxed_by_ase(build("Cu", (1, 1, 10), a=by_ase[0], vacuum=8))
    area = 2 * np.linalg.norm(np.cross(*slab.cell[:2]))
    expected = (slab.get_potential_energy() - 10 * by_ase[1]) / area * 16.0218
    assert surface_energy(copper, miller, EMT()) == pytest.approx(expected, abs=0.003)


def test_the_datas_defects_come_from_its_frames(copper, by_ase):
    whole = copper.conventional.repeat(2)
    slab = relaxed_by_ase(fcc111("Cu", (2, 1, 7), a=by_ase[0], vacuum=6, periodic=True)).copy()
    slab.translate([0, 0, 10])
    slab.wrap()  # the vacuum is in the middle of the cell
    frames = {"bulk": whole, "vacancy": relaxed_by_ase(whole[1:]).copy(), "slab": slab}
    samples = [sample(disturbed(atoms, 0), origin=name) for name, atoms in frames.items()]
    matches = [match_bulk(copper, one) for one in samples[:2]]
    *others, close_packed = surface_values(copper, matches, samples, EMT())
    assert [value.data for value in others] == [None, None]
    for value, origin in ((close_packed, "slab"), (vacancy_value(copper, matches, EMT()), "vacancy")):
        assert value.source == f"{origin} against bulk"
        assert value.data == pytest.approx(STIFFER * value.model_as_data)
        assert value.model_as_data == pytest.approx(value.model, rel=0.03)


@pytest.mark.parametrize("atoms", [molecule("N2"), Atoms("Cu2Au", [(0, 0, 0), (2.3, 0, 0), (1.1, 2.1, 0)])])
def test_vibrations_are_those_of_ase_and_the_datas_come_from_its_forces(atoms, tmp_path):
    atoms = minimum(atoms, EMT())
    reference = Vibrations(atoms, name=str(tmp_path / "modes"), delta=0.005)
    reference.run()
    samples = [sample(disturbed(atoms, seed, rattle=0.003)) for seed in range(20)]
    values = vibration_values(atoms, samples, EMT())
    expected = reference.get_frequencies().real[-1 if len(atoms) == 2 else -3 :]
    assert [value.model for value in values] == pytest.approx(expected, rel=0.002)
    assert [value.data for value in values] == pytest.approx(1.1 * expected, rel=0.01)
    assert vibration_values(atoms, samples[:2], EMT())[0].data is None


def test_a_molecule_may_lie_across_the_boundary_of_its_box():
    atoms = molecule("N2", cell=[9, 9, 9], pbc=True)
    atoms.rotate(40, "x")
    atoms.wrap()
    found, alone = (vibration_values(minimum(one, EMT()), [], EMT()) for one in (atoms, molecule("N2")))
    assert [value.model for value in found] == pytest.approx([alone[0].model], rel=1e-3)


def test_a_molecule_that_disagrees_with_its_data_gets_a_caution(tmp_path):
    resting = minimum(molecule("N2"), EMT())
    frames = as_frames([sample(disturbed(resting, seed, rattle=0.01), 2.0) for seed in range(6)], tmp_path)
    finding, _ = results_of(check_molecule, frames)["vibrations"]
    assert finding.level == Level.CAUTION
    assert "For “mode 1”, the data's frames give" in finding.text
    assert results_of(check_crystal, frames) == {}


def test_an_unstable_crystal_fails_if_the_data_has_it(monkeypatch):
    monkeypatch.setattr(property_checks, "Phonons", lambda *both: Phonons(*both, width=7))
    probe, cube = Probe(EMT(), 1000, {}), bulk("Cu", "sc", a=2.42)
    samples = [Sample("", disturbed(cube.repeat(2), seed, rattle=0.03)) for seed in range(3)]
    _, solid = property_checks.settle(Crystal.of(cube), "", samples, probe)
    for check, words in ((property_checks.check_elastic, "C44 = -"), (property_checks.check_phonons, "imaginary")):
        finding, _ = check(solid, probe)
        assert (finding.level, words in finding.text) == (Level.FAIL, True)

    _, seen_once = property_checks.settle(Crystal.of(cube), "", samples[:1], probe)
    assert property_checks.check_elastic(seen_once, probe)[0].level == Level.CAUTION
    labelled = [sample(disturbed(cube, seed, strain=0.01)) for seed in range(8)]
    finding, _ = property_checks.check_elastic(property_checks.settle(Crystal.of(cube), "", labelled, probe)[1], probe)
    assert (finding.level, "the real one is too" in finding.text) == (Level.CAUTION, True)


def test_checks_that_run_out_of_time_or_blow_up_do_not_pass(copper, tmp_path, monkeypatch):
    frames = as_frames([sample(copper.conventional.copy())], tmp_path)
    monkeypatch.setattr(Suite, "allowed", lambda _, check: 1000 if check == "crystal" else -1)
    levels = {name: finding.level for name, (finding, _) in results_of(check_crystal, frames).items()}
    assert levels == {"crystal": Level.PASS} | dict.fromkeys(property_checks.OF_A_CRYSTAL, Level.INCOMPLETE)
    finding, _ = results_of(check_crystal, frames, LinearCombinationCalculator([EMT()], [np.nan]))["crystal"]
    assert (finding.level, "blew up" in finding.text) == (Level.FAIL, True)


@pytest.mark.slow
def test_an_ordered_alloy_passes_all_checks_against_its_own_labels(tmp_path):
    cube = bulk("Cu", a=3.71, cubic=True)
    cube.symbols[0] = "Au"
    samples = [sample(disturbed(cube.repeat(2), seed, rattle=0.03, strain=0.01), 1.0) for seed in range(8)]
    results = results_of(check_crystal, as_frames(samples, tmp_path))
    assert [finding.level for finding, _ in results.values()] == [Level.PASS] * 5
    assert "AuCu3 (Pm-3m)" in results["crystal"][0].text and "mean over the elements" in results["vacancy"][0].text
    for value in results["elastic"][0].values:
        assert value.data == pytest.approx(value.model, rel=0.1)
    (chart,) = results["phonons"][1]
    assert list(chart.series) == ["model", "data"] and chart.image().startswith("data:image/png")
