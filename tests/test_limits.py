"""Absurd settings and files, and memory that runs out: each ends soon, with its cause and no traceback."""

import json
import pickle
import sys

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from safetensors.torch import load_file, save_file

import mlip
from mlip.cli.main import main
from mlip.models.potential import Potential
from mlip.optim.optimizer import Optimizer
from tests.integrations.tiny import alloy, tiny_model
from tests.models.files import metadata
from tests.paths import FIXTURES
from tests.ranks import run
from tests.samples import arguments, mixed_frames, train

needs_cap = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
COMMANDS = """
import json, sys
from mlip.cli.main import main
print(json.dumps([main(command) for command in json.loads(sys.argv[1])]))
"""


def capped(*words, kilobytes=4_000_000):
    """Python, with this memory and 30 s of a core, which unlike wall time does not depend on the other tests."""
    limited = f'ulimit -v {kilobytes} -t 30; exec "$@"'
    result = run(["bash", "-c", limited, "-", sys.executable, *words], timeout=150)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def errors(result):
    return [line for line in result.stderr.splitlines() if line.startswith("error: ")]


def with_arguments(path, version, **changes):
    source = FIXTURES / f"format-{version}/painn.safetensors"
    header = metadata(source)
    header["arguments"] |= changes
    save_file(load_file(source), path, {"mlip": json.dumps(header)})
    return str(path)


@pytest.mark.slow
@needs_cap
def test_absurd_settings_and_model_files_are_refused(small_data, tmp_path):
    def training(*overrides):
        return ["train", *arguments(small_data, tmp_path / "run", *overrides)]

    def evaluation(model):
        return ["evaluate", model, "--datadir", str(small_data), "--output", str(tmp_path / "out")]

    deep = [with_arguments(tmp_path / f"deep-{version}", version, layers=10**9) for version in (1, 2)]
    cases = [
        (training("model.layers=1000000000"), "model.layers=1000000000 is not possible"),
        (training("model.width=1000000000"), "at most 16384"),
        (training("parallel=fsdp2", "parallel.timeout=1e300"), "parallel.timeout=1e+300 is not possible"),
        (training(f"trainer.max_epochs={10**400}"), "trainer.max_epochs=1000"),
        (training(f"trainer.max_time='{10**400}:00:00'"), "trainer.max_time=1000"),
        (training("model.width=128", "optimizer.block_size=1"), "blocks, beyond the limit of 100,000"),
        (training(f"init_from={deep[1]}"), "arguments.layers=1000000000"),
        *((evaluation(model), "arguments.layers=1000000000") for model in deep),
        (evaluation(with_arguments(tmp_path / "flat", 1, cutoff=0)), "arguments.cutoff=0"),
        (evaluation(with_arguments(tmp_path / "scale", 1, energy_scale=np.nan)), "energy_scale=nan"),
        (training("model.width=16384"), "out of memory building a model with model.width=16384"),
    ]
    result = capped("-c", COMMANDS, json.dumps([command for command, _ in cases]))
    assert result.stdout.splitlines()[-1:] == [str([1 if "memory" in words else 2 for _, words in cases])], (
        result.stderr
    )
    for line, (_, words) in zip(errors(result), cases, strict=True):
        assert words in line


def test_counts_that_cost_nothing_may_be_huge(small_data, tmp_path):
    keys = "trainer.max_steps trainer.max_epochs trainer.patience trainer.keep_checkpoints trainer.checkpoint_every"
    huge = [f"{key}={10**30}" for key in (*keys.split(), "data.batch_size", "optimizer.block_size")]
    assert train(small_data, tmp_path, *huge, f"data.max_atoms={sys.maxsize}", "trainer.max_time=0.001") == 0


def test_weights_that_are_not_finite_are_never_saved(small_data, tmp_path, capsys):
    assert train(small_data, tmp_path, "optimizer.lr=1e30", "optimizer.weight_decay=1e30", "trainer.max_steps=1") == 1
    assert "the weights are no longer finite" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.safetensors"))


def test_forces_that_are_not_finite_fail_an_evaluation_without_labels(tmp_path, monkeypatch):
    forward = Potential.forward
    monkeypatch.setattr(Potential, "forward", lambda *both: (found := forward(*both)) | {"forces": found["forces"] / 0})
    evaluation = mlip.evaluate(tiny_model(tmp_path / "model"), [alloy()])
    level, text = evaluation.findings[0]
    assert level == "fail" and "not finite on 1 frame(s), such as" in text and "frame 0" in text


@pytest.fixture(scope="module")
def huge_frame(tmp_path_factory):
    """A folder with one frame of 200,000 atoms."""
    folder, atoms = tmp_path_factory.mktemp("huge"), bulk("Cu", cubic=True).repeat((50, 50, 20))
    atoms.info["REF_energy"] = 0.0
    ase.io.write(folder / "train.xyz", atoms)
    return folder


@pytest.mark.slow
@needs_cap
@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_a_frame_too_large_for_memory_is_named(command, huge_frame, tmp_path):
    deep = tiny_model(huge_frame.with_name("deep.safetensors"), name="tesseral", layers=40)
    words = {
        "train": ["train.py", f"run_dir={tmp_path}", "data.valid_fraction=0", "data.test_fraction=0"],
        "evaluate": ["-m", "mlip", "evaluate", deep, "--output", tmp_path],
    }
    result = capped(*words[command], "--datadir", huge_frame)
    assert result.returncode == 1, result.stderr
    assert "out of memory on train.xyz frame 0 (200,000 atoms)" in errors(result)[0]


FAILED_SEARCH = """
import numpy as np
from mlip.graph.neighbors import import_vesin_alone, search_pairs

import_vesin_alone()
for side in 60, 60, 2:
    try:
        print(len(search_pairs(2.3 * np.indices([side] * 3).reshape(3, -1).T, np.eye(3), [False] * 3, 19.0)[0]))
    except MemoryError as error:
        print(error)
"""


@pytest.mark.slow
@needs_cap
def test_a_search_for_pairs_works_after_one_that_ran_out_of_memory():
    """vesin's searcher crashes the process if it is used or freed after a failed allocation."""
    result = capped("-c", FAILED_SEARCH, kilobytes=800_000)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("within 19 Å in a frame of 216,000 atoms") == 2 and result.stdout.endswith("\n28\n")


def failing(monkeypatch, owner, name, when=lambda *_: True, error=None):
    """Stands in for a GPU that is full."""
    original = getattr(owner, name)

    def replacement(*args, **options):
        if when(*args):
            raise error or torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return original(*args, **options)

    monkeypatch.setattr(owner, name, replacement)


def in_training(model, *_):
    return model.training


@pytest.mark.parametrize(
    ("where", "override", "words"),
    [
        ((Potential, "forward", in_training), "data.max_atoms=500", ["4 frames", "lower data.max_atoms=500"]),
        ((Potential, "forward", in_training), "data.max_atoms=1", ["train.xyz frame", "model.cutoff=4"]),
        ((Potential, "forward", lambda *both: not in_training(*both)), "data.max_atoms=1", ["valid.xyz frame 0 (2 at"]),
        ((Potential, "forward"), f"init_from={FIXTURES}/format-2/painn.safetensors", ["lower data.max_atoms=1000"]),
        ((Optimizer, "__init__"), "optimizer=muon", ["optimizer=muon", "model.width=48", "parallel=fsdp2"]),
        ((Optimizer, "step"), "optimizer=soap", ["optimizer=soap", "parallel=fsdp2"]),
    ],
    ids=["microbatch", "frame", "validation", "refit", "optimizer", "update"],
)
def test_a_full_gpu_is_explained_in_training(where, override, words, small_data, tmp_path, monkeypatch, capsys):
    failing(monkeypatch, *where)
    settings = [f"run_dir={tmp_path}", "model.cutoff=4", "data.batch_size=4", "trainer.max_steps=1", override]
    assert main(["train", "--datadir", str(small_data), *settings]) == 1
    message = capsys.readouterr().err
    assert all(part in message for part in ("error: the GPU ran out of memory", *words)), message


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory"), MemoryError(), RuntimeError("std::bad_alloc")],
    ids=["gpu", "python", "c++"],
)
def test_the_api_raises_an_error_that_old_handlers_catch(error, tmp_path, monkeypatch):
    model = mlip.load(tiny_model(tmp_path / "model"))
    failing(monkeypatch, Potential, "_terms", error=error)
    calls = {
        "a structure of 8 atoms": lambda: model.calculator().get_forces(alloy()),
        "2 frames with 16 atoms in all; give fewer": lambda: model.predict([alloy(), alloy()]),
        r"structure 0 \(8 atoms\), which": lambda: model.descriptors(alloy()),
        r"structure 0 \(8 atoms\)": lambda: model.hessian(alloy()),
    }
    for words, call in calls.items():
        with pytest.raises(type(error), match=f"ran out of memory on {words}") as caught:
            call()
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), mlip.TrainingError)  # as between ranks


def test_the_checks_name_their_frame(tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "model", elements=(29, 79))
    failing(monkeypatch, Potential, "forward", lambda _, batch, *outputs: len(batch.sizes) == 1)
    with pytest.raises(torch.OutOfMemoryError, match=r"in the checks, on .* frame \d .* leave out --checks"):
        mlip.evaluate(model, mixed_frames(3), checks=True)


def test_other_errors_pass_unchanged(tmp_path, monkeypatch):
    model = mlip.load(tiny_model(tmp_path / "model"))
    failing(monkeypatch, Potential, "forward", error=RuntimeError("shapes differ"))
    with pytest.raises(RuntimeError, match=r"^shapes differ$"):
        model.predict(alloy())


def test_a_bad_structure_in_a_list_is_named(tmp_path):
    model, good = mlip.load(tiny_model(tmp_path / "model")), Atoms("H", [(0, 0, 0)])
    coincident = Atoms("OH2", [(0, 0, 0), (0, 0, 1), (0, 0, 1)])
    for bad, words in [
        (Atoms("H", [(0, 0, np.nan)]), "the position of atom 0 is NaN"),
        (Atoms("H", pbc=True), "the frame is periodic but its cell is missing"),
        (coincident, "atoms 1 and 2 coincide"),
    ]:
        with pytest.raises(mlip.UserError, match=f"structure 1001: {words}"):
            model.predict([good] * 1001 + [bad])
    with pytest.raises(mlip.UserError, match="atoms 1 and 2 coincide"):
        model.calculator().get_forces(coincident)
