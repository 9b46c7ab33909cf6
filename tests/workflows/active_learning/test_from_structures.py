"""A loop that begins with no label."""

import importlib.util
import json
import shutil

import ase.io
import numpy as np
import pytest
from ase.build import bulk, molecule

import mlip
from mlip.graph.batch import build_batch
from mlip.models.file.model_file import read_model
from tests.paths import FIXTURES
from tests.samples import labelled
from tests.workflows.active_learning.learning import Learning

TELLING = "learn.calculator=tests.workflows.active_learning.calculators.Telling"
SCRIPT = """units metal
lattice fcc 3.6
region box block 0 2 0 2 0 1
create_box 1 box
create_atoms 1 box
mass 1 63.546
pair_style mlip
pair_coeff * * my_model.safetensors Cu  # the last model takes its place
velocity all create 900 ${learn_seed}
fix 1 all nvt temp 900 900 0.1
run 60
"""


@pytest.fixture
def copper(unbegun):
    unbegun.data.mkdir()
    bulk("Cu").write(unbegun.data / "POSCAR")
    return unbegun


def test_it_goes_from_a_cell_to_a_checked_model_and_says_how_it_ended(copper, capsys):
    words = "learn.frames=8", "learn.atoms=12", "learn.temperature=[300,900]", "optimizer=soap", "trainer.max_steps=20"
    assert copper.run(*words, "learn.rounds=2", "learn.tolerance=1e-4") == 0
    assert "has not converged, with 16 new labels in 2 rounds" in capsys.readouterr().out
    assert copper.status() == "budget" and len(set(copper.paid())) == len(copper.paid()) == 16
    assert read_model(copper.folder).provenance["frames"] == {"train": 14, "valid": 2}

    # The round's error is that of the model before it, on the frames that it selected. One other is a cold crystal.
    frames = [atoms for atoms in copper.new_frames(2) if atoms.info.get("MLIP_temperature") != 30]
    before = mlip.load(copper.folder / "round-1/run")
    assert len(frames) == 7
    errors = [found["forces"] - atoms.get_forces() for found, atoms in zip(before.predict(frames), frames, strict=True)]
    error = np.sqrt(np.mean(np.square(np.concatenate(errors))))
    assert copper.run(*words, "learn.rounds=9", f"learn.tolerance={1.01 * error}") == 0
    assert copper.status() == "converged" and len(copper.paid()) == 16
    page = (copper.folder / "report.html").read_text("utf-8")
    assert all(part in page for part in ("The loop has converged", "What is covered", "surfaces", "Physical checks"))
    assert mlip.evaluate(copper.folder).errors["valid"]["frames"] == 2

    assert copper.run(*words, "learn.rounds=3", f"learn.tolerance={0.99 * error}", "model.width=4") == 0
    assert read_model(copper.folder).spec.arguments.width == 4 and len(copper.paid()) == 24


@pytest.mark.parametrize("name", ["POSCAR", "cu.cif", "cu@1.xyz", "cu.traj", "cu.pwi", "geometry.in"])
def test_a_structure_counts_in_any_format_and_as_windows_saves_it(unbegun, quick, name):
    unbegun.data.mkdir()
    (unbegun.data / "README.md").write_text("My copper")
    options = {"pseudopotentials": {"Cu": "Cu.upf"}} if name.endswith("pwi") else {}
    ase.io.write(file := unbegun.data / name, bulk("Cu"), **options)
    if file.suffix != ".traj":
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert unbegun.by_hand("learn.explore=bulk") == 0
    for atoms in ase.io.read(unbegun.folder / "round-1/to_label.xyz", ":"):
        assert atoms.get_chemical_formula() == "Cu32"
        assert atoms.get_volume() == pytest.approx(32 * bulk("Cu").get_volume(), rel=0.08)


def test_under_pressure_there_is_no_vacuum_by_default(copper):
    assert copper.by_hand("learn.pressure=[20,50]", "learn.frames=10") == 0
    frames = ase.io.read(copper.folder / "round-1/to_label.xyz", ":")
    assert {atoms.info["config_type"] for atoms in frames} == {"bulk", "defects"}


def test_what_is_no_sound_start_is_refused_before_any_label_is_paid_for(copper, capsys):
    def refusal(*words):
        assert copper.run(*words) == 2 and not copper.paid()
        return capsys.readouterr().err

    assert "needs labelled frames" in refusal("learn.rounds=0")
    (script := copper.data.with_name("in.md")).write_text("run 10")
    assert "needs the lines `pair_style mlip`" in refusal(f"learn.script={script}")
    (copper.data / "POSCAR").write_text("Cu\n1.0\n3 0 0\n")
    assert "POSCAR is neither labelled data nor a structure" in refusal()
    (copper.data / "POSCAR").unlink()
    assert "no structure that ASE can read" in refusal()
    alloy = bulk("Cu")
    alloy.info["occupancy"], alloy.arrays["spacegroup_kinds"] = {"0": {"Cu": 0.5, "Au": 0.5}}, np.zeros(1, int)
    alloy.write(copper.data / "alloy.cif")
    assert "partly occupied sites" in refusal()
    frame = molecule("H2O", info={"E": 1.0})
    frame.arrays["F"] = np.ones((3, 3))
    frame.write(copper.data / "frames.xyz")
    assert "_key" in refusal()


@pytest.mark.parametrize("has_labels", [False, True])
def test_each_atoms_inputs_reach_the_calculator_in_every_round(unbegun, quick, has_labels):
    names = {1: "Ni:up", -1: "Ni:down"}
    frames = [bulk("Ni", cubic=True) for _ in range(5 if has_labels else 1)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.05 * has_labels, seed)
        atoms.set_initial_magnetic_moments([1, 1, -1, -1])
        atoms.set_initial_charges([0.5, 0.5, -0.5, -0.5])
        atoms.arrays["castep_custom_species"] = np.array(["Ni:up"] * 2 + ["Ni:down"] * 2)
    unbegun.data.mkdir()
    ase.io.write(unbegun.data / "ni.xyz", [labelled(one, "energy", "forces") if has_labels else one for one in frames])
    assert unbegun.by_hand(TELLING, "learn.rounds=2", "learn.atoms=8") == 0
    told = [json.loads(path.read_text()) for path in unbegun.folder.glob("round-*/**/told.json")]
    assert len(told) >= 8
    for one in told:
        assert set(zip(one["initial_magmoms"], one["initial_charges"], strict=True)) <= {(1, 0.5), (-1, -0.5)}
        assert has_labels or one["castep_custom_species"] == [names[moment] for moment in one["initial_magmoms"]]
    assert "charges" not in read_model(unbegun.folder).spec.outputs
    if not has_labels:  # labels of another magnetic order must not join these
        frames[0].set_initial_magnetic_moments([1] * 4)
        frames[0].write(unbegun.data / "ni.xyz")
        assert unbegun.by_hand(TELLING, "learn.rounds=3") == 2


def test_an_edit_of_the_calculators_module_that_changes_its_labels_is_noticed(copper, quick, monkeypatch, capsys):
    monkeypatch.syspath_prepend(copper.folder.parent)
    module = "from ase.calculators.emt import EMT\ndef make(): return EMT(asap_cutoff={})\n"
    for cutoff, status in (("False", 0), ("False  ", 0), ("True", 2)):
        copper.folder.with_name("edited.py").write_text(module.format(cutoff))
        assert copper.by_hand("learn.calculator=edited.make", "learn.atoms=8") == status
    assert "no longer gives the labels of round 1" in capsys.readouterr().err


def test_a_round_learns_its_labels_even_if_the_last_model_does_better_on_the_validation_frames(learning, quick):
    assert learning.run("optimizer.lr=0.5") == 0
    provenance = read_model(learning.folder).provenance
    assert provenance["init_from"] and provenance["step"]


def test_the_knee_of_the_cohesion_makes_way_for_the_weaker_atoms_of_later_rounds(copper, quick):
    assert copper.run("learn.atoms=8", "learn.explore=bulk") == 0
    assert copper.run("learn.atoms=8", "learn.explore=clusters", "learn.rounds=2") == 0
    before, after = (read_model(copper.folder / f"round-{number}/run").potential() for number in (1, 2))
    strengths = after.strength(build_batch(copper.new_frames(2), 4.0))
    assert after.knee < strengths.quantile(0.2) < before.knee  # but no lower than its floor, where a few atoms are


def test_an_element_that_the_first_round_had_no_room_for_comes_next(copper, quick):
    molecule("N2").write(copper.data / "n2.xyz")
    assert copper.run("learn.frames=1", "learn.rounds=3", "learn.atoms=8") == 0
    assert set(mlip.load(copper.folder).elements) == {"Cu", "N"}


def test_results_may_stay_in_the_frames_folders_and_are_judged_from_the_second_round_on(copper, quick, capsys):
    def compute(number, sign=1):
        for place in (copper.folder / f"round-{number}/frames").iterdir():
            atoms = labelled(ase.io.read(place / "POSCAR"), "energy", "forces", "stress")
            atoms.calc.results["forces"] *= sign
            atoms.write(place / "result.traj")

    words = "learn.rounds=2", "learn.frames=6", "learn.atoms=12", "optimizer=soap", "trainer.max_steps=60"
    assert copper.by_hand(*words) == 0
    (copper.folder / "round-1/frames/0000/INCAR").write_text("ENCUT = 400")
    assert copper.by_hand(*words) == 0 and copper.status() == "waiting"
    compute(1)
    assert copper.by_hand(*words) == 0 and len(copper.new_frames(1)) == 6
    compute(2, -1)
    assert copper.by_hand(*words) == 2 and "forces_sign" in capsys.readouterr().err
    compute(2)
    assert copper.by_hand(*words) == 0 and copper.status() == "budget"


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("lammps"), reason="needs the lammps extra")
def test_the_users_own_lammps_script_explores(copper, quick, capsys):
    (script := copper.data.with_name("my script.in")).write_text(SCRIPT.replace("units metal", "units furlong"))
    words = "learn.rounds=2", "learn.atoms=8", f"learn.script={script}"
    assert copper.run(*words) == 2 and "gave no frame" in capsys.readouterr().err
    script.write_text(SCRIPT)
    assert copper.run(*words) == 0
    assert [(len(atoms), atoms.info["MLIP_kind"]) for atoms in copper.new_frames(2)] == [(16, "script")] * 4


def test_a_loop_of_format_2_carries_on(tmp_path, quick):
    shutil.copytree(FIXTURES / "loop-format-2", tmp_path, dirs_exist_ok=True)
    learning = Learning(tmp_path / "POSCAR", tmp_path)
    words = "learn.rounds=2", "learn.frames=7", "learn.atoms=4", "learn.calculator=ase.calculators.emt.EMT"
    assert learning.by_hand(*words) == 0
    assert read_model(learning.folder).provenance["frames"] == {"train": 12, "valid": 2}
