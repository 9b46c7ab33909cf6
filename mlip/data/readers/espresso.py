"""The output of Quantum ESPRESSO's pw.x through ASE's parser, with a check of the last step that the parser lacks."""

import io
import re
from collections.abc import Iterator

from mlip.data.readers.ase_files import from_atoms
from mlip.data.readers.compression import open_bytes
from mlip.data.readers.raw import RawFrame, UnfinishedStep


def read_espresso(path: str) -> Iterator[RawFrame]:
    from ase.io.espresso import read_espresso_out

    with io.TextIOWrapper(open_bytes(path), encoding="latin-1") as file:
        text = file.read()
    if "\n!!   total energy" in text:  # a hybrid functional: ASE would take the first, semilocal, energy of each step
        text = text.replace("\n!    total energy", "\n").replace("\n!!   total energy", "\n!    total energy")

    # The last step is whole if it has an energy, and the end of each block of results that the file has anywhere.
    steps = [match.start() for match in re.finditer(r"^ATOMIC_POSITIONS|^ +Program PWSCF", text, re.MULTILINE)]
    if not steps:
        raise UnfinishedStep()
    before, last = text[: steps[-1]], text[steps[-1] :]
    blocks = {"Forces acting": "Total force", "total   stress": r"total   stress(.*\n){4}"}
    has_energy = re.search(r"!    total energy.*\n", last)
    whole = has_energy and ("JOB DONE" in last or all(re.search(blocks[name], last) for name in blocks if name in text))
    unfinished = not whole and (len(steps) == 1 or "Self-consistent Calculation" in last or has_energy)
    yield from map(from_atoms, read_espresso_out(io.StringIO(before if unfinished else text), index=slice(None)))
    if unfinished:
        raise UnfinishedStep()
