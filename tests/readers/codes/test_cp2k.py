"""The samples are runs of CP2K 2023.1 and 8.2 on SiAl2, mostly with smearing, in an oblique cell, with a kind Al1."""

import re

import numpy as np
import pytest

from tests.data.samples import assert_same, crystals, read, refusal, write
from tests.readers.codes.outputs import assert_gradients, files_of
from tests.readers.mishaps import agrees, check_damage, check_ways_of_saving, raw_frames, steps, write_files

HARTREE, BOHR, GPA = 27.211386, 0.52917721, 1 / 160.21766
POINT, NPT, NVT = files_of("cp2k/point")["sp.out"], files_of("cp2k/npt"), files_of("cp2k/nvt_low")
CELL = [[6.20031, 0, 0], [0.40042, 6.4, 0], [0.3, -0.5, 6.6]]  # as in the input
FORCES = [
    [-0.06661211, -0.0464272, -0.00538968],
    [0.07475789, 0.0109332, 0.00575294],
    [-0.00864898, 0.03562304, -0.00028729],
]
PRESSURE = [3.54192465, 1.68980525, 0.32320602, -0.32574916, 1.26793812, -0.28623039]  # GPa

RESULTS_OF_2025 = """ ENERGY| Total FORCE_EVAL ( QS ) energy [hartree]             -7.780211512447664
 FORCES| Atomic forces [hartree/bohr]
 FORCES|   Atom     x               y               z               |f|
 FORCES|      1 -6.66121100E-02 -4.64272000E-02 -5.38968000E-03   8.13738700E-02
 FORCES|      2  7.47578900E-02  1.09332000E-02  5.75294000E-03   7.57718500E-02
 FORCES|      3 -8.64898000E-03  3.56230400E-02 -2.87290000E-04   3.66590800E-02
 FORCES| Sum    -5.03200000E-04  1.29040000E-04  7.59700000E-05
 STRESS| Analytical stress tensor [bar]
 STRESS|                        x                   y                   z
 STRESS|      x        3.54192465233E+04  -2.86230389985E+03   1.26793812400E+04
 STRESS|      y       -2.86230389985E+03   1.68980524797E+04  -3.25749158011E+03
 STRESS|      z        1.26793812400E+04  -3.25749158011E+03   3.23206020783E+03
"""
RESULTS_OF_7 = """ ENERGY| Total FORCE_EVAL ( QS ) energy (a.u.):               -7.780211512447664
 ATOMIC FORCES in [a.u.]
 # Atom   Kind   Element          X              Y              Z
      1      1      Si         -0.06661211    -0.04642720    -0.00538968
      2      2      Al          0.07475789     0.01093320     0.00575294
      3      3      Al         -0.00864898     0.03562304    -0.00028729
 SUM OF ATOMIC FORCES          -0.00050320     0.00012904     0.00007597     0.00052500
 STRESS TENSOR [GPa]
            X               Y               Z
  X       3.54192465     -0.28623039      1.26793812
  Y      -0.28623039      1.68980525     -0.32574916
  Z       1.26793812     -0.32574916      0.32320602
"""


def frames_of(folder, files, but=()):
    return raw_frames(write_files(folder, {name: text for name, text in files.items() if name not in but}))


def unprinted(text):
    """Drop the tables of forces and stress, as CP2K's default print settings do."""
    return re.sub(r"(?s) ATOMIC FORCES in.*?SUM OF|STRESS\| Anal.*?Trace", "", text)


def assert_all_agree(frames, expected):
    assert len(frames) == len(expected)
    assert all(agrees(frame, other) for frame, other in zip(frames, expected, strict=True))


@pytest.mark.parametrize("results", [None, RESULTS_OF_7, RESULTS_OF_2025], ids=["2023", "7", "2025"])
def test_a_single_point_in_each_layout(tmp_path, results):
    text = POINT[: POINT.index(" ENERGY| Total")] + results if results else POINT
    (frame,) = frames_of(tmp_path, {"job.1234": text})
    assert frame.numbers.tolist() == [14, 13, 13] and frame.pbc.all()
    np.testing.assert_allclose(frame.positions, [[1.0, 1.1, 1.2], [3.2, 1.4, 1.7], [0.6, 3.4, 0.75]])
    np.testing.assert_allclose(frame.cell, CELL, atol=2e-6)  # its vectors are printed to 1e-3
    assert frame.info["energy"] == pytest.approx(-7.780211512 * HARTREE, abs=1e-5)
    np.testing.assert_allclose(frame.arrays["forces"], np.array(FORCES) * HARTREE / BOHR, atol=1e-6)
    np.testing.assert_allclose(frame.info["stress"], -GPA * np.array(PRESSURE), atol=1e-8)
    assert frame.info.keys() == {"energy", "stress", "functional"}


def test_the_strained_cells_of_a_numerical_stress_are_no_frames(tmp_path):
    (frame,) = frames_of(tmp_path, files_of("cp2k/numerical_stress"))
    assert frame.info["energy"] == pytest.approx(-7.780211512 * HARTREE, abs=1e-5)
    np.testing.assert_allclose(frame.info["stress"], -GPA * np.array(PRESSURE), rtol=0.05)


def test_a_molecule_has_no_cell_and_its_charge_and_spin(tmp_path):
    (frame,) = frames_of(tmp_path, files_of("cp2k/ion"))  # its inner SCF loop gives up, and the outer one converges
    assert not frame.pbc.any() and not frame.cell.any()
    assert (frame.info["charge"], frame.info["spin"]) == (1, 2)


def test_forces_in_a_file_of_their_own(tmp_path):
    files = {"sp.out": unprinted(POINT), "sp-forces-1_0.xyz": RESULTS_OF_7.partition("\n")[2]}
    (frame,) = frames_of(tmp_path, files)
    np.testing.assert_allclose(frame.arrays["forces"], np.array(FORCES) * HARTREE / BOHR, atol=1e-6)


@pytest.mark.parametrize("run", ["npt", "cell_opt_8.2"])
def test_forces_and_stress_are_the_gradients_of_the_energy(tmp_path, run):
    frames = frames_of(tmp_path, files_of(f"cp2k/{run}"))
    assert len(frames) == 4
    assert_gradients(frames, tolerance=0.1)


def test_a_step_of_md_is_the_single_point_at_its_structure(tmp_path):
    (point,) = frames_of(tmp_path / "point", files_of("cp2k/point_at_npt_step_2"))
    step = frames_of(tmp_path / "md", NPT)[2]
    np.testing.assert_allclose(step.cell, point.cell, atol=1e-3)
    np.testing.assert_allclose(step.arrays["forces"], point.arrays["forces"], atol=1e-3)
    np.testing.assert_allclose(step.info["stress"], point.info["stress"], atol=1e-5)


@pytest.mark.parametrize("name", ["npt.out", "npt-pos-1.xyz", "npt-frc-1.xyz"])
def test_each_file_of_a_run_stands_for_all(tmp_path, name):
    expected = frames_of(tmp_path, NPT)
    assert_all_agree(expected, raw_frames(tmp_path / name))


def test_a_changing_cell_is_followed_without_its_file(tmp_path):
    assert_all_agree(frames_of(tmp_path / "a", NPT, but=["npt-1.cell"]), frames_of(tmp_path / "b", NPT))


def test_md_without_its_main_output_needs_forces_and_cells(tmp_path):
    frames = frames_of(tmp_path / "a", NPT, but=["npt.out"])
    assert_all_agree(frames, frames_of(tmp_path / "b", NPT))
    assert all("forces" in frame.arrays and "stress" not in frame.info for frame in frames)  # the file's is kinetic too
    assert not frames_of(tmp_path / "c", NPT, but=["npt.out", "npt-1.cell"])
    assert "MOTION/PRINT/CELL" in steps(tmp_path / "c")[0].reason


def test_renamed_trajectories_find_their_output_and_leave_other_projects_alone(tmp_path):
    renamed = {name.replace("npt-", "hot-"): text for name, text in NPT.items()}
    expected = frames_of(tmp_path / "a", NPT | {"sp.out": POINT})
    assert_all_agree(expected, frames_of(tmp_path / "b", renamed | {"sp.out": POINT}))


def test_forces_alone_are_never_read_as_positions(tmp_path):
    (step,) = steps(write_files(tmp_path, {"npt-frc-1.xyz": NPT["npt-frc-1.xyz"]}))
    assert "PROJECT-pos-1.xyz" in step.reason


def test_the_extended_xyz_of_cp2k_is_in_hartree_and_that_of_ase_is_not(tmp_path):
    cells = iter(" ".join(line.split()[2:11]) for line in NPT["npt-1.cell"].splitlines()[1:])
    comment = 'Lattice="{}" Properties=species:S:1:pos:R:3 pbc="T T T" Step={} Time={} Energy={}'
    old = r" i = +(\d+), time = +(\S+), E = +(\S+)"
    positions = re.sub(old, lambda match: comment.format(next(cells), *match.groups()), NPT["npt-pos-1.xyz"])
    assert_all_agree(frames_of(tmp_path / "a", NPT | {"npt-pos-1.xyz": positions}), frames_of(tmp_path / "b", NPT))
    assert_same(read(write(tmp_path / "c" / "cu-pos-1.xyz", crystals())), crystals())


def test_strides_fixed_atoms_and_a_low_print_level(tmp_path):
    frames = frames_of(tmp_path, NVT, but=["nvt-1.cell"])  # so only the restart file has the cell's vectors
    assert ["forces" in frame.arrays for frame in frames] == [True, False, True, False, True]
    np.testing.assert_allclose(frames[0].arrays["forces"][1:], np.array(FORCES[1:]) * HARTREE / BOHR, atol=1e-6)
    np.testing.assert_allclose(frames[4].cell, CELL, atol=2e-6)
    assert frames[4].arrays["move_mask"].tolist() == [[0, 0, 0], [1, 1, 1], [1, 1, 1]]


def test_the_unit_of_a_trajectory_is_that_in_the_restart_file(tmp_path):
    restart = NVT["nvt-1.restart"].replace("&FORCES  ON\n", "&FORCES  ON\n UNIT eV*angstrom^-1\n")
    frame = frames_of(tmp_path, NVT | {"nvt-1.restart": restart})[0]
    np.testing.assert_allclose(frame.arrays["forces"][1:], FORCES[1:], atol=1e-8)


def test_a_fixed_atom_is_known_though_symmetry_leaves_no_net_force(tmp_path):
    table = "".join(f"  {atom} 1 Al {x} 0.0 0.0\n" for atom, x in enumerate([0.0, 0.01, -0.01], 1))
    (frame,) = frames_of(tmp_path, {"sp.out": re.sub(r"(?m)(^ +\d +\d +(Si|Al) +-?0\.0.*\n){3}", table, POINT)})
    assert frame.arrays["move_mask"].all(axis=1).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("old", "new", "mend"),
    [("METHOD  QS", "METHOD  FIST", "QUICKSTEP"), ("LIST  1", "&RESTRAINT\nK 0.1\n&END RESTRAINT", "without them")],
)
def test_without_the_main_output_the_restart_file_shows_steps_that_are_no_labels(tmp_path, old, new, mend):
    assert not frames_of(tmp_path, NVT | {"nvt-1.restart": NVT["nvt-1.restart"].replace(old, new)}, but=["nvt.out"])
    assert mend in steps(tmp_path)[0].reason


def in_unit(text, size):
    """Convert a trajectory's numbers to a unit of `size` times the default."""
    row = r"(?m)^( *[A-Z]\w*)((?: +-?\d+\.\d+){3})$"
    return re.sub(row, lambda row: row[1] + "".join(f" {float(word) / size:.10f}" for word in row[2].split()), text)


@pytest.mark.parametrize(("length", "force"), [(1, 1), (BOHR, 1), (1, BOHR / HARTREE), (10, BOHR)])
def test_without_the_restart_file_the_run_itself_shows_the_units(tmp_path, length, force):
    start = re.search(r"(?s) MODULE QUICKSTEP.*?26.9815\n\n", POINT)[0]  # which PRINT_LEVEL LOW leaves out
    files = {name: unprinted(text) for name, text in files_of("cp2k/restarted").items()}
    files["unc.out"] = files["unc.out"].replace(" MD_PAR|", f"{start} MD_PAR|", 1)
    expected = frames_of(tmp_path / "a", files)
    files |= {
        name: in_unit(files[name], size) for name, size in {"unc-pos-1.xyz": length, "unc-frc-1.xyz": force}.items()
    }
    assert_all_agree(frames_of(tmp_path / "b", files), expected)


def test_units_that_the_run_leaves_open_are_refused_until_the_input_names_them(tmp_path):
    files = {name: unprinted(text) for name, text in files_of("cp2k/restarted").items()}
    expected = frames_of(tmp_path / "a", files)
    files["unc-pos-1.xyz"] = in_unit(files["unc-pos-1.xyz"], BOHR)
    assert "&MOTION section" in refusal(write_files(tmp_path / "b", files))
    motion = "&motion\n &print\n  &trajectory\n\tunit\tbohr\n  &end\n &end\n&end motion\n"
    assert_all_agree(frames_of(tmp_path / "b", files | {"unc-1.restart": motion}), expected)


def test_renamed_forces_of_another_run_are_not_taken(tmp_path):
    other = NPT["npt-frc-1.xyz"].replace("-7.790529", "-7.790528")
    files = NPT | {"npt.out": unprinted(NPT["npt.out"]), "a-frc-1.xyz": other, "z-frc-1.xyz": NPT["npt-frc-1.xyz"]}
    frames = frames_of(tmp_path, files, but=["npt-frc-1.xyz"])
    assert ["forces" in frame.arrays for frame in frames] == [True] * 4


def test_the_users_own_frames_under_the_projects_name_are_read(tmp_path):
    write(write_files(tmp_path, {"sp.out": POINT}) / "sp.xyz", crystals(1))
    assert len(raw_frames(tmp_path)) == 2


def test_restarts_share_a_trajectory_and_an_unconverged_step_is_left_out(tmp_path):
    files = files_of("cp2k/restarted")
    frames = frames_of(tmp_path / "apart", files)
    assert [bool(step.unconverged) for step in steps(tmp_path / "apart")] == [True, False, False, False, False]
    assert_gradients(frames, tolerance=0.01)
    appended = files | {"unc.out": files["unc.out"] + files["re.out"]}
    assert_all_agree(frames_of(tmp_path / "appended", appended, but=["re.out"]), frames)


def test_an_optimisation_takes_forces_and_stress_from_its_files_where_they_are_the_step_s(tmp_path):
    files = files_of("cp2k/cell_opt_8.2")
    frames = frames_of(tmp_path / "a", files | {"cell.out": unprinted(files["cell.out"])})
    assert all("stress" in frame.info and "forces" in frame.arrays for frame in frames[1:])
    assert_all_agree(frames, frames_of(tmp_path / "b", files))


def test_the_forces_that_a_line_search_writes_are_of_another_trial(tmp_path):
    files = files_of("cp2k/line_search")
    printed = frames_of(tmp_path / "a", files)[1].arrays["forces"]
    written = np.loadtxt(files["cg-frc-1.xyz"].splitlines()[2:], usecols=(1, 2, 3)) * HARTREE / BOHR
    assert np.abs(printed - written).max() > 1e-3
    assert "forces" not in frames_of(tmp_path / "b", files | {"cg.out": unprinted(files["cg.out"])})[1].arrays


@pytest.mark.parametrize(
    ("old", "new", "mend"),
    [
        ("( QS )", "( FIST )", "METHOD QUICKSTEP"),
        ("ENERGY_FORCE", "VIBRATIONAL_ANALYSIS", "compute them with ENERGY_FORCE"),
        ("MODULE QUICKSTEP", "", "PRINT_LEVEL MEDIUM"),
        ("1.200000   4.0000", "1.200000   0.0000", "ghost"),
        (" DFT| Charge", " DOF| Number of intramolecular restraints   1\n DFT| Charge", "without them"),
    ],
)
def test_a_sound_output_with_no_frame_says_why(tmp_path, old, new, mend):
    (step,) = steps(write_files(tmp_path, {"sp.out": POINT.replace(old, new)}))
    assert mend in step.reason


@pytest.mark.parametrize("mark", ["SCF run conv", "ENERGY| Total", "ATOMIC FORCES in", "0.07475789", "STRESS|      y"])
def test_a_single_point_cut_short(tmp_path, mark):
    assert "truncated" in refusal(write_files(tmp_path, {"sp.out": POINT[: POINT.index(mark) + 5]}))


def test_a_trajectory_cut_short(tmp_path):
    write_files(tmp_path, NPT | {"npt-pos-1.xyz": NPT["npt-pos-1.xyz"][:-4]})
    assert "truncated" in refusal(tmp_path)
    assert len(read(tmp_path, skip_invalid=True)) == 3


def essentials(files):
    """Keep only the lines of an output that the reader needs, so that damage meets them."""
    needed = (
        r".*(GLOBAL\| (Run|Pro)|CELL\||ENERGY\||STRESS\||FORCES|Cell [la]|Ensemble|COORD|ENDED|\d +(Si|Al) |SCF ).*\n"
    )
    outputs = {name: text for name, text in files.items() if name.endswith(".out")}
    return files | {
        name: "".join(line[0] for line in re.finditer(f"(?m)^{needed}", text)) for name, text in outputs.items()
    }


def test_other_ways_of_saving(tmp_path):
    check_ways_of_saving(tmp_path, essentials(NPT))


@pytest.mark.parametrize("files", [{"sp.out": POINT}, NPT], ids=["single point", "md"])
def test_damage(tmp_path, files):
    check_damage(tmp_path, essentials(files), examples=50)
