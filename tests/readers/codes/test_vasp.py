"""Each sample is written here in VASP's own units, signs and order, with constants apart from the reader's."""

import gzip
import tracemalloc

import numpy as np
import pytest

from mlip.core.errors import UserError
from mlip.readers.codes.vasp import common as vasp
from mlip.readers.codes.vasp.vasprun import read_vasprun
from mlip.readers.discovery.files import find_sources
from mlip.readers.raw import NoFrame, UnfinishedStep
from tests.data.samples import assert_same, labelled, load, read, refusal
from tests.paths import CASES
from tests.readers.codes.outputs import EXPECTED
from tests.readers.mishaps import agrees, check_damage, check_ways_of_saving, raw_frames, steps, write_files
from tests.readers.writers.vasp import (
    END,
    FRAMES,
    KBAR,
    OUTPUTS,
    SETTLING,
    outcar,
    outcar_energy,
    outcar_forces,
    outcar_header,
    outcar_iterations,
    vasprun,
    xml_energy,
    xml_results,
)

in_both_files = pytest.mark.parametrize("name", OUTPUTS)


def steps_of(folder, name, text):
    return steps(write_files(folder, {name: text}) / name)


@pytest.mark.parametrize(
    ("name", "output"),
    [*OUTPUTS.items(), ("OUTCAR_run2", outcar), ("relax.txt", outcar), ("vasprun.xml.relax1", vasprun)],
)
def test_output_gives_free_energy_raw_forces_and_ases_stress(tmp_path, name, output):
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(output(FRAMES).encode()))
    assert_same(read(tmp_path), FRAMES, 2e-6)


def test_the_users_units_do_not_scale_dft_output(tmp_path):
    (tmp_path / "OUTCAR").write_text(outcar(FRAMES))
    assert_same(read(tmp_path, energy_unit="Hartree", length_unit="Bohr"), FRAMES, 2e-6)


def test_both_files_of_a_run_under_pressure_give_the_same_frames_and_only_one_is_read(tmp_path):
    write_files(tmp_path, {name: output(FRAMES, PSTRESS=50) for name, output in OUTPUTS.items()})
    printed, stored = (raw_frames(tmp_path / name) for name in OUTPUTS)
    assert all(agrees(one, other) for one, other in zip(printed, stored, strict=True))
    assert stored[0].info["energy"] == pytest.approx(FRAMES[0].calc.results["energy"] + 0.01, abs=1e-5)
    assert stored[0].arrays["move_mask"].sum(axis=1).tolist() == [0, 3, 2, 3]
    dataset = load(tmp_path)
    assert (len(dataset.frames), list(dataset.passed_over)) == (3, ["OUTCAR"])


def test_an_outcar_under_any_name_is_known_by_its_steps(tmp_path):
    files = {"vasprun.xml": vasprun(FRAMES), "md.txt": outcar(FRAMES), "hot.txt": outcar(FRAMES[::2])}
    sources, passed_over = find_sources(str(write_files(tmp_path, files)))
    assert ([source.name for source in sources], list(passed_over)) == (["hot.txt", "vasprun.xml"], ["md.txt"])


def test_the_image_of_a_band_is_read_from_its_outcar(tmp_path):
    sprung = [labelled(atoms, **atoms.calc.results | {"forces": np.ones((4, 3))}) for atoms in FRAMES]
    write_files(tmp_path, {"vasprun.xml": vasprun(sprung, IMAGES=3)})
    assert "keep the OUTCAR" in refusal(tmp_path)
    assert_same(read(write_files(tmp_path, {"OUTCAR": outcar(FRAMES)})), FRAMES, 2e-6)


@in_both_files
@pytest.mark.parametrize(("electrons", "charge"), [(62, None), (61, 1), (62.5, -0.5)])
def test_nelect_gives_the_total_charge(tmp_path, name, electrons, charge):
    frames = read(write_files(tmp_path, {name: OUTPUTS[name](FRAMES[:1], NELECT=electrons)}))
    assert (frames.has("charge").item(), frames.column("charge").item()) == (bool(charge), charge or 0)


def test_the_rounded_valence_of_a_pseudo_hydrogen_is_no_charge(tmp_path):
    text = outcar(FRAMES[:1], NELECT=12.0).replace(" 17.00\n", "  0.33\n")
    assert "charge" not in steps_of(tmp_path, "OUTCAR", text)[0].info


@in_both_files
def test_a_run_in_delta_mode_is_refused(tmp_path, name):
    text = OUTPUTS[name](FRAMES, ML_LMLFF=".TRUE.", ML_MODE="Delta")
    assert "ML_MODE = delta" in refusal(write_files(tmp_path, {name: text}), skip_invalid=True)
    assert_same(read(write_files(tmp_path, {name: text.replace(".TRUE.", "F")})), FRAMES, 2e-6)


def test_what_vasp_prints_to_the_screen_and_text_about_its_files_are_no_data(tmp_path):
    others = {"job.out": " vasp.5.4.4 complex\n POSCAR found :  2 types\n", "notes.txt": "The root is <modeling>."}
    assert len(raw_frames(write_files(tmp_path, others | {"OUTCAR": outcar(FRAMES)}))) == 3


@in_both_files
@pytest.mark.parametrize(
    ("changes", "tags", "why"),
    [
        ((1, 1, 1, 1, 1, 0.1), {}, "NELM"),
        ((1, 1, 1, 1, 1e-3, 1e-5), {}, ""),  # converged in the last iteration allowed
        ((1, 1, 1, 1, 1, 1e-5), {}, "NELM"),  # oscillating
        ((1, 1, 1, 1, 0, 0), {}, "NELM"),  # stuck
        ((1,), {"NELM": 1}, "NELM"),
        ((1, 1, 1, 1, 1e-7, 0), {"EDIFF": 0}, ""),
        ((1, 1, 1, 1, 1e-3, 1e-3), {"EDIFF": 0}, "NELM"),
        (SETTLING, {"ICHARG": 11}, "ICHARG"),
        (SETTLING, {"IALGO": 2}, "ALGO"),
        (SETTLING, {"ALGO": "EVGW0"}, "ALGO"),
        (SETTLING, {"ALGO": "Exact", "IALGO": 90}, ""),
        (SETTLING, {"ALGO": "Normal", "LHFCALC": "T"}, ""),
    ],
)
def test_steps_that_are_not_self_consistent_say_why(tmp_path, name, changes, tags, why):
    (step,) = steps_of(tmp_path, name, OUTPUTS[name](FRAMES[:1], changes, **tags))
    assert why in step.unconverged
    assert bool(why) == bool(step.unconverged)


@pytest.mark.parametrize(
    ("line", "why"),
    [("--- aborting loop EDIFF was not reached (unconverged) ---", "NELM"), (" hard stop encountered!", "LABORT")],
)
def test_vasps_own_word_that_a_step_did_not_converge_is_believed(tmp_path, line, why):
    found = steps_of(tmp_path, "OUTCAR", outcar(FRAMES).replace("  in kB", f"{line}\n  in kB", 1))
    assert [why in step.unconverged for step in found] == [True, False, False]


def test_unconverged_steps_are_counted_and_can_be_kept(caplog):
    assert len(read(CASES / "vasp_unconverged")) == 2
    assert "ran into NELM" in caplog.text
    assert len(read(CASES / "vasp_unconverged", keep_unconverged=True)) == 3


@pytest.mark.parametrize("case", [case for case in EXPECTED if case.startswith("vasp") and "frames" in EXPECTED[case]])
def test_output_that_was_cut_down_by_hand(case):
    frames = raw_frames(CASES / case)
    assert len(frames) == EXPECTED[case]["frames"]
    assert np.mean([frame.info["free_energy"] for frame in frames]) == pytest.approx(EXPECTED[case]["energy_mean"])
    assert np.std([frame.arrays["forces"] for frame in frames]) == pytest.approx(EXPECTED[case]["forces_rms"], abs=1e-5)


def test_the_force_fields_steps_are_no_labels(tmp_path):
    predicted = outcar_forces(FRAMES[1], " (ML)") + outcar_energy(FRAMES[1], "ML ")
    outputs = {
        "OUTCAR": outcar(FRAMES[:1]).replace(END, predicted + END),
        "unmarked.outcar": outcar(FRAMES[:1], ML_FF_LMLFF="T").replace(
            END, outcar_forces(FRAMES[1]) + outcar_energy(FRAMES[1])
        ),
        "vasprun.xml": vasprun(FRAMES[:1]).replace("</modeling>", xml_results(FRAMES[1]) + "</modeling>"),
    }
    for name, text in outputs.items():
        first, second = steps_of(tmp_path, name, text)
        assert first.info["free_energy"] == pytest.approx(FRAMES[0].calc.results["energy"])
        assert second is vasp.FORCE_FIELD_STEP
    assert steps_of(tmp_path, "OUTCAR", outcar_header() + 2 * predicted + END) == 2 * [vasp.FORCE_FIELD_STEP]


def test_in_the_older_order_each_energy_goes_with_the_forces_after_it(tmp_path):
    text = outcar_header()
    for step, atoms in enumerate(FRAMES, 1):
        text += outcar_iterations(step) + outcar_energy(atoms) + outcar_forces(atoms)
    assert_same(read(write_files(tmp_path, {"OUTCAR": text + END})), FRAMES, 2e-6)
    with pytest.raises(UnfinishedStep):
        steps_of(tmp_path, "OUTCAR", text.removesuffix(outcar_forces(FRAMES[2])))


def test_a_step_without_positions_points_to_the_vasprun(tmp_path):
    first, second, third = steps_of(tmp_path, "OUTCAR", outcar(FRAMES).replace(outcar_forces(FRAMES[1]), ""))
    assert "vasprun.xml" in second.reason
    assert np.allclose([first.positions, third.positions], [FRAMES[0].positions, FRAMES[2].positions], atol=1e-6)


def test_the_iterations_of_a_response_do_not_count_against_nelm(tmp_path):
    response = 9 * f"<scstep>{xml_energy(3, 7)}</scstep>" + "</calculation>"
    outputs = {
        "OUTCAR": outcar(FRAMES[:1]).replace(END, outcar_iterations(1, 9 * [1]) + END),
        "vasprun.xml": vasprun(FRAMES[:1]).replace("</calculation>", response),
    }
    for name, text in outputs.items():
        (step,) = steps_of(tmp_path, name, text)
        assert not step.unconverged
        assert step.info["energy"] == pytest.approx(FRAMES[0].calc.results["energy"] + 0.01)


@in_both_files
def test_a_structure_repeated_under_a_field_is_no_frame(tmp_path, name):
    found = steps_of(tmp_path, name, OUTPUTS[name]([FRAMES[0], FRAMES[0], FRAMES[1]], LCALCEPS="T"))
    assert [step is vasp.UNDER_A_FIELD for step in found] == [False, True, False]


def test_a_finished_run_without_a_ground_state_is_not_called_truncated(tmp_path):
    header = vasprun(FRAMES).partition("<calculation>")[0]
    for rest in ("", "<calculation><eigenvalues/></calculation>"):
        assert steps_of(tmp_path, "vasprun.xml", f"{header}{rest}</modeling>") == [vasp.NO_GROUND_STATE]
    assert steps_of(tmp_path, "OUTCAR", outcar_header() + END) == [vasp.NO_GROUND_STATE]


@in_both_files
def test_with_isif_1_there_is_no_stress(tmp_path, name):
    (step,) = steps_of(tmp_path, name, OUTPUTS[name](FRAMES[:1], ISIF=1))
    assert "stress" not in step.info


def test_numbers_that_fill_their_columns(tmp_path):
    results = FRAMES[0].calc.results | {"stress": np.array([1e4, -1e5, -2e5, 1e4, -1e5, 3e4]) * KBAR}
    atoms = FRAMES[0].copy()
    atoms.cell = [[-12, -11, 0], [5, 120, 0], [0, -10, 130]]
    (step,) = steps_of(tmp_path, "OUTCAR", outcar([labelled(atoms, **results)]))
    np.testing.assert_allclose(step.cell, atoms.cell.array)
    np.testing.assert_allclose(step.info["stress"], results["stress"], rtol=1e-6)


def test_a_stress_that_overflowed_is_masked_and_a_force_makes_the_frame_invalid(tmp_path):
    stress, force = -FRAMES[0].calc.results["stress"][1] / KBAR, FRAMES[1].calc.results["forces"][2, 1]
    text = outcar(FRAMES).replace(f"{stress:12.5f}", 12 * "*").replace(f"{force:14.6f}", 14 * "*")
    assert "stress" not in steps_of(tmp_path, "OUTCAR", text)[0].info
    assert refusal(tmp_path).startswith("OUTCAR frame 1: the force on atom 2 is NaN")


@pytest.mark.parametrize(
    ("potentials", "counts", "numbers"),
    [
        (["PAW_PBE Zr_sv 04Jan2005", "PAW_PBE H.75 07Sep2000", "PAW H1.25 07Sep2000"], [1, 1, 2], [40, 1, 1, 1]),
        (["PAW_PBE O 08Apr2002", "PAW_PBE Si/a1b2c3 05Jan2001", "PAW_PBE O 08Apr2002"], [1, 2, 1], [8, 14, 14, 8]),
        (["US Si", "H 1/r potential", "PAW_PBE N 08Apr2002"], [3, 1], [14, 14, 14, 1]),  # the last is not used
    ],
)
def test_the_names_of_potentials(tmp_path, potentials, counts, numbers):
    (step,) = steps_of(tmp_path, "OUTCAR", outcar(FRAMES[:1], potentials=potentials, counts=counts))
    assert step.numbers.tolist() == numbers


def test_a_count_of_four_digits_runs_into_the_one_before(tmp_path):
    atoms = FRAMES[0].repeat((260, 1, 1))
    atoms = labelled(atoms, energy=-1.0, forces=np.zeros((1040, 3)), stress=np.zeros(6))
    (step,) = steps_of(tmp_path, "OUTCAR", outcar([atoms], counts=(32, 1008)))
    assert step.numbers.tolist() == 32 * [79] + 1008 * [29]


@pytest.mark.parametrize(("clipped", "potential", "number"), [("r ", "Zr_sv", 40), ("X ", "Xe", 54), ("S", "Si", 14)])
def test_a_clipped_element_is_taken_from_its_potential(tmp_path, clipped, potential, number):
    text = (CASES / "vasp_zr_as_r/vasprun.xml").read_text().replace("Zr_sv", potential)
    assert steps_of(tmp_path, "vasprun.xml", text.replace("<c>r <", f"<c>{clipped}<"))[0].numbers.tolist() == 2 * [
        number
    ]


@in_both_files
def test_runs_that_were_appended_keep_their_own_elements_and_settings(tmp_path, name):
    second = OUTPUTS[name](FRAMES[1:], ICHARG=11).replace("Au", "Ag")
    found = steps_of(tmp_path, name, OUTPUTS[name](FRAMES[:1]) + second)
    assert [(step.numbers[0], bool(step.unconverged)) for step in found] == [(79, False), (47, True), (47, True)]


def test_a_run_that_was_killed_does_not_cost_the_run_after_it(tmp_path):
    killed = outcar(FRAMES[:1]).replace(END, outcar_iterations(2))
    found = steps_of(tmp_path, "OUTCAR", killed + outcar(FRAMES[1:]))
    assert [isinstance(step, NoFrame) for step in found] == [False, True, False, False]


def test_two_jobs_in_one_outcar_are_refused(tmp_path):
    with pytest.raises(UserError, match="two jobs"):
        steps_of(tmp_path, "OUTCAR", outcar(FRAMES).replace("2(   3)", "9(   3)"))


@in_both_files
@pytest.mark.parametrize("lost", [90, 400, 600])
def test_a_cut_off_last_step_is_refused_or_skipped_and_counted(tmp_path, caplog, name, lost):
    (tmp_path / name).write_text(OUTPUTS[name](FRAMES)[:-lost])
    assert refusal(tmp_path).startswith(f"{name} frame 2: the output is truncated")
    assert_same(read(tmp_path, skip_invalid=True), FRAMES[:2], 2e-6)
    assert "Skipped 1 invalid frame" in caplog.text


def test_damage_inside_a_vasprun_does_not_lose_the_later_steps_in_silence(tmp_path):
    (tmp_path / "vasprun.xml").write_text(vasprun(FRAMES).replace("</calculation>", "</calculation><<", 1))
    assert refusal(tmp_path).startswith("vasprun.xml frame 1: the XML is damaged")


def test_a_title_that_vasp_did_not_escape_and_damage_after_the_last_step_cost_nothing(tmp_path):
    title = '<incar><i type="string" name="SYSTEM">Cu & Au <111></i></incar><parameters>'
    text = vasprun(FRAMES).replace("<parameters>", title).replace("</modeling>", "<structure>\0\0")
    assert len(steps_of(tmp_path, "vasprun.xml", text)) == 3


def test_entities_are_not_expanded(tmp_path):
    text = vasprun(FRAMES).replace("<modeling>", '<!DOCTYPE modeling [<!ENTITY a "aaaa">]><modeling>&a;')
    with pytest.raises(UserError, match="the XML is damaged"):
        steps_of(tmp_path, "vasprun.xml", text)


def test_bands_are_not_held_in_memory(tmp_path):
    bands = "<eigenvalues>" + 30_000 * f"<r>{100 * ' '}-5.0 1.0</r>\n" + "</eigenvalues></calculation>"
    (tmp_path / "vasprun.xml").write_text(vasprun(FRAMES[:1]).replace("</calculation>", bands))
    tracemalloc.start()
    try:
        assert len(list(read_vasprun(str(tmp_path / "vasprun.xml")))) == 1
        assert tracemalloc.get_traced_memory()[1] < len(bands) / 2
    finally:
        tracemalloc.stop()


@in_both_files
def test_other_ways_of_saving(tmp_path, name):
    check_ways_of_saving(tmp_path, {name: OUTPUTS[name](FRAMES)})


@in_both_files
def test_damage(tmp_path, name):
    check_damage(tmp_path, {name: OUTPUTS[name](FRAMES[:2])})
