"""Find the OUTCAR and the vasprun.xml in a folder that are of one run, so that only one of them is read."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from mlip.readers.codes.vasp.outcar import read_outcar
from mlip.readers.codes.vasp.vasprun import is_of_a_band, read_vasprun
from mlip.readers.raw import NoFrame, RawFrame, until_error

Step = RawFrame | NoFrame

_COMPARED = 3  # so many steps are compared; two runs of MD from one structure share only the first


def repeated_files(formats: Mapping[Path, str]) -> dict[Path, str]:
    """Return the files to pass over, with the reason. `formats` has the name of each data file's format."""
    vaspruns: dict[Path, dict[str, Path]] = defaultdict(dict)  # by folder and by the name of the run
    for path in (path for path, name in formats.items() if name == "vasprun"):
        vaspruns[path.parent][_run_name(path)] = path
    start = functools.cache(_first_steps)
    repeated = {}
    for outcar in (path for path, name in formats.items() if name == "outcar" and path.parent in vaspruns):
        beside = vaspruns[outcar.parent]
        alike = (path for path in beside.values() if _agree(start(outcar, read_outcar), start(path, read_vasprun)))
        if twin := beside.get(_run_name(outcar)) or next(alike, None):
            if is_of_a_band(twin):
                repeated[twin] = "the same run as the OUTCAR beside it, which has the true forces"
            else:
                repeated[outcar] = "the same run as the vasprun.xml beside it"
    return repeated


def _run_name(path: Path) -> str:
    return re.sub(r"outcar|vasprun|\.xml|\.gz$|\.bz2$|\.xz$|\.", "", path.name.lower())


def _first_steps(path: Path, read: Callable[[str], Iterator[Step]]) -> list[Step]:
    # Whatever is wrong with the file is said when it is read.
    return until_error(itertools.islice(read(str(path)), _COMPARED), Exception)[0]


def _agree(printed: list[Step], stored: list[Step]) -> bool:
    pairs = zip(printed, stored, strict=False)
    same = [_is_same(one, other) for one, other in pairs if isinstance(one, RawFrame) and isinstance(other, RawFrame)]
    return len(printed) <= len(stored) and bool(same) and all(same)


def _is_same(one: RawFrame, other: RawFrame) -> bool:
    return (
        abs(one.info["free_energy"] - other.info["free_energy"]) < 1e-4
        and np.array_equal(one.numbers, other.numbers)
        and np.allclose(one.positions, other.positions, rtol=0, atol=1e-4)
    )
