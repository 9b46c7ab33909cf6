"""The output of Quantum ESPRESSO's pw.x through ASE's parser, with a check of the last step that the parser lacks."""

import io
import re
from collections.abc import Iterator

from mlip.data.readers.ase_files import from_atoms
from mlip.data.readers.limits import MAX_PW_STEPS, open_text
from mlip.data.readers.raw import Format, RawFrame, UnfinishedStep
from mlip.errors import UserError


def read_espresso(path: str) -> Iterator[RawFrame]:
    from ase.io.espresso import read_espresso_out

    with open_text(path, "total energy") as file:
        text = file.read()
    if max(text.count("ATOMIC_POSITIONS"), text.count("Program PWSCF")) > MAX_PW_STEPS:
        raise UserError(f"the output is beyond the limit of {MAX_PW_STEPS:,} steps; convert it to extended XYZ")
    if "\n!!   total energy" in text:  # a hybrid functional: ASE would take the first, semilocal, energy of each step
        text = text.replace("\n!    total energy", "\n").replace("\n!!   total energy", "\n!    total energy")

    # The last step is whole if it has an energy, and the end of each block of results that the file has anywhere.
    steps = [match.start() for match in re.finditer(r"^ATOMIC_POSITIONS|^ +Program PWSCF", text, re.MULTILINE)]
    if not steps:
        raise UnfinishedStep()
    before, last = text[: steps[-1]], text[steps[-1] :]
    blocks = {"Forces acting": "Total force" in last, "total   stress": _lines_from("total   stress", last) >= 4}
    has_energy = _lines_from("!    total energy", last) >= 1
    whole = has_energy and ("JOB DONE" in last or all(is_whole for name, is_whole in blocks.items() if name in text))
    unfinished = not whole and (len(steps) == 1 or "Self-consistent Calculation" in last or has_energy)
    yield from map(from_atoms, read_espresso_out(io.StringIO(before if unfinished else text), index=slice(None)))
    if unfinished:
        raise UnfinishedStep()


def _lines_from(words: str, text: str) -> int:
    """How many whole lines there are from the first that holds `words` on."""
    return text.partition(words)[2].count("\n")


FORMAT = Format(
    "espresso",
    "pw.x output",
    read_espresso,
    names=r".+\.pwo",
    content=("", r"(?m)^ +Program PWSCF v"),
    has_own_units=True,
)
