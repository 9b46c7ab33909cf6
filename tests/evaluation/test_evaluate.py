import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.io import read, write

import mlip
from mlip import MLIPCalculator
from mlip.cli.main import main
from mlip.config.schema import DataConfig
from mlip.evaluation.checks import suite as checks
from mlip.evaluation.checks.subjects import resting_sample
from mlip.models.file.model_file import ModelFile, read_model
from mlip.parallel.world import World
from mlip.preparation.evaluation_sets import load_sets
from mlip.scoring import scores
from tests.evaluation.pages import HOSTILE, Page
from tests.integrations.tiny import alloy, tiny_model
from tests.ranks import run_ranks


def labelled(atoms, labels=("energy", "forces", "stress"), **info):
    calculator = EMT()
    atoms.info |= info | {f"REF_{key}": calculator.get_property(key, atoms) for key in labels if key != "forces"}
    if "forces" in labels:
        atoms.arrays["REF_forces"] = calculator.get_forces(atoms)
    return atoms


def mixed_frames():
    return [
        *(labelled(alloy(seed), config_type="bulk") for seed in range(4)),
        labelled(alloy(4), ["energy"], config_type="bulk"),
        labelled(alloy(5).repeat((1, 2, 1)), ["forces"]),
        labelled(molecule("H2O"), ["energy", "forces"], config_type="water"),
        alloy(6),
    ]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(tmp_path / "a.safetensors")
    Path("data").mkdir()
    write("data/mixed.xyz", mixed_frames())
    write("data/pool.xyz", [alloy(seed) for seed in range(10, 15)])


@pytest.fixture(scope="module")
def five_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("five")
    (folder / "data").mkdir()
    write(folder / "data/train.xyz", [labelled(alloy(seed)) for seed in range(10)])
    write(folder / "data/test_alloy.xyz", [labelled(alloy(seed)) for seed in range(10, 13)])
    words = [f"run_dir={folder / 'run'}", "trainer.max_steps=5", "model.width=8", "data.batch_size=2"]
    assert main(["train", "--datadir", str(folder / "data"), *words]) == 0
    return folder / "run"


def metrics(folder="evaluation"):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_metrics_and_predictions_agree_with_the_calculator_frame_by_frame(here, capsys):
    assert main(["evaluate", "a.safetensors", "data.max_atoms=20", "--datadir", "data", "--dtype", "float64"]) == 0
    calculator, written = MLIPCalculator("a.safetensors", dtype="float64"), read("evaluation/predictions.xyz", ":")
    errors, on_oxygen = {"energy": [], "energy_per_atom": [], "forces": [], "stress": []}, []
    for index, (atoms, out) in enumerate(zip(read("data/mixed.xyz", ":"), written, strict=False)):
        assert out.calc is None  # nothing that ASE would take for a label
        assert (out.info["MLIP_set"], out.info["MLIP_origin"]) == ("mixed", f"mixed.xyz frame {index}")
        given, kept = atoms.info | atoms.arrays, out.info | out.arrays
        for key in ("energy", "forces", "stress")[: 3 if atoms.pbc.any() else 2]:
            predicted = calculator.get_property(key, atoms)
            np.testing.assert_allclose(kept[f"MLIP_{key}"], predicted, atol=1e-7, rtol=0)
            assert (f"REF_{key}" in kept) == (f"REF_{key}" in given)
            if f"REF_{key}" in given:
                np.testing.assert_array_equal(kept[f"REF_{key}"], given[f"REF_{key}"])
                errors[key] += list(np.ravel(predicted - given[f"REF_{key}"]))
        if "REF_energy" in given:
            errors["energy_per_atom"].append(errors["energy"][-1] / len(atoms))
        if "O" in atoms.symbols:
            on_oxygen = errors["forces"][-9:-6]
    expected = {f"{key}_mae": np.abs(values).mean() for key, values in errors.items()}
    expected |= {f"{key}_rmse": np.sqrt(np.square(values).mean()) for key, values in errors.items()}
    assert metrics() == {"mixed": pytest.approx(expected | {"frames": 8}, rel=1e-10), "pool": {"frames": 5}}
    assert len(written) == 13

    rows = {tuple(line.split()[:2]): line.split()[2:] for line in capsys.readouterr().out.splitlines()}
    assert rows["mixed", "bulk"][0] == "5"
    assert rows["mixed", "water"][-2:] == ["-", "-"]
    assert float(rows["mixed", "O"][1]) == pytest.approx(1000 * np.abs(on_oxygen).mean(), rel=0.01)


@pytest.mark.slow
def test_three_ranks_write_the_same_files_as_one(here):
    models = [str(tiny_model(Path(f"{seed}.safetensors").resolve(), seed)) for seed in range(2)]
    words = ["evaluate", *models, "--datadir", str(Path("data").resolve()), "data.max_atoms=24", "--output"]
    assert main([*words, "one"]) == 0
    logs = Path("logs").resolve()
    run_ranks(3, "-m", "mlip", *words, Path("three").resolve(), logs=logs)
    assert sum(log.read_text().count("Errors by set") for log in logs.iterdir()) == 1
    for name in ("metrics.json", "verdict.json", "predictions.xyz", "ranking.csv", "report.html"):
        assert Path("three", name).read_bytes() == Path("one", name).read_bytes(), name


def test_predictions_are_not_read_back_as_labels(here):
    assert main(["evaluate", "a.safetensors", "--datadir", "data"]) == 0
    assert main(["evaluate", "a.safetensors", "--datadir", "evaluation/predictions.xyz", "--output", "again"]) == 0
    assert metrics("again") == {"predictions": pytest.approx(metrics()["mixed"] | {"frames": 13}, rel=1e-5)}


def test_a_committee_ranks_the_unlabelled_frames(here):
    models = ["a.safetensors", str(tiny_model(Path("b.safetensors"), seed=1, cutoff=3.0))]
    assert main(["evaluate", *models, "--datadir", "data", "--dtype", "float64"]) == 0
    rows = list(csv.DictReader(Path("evaluation/ranking.csv").read_text().splitlines()))
    assert sorted(int(row["index"]) for row in rows) == list(range(7, 13))
    assert rows == sorted(rows, key=lambda row: -float(row["forces_std"]))
    committee = MLIPCalculator(models, dtype="float64")
    for row in rows:
        atoms = read("evaluation/predictions.xyz", int(row["index"]))
        assert atoms.info["MLIP_origin"] == row["origin"]
        assert atoms.info["MLIP_energy"] == pytest.approx(committee.get_potential_energy(atoms), abs=1e-6)
        spread = committee.results["forces_std"]
        np.testing.assert_allclose(atoms.arrays["MLIP_forces_std"], spread, atol=1e-7)
        assert float(row["forces_std"]) == pytest.approx(np.linalg.norm(spread, axis=1).max(), rel=1e-4)
        assert float(row["energy_std"]) == pytest.approx(committee.results["energy_std"], rel=1e-4)

    assert main(["evaluate", models[0], "--datadir", "data/pool.xyz"]) == 0
    assert not Path("evaluation/ranking.csv").exists()
    assert "accuracy was not measured" in Page().text


def test_text_from_files_is_escaped_and_the_report_needs_no_network(here, capsys):
    texts = [HOSTILE, 'a "quote"', "ends in \\", "two\nlines \x1b[2J", "", "é = 水"]
    frames = [labelled(alloy(seed), config_type=text, after=seed) for seed, text in enumerate(texts)]
    write("<b>$_$.traj", frames)
    model = read_model("a.safetensors")
    ModelFile(model.spec, model.tensors, {"<i>": {"path": HOSTILE}}).save(Path("a.safetensors"))
    assert main(["evaluate", "a.safetensors", "--datadir", "<b>$_$.traj"]) == 0
    page = Page()
    assert "script" not in page.tags
    assert all(text in page.text for text in (HOSTILE, f"path: {HOSTILE}", "<i>", "<b>$_$.traj frame 0"))
    assert len(page.links) == 4  # energy and stress; a .traj file drops REF_forces
    assert all(link.startswith("data:image/png") for link in page.links)
    assert "\x1b" not in capsys.readouterr().out
    written = [atoms.info for atoms in read("evaluation/predictions.xyz", ":")]
    assert [info["after"] for info in written] == list(range(6))
    assert [info.get("config_type") for info in written] == [*texts[:3], "two?lines ?[2J", None, texts[5]]


def test_the_worst_frame_is_named_even_if_the_plots_leave_it_out(here, monkeypatch):
    frames = [labelled(alloy(seed)) for seed in range(12)]
    frames[7].arrays["REF_forces"][0] += 50
    write("many.xyz", frames)
    monkeypatch.setattr(scores, "PLOTTED", 1)
    assert main(["evaluate", "a.safetensors", "--datadir", "many.xyz"]) == 0
    assert Page().text.partition("Largest force errors")[2].partition("many.xyz ")[2].startswith("frame 7")


def test_more_sets_than_colours_are_plotted_as_one(here):
    for seed in range(9):
        write(f"data/{seed}.xyz", labelled(alloy(seed), ["energy"]))
    assert main(["evaluate", "a.safetensors", "--datadir", "data"]) == 0
    assert "all 10 sets" in Page().text


def test_a_model_that_predicts_nan_fails_and_leaves_valid_json(here):
    model = read_model("a.safetensors")
    # Finite in the file, and infinite in float32.
    tensors = {name: t.double() * 1e300 if "readout" in name else t for name, t in model.tensors.items()}
    ModelFile(model.spec, tensors, {}).save(Path("a.safetensors"))
    assert main(["evaluate", "a.safetensors", "--datadir", "data", "--checks"]) == 0
    assert metrics()["mixed"]["forces_rmse"] is None
    written = json.loads(Path("evaluation/verdict.json").read_text(), parse_constant=pytest.fail)
    assert (written["level"], written["config_types"][0]["forces_rmse"]) == ("fail", None)
    assert {name: check["level"] for name, check in written["checks"].items()} == metrics()["mixed"]["checks"]
    assert all(text in Page().text for text in ("Do not trust", "not finite", "blew up"))


def test_training_ends_with_a_report_that_flags_five_steps(five_steps):
    text = Page(five_steps / "report.html").text
    assert all(words in text for words in ("Do not trust this model", "only 5 step", "Learning curves", "Provenance"))
    assert "fewer than 20 training frames: Cu, Au." in text


@pytest.mark.parametrize("part", [".", "model.safetensors", "checkpoints/step-5"])
def test_without_datadir_the_runs_own_test_frames_are_used(here, five_steps, part):
    before = (five_steps / "report.html").stat().st_mtime_ns
    assert main(["evaluate", str(five_steps / part)]) == 0
    of_the_run = metrics(five_steps)["test_alloy"]
    if part.startswith("checkpoints"):  # the uncertainty is calibrated after the last one
        of_the_run = {key: value for key, value in of_the_run.items() if "uncertainty" not in key}
    assert metrics()["test_alloy"] == of_the_run
    assert list(metrics()) == ["test_alloy"]
    assert "Learning curves" in Page().text
    assert (five_steps / "report.html").stat().st_mtime_ns == before


def test_own_frames_that_changed_or_moved_are_refused(here, capsys):
    write("data/train.xyz", [labelled(alloy(seed)) for seed in range(10)])
    Path("data/mixed.xyz").unlink()
    assert main(["train", "--datadir", "data", "run_dir=run", "trainer.max_steps=1", "model.width=8"]) == 0
    assert main(["evaluate", "run"]) == 0
    assert metrics() == metrics("run")
    assert "no test frames, so its validation frames" in capsys.readouterr().err
    write("data/train.xyz", [labelled(alloy(seed)) for seed in range(20, 30)])
    assert main(["evaluate", "run"]) == 2
    assert "no longer gives the run's own frames for valid" in capsys.readouterr().err
    shutil.move("data", "elsewhere")
    assert main(["evaluate", "run"]) == 2
    assert "no longer at" in capsys.readouterr().err


def test_mistakes_get_exit_2_and_write_nothing(here, five_steps, capsys):
    whole = Path("a.safetensors").read_bytes()
    Path("cut.safetensors").write_bytes(whole[:-100])
    Path("new.safetensors").write_bytes(re.sub(rb'(?<=format_version\\": )\d', b"9", whole))
    write("methane.xyz", molecule("CH4"))
    mistakes = {
        "cut.safetensors": "truncated",
        "data/pool.xyz": "not an mlip model",
        "new.safetensors": "install a newer mlip",
        "data": "does not exist",
        "a.safetensors": "does not record its data",
        "data.max_atoms=5": "no MODEL",
        "a.safetensors --checks --check-seconds nan": "a time above 0",
        "a.safetensors --checks --check-temperature -5": "a temperature above 0 K",
        "a.safetensors --check-temperature 900": "above 0 K, and --checks",
        "a.safetensors --datadir data seed=1": "takes data.KEY=VALUE",
        "a.safetensors --datadir methane.xyz": "the set methane has C, which the model does not know",
        "a.safetensors --datadir data --output a.safetensors": "cannot write in",
        f"{five_steps} --output {five_steps}": "is a run's folder",
    }
    for words, message in mistakes.items():
        assert main(["evaluate", *words.split()]) == 2, words
        assert message in capsys.readouterr().err, words
    assert not list(Path().glob("evaluation/*"))


def test_checks_appear_in_the_report_and_keep_to_their_time(here, five_steps, capsys):
    assert main(["evaluate", str(five_steps), "--checks", "--check-seconds", "1e-9"]) == 0
    text = Page().text
    assert all(title in text for title in ("Dimer curves", "Total energy in NVE", "at 600 K", "Equation of state"))
    assert text.count("incomplete: time ran out after 1 of") == 2
    assert capsys.readouterr().out.count("\n  incomplete ") == 4
    unfinished = dict.fromkeys(("equation_of_state", "crystal", "nve", "heating"), "incomplete")
    assert metrics() == {"test_alloy": metrics(five_steps)["test_alloy"] | {"checks": {"dimers": "pass"} | unfinished}}
    assert "Dynamics began at test_alloy.xyz frame" in text


@pytest.mark.parametrize(
    ("words", "source"),
    [
        ([], "a rough guide"),  # the frames have a lone atom of copper only
        (["data.lone_atom_energies={Au:3.8}"], "the data's lone atoms give"),
        (["data.lone_atom_energies={Au:3.8}", "data.use_lone_atoms=false"], "a rough guide"),
    ],
)
def test_cohesion_is_judged_by_lone_atoms_only_if_the_model_took_them_all(tmp_path, monkeypatch, words, source):
    monkeypatch.setattr(checks.Suite, "allowed", lambda _, check: 100 if check == "cohesion" else -1)
    monkeypatch.setattr("mlip.evaluation.plots.Chart.image", lambda chart: "")
    dimers = [Atoms("CuAu", [(0, 0, 0), (0, 0, 2.2 + n / 20)]) for n in range(6)]
    frames = [labelled(atoms, ["energy", "forces"]) for atoms in (*dimers, Atoms("Cu"))]
    model = mlip.train(frames, *words, f"run_dir={tmp_path}", "trainer.max_steps=1", "model.width=8")
    (text,) = (text for _, text in mlip.evaluate(model, frames, checks=True).findings if "is bound by" in text)
    assert source in text


def test_an_accurate_model_whose_checks_ran_out_of_time_has_not_passed(here, monkeypatch):
    monkeypatch.setattr(checks, "SECONDS", 0.0)
    atoms, calculator = molecule("H2O"), MLIPCalculator(tiny_model(Path("water.safetensors"), elements=(1, 8)))
    atoms.arrays["REF_forces"] = calculator.get_forces(atoms)
    evaluation = mlip.evaluate("water.safetensors", [atoms], checks=True)
    assert evaluation.verdict == "Accurate on these frames; the physical checks are incomplete"
    assert evaluation.level == "caution"
    unfinished = "vibrations", "cohesion", "separation", "nve", "heating"
    assert evaluation.checks == {"dimers": "pass"} | dict.fromkeys(unfinished, "incomplete")


def test_the_checks_start_from_a_frame_that_could_be_stable(here):
    frames = [alloy(seed) for seed in range(4)]
    for energy, atoms in enumerate(frames):
        atoms.info |= {"REF_energy": float(energy), "REF_stress": np.zeros(6)}
    frames[0].info["REF_stress"] = np.full(6, -0.5)  # 80 GPa
    frames[1].info["config_weight"] = 0.0
    write("starts.xyz", frames)
    calculator = MLIPCalculator("a.safetensors")
    sets = load_sets(DataConfig("starts.xyz"), calculator.engine.capabilities.reach.cutoff).sets
    starts = checks.starting_frames(calculator, scores.score_sets(calculator.engine, sets, World(), 1000))
    assert [origin[-1] for origin, _ in starts] == ["2", "3", "0", "1"]
    assert resting_sample(sets["starts"].select([0, 2, 3])).origin.endswith("2")
    assert resting_sample(sets["starts"].select([0])) is None
