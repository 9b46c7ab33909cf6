"""The measurements of docs/performance.md. Rates are chosen on validation frames.

python benchmarks/recipes.py optimizers DATA [key=value ...]
python benchmarks/recipes.py mup DATA PLOT.png [key=value ...]
python benchmarks/recipes.py finetune MODEL DATA [key=value ...]
"""

import contextlib
import csv
import io
import json
import math
import shutil
import sys
import tempfile
from pathlib import Path

import ase.io
from matplotlib.figure import Figure

from mlip.cli.main import main


def run(data: str | Path, *overrides: str) -> dict[str, float]:
    """Steps taken, the best model's validation loss, and its force errors in meV/Å."""
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stdout(io.StringIO()):
            status = main(["train", "--datadir", str(data), f"run_dir={folder}", "data.group_by=null", *overrides])
        if status == 1:  # diverged
            return {"loss": math.inf, "valid": math.inf}
        if status:
            sys.exit(status)
        rows = list(csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines()))
        tests = json.loads(Path(folder, "metrics.json").read_text())
    best = min(rows, key=lambda row: float(row["valid_loss"]))
    found = {"steps": int(rows[-1]["step"]), "loss": float(best["valid_loss"])}
    found["valid"] = 1000 * float(best["valid_forces_mae"])
    return found | {name: 1000 * errors["forces_mae"] for name, errors in tests.items()}


def tune(label: str, data: str | Path, rate: float, *overrides: str) -> float:
    """Steps the rate by factors of 2 until the best has a worse one on each side."""
    results: dict[float, dict[str, float]] = {}
    while untried := [near for near in (rate, rate / 2, rate * 2) if near not in results]:
        results[untried[0]] = run(data, f"optimizer.lr={untried[0]}", *overrides)
        rate = min(results, key=lambda tried: results[tried]["loss"])
    tried = ", ".join(f"{near:g}: {results[near]['valid']:.1f}" for near in sorted(results))
    best = ", ".join(f"{key} {value:.4g}" for key, value in results[rate].items())
    print(f"{label}: rate {rate:g}, {best} (validation force MAE by rate: {tried})", flush=True)
    return rate


def optimizers(data: str, *overrides: str) -> None:
    run(data, "trainer.max_steps=5")  # whatever loads on first use does so off the clock
    for name in ("klsoap", "soap", "shampoo", "muon", "adamw"):
        rate = tune(f"{name}, 20 s", data, 0.008, f"optimizer={name}", "trainer.max_time=20", *overrides)
        longer = run(data, f"optimizer={name}", f"optimizer.lr={rate}", "trainer.max_time=60", *overrides)
        print(f"{name}, 60 s: {longer}", flush=True)


def mup(data: str, plot: str, *overrides: str) -> None:
    rates, widths = [0.002 * 2**n for n in range(6)], (16, 32, 64)
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for width in widths:
        settings = [f"model.width={width}", f"model.base_width={widths[0]}", "trainer.max_steps=250", *overrides]
        errors = [run(data, f"optimizer.lr={rate}", *settings)["valid"] for rate in rates]
        print(f"width {width}:", *(f"{error:.1f}" for error in errors), flush=True)
        axes.loglog(rates, errors, "o-", label=f"width {width}")
        axes.plot(rates[errors.index(min(errors))], min(errors), "ko", markersize=12, fillstyle="none")
    axes.set(xlabel="optimizer.lr", ylabel="validation force MAE (meV/Å)", title="μP; the best rate is circled")
    axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("{x:g}")
    axes.legend()
    figure.savefig(plot, dpi=110)


def finetune(model: str, data: str, *overrides: str) -> None:
    """On 50 frames of DATA/train.xyz, with 50 more for validation."""
    with tempfile.TemporaryDirectory() as folder:
        frames = ase.io.read(Path(data, "train.xyz"), ":100")
        ase.io.write(Path(folder, "train.xyz"), frames[:50])
        ase.io.write(Path(folder, "valid.xyz"), frames[50:])
        shutil.copy(Path(data, "test.xyz"), folder)
        settings = ["trainer.max_steps=200", "trainer.validate_every=50", *overrides]
        tune("from scratch", folder, 0.008, *settings)
        for mode in ("full", "lora", "readout"):
            start = f"init_from={model}", f"finetune={mode}"
            print(f"{mode}, no rate given: {run(folder, *start, *settings)}", flush=True)
            tune(mode, folder, 0.008, *start, *settings)


if __name__ == "__main__":
    {"optimizers": optimizers, "mup": mup, "finetune": finetune}[sys.argv[1]](*sys.argv[2:])
