"""Samples are written here in pw.x's own units and signs, with constants apart from the reader's. Two are real."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from mlip.readers.raw import NoFrame, UnfinishedStep
from tests.data.samples import assert_same, read, refusal
from tests.paths import CASES
from tests.readers.codes.outputs import EXPECTED
from tests.readers.mishaps import check_damage, check_ways_of_saving, raw_frames, steps, write_files
from tests.readers.writers.espresso import (
    BOHR,
    CONVERGED,
    DONE,
    RYDBERG,
    SCF,
    cards,
    energy_line,
    espresso,
    header,
    iteration,
    results,
    scf,
)
from tests.readers.writers.vasp import FRAMES

REAL = Path(__file__).with_name("espresso")
GO_BACK = "     EXX: now go back to refine exchange calculation\n"


def steps_of(folder, text):
    return steps(write_files(folder, {"pw.out": text}))


def assert_gives(folder, text, frames):
    assert_same(read(write_files(folder, {"pw.out": text})), frames, 2e-6)


@pytest.mark.parametrize(
    ("cell", "positions"),
    [("angstrom", "angstrom"), ("bohr", "bohr"), ("alat", "alat"), ("alat=  5.00000000", "crystal")],
)
def test_energy_forces_stress_and_cell_in_every_unit(tmp_path, cell, positions):
    assert_gives(tmp_path, espresso(FRAMES, cell=cell, positions=positions), FRAMES)


def test_the_lattice_parameter_of_a_remade_cell_is_not_the_unit_alat(tmp_path):
    text = espresso(FRAMES, cell="alat", positions="alat")
    assert_gives(tmp_path, text.replace("CELL_P", "ibrav =      2\n celldm(1) =     10.30000000\nCELL_P"), FRAMES)


def test_the_flags_of_a_card_mark_fixed_atoms(tmp_path):
    first, second = steps_of(tmp_path, espresso(FRAMES[:2]))
    assert "move_mask" not in first.arrays
    assert second.arrays["move_mask"].tolist() == 4 * [[False, False, True]]


@pytest.mark.parametrize(
    ("electrons", "charge"), [("44.00", None), ("43.00 (up: 22.00, down: 21.00)", 1), ("44.50", -0.5)]
)
def test_tot_charge_is_the_valence_less_the_electrons(tmp_path, electrons, charge):
    text = espresso(FRAMES).replace("     scf conv", f"     number of electrons       =   {electrons}\n     scf conv")
    assert [step.info.get("charge") for step in steps_of(tmp_path, text)] == [charge] * len(FRAMES)


CYCLES = {
    "every iteration marked": lambda energy: SCF + iteration(-0.5, "!", 0.1) + iteration(energy) + CONVERGED,
    "hybrid": lambda energy: scf(-0.5) + GO_BACK + scf(-0.6) + energy_line(energy, "!!"),
    "hybrid before version 6": lambda energy: (
        SCF + iteration(-0.5, "") + CONVERGED + GO_BACK + SCF + iteration(-0.6, "") + CONVERGED + energy_line(energy)
    ),
}


@pytest.mark.parametrize("cycle", CYCLES)
def test_a_steps_energy_is_its_last(tmp_path, cycle):
    assert_gives(tmp_path, espresso(FRAMES, CYCLES[cycle]), FRAMES)


@pytest.mark.parametrize("cycle", [SCF + iteration(-0.5), scf(-0.5) + GO_BACK + scf(-0.6)])
def test_a_marked_energy_at_the_end_of_a_cut_file_is_no_label(tmp_path, cycle):
    with pytest.raises(UnfinishedStep):
        steps_of(tmp_path, header(FRAMES[0]) + cycle)


@pytest.mark.parametrize(
    "ending",
    [
        iteration(-3, "", 0.1) + "     convergence NOT achieved after 100 iterations: stopping\n",
        iteration(-3, "", 0.1) + "     Maximum CPU time exceeded\n",
        iteration(-3, "!", 0.1) + CONVERGED + results(FRAMES[1]),  # with scf_must_converge = .false.
        iteration(-3) + CONVERGED + GO_BACK + "     EXX convergence NOT achieved after 100 iterations: stopping\n",
    ],
)
def test_a_step_that_did_not_converge_says_so(tmp_path, ending):
    first, second = steps_of(tmp_path, espresso(FRAMES[:1]).replace(DONE, cards(FRAMES[1]) + SCF + ending + DONE))
    assert (first.unconverged, second.unconverged) == ("", "the SCF cycle stopped before it converged")


def test_remarks_and_contributions_around_the_forces_are_not_the_forces(tmp_path):
    contribution = "     The non-local contrib.  to forces\n" + 4 * "     atom    1 type  1   force = 9.0 9.0 9.0\n"
    text = espresso(FRAMES).replace("Ry/au):\n", "Ry/au):\n\n     negative rho (up, down):  1.0E-03 0.0E+00\n")
    assert_gives(tmp_path, text.replace("\n     Total force", contribution + "\n     Total force"), FRAMES)


@pytest.mark.parametrize(
    ("kinds", "potentials", "numbers"),
    [
        (["Fe1", "Fe_up", "FE2", "Cuh"], ["Fe", "Fe", "Fe", "Cu"], [26, 26, 26, 29]),
        (["Co", "CA", "A", "D"], ["Co", "C", "Si", "H"], [27, 6, 14, 1]),
        (["C", "N1", "H_w", "O"], ["ca", "ni", "hy", ""], [6, 7, 1, 8]),  # old potentials abbreviate the name
    ],
)
def test_the_elements_of_kinds(tmp_path, kinds, potentials, numbers):
    (step,) = steps_of(tmp_path, header(FRAMES[0], kinds, potentials) + scf(-1) + DONE)
    assert step.numbers.tolist() == numbers


RESTART = "     Atomic positions and unit cell read from directory:\n     ./out/pwscf.save/\n"
VARIABLE_CELL = "     press convergence thresh. = 5.0E-01\n"
MOVED = RESTART + "     Atomic positions from file used, from input discarded\n"


@pytest.mark.parametrize(
    ("lines", "before", "has_positions"),
    [
        (MOVED, "     number of atoms", True),
        (MOVED, SCF, False),
        (RESTART, SCF, True),
        (VARIABLE_CELL + RESTART, SCF, False),  # the cell may have changed alone
        (VARIABLE_CELL + RESTART + "     Nothing found: using input atomic positions and unit cell\n", SCF, True),
        ("  @ DRIVER MODE: Message from server: POSDATA\n", SCF, False),
    ],
)
def test_a_restart_has_its_first_positions_only_if_it_read_them_before_its_header(
    tmp_path, lines, before, has_positions
):
    found = steps_of(tmp_path, espresso(FRAMES).replace(before, lines + before, 1))
    assert [not isinstance(step, NoFrame) for step in found] == [has_positions, True, True]


def test_a_second_cycle_has_the_same_positions_only_if_pw_x_says_so(tmp_path):
    again = scf(-1) + results(FRAMES[1]) + DONE
    first, second = steps_of(tmp_path, espresso(FRAMES[:1]).replace(DONE, again))
    assert first.info["energy"] == pytest.approx(FRAMES[0].calc.results["energy"])
    assert "did not print their positions" in second.reason
    first, second = steps_of(tmp_path, espresso(FRAMES[:1]).replace(DONE, "     lsda relaxation :  a final\n" + again))
    assert np.array_equal(first.positions, second.positions)


def test_a_job_scripts_output_with_several_runs(tmp_path):
    echo = "ATOMIC_POSITIONS (crystal)\nCu 0.0 0.0 0.0\n"
    killed = header(FRAMES[0]) + SCF + iteration(-0.5, "")
    bands = header(FRAMES[1]) + "     Band Structure Calculation\n" + DONE
    phonons = "     Program PHONON v.7.2 starts\n" + results(FRAMES[0])
    text = echo + espresso(FRAMES[:1]) + echo + killed + espresso(FRAMES[1:]) + bands + phonons
    found = steps_of(tmp_path, text)
    assert "stopped" in found[1].reason
    assert "nscf or bands" in found[4].reason
    assert_gives(tmp_path, text, FRAMES)


@pytest.mark.parametrize("case", [case for case in EXPECTED if case.startswith("qe")])
def test_output_that_was_cut_down_by_hand(case):
    (frame,) = raw_frames(CASES / case)
    assert frame.info["energy"] == pytest.approx(EXPECTED[case]["energy_mean"], abs=1e-5)
    assert np.std(frame.arrays["forces"]) == pytest.approx(EXPECTED[case]["forces_rms"], abs=1e-5)


def test_a_real_vc_relax_agrees_with_its_xml_data_file():
    """The numbers are those of the final cycle in the XML, in Hartree and Bohr."""
    *_, last_step, final = frames = raw_frames(REAL / "vc_relax.out.gz")
    assert len(frames) == 4
    assert np.array_equal(last_step.positions, final.positions)
    assert final.numbers.tolist() == [14, 14]
    assert final.info["energy"] / (2 * RYDBERG) == pytest.approx(-7.91202222, abs=1e-7)
    np.testing.assert_allclose(final.positions[1] / BOHR, [2.38910162, 2.44875796, 2.42369792], atol=1e-6)
    np.testing.assert_allclose(final.cell[1] / BOHR, [4.83527505, -0.36603273, 4.87843668], atol=1e-6)
    forces, pressure = final.arrays["forces"] * BOHR / (2 * RYDBERG), -final.info["stress"] * BOHR**3 / (2 * RYDBERG)
    np.testing.assert_allclose(forces[1], [0.00861302, 0.01079646, 0.01078483], atol=2e-8)
    np.testing.assert_allclose(pressure * 1e8, [6405, 624, 957, -3486, 1025, -2768], atol=2)


def test_a_real_restart_of_md_loses_only_its_first_step():
    first, second, third = steps(REAL / "md_restart.out.gz")
    assert "restart" in first.reason
    # Independent of the order of the file: the work of the forces is the change of the energy.
    work = -0.5 * np.vdot(second.arrays["forces"] + third.arrays["forces"], third.positions - second.positions)
    assert work == pytest.approx(third.info["energy"] - second.info["energy"], abs=2e-4)


@pytest.mark.parametrize("lost", [90, 400, 600])
def test_a_cut_off_last_step_is_refused_or_skipped_and_counted(tmp_path, caplog, lost):
    (tmp_path / "relax.out").write_text(espresso(FRAMES)[:-lost])
    assert refusal(tmp_path).startswith("relax.out frame 2: the output is truncated")
    assert_same(read(tmp_path, skip_invalid=True), FRAMES[:2], 2e-6)
    assert "Skipped 1 invalid frame" in caplog.text


def test_a_run_that_is_between_two_steps_is_whole(tmp_path):
    assert_gives(tmp_path, espresso(FRAMES[:2]).replace(DONE, cards(FRAMES[2])), FRAMES[:2])


def test_other_ways_of_saving(tmp_path):
    real = gzip.decompress((REAL / "vc_relax.out.gz").read_bytes()).decode()
    check_ways_of_saving(tmp_path, {"relax.out": real})


def test_damage(tmp_path):
    check_damage(tmp_path, {"relax.pwo": espresso(FRAMES[:2], positions="crystal")})
