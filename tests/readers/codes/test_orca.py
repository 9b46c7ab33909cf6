"""The outputs have ORCA 5's layout, cut down to the lines that matter, with constants apart from the reader's."""

import numpy as np
import pytest
from ase import Atoms

from mlip.readers.discovery.files import find_sources
from mlip.readers.raw import NoFrame
from tests.data.samples import assert_same, labelled, molecules, read, refusal, write
from tests.readers.mishaps import check_damage, check_ways_of_saving, raw_frames, steps, write_files
from tests.readers.writers.orca import (
    BOHR,
    END,
    GRADIENT,
    HARTREE,
    RULE,
    WATER,
    columns,
    energy,
    engrad,
    gradient,
    header,
    structure,
)

DIPOLE = "Total Dipole Moment    :      0.40000      -0.30000       0.10000\n"
DISPERSION = "Dispersion correction           -0.000158427\n"


MP2_GRADIENT = "The final MP2 gradient\n" + "".join(f"{i:3}: {columns(row)}" for i, row in enumerate(GRADIENT))
MP2_GRADIENT += "\nNORM OF THE MP2 GRADIENT:  0.04\nMP2 TOTAL ENERGY:      -76.400000000 Eh\n"
RELAXATION = header("! PBE def2-SVP Opt") + structure() + energy() + gradient()
RELAXATION += structure(WATER * 1.01) + energy(-76.41) + gradient(GRADIENT / 2)
RELAXATION += "   *** FINAL ENERGY EVALUATION AT THE STATIONARY POINT ***\n"
RELAXATION += structure(WATER * 1.02) + energy(-76.42) + DIPOLE + END
FIRST = labelled(Atoms("OHH", WATER), energy=-76.4 * HARTREE, forces=-GRADIENT * HARTREE / BOHR)


def output(folder, text):
    return write_files(folder, {"job.out": text})


def reasons(folder):
    return [step.reason for step in steps(folder) if isinstance(step, NoFrame)]


def test_a_relaxation(tmp_path):
    second = labelled(Atoms("OHH", WATER * 1.01), energy=-76.41 * HARTREE, forces=FIRST.get_forces() / 2)
    last = labelled(Atoms("OHH", WATER * 1.02), energy=-76.42 * HARTREE)
    assert_same(read(output(tmp_path, RELAXATION), length_unit="Bohr"), [FIRST, second, last], 1e-4)
    np.testing.assert_allclose(raw_frames(tmp_path)[2].info["dipole"], np.array([0.4, -0.3, 0.1]) * BOHR, atol=1e-6)


@pytest.mark.parametrize(
    "results",
    [
        DISPERSION + energy() + gradient(GRADIENT * 9, "DISPERSION GRADIENT\n") + gradient(),
        energy() + gradient(heading=f"CARTESIAN GRADIENT (NUMERICAL)\n{RULE}"),
        energy()
        + gradient(heading=f"CARTESIAN GRADIENT\n{RULE}WARNING: THERE ARE 3 CONSTRAINED CARTESIAN COORDINATES\nx\n"),
        MP2_GRADIENT + energy(),
        "    DE(CIS) =      0.200000000 Eh (Root  1)\n" + energy() + gradient(),
    ],
    ids=["dispersion", "numerical", "constrained", "MP2", "excited"],
)
def test_each_kind_of_gradient(tmp_path, results):
    assert_same(read(output(tmp_path, header("! EnGrad") + structure() + results + END)), [FIRST], 1e-4)


def test_a_spectrum_gives_the_ground_state(tmp_path):
    results = "    DE(CIS) =      0.200000000 Eh (Root  1)\n" + energy(-76.2) + DIPOLE
    (frame,) = raw_frames(output(tmp_path, header("%tddft nroots 5 end") + structure(state=(-1, 2)) + results + END))
    assert frame.info == {"energy": pytest.approx(-76.4), "charge": -1, "spin": 2}


@pytest.mark.parametrize(("its_energy", "has_forces"), [(-76.4, True), (-76.3, False)])
def test_a_gradient_without_the_dispersion_needs_the_engrad_of_that_run(tmp_path, its_energy, has_forces):
    text = header("! B2PLYP D3 EnGrad") + structure() + MP2_GRADIENT + DISPERSION + energy() + DIPOLE + END
    (frame,) = raw_frames(write_files(tmp_path, {"job.out": text, "input.engrad": engrad(its_energy)}))
    assert ("forces" in frame.arrays) == has_forces != bool(frame.lost) and "dipole" not in frame.info


def test_a_run_counts_once_and_the_users_own_frames_are_no_part_of_it(tmp_path):
    xyz = "3\nCoordinates from ORCA-job input E -76.4\nO 0 0 0\nH 1 0 0\nH 0 1 0\n"
    beside = dict.fromkeys(("input.xyz", "input_trj.xyz", "input.001.xyz"), xyz) | {"job_atom53.out": RELAXATION * 2}
    write_files(tmp_path, {"job.out": RELAXATION, "input.engrad": engrad()} | beside)
    write(tmp_path / "job.xyz", molecules(1))
    sources, passed_over = find_sources(str(tmp_path))
    assert [source.name for source in sources] == ["job.out", "job.xyz"]
    assert not any(why.may_be_frames for why in passed_over.values())


def test_an_engrad_alone_takes_its_state_from_the_input(tmp_path):
    write_files(tmp_path, {"a.engrad": engrad(), "a.inp": "! PBE EnGrad\n* xyzfile 1 2 start.xyz\n"})
    assert_same(read(tmp_path), [FIRST], 1e-4)
    assert raw_frames(tmp_path)[0].info == {"charge": 1, "spin": 2, "energy": -76.4}


@pytest.mark.parametrize(("second", "energies"), [("! PBE SVP", [-76.4, -76.5]), ("! CCSD(T) SVP", [-76.4])])
def test_jobs_at_another_level_are_left_out(tmp_path, second, energies):
    text = header("! PBE SVP EnGrad", "$new_job", second) + structure() + energy() + gradient()
    text += "$$$$$$$$$$$$$$$$  JOB NUMBER  2 $$$$$$$$$$$$$$\n" + structure(WATER * 1.1) + energy(-76.5) + END
    assert [frame.info["energy"] for frame in raw_frames(output(tmp_path, text))] == energies
    assert len(reasons(tmp_path)) == 2 - len(energies)


@pytest.mark.parametrize(
    ("block", "last", "words"),
    [
        ("", ("H", 0), "ghost"),
        ("", ("Q", 1), "point charges"),
        ("", ("Mg>", 2), "point charges"),
        ('%pointcharges "water.pc"', ("H", 1), "point charges"),
        ("%casscf nel 4 norb 4 nroots 3 end", ("H", 1), "several roots"),
    ],
)
def test_what_no_model_can_learn_is_counted(tmp_path, block, last, words):
    output(tmp_path, header(block) + structure(nuclei=(("O", 8), ("H", 1), last)) + energy() + END)
    assert words in reasons(tmp_path)[0] and not raw_frames(tmp_path)


def test_dummy_atoms_are_dropped(tmp_path):
    text = header() + structure(nuclei=(("O", 8), ("XX", 0), ("H", 1))) + energy() + gradient() + END
    (frame,) = raw_frames(output(tmp_path, text))
    np.testing.assert_allclose(frame.arrays["forces"], -GRADIENT[[0, 2]] / BOHR, atol=1e-7)
    assert frame.numbers.tolist() == [8, 1]


@pytest.mark.parametrize(
    "results",
    [
        "   *   SCF NOT CONVERGED AFTER 125 CYCLES   *\n" + energy(),
        energy(remark=" (Wavefunction not fully converged!)"),
    ],
)
def test_an_unconverged_step_is_marked(tmp_path, results):
    (step,) = steps(output(tmp_path, header() + structure() + results + END))
    assert "did not converge" in step.unconverged


@pytest.mark.parametrize("last_words", ["1.0706", "-76.41", "-76.410000000000\n", "0.015000000    0.010"])
def test_an_output_cut_short(tmp_path, last_words):
    output(tmp_path, RELAXATION[: RELAXATION.index(last_words) + len(last_words)])
    assert "job.out frame 1: the output is truncated" in refusal(tmp_path)
    assert len(read(tmp_path, skip_invalid=True)) == 1


def test_an_engrad_cut_short(tmp_path):
    assert "truncated" in refusal(write_files(tmp_path, {"a.engrad": engrad()[:-4]}))


@pytest.mark.parametrize("files", [{"job.out": RELAXATION, "job.engrad": engrad()}, {"job.engrad": engrad()}])
def test_ways_of_saving(tmp_path, files):
    check_ways_of_saving(tmp_path, files)


@pytest.mark.parametrize("files", [{"job.out": RELAXATION}, {"job.engrad": engrad()}])
def test_damage(tmp_path, files):
    check_damage(tmp_path, files, examples=40)
