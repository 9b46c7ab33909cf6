import json
import runpy
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from ase.calculators.emt import EMT
from scipy.spatial.transform import Rotation

import mlip
from mlip import plugins
from mlip.cli.main import main
from mlip.config.schema import DataConfig
from tests.integrations.tiny import alloy
from tests.models.potentials import crystal
from tests.ranks import ROOT, run_ranks
from tests.samples import TINY, difference, mixed_frames, train, weights
from tests.workflows.runs import signal_at

FIXTURES = ROOT / "tests/fixtures/format-1/runs"
SHORT = [*TINY, "trainer.max_steps=6"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["soap", "adamw", "muon"], ids=["tesseral", "painn", "schnet"])
def model(request):
    return mlip.load(FIXTURES / request.param / "final.safetensors", dtype="float64")


@pytest.fixture(scope="module")
def by_command(small_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("by_command")
    assert train(small_data, folder, *SHORT) == 0
    return folder


@pytest.fixture
def lists(small_data):
    return {name: ase.io.read(small_data / f"{name}.xyz", ":") for name in ("train", "valid", "test")}


def test_the_public_names():
    """A name can be added here, and never removed."""
    names = "MLIPCalculator Model TrainingError UserError Watch evaluate keep_freed_memory load train"
    assert mlip.__all__ == names.split()
    assert plugins.__all__ == "Backbone Envelope Loss LossConfig ModelConfig ModelSpec Neighborhood Role number".split()  # noqa: SIM905
    assert all(getattr(module, name) for module in (mlip, plugins) for name in module.__all__)
    assert issubclass(mlip.UserError, ValueError)


def test_lists_in_a_thread_give_the_commands_model(lists, by_command, tmp_path):
    with ThreadPoolExecutor() as pool:
        model = pool.submit(mlip.train, lists, *SHORT).result()
    assert model.path.parent.parent == tmp_path / "runs"
    assert difference(weights(model.path.parent), weights(by_command)) == 0
    assert (model.path.parent / "metrics.json").read_text() == (by_command / "metrics.json").read_text()


@pytest.mark.slow
def test_one_list_is_split_as_one_file_is(tmp_path):
    ase.io.write("all.xyz", mixed_frames(20))
    frames = ase.io.read("all.xyz", ":")
    for name, given in {"path": tmp_path / "all.xyz", "list": frames, "iterator": iter(frames)}.items():
        mlip.train(given, *SHORT, f"run_dir={name}")
        assert difference(weights(tmp_path / name), weights(tmp_path / "path")) == 0
    assert json.loads((tmp_path / "list/metrics.json").read_text())["test"]["frames"] == 2


def test_labels_in_info_and_arrays_count_and_the_frames_are_left_alone(lists, by_command, tmp_path):
    for atoms in (atoms for frames in lists.values() for atoms in frames):
        for key, value in atoms.calc.results.items():
            (atoms.arrays if key == "forces" else atoms.info)[f"REF_{key}"] = value
        atoms.calc = None
    before = [(set(atoms.info), set(atoms.arrays), atoms.positions.copy()) for atoms in lists["train"]]
    mlip.train(lists, *SHORT, "run_dir=run")
    assert difference(weights(tmp_path / "run"), weights(by_command)) == 0
    for atoms, (info, arrays, positions) in zip(lists["train"], before, strict=True):
        assert (set(atoms.info), set(atoms.arrays)) == (info, arrays) and (atoms.positions == positions).all()


def test_ctrl_c_saves_and_the_same_call_carries_on(lists, by_command, tmp_path, monkeypatch):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    signal_at(monkeypatch, 3, signal.SIGINT)
    try:
        with pytest.raises(KeyboardInterrupt, match="stopped at step 3"):
            mlip.train(lists, *SHORT, "run_dir=run")
    finally:
        signal.signal(signal.SIGINT, previous)
    for _ in range(2):  # the second finds it finished
        assert mlip.train(lists, *SHORT, "run_dir=run").elements == ("Cu", "Au")
    assert difference(weights(tmp_path / "run"), weights(by_command)) == 0


def test_fine_tuning_starts_from_a_path_or_a_model_whose_file_may_have_changed(lists, by_command, tmp_path):
    mlip.load(by_command).save("start.safetensors")
    model, words = mlip.load("start.safetensors"), ("finetune=lora", "optimizer.lr=0.01", "trainer.max_steps=2")
    tuned = mlip.train(lists, *words, "run_dir=in_place", init_from=model)
    assert str(model.path) in (tuned.path.parent / "config.yaml").read_text()
    shutil.copy(tuned.path, model.path)
    for _ in range(2):  # the second finds the run finished, though the model's copy has another place
        mlip.train(lists, *words, "run_dir=changed", init_from=model)
    mlip.train(lists, *words, "run_dir=by_path", init_from=by_command)
    assert [difference(weights(tmp_path / run), weights(tuned.path.parent)) for run in ("changed", "by_path")] == [0, 0]
    assert difference(weights(by_command), weights(tuned.path.parent)) > 0


def test_frames_that_share_a_calculator_are_refused():
    frames, calculator = [alloy(seed) for seed in range(3)], EMT()
    for atoms in frames:
        atoms.calc = calculator
        atoms.get_forces()
    with pytest.raises(mlip.UserError, match="frames frame 0: its calculator holds the results of another structure"):
        mlip.train(frames, *SHORT)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: mlip.train([]), "there are no frames"),
        (lambda _: mlip.train(None), "there are no frames"),
        (lambda _: mlip.train(3), "must be a list of ase.Atoms"),
        (lambda _: mlip.train(["a.xyz"]), "expected an ase.Atoms but found a str"),
        (lambda _: mlip.train({"train": "a.xyz"}), "train must be a list of ase.Atoms"),
        (lambda _: mlip.train({"train": mixed_frames(), "holdout": mixed_frames()}), "may have valid and test"),
        (lambda _: mlip.train({"train": [], "test": mixed_frames()}), "no frames to train on"),
        (lambda _: mlip.train([alloy()]), "no frame has an energy"),
        (lambda _: mlip.train("nowhere"), "does not exist"),
        (lambda _: mlip.train(mixed_frames(), "model.widht=3"), "did you mean model.width"),
        (lambda _: mlip.train(mixed_frames(), ["seed=1"]), "KEY=VALUE"),
        (lambda _: mlip.train(mixed_frames(), "seed=1,2"), "Ambiguous value"),
        (lambda _: mlip.load("nowhere"), "does not exist"),
        (lambda _: mlip.load(3), "is not a model"),
        (lambda model: mlip.load(model.path, dtype="float16"), "allowed: 'float32'"),
        (lambda model: mlip.load(model.path, device="tpu"), "allowed: auto, cpu"),
        (lambda model: model.predict([Atoms("H"), Atoms("Xe")]), "structure 1 has Xe"),
        (lambda model: model.predict("a.xyz"), "structure 0 is a str"),
        (lambda model: model.hessian([Atoms("H")]), "structure 0 is a list"),
        (lambda model: model.save("no/such/folder.safetensors"), "cannot write"),
        (lambda model: model.save("."), "cannot write"),
        (lambda model: mlip.evaluate(model, [crystal()], "seed=1"), "takes data.KEY=VALUE"),
    ],
)
def test_a_mistake_is_a_user_error_and_writes_nothing(call, message, tmp_path):
    with pytest.raises(mlip.UserError, match=message):
        call(mlip.load(FIXTURES / "muon/final.safetensors"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("max_atoms", [1000, 5])
def test_batched_predictions_equal_the_calculators_one_by_one(model, max_atoms, monkeypatch):
    monkeypatch.setattr(DataConfig, "max_atoms", max_atoms)
    structures, calculator = [*ase.io.read(FIXTURES / "probes.xyz", ":"), Atoms(), crystal()], model.calculator()
    for atoms, together in zip(structures, model.predict(structures), strict=True):
        calculator.calculate(atoms)
        for alone in (calculator.results, model.predict(atoms)):
            assert together.keys() == alone.keys() and type(together["energy"]) is float
            for key, values in alone.items():
                np.testing.assert_allclose(together[key], values, rtol=0, atol=1e-10)
    assert model.predict([]) == []


@pytest.mark.parametrize("atoms", [crystal(), molecule("CH3OH"), Atoms("H")], ids=["repelling", "molecule", "lone"])
def test_the_hessian_is_the_finite_difference_of_the_forces(model, atoms):
    moved = [atoms.copy() for _ in range(6 * len(atoms))]
    for index, copy in enumerate(moved):
        copy.positions.flat[index // 2] += 1e-5 * (-1) ** index
    forces = np.array([result["forces"].ravel() for result in model.predict(moved)])
    hessian = model.hessian(atoms)
    assert hessian.any() == (len(atoms) > 1)
    np.testing.assert_allclose(hessian, (forces[1::2] - forces[::2]) / 2e-5, rtol=1e-6, atol=1e-6)


def test_descriptors_are_invariant_and_tell_environments_apart(model):
    atoms, turned, order = crystal(), crystal(), [2, 0, 3, 1]
    turned.set_cell(atoms.cell @ -Rotation.random(rng=1).as_matrix(), scale_atoms=True)
    turned.translate([0.3, 5, -2])
    first, second = model.descriptors([atoms, turned[order]])
    assert first.shape == (4, 3)
    np.testing.assert_allclose(second, first[order], rtol=0, atol=1e-10)
    assert np.abs(first[2] - first[3]).max() > 1e-4  # two hydrogen atoms


def test_saving_keeps_the_weights_that_were_read(tmp_path):
    source = FIXTURES / "soap/final.safetensors"
    mlip.load(source, dtype="float32").save("copy.safetensors")
    found, expected = (mlip.load(path, dtype="float64").predict(crystal()) for path in ("copy.safetensors", source))
    assert found["energy"] == expected["energy"]


def test_evaluate_gives_what_the_command_writes(by_command, small_data, lists, tmp_path):
    model, expected = mlip.load(by_command), json.loads((by_command / "metrics.json").read_text())
    for frames in (None, small_data / "test.xyz", {"test": lists["test"]}):
        evaluation = mlip.evaluate(model, frames)
        assert evaluation.errors == expected
    assert (evaluation.level, evaluation.verdict) == ("fail", "Do not trust this model")
    assert ("caution", "The model was trained for only 6 step(s); train for longer.") in evaluation.findings
    assert not list(tmp_path.iterdir())

    assert list(mlip.evaluate([model, by_command], {"a.b": lists["test"]}, output="api").errors) == ["a.b"]
    assert main(["evaluate", str(by_command), str(by_command), "--output", "command"]) == 0
    assert {path.name for path in (tmp_path / "api").iterdir()} == {
        path.name for path in (tmp_path / "command").iterdir()
    }
    scaled = mlip.evaluate(model, lists["test"], "data.energy_unit=Hartree").errors["frames"]
    assert scaled["forces_rmse"] > 10 * expected["test"]["forces_rmse"]


UNDER_A_LAUNCHER = """
import sys, ase.io, mlip
data, folder, *settings = sys.argv[1:]
frames = {name: ase.io.read(f"{data}/{name}.xyz", ":") for name in ("train", "valid", "test")}
for name in ("first", "second"):
    model = mlip.train(frames, *settings, f"run_dir={folder}/{name}", "parallel=fsdp2", "parallel.timeout=60")
assert mlip.evaluate(model, frames["test"]).errors["frames"]["frames"] == 3
"""


@pytest.mark.slow
def test_a_script_under_a_launcher_trains_twice_and_evaluates(small_data, lists, tmp_path):
    settings = [*SHORT, "trainer.precision=float64", "optimizer=adamw", "trainer.device=cpu"]
    (tmp_path / "script.py").write_text(UNDER_A_LAUNCHER)
    run_ranks(2, tmp_path / "script.py", small_data, tmp_path, *settings, logs=tmp_path / "logs")
    mlip.train(lists, *settings, "run_dir=alone")
    assert difference(weights(tmp_path / "second"), weights(tmp_path / "alone")) < 1e-10


@pytest.mark.slow
def test_the_notebook_example(tmp_path):
    (tmp_path / "data").symlink_to(ROOT / "data")
    names = runpy.run_path(str(ROOT / "examples/notebook.py"))
    assert names["evaluation"].errors["frames"]["forces_rmse"] < 0.1
    assert len(names["frequencies"]) == 12 and 3400 < names["frequencies"].max() < 4100  # the O-H stretch
