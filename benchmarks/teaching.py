"""Measure a teacher and the defaults of a fine-tune, for docs/performance.md. Errors are MAEs in meV/atom and meV/Å.

python -m benchmarks.teaching teacher DATA [key=value ...]    without and with SevenNet-0
python -m benchmarks.teaching surfaces RUN [key=value ...]    60 steps on the frames of RUN's data that are surfaces
python -m benchmarks.teaching molecule RUN DATA [key=value ...]    200 steps on 50 frames of DATA
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path
from typing import Any

import ase.io

import mlip
from mlip.models.file.model_file import read_model

SEVENNET = "teacher.calculator=sevenn.calculator.SevenNetCalculator", "teacher.calculator_options.model=7net-0"


def trained(frames: Any, *overrides: str) -> mlip.Model:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return mlip.train(frames, f"run_dir={folder}", *overrides)


def show(label: str, model: Any, **sets: list) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        errors = mlip.evaluate(model, sets).errors
    parts = (
        f"{name} {1e3 * one['energy_per_atom_mae']:.2f}, {1e3 * one['forces_mae']:.1f}" for name, one in errors.items()
    )
    print(f"{label}: {'; '.join(parts)}", flush=True)


def teacher(data: str, *overrides: str) -> None:
    test = ase.io.read(Path(data, "test.xyz"), ":")
    show("alone", trained(data, *overrides), test=test)
    show("with a teacher", trained(data, *SEVENNET, *overrides), test=test)


def surfaces(run: str, *overrides: str) -> None:
    source = read_model(run)
    train, test = (ase.io.read(Path(source.provenance["data"]["path"], f"{n}.xyz"), ":") for n in ("train", "test"))
    new = [atoms for atoms in train if atoms.info["config_type"] == "Surface"]
    show("before", run, surfaces=new, test=test)
    with tempfile.TemporaryDirectory() as folder:
        source.provenance["data"]["path"] = ""
        source.save(alone := Path(folder, "model.safetensors"))
        starts = {"default": [f"init_from={run}"], "its data gone": [f"init_from={alone}"]}
        for label, start in (starts | {"replay=null": [f"init_from={run}", "replay=null"]}).items():
            show(label, trained(new, *start, "trainer.max_steps=60", *overrides), surfaces=new, test=test)


def molecule(run: str, data: str, *overrides: str) -> None:
    frames, settings = (
        ase.io.read(Path(data, "train.xyz"), ":100"),
        ("trainer.max_steps=200", "trainer.validate_every=50"),
    )
    model = trained({"train": frames[:50], "valid": frames[50:]}, f"init_from={run}", *settings, *overrides)
    show("fine-tuned", model, valid=frames[50:], test=ase.io.read(Path(data, "test.xyz"), ":"))


if __name__ == "__main__":
    {"teacher": teacher, "surfaces": surfaces, "molecule": molecule}[sys.argv[1]](*sys.argv[2:])
