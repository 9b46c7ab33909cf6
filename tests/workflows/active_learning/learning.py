"""Run `mlip learn` on a tiny model."""

import contextlib
import json
import subprocess
from unittest import mock

import ase.io
import numpy as np

from mlip.cli.main import main
from mlip.workflows.active_learning.folder import Round
from mlip.workflows.active_learning.history import History
from tests.workflows.fit_only import left_out

QUICK = ["model.width=8", "model.layers=1", "model.cutoff=4.0", "trainer.max_steps=3", "trainer.compile=false"]
QUICK += ["optimizer=adamw", "learn.frames=4", "learn.steps=20"]


class Learning:
    """Runs `mlip learn` in this process, in a folder of its own."""

    def __init__(self, data, parent):
        self.data, self.folder, self.bill = data, parent / "loop", parent / "bill"
        self.calculator = ["learn.calculator=tests.workflows.active_learning.calculators.Billed"]
        self.calculator += [f"learn.calculator_options.bill={self.bill}"]

    def words(self, *overrides):
        return ["learn", "--datadir", str(self.data), f"run_dir={self.folder}", *QUICK, "learn.rounds=1", *overrides]

    def by_hand(self, *overrides):
        return main(self.words(*overrides))

    def run(self, *overrides):
        return main(self.words(*self.calculator, *overrides))

    def paid(self):
        """Return the calculations of selected frames, without those of the user's own that check the calculator."""
        frames = [atoms for file in self.folder.glob("data/train.traj") for atoms in ase.io.read(file, ":")]
        own = {f"{np.square(atoms.positions).sum():.5f}" for atoms in frames}
        return [line for line in self.bill.read_text().split() if line not in own] if self.bill.exists() else []

    def new_frames(self, number=1):
        return Round(self.folder, number).labels()

    def status(self):
        return json.loads((self.folder / "learn.json").read_text())["status"]


@contextlib.contextmanager
def without_reports():
    """Leave out the loop's plot and page, and each round's audit and report. Selecting needs the calibration."""
    page = mock.patch("mlip.workflows.active_learning.loop.write_page")
    with left_out("audit", "report"), mock.patch.object(History, "_png", lambda _: b""), page:
        yield


def is_alive(pid):
    return subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout[:1] not in (b"", b"Z")
