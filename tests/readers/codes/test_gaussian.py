"""Logs in Gaussian 16's layout, cut down to the lines that matter, with constants apart from the reader's."""

import numpy as np
import pytest
from ase import Atoms

from mlip.readers.raw import NoFrame
from tests.data.samples import assert_same, labelled, read, refusal
from tests.readers.mishaps import check_damage, check_ways_of_saving, raw_frames, steps, write_files

HARTREE, BOHR, DEBYE = 27.211386, 0.5291772, 0.2081943
RULE = " " + "-" * 69 + "\n"
WATER = np.array([[0.1, 0.2, 0.3], [1.06, 0.2, 0.3], [-0.2, 1.1, 0.4]])
FORCES = np.array([[-0.03, -0.02, 0.001], [0.02, 0.005, 0.002], [0.01, 0.015, -0.003]])
TURN = np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]])  # from the input orientation to the standard one
END = " Normal termination of Gaussian 16 at Mon Jan  1 00:00:00 2024.\n"
MP2 = " E2 =    -0.2000000000D+00 EUMP2 =    -0.76600000000000D+02\n"
CCSD = " DE(Corr)= -0.21     E(CORR)=     -76.61     Delta=-3.29D-03\n"
CCSD += " Wavefunction amplitudes converged. E(Corr)=     -76.620000000\n"
EXCITED = " Total Energy, E(TD-HF/TD-DFT) =  -76.1000000000\n"


def job(route="b3lyp/6-31g(d) force", basis="6-31G(d)", state=(0, 1), names=("O", "H", "H")):
    wrapped = "".join(f" {f'#p {route}'[start : start + 70]}\n" for start in range(0, len(route) + 3, 70))
    echo = "".join(f" {name:<18}{x:10.5f}{y:10.5f}{z:10.5f}\n" for name, (x, y, z) in zip(names, WATER, strict=True))
    return (
        f" Entering Gaussian System, Link 0=g16\n{RULE}{wrapped}{RULE} 99//99;\n{RULE} #1 of many\n{RULE}"
        f" Symbolic Z-matrix:\n Charge = {state[0]:2} Multiplicity = {state[1]}\n{echo}"
        f" Standard basis: {basis} (6D, 7F)\n"
    )


def orientation(kind, positions, numbers=(8, 1, 1)):
    rows = enumerate(zip(numbers, positions, strict=True), 1)
    return (
        f"                          {kind} orientation:\n{RULE}"
        " Center     Atomic      Atomic             Coordinates (Angstroms)\n"
        f" Number     Number       Type             X           Y           Z\n{RULE}"
        + "".join(f"{i:7}{z:11}{0:12}    {r[0]:12.6f}{r[1]:12.6f}{r[2]:12.6f}\n" for i, (z, r) in rows)
        + RULE
    )


def structure(positions=WATER, kinds=("Input", "Standard")):
    turned = {"Input": positions, "Standard": (positions - positions.mean(axis=0)) @ TURN}
    symmetry = "" if "Standard" in kinds else " Symmetry turned off by external request.\n"
    return "".join(orientation(kind, turned[kind]) for kind in kinds) + symmetry


def scf(energy=-76.4, method="RB3LYP", atoms=3):
    return (
        f"       nuclear repulsion energy         9.1 Hartrees.\n NAtoms={atoms:5} NActive={atoms:5} NUniq=    3\n"
        f" SCF Done:  E({method}) =  {energy:.10f}     A.U. after   10 cycles\n"
    )


def dipole(x, y, z):
    return (
        f" Dipole moment (field-independent basis, Debye):\n    X={x:20.4f}    Y={y:20.4f}    Z={z:20.4f}  Tot= 2.0\n"
    )


def forces(values=FORCES, numbers=(8, 1, 1)):
    rows = enumerate(zip(numbers, values, strict=True), 1)
    return (
        f"{RULE} Center     Atomic                   Forces (Hartrees/Bohr)\n"
        f" Number     Number              X              Y              Z\n{RULE}"
        + "".join(f"{'' if z < 0 else i:>7}{z:9}       {f[0]:15.9f}{f[1]:15.9f}{f[2]:15.9f}\n" for i, (z, f) in rows)
        + RULE
    )


def relaxation(kinds=("Input", "Standard")):
    """With the frequencies, whose job computes the last structure again."""
    last = structure(WATER * 1.01, kinds)
    first = job("b3lyp/6-31g(d) opt freq") + structure(WATER, kinds) + scf() + dipole(1, 2, 0.5) + forces()
    second = last + scf(-76.41) + forces(FORCES / 2)
    link = " Link1:  Proceeding to internal job step number  2.\n"
    return first + second + last + END + link + job("Geom=AllCheck RB3LYP/6-31G(d) Freq") + second + END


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
    """With no standard orientation: its frames would be right, but turned."""
    check_damage(tmp_path, {"water.log": relaxation(["Input"])})
