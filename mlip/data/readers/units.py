"""The units of a frame: those that the user sets, else those that its header names, else those of its format."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ase import units

from mlip.config.schema import DataConfig
from mlip.data.readers.keys import forms_of_key
from mlip.data.readers.raw import RawFrame
from mlip.errors import UserError
from mlip.quantities import DIPOLE, FORMS, STRESS, Form

ENERGY_UNITS = {
    "eV": 1.0,
    "meV": 1e-3,
    "kcal/mol": units.kcal / units.mol,
    "kJ/mol": units.kJ / units.mol,
    "Hartree": units.Hartree,
    "Rydberg": units.Rydberg,
}
LENGTH_UNITS = {"Angstrom": 1.0, "Bohr": units.Bohr, "nm": units.nm}
PRESSURE_UNITS = {
    "GPa": units.GPa,
    "MPa": units.GPa / 1e3,
    "Pa": units.Pascal,
    "kbar": units.GPa / 10,
    "bar": units.bar,
}

LENGTH = "length"  # what a unit can be of, beside the forms of the labels
_SPELLINGS = {
    "eV": "ev|electronvolts?",
    "meV": "mev",
    "kcal/mol": "kcal(mole?)?|kilocalories?",
    "kJ/mol": "kj(mole?)?|kilojoules?",
    "Hartree": "ha|eh|hartrees?",
    "Rydberg": "ry|ryd|rydbergs?",
    "Angstrom": "a|å|aa|[aå]ngs?|[aå]ngstr(o|oe|ö)ms?",
    "Bohr": "bohrs?|a0",
    "nm": "nm|nanomet(er|re)s?",
    "GPa": "gpa|gigapascals?",
    "MPa": "mpa",
    "Pa": "pa|pascals?",
    "kbar": "kb|kbars?|kilobars?",
    "bar": "bars?",
    "Debye": "d|debyes?",
    "atomic": "au|atomic",
    "": "mole?|per|e|electron|units?|cubic",  # these say nothing more
}
_UNIT_KEY = re.compile(r"(.+?)[-_ .]?units?|units?(?:[-_ .](.+))?")
_OF_LENGTHS = re.compile(r"(lengths?|distances?|pos|positions?|coords?|coordinates?|xyz|geometry)")


class Named(NamedTuple):
    """The parts of a unit such as Hartree/Bohr. Their powers follow from what it is the unit of."""

    energy: str = ""
    length: str = ""
    whole: str = ""  # a unit of pressure, or Debye


@dataclass(frozen=True)
class Units:
    energy: str
    length: str
    own: Mapping[str, Named] = field(default_factory=dict)  # of the forms that do not follow from those two
    from_header: tuple[str, ...] = ()  # such as force-unit=hartree/bohr
    doubts: tuple[str, ...] = ()

    def scale(self, form: Form, volume: float) -> float:
        """To eV and Å. `volume` is in Å³."""
        energy, length, whole = self.own.get(form.name, _NONE)
        if whole:
            return PRESSURE_UNITS.get(whole, units.Debye)
        ev, angstrom = ENERGY_UNITS[energy or self.energy], LENGTH_UNITS[length or self.length]
        energy_power, length_power = FORMS[form.name].dimension
        return -ev / volume if form.is_virial else ev**energy_power / angstrom**-length_power


_NONE = Named()


def units_of(frame: RawFrame, config: DataConfig) -> Units:
    texts = ((key, frame.info[key]) for key in unit_keys(tuple(frame.info)))
    header = tuple((key, text) for key, text in texts if isinstance(text, str) and text.strip())
    label_keys = tuple(map(config.key, FORMS)) if header else ()
    return _units(frame.units, header, label_keys, config.energy_unit, config.length_unit, config.stress_unit)


@functools.lru_cache(maxsize=256)
def unit_keys(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if isinstance(key, str) and _UNIT_KEY.fullmatch(key.lower())]


@functools.lru_cache(maxsize=256)
def parse_unit(text: str) -> Named | None:
    """None unless every word is known, and no two units are of one kind."""
    words = re.findall(r"a0|[^\W\d_²³]+", re.sub(r"(?<=\b[ae])[._](?=[uh0]\b)", "", text.lower()))
    names = [next((name for name, spelt in _SPELLINGS.items() if re.fullmatch(spelt, word)), None) for word in words]
    energy, length, whole = ({*kind} & {*names} for kind in (ENERGY_UNITS, LENGTH_UNITS, [*PRESSURE_UNITS, "Debye"]))
    if "atomic" in names:  # alone, or as in Ry/au
        energy, length = energy or {"Hartree"}, length or {"Bohr"}
    if None in names or max(map(len, (energy, length, whole))) != 1:
        return None
    return Named(*("".join(filter(None, part)) for part in (energy, length, whole)))


@functools.lru_cache(maxsize=256)
def _units(
    default: tuple[str, str],
    header: tuple[tuple[str, str], ...],
    label_keys: tuple[str | None, ...],
    energy: str | None,
    length: str | None,
    stress: str | None,
) -> Units:
    settings = {LENGTH: ("length_unit", length), "stress": ("stress_unit", stress) if stress else None}
    named: dict[str, Named] = {"stress": Named(whole=stress)} if stress else {}
    used, doubts = [], []
    for key, text in header:
        for subject in _subjects(key, label_keys):
            unit, entry = _unit_for(subject, text), f"{key}={text[:40]}"
            setting, value = settings.get(subject) or ("energy_unit", energy if subject != DIPOLE.name else None)
            if unit and not _contradicts(unit, value):
                named[subject] = unit
                used.append(entry)
            elif value:
                doubts.append(f"the header says {entry}, but data.{setting}={value} counts")
            elif subject == DIPOLE.name or not subject:
                doubts.append(f"{entry} in the header is no unit that mlip knows, and was ignored")
            else:
                raise UserError(f"{entry} is no unit of that kind that mlip knows; mend it, or set data.{setting}")
    general = named.pop("", _NONE)
    energy = energy or named.pop("energy", _NONE).energy or general.energy or default[0]
    length = length or named.pop(LENGTH, _NONE).length or general.length or default[1]
    if energy not in ENERGY_UNITS or length not in LENGTH_UNITS:
        raise UserError(
            f"the units {energy!r} and {length!r} are not both known; set data.energy_unit "
            "(eV, kcal/mol, kJ/mol, Hartree) and data.length_unit (Angstrom, Bohr)"
        )
    return Units(energy, length, named, tuple(dict.fromkeys(used)), tuple(dict.fromkeys(doubts)))


def _subjects(key: str, label_keys: tuple[str | None, ...]) -> list[str]:
    """What a key gives the unit of: forms of labels, or `LENGTH`. A bare `units` is of everything, named ""."""
    subject = "".join(_UNIT_KEY.findall(key.lower())[0])
    if not subject or _OF_LENGTHS.fullmatch(subject):
        return [subject and LENGTH]
    named = [form for form, label in zip(FORMS, label_keys, strict=True) if label and label.lower() == subject]
    return [form for form in named or forms_of_key(subject) if any(FORMS[form].dimension)]


def _unit_for(subject: str, text: str) -> Named | None:
    """None also for a unit of something else, such as an energy in GPa."""
    if (unit := parse_unit(text)) is None:
        return None
    if subject == STRESS.name:
        fits = unit.whole in PRESSURE_UNITS or bool(unit.energy and unit.length)
    elif subject == DIPOLE.name:
        fits = unit.whole == "Debye" or bool(unit.length)
    else:
        fits = not unit.whole and bool(unit.length if subject == LENGTH else unit.energy or not subject)
    return unit if fits else None


def _contradicts(unit: Named, setting: str | None) -> bool:
    """A unit of energy that is set says nothing against GPa."""
    if setting in ENERGY_UNITS:
        return unit.energy not in ("", setting)
    return setting is not None and setting not in unit
