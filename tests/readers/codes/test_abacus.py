"""The samples are runs of ABACUS 3.10.1 on two silicon atoms, one labelled Si1, with smearing, in an oblique cell."""

import re

import numpy as np
import pytest

from tests.data.samples import read, refusal
from tests.readers.codes.outputs import assert_gradients, files_of
from tests.readers.mishaps import agrees, check_damage, check_ways_of_saving, raw_frames, steps, write_files

BOHR, KBAR = 0.52917721, 1 / 1602.1766
SCF = files_of("abacus/scf")["running_scf.log"]
RELAX, MD = files_of("abacus/cell_relax"), files_of("abacus/npt")
CELL = 10.2 * BOHR * np.array([[0.51, 0.5, 0.01], [0.5, 0.0, 0.49], [0.02, 0.5, 0.5]])  # as in STRU
FORCE = np.array([0.5839923794, 0.5876128247, 0.2547488744])
PRESSURE = np.array([60.1656098102, 59.548131527, 59.1243243153, -41.7614430898, -53.0109883328, -5.8495604861])


def newer(text):
    """Reword a log as the versions after 3.10 do, which count the steps of MD from one."""
    text = re.sub(r"DYNAMICS : (\d+)", lambda match: f"DYNAMICS: {int(match[1]) + 1}", text)
    text = text.replace("charge density convergence is achieved", "#SCF IS CONVERGED#").replace("taud_Si1", "Si")
    text = text.replace("final etot is", "#TOTAL ENERGY#").replace("lattice constant", "Lattice constant")
    return text.replace("TOTAL-FORCE (eV/Angstrom)", "#TOTAL-FORCE (eV/Angstrom)#").replace(
        "TOTAL-STRESS (KBAR)", "#TOTAL-STRESS (kbar)#"
    )


def older_dump(frames):
    """Return a dump as before 3.1.4: the lattice constant in Bohr, and positions in multiples of it."""
    text = ""
    for step, frame in enumerate(frames):
        text += f"MDSTEP:  {step}\nLATTICE_CONSTANT: 10.2\nLATTICE_VECTORS\n"
        text += "".join("  {} {} {}\n".format(*row) for row in frame.cell / (10.2 * BOHR))
        text += "INDEX    LABEL    POSITIONS    FORCE (eV/Angstrom)\n"
        table = np.hstack([frame.positions / (10.2 * BOHR), frame.arrays["forces"]])
        text += "".join(f"  {atom}  Si  {' '.join(map(str, row))}\n" for atom, row in enumerate(table))
    return text


def frames_of(folder, files):
    return raw_frames(write_files(folder, files))


def assert_all_agree(frames, expected):
    assert len(frames) == len(expected)
    assert all(agrees(one, other) and agrees(other, one) for one, other in zip(frames, expected, strict=True))


@pytest.mark.parametrize("files", [{"running_scf.log": SCF}, {"renamed": newer(SCF)}], ids=["3.10", "newer"])
def test_a_single_point(tmp_path, files):
    (frame,) = frames_of(tmp_path, files)
    assert frame.numbers.tolist() == [14, 14] and frame.pbc.all()
    np.testing.assert_allclose(frame.cell, CELL, atol=1e-6)
    np.testing.assert_allclose(frame.positions, [[0, 0, 0], [0.27, 0.24, 0.25]] @ CELL, atol=1e-6)
    assert frame.info["energy"] == pytest.approx(-212.5548927, abs=1e-6)
    np.testing.assert_allclose(frame.arrays["forces"], [FORCE, -FORCE])
    np.testing.assert_allclose(frame.info["stress"], -KBAR * PRESSURE, atol=1e-8)


def test_cartesian_coordinates_are_multiples_of_the_lattice_constant(tmp_path):
    (frame,) = frames_of(
        tmp_path, {"a": SCF.replace("\nDIRECT COORDINATES", "\nCARTESIAN COORDINATES ( UNIT = 10.2 Bohr ).")}
    )
    np.testing.assert_allclose(frame.positions[1], 10.2 * BOHR * np.array([0.27, 0.24, 0.25]), atol=1e-6)


def test_in_md_forces_and_stress_are_the_gradients_of_the_energy(tmp_path):
    frames = frames_of(tmp_path, MD)
    assert len(frames) == 4
    assert_gradients(frames, tolerance=0.1)
    assert_all_agree(raw_frames(tmp_path / "MD_dump"), frames)


def test_each_step_of_a_relaxation_has_its_own_cell(tmp_path):
    frames = frames_of(tmp_path, RELAX)
    volumes = re.findall(r"Volume \(A\^3\) = (\S+)", RELAX["running_cell-relax.log"])[:3]
    np.testing.assert_allclose([abs(np.linalg.det(frame.cell)) for frame in frames], np.array(volumes, float), 1e-5)
    assert_gradients(frames[1:], tolerance=0.1)  # the first step is too long for the trapezoid rule


def test_other_versions_of_the_log_and_the_dump(tmp_path):
    frames = frames_of(tmp_path / "a", MD)
    assert_all_agree(frames_of(tmp_path / "b", MD | {"running_md.log": newer(MD["running_md.log"])}), frames)
    assert_all_agree(frames_of(tmp_path / "c", MD | {"MD_dump": older_dump(frames)}), frames)


def test_a_dump_at_a_stride_and_one_that_another_run_has_added_to(tmp_path):
    frames, blocks = frames_of(tmp_path / "a", MD), re.split("(?=MDSTEP)", MD["MD_dump"])[1:]
    assert_all_agree(frames_of(tmp_path / "b", MD | {"MD_dump": "".join(blocks[::2])}), frames[::2])
    assert "md_dumpfreq" in steps(tmp_path / "b")[1].reason
    assert_all_agree(frames_of(tmp_path / "c", MD | {"MD_dump": MD["MD_dump"] + older_dump(frames[::-1])}), frames)


def test_nelec_and_nelec_delta_give_the_total_charge(tmp_path):
    added = SCF.replace(
        " occupied bands", " nelec_delta is NOT zero, please make sure! nelec_delta:  = 1\n occupied bands"
    )
    assert read(write_files(tmp_path / "a", {"running_scf.log": added})).column("charge").tolist() == [-1]
    stated = files_of("abacus/unconverged")["running_scf.log"].replace("has not been achieved", "")  # with nelec 7
    assert read(write_files(tmp_path / "b", {"running_scf.log": stated})).column("charge").tolist() == [1]
    stated = re.sub(r"[5-8]/8 kpoint", "", stated)
    assert "keep the INPUT" in refusal(write_files(tmp_path / "b", {"running_scf.log": stated}))
    assert read(write_files(tmp_path / "b", {"INPUT": "nelec  7 #electrons\n"})).column("charge").tolist() == [1]


def test_an_unconverged_step_is_left_out_unless_it_is_kept(tmp_path):
    write_files(tmp_path, {"two_runs.log": SCF + files_of("abacus/unconverged")["running_scf.log"]})
    assert len(read(tmp_path)) == 1
    assert len(read(tmp_path, keep_unconverged=True)) == 2


def test_a_failed_cycle_of_md_is_counted_though_it_prints_no_energy(tmp_path):
    cycles = re.sub(r".*E_KohnSham.*\n", "", MD["running_md.log"])
    log = re.sub(
        r"charge density convergence is achieved\n.*", "!! convergence has not been achieved @_@", cycles, count=2
    )
    found = steps(write_files(tmp_path, MD | {"running_md.log": log}))
    assert [bool(step.unconverged) for step in found] == [True, True, False, False]


@pytest.mark.parametrize(
    ("files", "mend"),
    [
        ({"running_nscf.log": SCF.replace(" SETUP K-POINTS", " NONSELF-CONSISTENT")}, "use the output of the SCF run"),
        ({"running_scf.log": SCF.replace("ksdft_pw", "dp")}, "force field"),
        ({"running_scf.log": SCF.replace("taud_Si11", "taud_Si_empty1")}, "ghost"),
        ({"MD_dump": MD["MD_dump"]}, "running_md.log"),
    ],
)
def test_a_sound_file_with_no_frame_says_why(tmp_path, files, mend):
    (step,) = steps(write_files(tmp_path, files))
    assert mend in step.reason


@pytest.mark.parametrize(("mark", "extra"), [("E_KohnSham", 0), ("TOTAL-FORCE", 250), ("TOTAL-STRESS", 0)])
def test_a_log_cut_short(tmp_path, mark, extra):
    text = RELAX["running_cell-relax.log"]
    write_files(tmp_path, {"running_cell-relax.log": text[: text.rindex(mark) + extra]})
    assert "truncated" in refusal(tmp_path)
    assert len(read(tmp_path, skip_invalid=True)) == 2


def test_a_dump_cut_short(tmp_path):
    write_files(tmp_path, MD | {"MD_dump": MD["MD_dump"][:-100]})
    assert "truncated" in refusal(tmp_path)
    assert len(read(tmp_path, skip_invalid=True)) == 3


def essentials(files):
    """Drop the k-points, the iterations and the like, so that damage meets the lines that the reader needs."""
    tables = r"(TOTAL-(FORCE|STRESS)|Lattice vectors|(?<=\n)DIRECT COORD).*\n(.*\n){4}"
    needed = rf"(READING GEN|lattice constant \(B|TOTAL ATOM|STEP OF|final etot|!FINAL).*\n|{tables}"
    logs = {name: text for name, text in files.items() if name.endswith(".log")}
    return files | {name: "".join(part[0] for part in re.finditer(needed, text)) for name, text in logs.items()}


def test_other_ways_of_saving(tmp_path):
    check_ways_of_saving(tmp_path, essentials(MD))


@pytest.mark.parametrize("files", [RELAX, MD], ids=["relaxation", "md"])
def test_damage(tmp_path, files):
    check_damage(tmp_path, essentials(files), examples=50)
