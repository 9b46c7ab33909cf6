"""A copy of the package, changed as a later release might change it."""

import csv
import json
import os
import shutil
import sys

import ase.io
import numpy as np
import pytest

import mlip
from tests.fixtures.runs import command
from tests.ranks import ROOT, free_port, run
from tests.released import assert_ends_as_it_did
from tests.samples import TINY, difference, mixed_frames, weights

MAGMOMS = """Quantity(
    name="magmoms", noun="moment", symbol="m", per_atom=True, unit="μB", keys="magmoms?", from_descriptors=True,
    limits=(0.1, 0.5),
)"""
FIELD = 'Quantity(name="field", noun="field", symbol="f", per_atom=False, unit="V", keys="field", is_label=False)'
DECLARATION = ("mlip/core/quantities.py", "CHARGE, SPIN]", f"CHARGE, SPIN, {MAGMOMS}, {FIELD}]")
NEW_DEFAULTS = [
    ("mlip/config/schema.py", "width: int = number(48", "width: int = number(40"),
    ("mlip/config/schema.py", '"muon": 0.008', '"muon": 0.003'),
    ("mlip/config/schema.py", "number(0.99, least=0", "number(0.1, least=0"),
    ("mlip/config/schema.py", "warmup: float = number(0.03", "warmup: float = number(0.5"),
    ("mlip/data/sampling/plan.py", "round(64 /", "round(16 /"),
    ("mlip/models/terms/network.py", "energy_limit: float = number(25.0", "energy_limit: float = number(9.0"),
    ("mlip/models/architectures/tesseral.py", "BesselBasis(8)", "BesselBasis(6)"),
]


def release(folder, *changes):
    """Returns a function that runs Python with the changed package."""
    for name in ("mlip", "conf"):
        shutil.copytree(ROOT / name, folder / name)
    for name, old, new in changes:
        text = (folder / name).read_text("utf-8")
        assert text.count(old) == 1, old
        (folder / name).write_text(text.replace(old, new), "utf-8")

    def python(*words):
        result = run([sys.executable, *words], cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)})
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return python


def with_moments(frames):
    """Every third frame has none."""
    for index, atoms in enumerate(frames):
        if index % 3 != 2:
            atoms.arrays["REF_magmoms"] = np.where(atoms.numbers == 29, 1.0, -0.5)
    return frames


@pytest.fixture
def magnetic(tmp_path):
    (tmp_path / "data").mkdir()
    for seed, (name, count) in enumerate({"train": 14, "valid": 3, "test": 3}.items()):
        ase.io.write(tmp_path / f"data/{name}.xyz", with_moments(mixed_frames(count, seed)))
    return tmp_path / "data"


USE = """
import ase.io, mlip
from mlip.graph.batch import build_batch
atoms = ase.io.read("data/test.xyz", 0)
atoms.calc = mlip.load("run").calculator()
assert abs(atoms.get_magnetic_moments() - atoms.arrays["REF_magmoms"]).max() < 0.3
charged = atoms.copy()
charged.info["field"] = 2.0
batch = build_batch([atoms, charged], 4.0)
assert (batch.values["field"].tolist(), batch.has["field"].tolist()) == ([0, 2], [False, True])

results = mlip.train("data", *{settings}, "run_dir=without", "loss.magmoms=0").predict(atoms)
assert "magmoms" not in results
assert "magmoms" in mlip.train("data", "init_from=without", "finetune=lora", "trainer.max_steps=1").predict(atoms)
"""


def test_a_label_declared_in_one_file_is_trained_scored_and_reported(magnetic, tmp_path):
    python, folder = release(tmp_path, DECLARATION), tmp_path / "run"
    weighted = ["loss.energy=0", "loss.forces=0", "loss.stress=0", "loss.magmoms=2", "data.magmoms_key=REF_magmoms"]
    printed = python(
        "-m", "mlip", "train", "--datadir", magnetic, "run_dir=run", *TINY, *weighted, "trainer.max_epochs=15"
    )
    assert all(words in printed for words in ("magmoms on 10 from REF_magmoms", "moment MAE", "Moment RMSE on test"))

    with (folder / "metrics.csv").open() as file:
        first, *_, last = csv.DictReader(file)
    assert float(last["valid_magmoms_mae"]) < 0.2 * float(first["valid_magmoms_mae"])
    assert float(last["valid_loss"]) == pytest.approx(2 * float(last["valid_magmoms_mae"]), abs=0.003)  # the softening
    written = [atoms.arrays for atoms in ase.io.read(folder / "predictions.xyz", ":2")]
    errors = np.concatenate([arrays["MLIP_magmoms"] - arrays["REF_magmoms"] for arrays in written])
    reported = json.loads((folder / "metrics.json").read_text())["test"]["magmoms_rmse"]
    assert reported == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    page = (folder / "report.html").read_text("utf-8")
    assert all(title in page for title in ("Moment errors", "Validation moment error", "Largest moment errors", "mμB"))

    python("-c", USE.format(settings=[*TINY, "trainer.max_steps=1"]))
    with pytest.raises(mlip.UserError, match="magmoms, which this mlip does not know; install a newer mlip"):
        mlip.load(folder)


@pytest.mark.slow
def test_sharded_ranks_whose_shares_lack_the_new_label_equal_one_process(magnetic, tmp_path):
    python = release(tmp_path, DECLARATION)
    words = ["-m", "mlip", "train", "--datadir", magnetic, *TINY, "data.batch_size=2", "trainer.max_steps=7"]
    words += ["trainer.precision=float64", "optimizer=adamw", "trainer.device=cpu"]
    python(*words, "run_dir=one")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    python(*launcher, f"--master-port={free_port()}", *words, "run_dir=two", "parallel=fsdp2")
    assert any(name.startswith("readouts.magmoms") for name in weights(tmp_path / "one"))
    assert difference(weights(tmp_path / "one"), weights(tmp_path / "two")) < 1e-10


@pytest.mark.slow
def test_an_old_run_resumes_under_new_defaults_and_a_new_loss_weight(tmp_path):
    python = release(tmp_path, DECLARATION, *NEW_DEFAULTS)
    fixture = ROOT / "tests/fixtures/format-1/runs/defaults"
    # The data held the new label all along, and the old release passed over it.
    data = shutil.copytree(fixture.parent / "light", tmp_path / "light")
    ase.io.write(data / "train.xyz", with_moments(ase.io.read(data / "train.xyz", ":")))
    old = shutil.copytree(fixture / "run", tmp_path / "old")
    assert "Resuming from" in python("-m", "mlip", *command("defaults", tmp_path, old))
    assert_ends_as_it_did(fixture, old)

    assert "magmoms" in python("-m", "mlip", *command("defaults", tmp_path, tmp_path / "new"))
    assert weights(tmp_path / "new")["backbone.embedding.free.weight"].shape == (4, 40)
    assert "readouts.magmoms.2.weight" in weights(tmp_path / "new")
