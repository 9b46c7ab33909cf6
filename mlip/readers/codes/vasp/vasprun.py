"""Read VASP's vasprun.xml, one step at a time.

ASE's parser holds the whole file, takes unconverged steps for labels, ends in silence at damage, and fails on clipped
element names and on runs without a ground state.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np
from ase.data import chemical_symbols
from ase.units import GPa

from mlip.core.errors import UserError
from mlip.readers.codes.vasp import common as vasp
from mlip.readers.compression import READ_ERRORS
from mlip.readers.limits import MAX_LINE, open_text
from mlip.readers.lines import element_of, parse_number
from mlip.readers.raw import Format, NoFrame, RawFrame, Steps, UnfinishedStep

_KILOBAR = 1e-22 / 1.60217733e-19  # in eV/Å³, with VASP's own electron charge
# Only these children of <modeling>, and of <calculation>, are built. Bands and projections can take gigabytes.
_SECTIONS = {"incar", "parameters", "atominfo", "structure", "calculation", "energy"}
_RESULTS = {"scstep", "structure", "varray", "energy"}
_OF_A_BAND = NoFrame(
    "the vasprun.xml of an elastic band or a saddle search may hold the method's forces and not the true ones; "
    "keep the OUTCAR of each image, which is read instead"
)
_DECLARATION = re.compile(r"<\?xml[^<>]*>")
_STRING = re.compile(r'(<i type="string" name="\w+" ?>)([^\n]{0,500}?)(?=</i>)')


class _Sections:
    """This parser takes the text in blocks, and builds the `_SECTIONS` of each <modeling> in it."""

    def __init__(self) -> None:
        self.done: list[Element] = []
        self._builder = TreeBuilder()
        self._open: list[str] = []  # the tags that are open within <modeling>
        self._skipped = 0  # how many of them are not built
        self._parser = expat.ParserCreate()
        self._parser.buffer_text = True
        # Inside a root of our own, runs may follow one another, and a file cannot declare entities to expand.
        self._parser.Parse("<runs>")
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.CharacterDataHandler = self._text

    def feed(self, text: str) -> None:
        # VASP copies titles and other strings from the INCAR without escaping them.
        text = _STRING.sub(lambda found: found[1] + re.sub(r"[<&\0-\x1f]", " ", found[2]), text)
        self._parser.Parse(_DECLARATION.sub("", text))

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        if not self._open and tag == "modeling":
            self.done.append(Element(tag))
            return
        wanted = _RESULTS if self._open == ["calculation"] else None if self._open else _SECTIONS
        self._open.append(tag)
        if self._skipped or (wanted and tag not in wanted):
            self._skipped += 1
        else:
            self._builder.start(tag, attributes)

    def _text(self, text: str) -> None:
        if self._open and not self._skipped:
            self._builder.data(text)

    def _end(self, tag: str) -> None:
        if not self._open:
            self.done.append(Element(f"/{tag}"))
            return
        self._open.pop()
        if self._skipped:
            self._skipped -= 1
            return
        element = self._builder.end(tag)
        if not self._open:
            self.done.append(element)
            self._builder = TreeBuilder()


def _sections(file: IO[str]) -> Iterator[Element]:
    """Yield the sections, with an empty `modeling` and `/modeling` around each run. Harmless damage is ignored."""
    sections, begun, ended, read, damage = _Sections(), 0, 0, 0, ""
    has_steps = False
    while text := file.read(1 << 16) + file.readline(MAX_LINE):
        begun, ended = begun + text.count("<calculation>"), ended + text.count("</calculation>")
        if not damage:
            try:
                sections.feed(text)
            except expat.ExpatError as error:
                damage = f" (line {error.lineno}: {expat.ErrorString(error.code)})"
        for section in sections.done:
            read += section.tag == "calculation"
            has_steps |= section.tag in ("calculation", "energy", "/modeling")
            yield section
        sections.done.clear()
    if read < ended:
        raise _damaged(f"the XML is damaged here{damage}")
    if begun > ended or not has_steps:
        raise UnfinishedStep()


class _Run:
    def __init__(self) -> None:
        self.tags: dict[str, str] = {}
        self.numbers = np.zeros(0, int)
        self.potentials: list[str] = []  # the title of each type's potential
        self.valences = np.zeros(0)  # [atoms]
        self.move_mask: dict[str, np.ndarray] = {}  # as an entry of a frame's arrays, if any atom is fixed
        self.steps = 0
        self.first: RawFrame | None = None

    def read(self, section: Element) -> Steps:
        match section.tag:
            case "incar" | "parameters":
                # The first of each counts: the parameters of a response calculation have their own NELM.
                items = reversed(list(section.iter("i")))
                tags = {item.get("name", "").strip(): (item.text or "").strip() for item in items}
                if tags.get("METAGGA") in ("T", "F"):  # an older switch of the same name
                    del tags["METAGGA"]
                self.tags |= tags
            case "atominfo":
                self.numbers, self.valences, self.potentials = _atoms(section)
            case "structure" if section.get("name") == "initialpos":
                self.move_mask = _move_mask(section, len(self.numbers))
            case "calculation":
                self.steps += 1
                yield self._step(section)
            case "energy":  # the force field's steps stand outside any <calculation>
                self.steps += 1
                yield vasp.FORCE_FIELD_STEP
            case "/modeling" if not self.steps:
                yield vasp.NO_GROUND_STATE

    def _step(self, step: Element) -> RawFrame | NoFrame:
        settings, iterations = vasp.Incar(self.tags), _iterations(step)
        if not len(self.numbers):
            raise _damaged("no list of atoms comes before the step")
        settings.refuse_delta_mode()
        if settings.number("IMAGES") > 0 or settings.number("ICHAIN") > 0:
            return _OF_A_BAND
        if step.find("energy") is None and step.find("varray[@name='forces']") is None:
            return vasp.NO_GROUND_STATE
        if (settings.is_on("ML_LMLFF") or settings.is_on("ML_FF_LMLFF")) and not iterations:
            return vasp.FORCE_FIELD_STEP
        cell = _table(step, "structure/crystal/", "basis", 3)
        positions = np.dot(_table(step, "structure/", "positions", len(self.numbers)), cell)
        info: dict[str, Any] = settings.usable_stress(_stress(step))
        info |= _energies(step, iterations, settings.number("PSTRESS"), cell)
        info |= settings.state(self.potentials, self.valences)
        arrays = dict(self.move_mask)
        if step.find("varray[@name='forces']") is not None:
            arrays["forces"] = _table(step, "", "forces", len(self.numbers))
        changes = np.diff([_energy(iteration, "e_fr_energy") for iteration in iterations[-3:]]).tolist()
        why = settings.why_unconverged(len(iterations), changes)
        frame = RawFrame(self.numbers, positions, cell, np.ones(3, bool), info, arrays, unconverged=why)
        if settings.is_under_a_field(frame, self.first):
            return vasp.UNDER_A_FIELD
        self.first = self.first or frame
        return frame


def read_vasprun(path: str) -> Steps:
    run = _Run()
    with open_text(path, "energy>") as file:
        for section in _sections(file):
            if section.tag == "modeling":
                run = _Run()
            yield from run.read(section)


def is_of_a_band(path: Path) -> bool:
    """Return whether the run is an image of a band. Only its start is read, since every run in a folder is asked."""
    with contextlib.suppress(*READ_ERRORS, UnicodeError, UserError), open_text(path) as file:
        return re.search(r'name="(IMAGES|ICHAIN) *" *> *[1-9]', file.read(8192)) is not None
    return False


def _atoms(atominfo: Element) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return each atom's element and valence, and the titles of the potentials."""
    types = {str(index): row for index, row in enumerate(atominfo.iterfind("array[@name='atomtypes']/set/rc"), 1)}
    numbers, valences = [], []
    for atom in atominfo.iterfind("array[@name='atoms']/set/rc"):
        symbol, row = atom.findtext("c[1]", "").strip(), types.get(atom.findtext("c[2]", "").strip(), Element("rc"))
        valences.append(_number(row.findtext("c[4]", "NaN")))
        whole = vasp.element_of_potential(row.findtext("c[5]", ""))  # VASP may clip Zr to `r`, and Xe to `X`
        numbers.append(whole if whole and symbol in chemical_symbols[whole] else element_of(symbol) or whole)
        if not numbers[-1]:
            raise _damaged(f"atom {len(numbers) - 1} is called {symbol[:20]!r}, which is no element")
    return np.array(numbers, int), np.array(valences), [row.findtext("c[5]", "") for row in types.values()]


def _move_mask(structure: Element, atoms: int) -> dict[str, np.ndarray]:
    rows = [(row.text or "").split() for row in structure.iterfind("varray[@name='selective']/v")]
    if rows and (len(rows) != atoms or any(len(row) != 3 or set(row) - {"T", "F"} for row in rows)):
        raise _damaged("the flags of selective dynamics are not three of T or F for each atom")
    return {"move_mask": np.array(rows) == "T"} if any("F" in row for row in rows) else {}


def _iterations(step: Element) -> list[Element]:
    """Return the SCF iterations of the ground state. A response calculation adds its own after the results."""
    iterations = []
    for child in step:
        if child.tag == "scstep":
            iterations.append(child)
        elif child.tag == "structure":
            break
    return iterations


def _energies(step: Element, iterations: list[Element], pstress: float, cell: np.ndarray) -> dict[str, float]:
    """Return the step's energies as the OUTCAR has them.

    The step's own free energy has the dispersion correction, which the iterations may lack, but also the PV term.
    Its `e_0_energy` holds another number in VASP 5, so the entropy is taken from the last iteration.
    """
    if step.find("energy/i[@name='e_fr_energy']") is None:
        raise _damaged("the step has no energy")
    free, last = _energy(step, "e_fr_energy"), iterations[-1] if iterations else Element("scstep")
    if abs(pstress) > 0 and np.isfinite(cell).all() and free != _energy(last, "e_fr_energy"):
        free -= pstress * _KILOBAR * abs(float(np.linalg.det(cell)))
    extrapolated = free + (_energy(last, "e_0_energy") - _energy(last, "e_fr_energy"))
    return {"free_energy": free} if np.isnan(extrapolated) else {"energy": extrapolated, "free_energy": free}


def _energy(step: Element, name: str) -> float:
    """Return the energy of this name, or NaN where it is missing."""
    return _number(step.findtext(f"energy/i[@name='{name}']", "NaN"))


def _stress(step: Element) -> np.ndarray | None:
    if step.find("varray[@name='stress']") is None:
        return None
    return (_table(step, "", "stress", 3) * (-0.1 * GPa)).ravel()[[0, 4, 8, 5, 2, 1]]


def _table(step: Element, place: str, name: str, count: int) -> np.ndarray:
    """Return the first array of that name, `[count, 3]`."""
    array = step.find(f"{place}varray[@name='{name}']")
    rows = [] if array is None else [(row.text or "").split() for row in array]
    if len(rows) != count or any(len(row) != 3 for row in rows):
        raise _damaged(f"the step's array {name!r} is not {count} rows of three numbers")
    return np.array([[_number(word) for word in row] for row in rows])


def _number(word: str) -> float:
    """Parse a number. A field that overflowed is NaN."""
    try:
        return np.nan if "*" in word else parse_number(word)
    except ValueError:
        raise _damaged(f"{word.strip()[:20]!r} is no number") from None


def _damaged(cause: str) -> UserError:
    return UserError(f"{cause}; mend or remove the file")


FORMAT = Format(
    "vasprun",
    "vasprun.xml",
    read_vasprun,
    names=r".*vasprun.*\.xml",
    content=("", r"\A\s*(<[?!][^<>]*>\s*)*<modeling>"),
    is_output=True,
)
