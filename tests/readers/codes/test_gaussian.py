"""The logs have Gaussian 16's layout, cut down to the lines that matter, with constants apart from the reader's."""

import numpy as np
import pytest
from ase import Atoms

from mlip.readers.raw import NoFrame
from tests.data.samples import assert_same, labelled, read, refusal
from tests.readers.mishaps import check_damage, check_ways_of_saving, raw_frames, steps, write_files
from tests.readers.writers.gaussian import (
    END,
    FORCES,
    MP2,
    TURN,
    WATER,
    dipole,
    forces,
    job,
    orientation,
    relaxation,
    scf,
    structure,
)

HARTREE, BOHR, DEBYE = 27.211386, 0.5291772, 0.2081943
CCSD = " DE(Corr)= -0.21     E(CORR)=     -76.61     Delta=-3.29D-03\n"
CCSD += " Wavefunction amplitudes converged. E(Corr)=     -76.620000000\n"
EXCITED = " Total Energy, E(TD-HF/TD-DFT) =  -76.1000000000\n"


def log(folder, text):
    return write_files(folder, {"water.log": text})


def reasons(folder, text, **keys):
    return [step.reason for step in steps(log(folder, text), **keys) if isinstance(step, NoFrame)]


def test_a_relaxation_gives_each_structure_once_in_the_orientation_of_its_forces(tmp_path):
    expected = [
        labelled(Atoms("OHH", WATER * size), energy=energy * HARTREE, forces=FORCES * part * HARTREE / BOHR)
        for size, energy, part in ((1, -76.4, 1), (1.01, -76.41, 0.5))
    ]
    assert_same(read(log(tmp_path, relaxation()), energy_unit="kcal/mol"), expected, 1e-4)
    assert reasons(tmp_path, relaxation()) == []


def test_the_dipole_is_turned_back_from_the_standard_orientation(tmp_path):
    (frame,) = raw_frames(log(tmp_path, job(state=(0, 3)) + structure() + scf() + dipole(1, 2, 0.5) + END))
    np.testing.assert_allclose(frame.info["dipole"], np.array([2, 0.5, 1]) * DEBYE, atol=1e-5)
    assert (frame.info["charge"], frame.info["spin"], frame.arrays) == (0, 3, {})


@pytest.mark.parametrize(
    ("route", "lines", "energy"),
    [
        ("mp2/6-31g(d) force", MP2, -76.6),
        ("b2plyp force", " E2(B2PLYP) =    -0.6000000000D-01 E(B2PLYP) =    -0.76460000000000D+02\n", -76.46),
        ("ccsd/6-31g(d) force", MP2 + CCSD, -76.62),
        ("td b3lyp force", EXCITED, -76.1),
    ],
)
def test_the_energy_is_the_one_that_the_forces_belong_to(tmp_path, route, lines, energy):
    start = job(route) + structure() + scf()
    (frame,) = raw_frames(log(tmp_path, start + lines + dipole(1, 2, 3) + forces() + END))
    assert frame.info["energy"] == energy and "forces" in frame.arrays and "dipole" not in frame.info
    assert "no total energy" in reasons(tmp_path, start + forces() + END)[0]


@pytest.mark.parametrize(
    ("route", "lines", "energy"), [("td b3lyp", EXCITED, -76.4), ("ccsd(t)", CCSD + " CCSD(T)= -0.7663D+02\n", -76.63)]
)
def test_single_points(tmp_path, route, lines, energy):
    (frame,) = raw_frames(log(tmp_path, job(route) + structure() + scf() + lines + END))
    assert frame.info["energy"] == energy


def test_without_the_input_orientation_only_the_first_forces_are_known(tmp_path):
    text = relaxation(["Standard"]).partition(" Link1")[0]
    first, second = raw_frames(log(tmp_path, text))
    np.testing.assert_allclose(first.positions, WATER, atol=1e-5)
    np.testing.assert_allclose(first.arrays["forces"], FORCES / BOHR, atol=1e-7)
    assert (second.info["energy"], second.arrays) == (-76.41, {})
    assert "PrintInputOrient" in second.lost


def test_forces_in_the_standard_orientation_serve_where_no_other_is_printed(tmp_path):
    both = " Forces in standard orientation:\n" + forces(FORCES @ TURN) + forces()
    (frame,) = raw_frames(log(tmp_path, job() + structure(WATER * 1.1, ["Standard"]) + scf() + both + END))
    np.testing.assert_allclose(frame.arrays["forces"], FORCES @ TURN / BOHR, atol=1e-7)


@pytest.mark.parametrize("basis", ["cc-pVTZ", "6-31G(d)"], ids=["another basis", "a solvent"])
def test_levels_of_theory_are_not_mixed(tmp_path, basis):
    text = relaxation() + job("b3lyp", basis) + structure(WATER * 1.01) + scf(-76.5) + END
    assert [frame.info["energy"] for frame in raw_frames(log(tmp_path, text))] == [-76.4, -76.41]
    assert "data.head_by=level" in reasons(tmp_path, text)[0]
    levels = [frame.info["level"] for frame in raw_frames(tmp_path, head_by="level")]
    assert levels[0] == levels[1] == "B3LYP/6-31G(d)" != levels[2]


def test_translation_vectors_make_the_cell_and_dummies_are_dropped(tmp_path):
    cell = [[5, 0, 0], [1, 6, 0]]
    table = orientation("Input", [*WATER, [9, 9, 9], *cell], (8, 1, 1, -1, -2, -2))
    (frame,) = raw_frames(log(tmp_path, job() + table + scf() + forces([*FORCES, *cell], (8, 1, 1, -2, -2)) + END))
    assert (frame.cell.tolist(), frame.pbc.tolist()) == ([*cell, [0, 0, 0]], [True, True, False])
    assert frame.numbers.tolist() == [8, 1, 1] and frame.arrays["forces"].shape == (3, 3)


def test_frozen_atoms_are_marked_and_large_forces_are_told_apart(tmp_path):
    values = [[0, 0, 0], [-1000.5, -2000.5, 1], [1, 1, 1]]
    (frame,) = raw_frames(log(tmp_path, job(names=("O  -1", "H", "H")) + structure() + scf() + forces(values) + END))
    np.testing.assert_allclose(frame.arrays["forces"] * BOHR, values, rtol=1e-6)
    assert frame.arrays["move_mask"].tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (job("oniom(b3lyp/6-31g(d):uff) force"), "ONIOM"),
        (job("b3lyp/6-31g(d) " + "nosymm " * 7 + "counterpoise=2"), "counterpoise"),  # wrapped within the word
        (job("casscf(4,4)/6-31g(d) force"), "is not read"),
        (job("b3lyp/6-31g(d) charge force"), "point charges"),
        (job(names=("O", "H", "H-Bq")), "ghost"),
    ],
)
def test_what_no_model_can_learn_is_counted(tmp_path, start, words):
    (reason,) = reasons(tmp_path, start + structure() + scf() + forces() + END)
    assert words in reason and not raw_frames(tmp_path)


def test_displaced_structures_do_not_lend_their_results(tmp_path):
    text = job("b3lyp freq=numer") + structure() + scf() + scf(-76.3) + forces() + END
    (frame,) = raw_frames(log(tmp_path, text))
    assert (frame.info["energy"], frame.arrays) == (-76.4, {})
    assert "positions are not printed" in reasons(tmp_path, text)[0]


def test_a_failed_scf_cycle_counts_unless_a_second_one_converges(tmp_path):
    done = scf().splitlines(keepends=True)[-1]
    failed = job() + structure() + " >>>>>>>>>> Convergence criterion not met.\n" + done
    (step,) = steps(log(tmp_path, failed + " Error termination via Lnk1e in l502.exe\n"))
    assert "did not converge" in step.unconverged
    (frame,) = raw_frames(log(tmp_path, failed + done.replace("76.4", "76.5") + forces() + END))
    assert frame.info["energy"] == -76.5


@pytest.mark.parametrize("last_words", ["SCF Done:  E(RB3LYP) =  -76.41", "-0.015000000", "1.0706"])
def test_a_log_cut_short(tmp_path, last_words):
    text = relaxation()
    log(tmp_path, text[: text.index(last_words) + len(last_words)])
    assert "water.log frame 1: the output is truncated" in refusal(tmp_path)
    assert len(read(tmp_path, skip_invalid=True)) == 1


def test_ways_of_saving(tmp_path):
    check_ways_of_saving(tmp_path, {"water.log": relaxation()})


def test_damage(tmp_path):
    """The log has no standard orientation, whose frames would be right, but turned."""
    check_damage(tmp_path, {"water.log": relaxation(["Input"])})
