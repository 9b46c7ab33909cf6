"""The samples follow the manual: eV, Å and GPa in a .castep file, atomic units in .geom and .md, tension positive."""

import ase.io
import numpy as np
import pytest

from tests.data.samples import assert_same, crystals, labelled, read, refusal
from tests.paths import CASES
from tests.readers.mishaps import check_damage, check_ways_of_saving, raw_frames, steps, write_files
from tests.readers.writers.castep import (
    BOHR,
    END,
    HARTREE,
    dynamics,
    energy,
    forces,
    header,
    optimisation,
    row,
    stress,
    structure,
    trajectory,
)

PRINTED = 1e-5  # the last digit of a force
FRAMES = crystals(3)
FAILED = "*Warning* max. SCF cycles performed but system has not reached the groundstate.\n"


def without(label, frames):
    return [labelled(a, **{key: value for key, value in a.calc.results.items() if key != label}) for a in frames]


def saved(folder, text, name="cu.castep"):
    return write_files(folder, {name: text}) / name


@pytest.mark.parametrize("name", ["cu.castep", "job.1234"])
def test_each_structure_gets_its_own_free_energy_forces_and_stress(tmp_path, name):
    assert_same(read(saved(tmp_path, dynamics(FRAMES), name)), FRAMES, PRINTED)


@pytest.mark.filterwarnings("ignore")  # ASE's own
def test_ase_reads_the_same_from_its_own_sample():
    path = f"{ase.__path__[0]}/test/testdata/castep/md.castep"
    for frame, atoms in zip(raw_frames(path), ase.io.read(path, ":3"), strict=True):
        assert frame.info["energy"] == atoms.calc.results["free_energy"]
        np.testing.assert_allclose(frame.positions, atoms.positions, atol=1e-8)
        np.testing.assert_allclose(frame.arrays["forces"], atoms.calc.results["forces"])


def test_the_files_of_one_run_count_once_and_complete_each_other(tmp_path):
    files = {"md/cu.castep": dynamics(FRAMES), "md/cu.md": trajectory(FRAMES, is_dynamics=True)}
    write_files(tmp_path, files | {"opt/cu.castep": optimisation(FRAMES), "opt/cu.geom": trajectory(FRAMES)})
    assert_same(read(tmp_path / "md"), FRAMES, PRINTED)
    assert_same(read(tmp_path / "opt"), FRAMES, PRINTED)


def test_a_trial_step_gets_no_forces_of_another(tmp_path):
    write_files(tmp_path, {"cu.castep": optimisation(FRAMES), "cu.geom": trajectory(FRAMES[::2]), "cu.md": "# Notes\n"})
    assert_same(read(tmp_path), [FRAMES[0], *without("forces", FRAMES[1:2]), FRAMES[2]], PRINTED)


def test_a_trajectory_alone_is_read_but_for_the_stress_of_md_which_holds_the_motion(tmp_path):
    assert_same(read(saved(tmp_path, trajectory(FRAMES), "cu.geom")), FRAMES, PRINTED)
    assert_same(read(saved(tmp_path, trajectory(FRAMES, True), "cu.md")), without("stress", FRAMES), PRINTED)


def dimer(folder, noise):
    """Write the harmonic bond of the case castep_langevin, with so much noise across it."""
    lines = (CASES / "castep_langevin/dimer.md").read_text().splitlines(keepends=True)
    positions = [float(line.split()[2]) for line in lines if "<-- R" in line]
    pulls = iter(np.outer(1.4 * (np.diff(positions)[::2] - 2.1), [1, -1]).ravel())
    for index, line in enumerate(lines):
        if "<-- F" in line:
            pull, kicked = np.array([next(pulls), 0, 0]), np.array(line.split()[2:5], float)
            lines[index] = f" N 1 {row(pull + noise * (kicked - pull), 27, 16)}  <-- F\n"
    return saved(folder, "".join(lines), "dimer.md")


@pytest.mark.parametrize(("noise", "has_forces"), [(0, True), (0.2, False), (1, False)])
def test_md_alone_keeps_its_forces_only_if_they_are_the_gradients_of_its_energies(tmp_path, noise, has_forces):
    assert read(dimer(tmp_path, noise)).has("forces").tolist() == [has_forces] * 4


def test_a_step_that_only_the_trajectory_has_loses_its_finite_basis_correction(tmp_path):
    corrected = [labelled(a, **a.calc.results | {"energy": a.calc.results["energy"] - 0.3}) for a in FRAMES]
    write_files(tmp_path, {"cu.castep": optimisation(FRAMES[:2]), "cu.geom": trajectory(corrected)})
    assert_same(read(tmp_path), FRAMES, PRINTED)


def test_an_unconverged_step_is_left_out_though_the_trajectory_has_it(tmp_path):
    write_files(tmp_path, {"cu.castep": optimisation(FRAMES, ("", FAILED, "")), "cu.geom": trajectory(FRAMES)})
    assert_same(read(tmp_path), FRAMES[::2], PRINTED)
    assert_same(read(tmp_path, keep_unconverged=True), FRAMES, PRINTED)


def test_the_energy_is_that_at_the_full_cutoff_with_dispersion(tmp_path):
    atoms, cutoff = FRAMES[0], "Calculating total energy with cut-off of  180.480 eV.\n"
    text = header(" DFT+D: Semi-empirical dispersion correction    : on\n") + structure(atoms)
    text += cutoff + energy(atoms, shift=3) + cutoff + energy(atoms, shift=1)
    text += "Dispersion corrected final energy*, Ecor          =  -1.0     eV\n"
    text += f"Dispersion corrected final free energy* (Ecor-TS) =  {atoms.calc.results['energy']:.9f}     eV\n"
    assert_same(read(saved(tmp_path, text + forces(atoms) + stress(atoms) + END)), [atoms], PRINTED)


def test_other_units_and_the_parts_of_the_forces(tmp_path):
    atoms = FRAMES[0]
    text = header() + structure(atoms) + f"Final energy =  {atoms.calc.results['energy'] / HARTREE:.10f}     Ha\n"
    text += forces(atoms, "Symmetrised Forces", "Ha/Bohr", HARTREE / BOHR) + forces(FRAMES[1], "Ewald Forces")
    assert_same(read(saved(tmp_path, text + stress(atoms) + END)), [atoms], 1e-4)


def test_constraints_and_charge(tmp_path):
    atoms = FRAMES[0]
    table = forces(atoms, "Constrained Forces").replace(row(atoms.calc.results["forces"][1]), 3 * "  0.00000(cons'd)")
    text = header(" net charge of system      :  -1.000\n") + structure(atoms) + energy(atoms) + table + END
    (frame,) = raw_frames(saved(tmp_path, text))
    assert frame.arrays["move_mask"].all(axis=1).tolist() == [True, False, True, True]
    assert frame.info["charge"] == -1


def test_an_energy_at_a_structure_that_was_not_printed_is_no_frame(tmp_path):
    text = dynamics(FRAMES[:1]).removesuffix(END) + energy(FRAMES[1]) + forces(FRAMES[1]) + END
    assert_same(read(saved(tmp_path, text)), FRAMES[:1], PRINTED)
    assert "did not print the structure" in steps(tmp_path)[1].reason


def test_runs_that_share_a_file_are_all_read(tmp_path):
    text = header() + structure(FRAMES[2]) + dynamics(FRAMES[:1]) + dynamics(FRAMES[1:])
    assert_same(read(saved(tmp_path, text)), FRAMES, PRINTED)


@pytest.mark.parametrize("mark", ["Final energy", "Final free energy", "* Forces", "* Stress", "*  z"])
def test_a_file_cut_short(tmp_path, mark):
    text = dynamics(FRAMES)
    path = saved(tmp_path, text[: text.rindex(mark) + 8])
    assert "truncated" in refusal(path)
    assert_same(read(path, skip_invalid=True), FRAMES[:2], PRINTED)


def test_a_trajectory_cut_short(tmp_path):
    path = saved(tmp_path, trajectory(FRAMES)[:-30], "cu.geom")
    assert "truncated" in refusal(path)
    assert_same(read(path, skip_invalid=True), FRAMES[:2], PRINTED)


def test_other_ways_of_saving(tmp_path):
    check_ways_of_saving(tmp_path, {"cu.castep": optimisation(FRAMES), "cu.geom": trajectory(FRAMES)})


@pytest.mark.parametrize(
    "files", [{"cu.castep": dynamics(FRAMES)}, {"cu.castep": optimisation(FRAMES), "cu.geom": trajectory(FRAMES)}]
)
def test_damage(tmp_path, files):
    check_damage(tmp_path, files, examples=50)
