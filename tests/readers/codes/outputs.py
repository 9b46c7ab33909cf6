"""Load real outputs, of three atoms or fewer and at low cutoffs, and check what holds for any right reading.

Their timings, references, paths and host names were taken out.
"""

import gzip
import json
from itertools import pairwise
from pathlib import Path

import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress as full

from tests.paths import CASES

EXPECTED = json.loads((CASES / "expected.json").read_text())


def files_of(run):
    """Return the texts of a run, by name."""
    paths = sorted((Path(__file__).parent / run).iterdir())
    return {path.stem: gzip.decompress(path.read_bytes()).decode() for path in paths}


def assert_gradients(frames, tolerance):
    """Check that the energy changes by the work of forces and stress. That tests signs, units and pairing."""
    assert len(frames) > 1
    for old, new in pairwise(frames):
        cell = (old.cell + new.cell) / 2
        moves = new.positions @ np.linalg.inv(new.cell) - old.positions @ np.linalg.inv(old.cell)
        work = -np.vdot(old.arrays["forces"] + new.arrays["forces"], (moves - moves.round()) @ cell) / 2
        stress = full(old.info.get("stress", np.zeros(6)) + new.info.get("stress", np.zeros(6))) / 2
        work += abs(np.linalg.det(cell)) * np.vdot(stress, np.linalg.solve(cell, new.cell - old.cell))
        np.testing.assert_allclose(work, new.info["energy"] - old.info["energy"], rtol=tolerance)
