"""Follow docs/tutorial.md: save the files that it says to save, and run its commands."""

import importlib.util
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from ase.io import read

from mlip.cli.main import main
from mlip.evaluation.checks import suite as checks

ROOT = Path(__file__).parents[1]
HAS_LAMMPS = bool(importlib.util.find_spec("lammps"))


def run(line):
    """Run a command of the tutorial, in this process if it is Python, to save importing torch each time."""
    program, *words = shlex.split(line)
    if words[:1] == ["lammps"] and not HAS_LAMMPS:
        return
    if program == "mlip":
        assert main(words) == 0, line
    elif program == "python":
        runpy.run_path(*words, run_name="__main__")
    elif program == "cd":
        os.chdir(*words)
    elif program == "ase":
        subprocess.run([sys.executable, "-m", "ase", *words], check=True)
    else:
        subprocess.run([program, *words], check=True)


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checks, "SECONDS", 3.0)
    monkeypatch.setattr("mlip.evaluation.plots.Chart.image", lambda chart: "")  # nobody looks at the reports' charts
    (tmp_path / "data").symlink_to(ROOT / "data")
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    for prose, language, block in re.findall(r"(.*?)```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "bash":
            for line in block.replace("\\\n", " ").splitlines():
                run(line)
        elif language != "sh":  # those commands need Slurm, and are run by test_schedulers.py
            Path(re.search(r"Save this as `(.+?)`", prose)[1]).write_text(block)

    assert "Equation of state" in Path("first/evaluation/report.html").read_text("utf-8")
    run("mlip evaluate first --datadir hot/test.xyz --output before")
    before, after = (json.loads(Path(name, "metrics.json").read_text())["test"] for name in ("before", "tuned"))
    assert after["forces_rmse"] < before["forces_rmse"] < 0.1
    assert [atoms.calc for atoms in read("to_label.xyz", ":")] == [None] * 5
    assert json.loads(Path("loop/round-2/run/metrics.json").read_text())["valid"]["forces_rmse"] < 0.15
    if not HAS_LAMMPS:
        pytest.skip("all steps ran but the one that needs the lammps extra")
    start, final = (read(name, format="lammps-data") for name in ("cu3au.data", "final.data"))
    assert 1.0 < final.get_volume() / start.get_volume() < 1.15
