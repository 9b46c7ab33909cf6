"""Read ML_AB and ML_ABN, the DFT steps that VASP keeps for its force field. Neither ASE nor dpdata reads them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase.data import atomic_masses, atomic_numbers, chemical_symbols

from mlip.readers.codes.vasp.common import stress_from_row
from mlip.readers.lines import Lines, element_of, open_lines, whole
from mlip.readers.raw import Format, NoFrame, RawFrame, Steps, UnfinishedStep

_START = "Configuration num"
_RULE = re.compile(r"\s*(?:(?P<between>\*{10,}|={10,})|-{10,})\s*$")  # between two sections, or under a title
# These sections are read. Under the start of each title stand its name here and the numbers in a row.
_SECTIONS = {
    "the number of configurations": ("declared", 1),
    "the atom types in the data file": ("names", 0),
    "atomic mass": ("masses", 0),
    "atom types and atom numbers": ("types", 1),
    "primitive lattice vectors": ("cell", 3),
    "atomic positions": ("positions", 3),
    "wycoff positions (cartesian)": ("positions", 3),  # in ML_ABCAR, the file's earlier name
    "total energy": ("energy", 1),
    "forces": ("forces", 3),
    "stress": ("stress", 3),
}
_STRESS_HEADINGS = (["XX", "YY", "ZZ"], ["XY", "YZ", "ZX"])
_MISSING = NoFrame("the header counts more configurations than there are; check that the file is whole")
_EMPTY = NoFrame("the file holds no configuration; move it out of the data folder")


@dataclass
class _Configuration:
    """This holds the sections of one configuration, or of the file's header."""

    elements: dict[str, int] = field(default_factory=dict)  # by the name of a type, as the header has them
    rows: dict[str, list[list[float]]] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)  # the header's types
    types: list[tuple[int, int]] = field(default_factory=list)  # atomic number and count

    def add(self, section: str, columns: int, line: str, lines: Lines) -> None:
        words = line.split()
        if section == "names":
            self.names += words
        elif section == "masses":
            self.rows[section] += [[mass] for mass in lines.values(line, len(words))]
        elif section == "types":
            if len(whole(line).split()) != 2 or not (element := self.elements.get(words[0]) or element_of(words[0])):
                raise lines.error(f"expected an element and its number of atoms but found {line.strip()[:40]!r}")
            self.types.append((element, lines.atom_count(words[1])))
        elif section != "stress" or line.upper().split() not in _STRESS_HEADINGS:
            # Converters leave the last line unended. A number that was cut has fewer digits than those beside it.
            is_whole = len(words) == 3 and len({len(word.partition(".")[2]) for word in words}) == 1
            self.rows[section].append(lines.values(line + " " * is_whole, columns))

    def known_elements(self) -> dict[str, int]:
        """Return `elements` for the next configuration."""
        masses = [mass for (mass,) in self.rows.get("masses", ())]
        if len(masses) != len(self.names):
            return self.elements
        weighed = {name: _element(name, mass, masses) for name, mass in zip(self.names, masses, strict=True)}
        return self.elements | weighed

    def frame(self, lines: Lines) -> RawFrame:
        atoms = sum(count for _, count in self.types)
        if not atoms:
            raise lines.error("the configuration before this line has no atom types and numbers")
        for section, length in {"cell": 3, "positions": atoms, "energy": 1, "forces": atoms, "stress": 2}.items():
            found = len(self.rows.get(section, ()))
            if found != length and (found or section in ("cell", "positions")):
                raise lines.error(f"the configuration before this line has {found} rows of {section}, and not {length}")
        tables = {section: np.array(rows) for section, rows in self.rows.items() if rows}
        info: dict[str, Any] = {"energy": tables["energy"].item()} if "energy" in tables else {}
        if "stress" in tables and tables["stress"].any():  # zeros stand for a stress that was not computed
            info["stress"] = stress_from_row(tables["stress"].ravel().tolist())
        arrays = {"forces": tables["forces"]} if "forces" in tables else {}
        numbers = np.repeat(*np.array(self.types).T)
        return RawFrame(numbers, tables["positions"], tables["cell"], np.ones(3, bool), info, arrays)


def _element(name: str, mass: float, masses: list[float]) -> int:
    """Return the element of a type. Its name has two characters, so two kinds of silicon may be S1 and S2."""
    named, weighed = element_of(name), int(np.nanargmin(np.abs(atomic_masses - np.nan_to_num(mass))))
    is_made_up = not abs(atomic_masses[weighed] - mass) < 0.05 or (named and mass.is_integer())  # as for heavy hydrogen
    if is_made_up or abs(atomic_masses[named] - mass) < 0.5:
        return named
    if name not in atomic_numbers:
        return weighed
    # A true symbol stands if the masses may be in another order or of another file, as after a script has merged two.
    has_its_mass = any(abs(atomic_masses[named] - other) < 0.5 for other in masses)
    return named if has_its_mass or name[0] != chemical_symbols[weighed][0] else weighed


def _configurations(lines: Lines) -> Iterator[tuple[_Configuration, bool]]:
    """Yield the header and then each configuration, with whether it is the last."""
    current, is_title = _Configuration(), False
    section, columns = "", 0
    for line in lines:
        if rule := _RULE.match(line):
            is_title = is_title or bool(rule["between"])
        elif line.lstrip().startswith(_START):
            yield current, False
            current, is_title, section = _Configuration(current.known_elements()), False, ""
        elif is_title:
            title, is_title = line.strip().lower(), False
            section, columns = next((known for start, known in _SECTIONS.items() if title.startswith(start)), ("", 0))
            if section in current.rows:
                raise lines.error(f"a second {title[:40]!r} comes without a line {_START!r} before it")
            if section:
                current.rows[section] = []
        elif section:
            current.add(section, columns, line, lines)
    yield current, True


def read_ml_ab(path: str) -> Steps:
    with open_lines(path, _START) as lines:
        configurations = _configurations(lines)
        header, _ = next(configurations)
        declared, read = (header.rows.get("declared") or [[np.nan]])[0][0], 0
        has_stress = True
        for configuration, is_last in configurations:
            # The stress comes last, so a file that ends without one was cut, unless its other frames have none.
            if is_last and has_stress and len(configuration.rows.get("stress", ())) < 2:
                raise UnfinishedStep()
            has_stress = bool(configuration.rows.get("stress"))
            yield configuration.frame(lines)
            read += 1
    if not read and declared != 0:
        raise UnfinishedStep()
    if not read or read < declared:
        yield _MISSING if read else _EMPTY


FORMAT = Format(
    "ml_ab",
    "ML_AB",
    read_ml_ab,
    names=r"(.+\.)?ml_abn?(car)?",
    content=("", r"\A\s*+.*+\s++\*{10,}\s+The number of configurations"),
    is_output=True,
)
