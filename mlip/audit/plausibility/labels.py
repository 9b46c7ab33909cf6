"""Check that labels were read in the right units, signs and order and, if not, find the settings that do so.

The audit goes in stages, from the lengths over the forces and energies to the stress, since each is judged by those
before it. Where a stage proves a fault, the later ones see the frames as its mend would give them. So one set of
overrides mends all that is wrong.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlip.audit.plausibility import comparisons, physics, stresses
from mlip.audit.plausibility.evidence import Evidence, by_sign, by_size
from mlip.audit.plausibility.groups import SAMPLE_PAIRS, Group, groups_of
from mlip.audit.plausibility.linear import species_of
from mlip.audit.plausibility.mends import mended, overrides_between
from mlip.audit.plausibility.stiffness import Stiffness, bond_stiffness
from mlip.config.schema import ENERGIES, FORCE_UNITS, LENGTHS, DataConfig
from mlip.core.findings import Finding, Level
from mlip.core.text import first_few
from mlip.data.frames import Frames
from mlip.readers.conventions import convention_of
from mlip.readers.sources import Source

Option = tuple[Any, ...]  # a value for each key of a stage

MARGIN = 2.0  # the cost by which the best option must beat the next, for a group that proves nothing
SHARED = 6.0  # the cost that an option is spared if another group has needed it
HOPELESS = 16.0  # the cost beyond which an option explains nothing
SHOWN = 6  # the most groups that a finding names


@dataclass(frozen=True)
class _Stage:
    keys: tuple[str, ...]
    options: dict[Option, float]  # each with its cost before any evidence, which is higher for a rarer one
    evidence: Callable[["_Audit"], Iterable[Iterable[Evidence]]]  # gives each group's evidence


class _Subject(comparisons.GroupTerms):
    """A subject is a group, with what several stages need to know of it."""

    @cached_property
    def stiffness(self) -> Stiffness:
        return bond_stiffness(self.group.frames)

    @cached_property
    def own_force_evidence(self) -> list[Evidence]:
        evidence = [*physics.force_evidence(self.group, self.stiffness), *physics.total_energy_evidence(self.group)]
        names = {one.name for one in evidence}
        return evidence + [one for one in comparisons.energy_evidence(self) if one.name not in names]


def audit_labels(frames: Frames, sources: Sequence[Source], config: DataConfig) -> list[Finding]:
    """Return the findings. Each failure has all the overrides, since none may help alone."""
    is_output = np.array([source.format.is_output for source in sources])[frames.column("source")]
    frames = frames.select(~is_output & ~frames.column("lone") & (frames.weights > 0) & (frames.pairs < SAMPLE_PAIRS))
    if not len(frames):
        return []
    audit = _Audit(groups_of(frames, sources, config), sources, config)
    for stage in _STAGES:
        audit.run_stage(stage)
    return list(audit.findings())


class _Audit:
    def __init__(self, groups: list[Group], sources: Sequence[Source], config: DataConfig) -> None:
        self.originals, self.sources, self.config, self.mended = groups, sources, config, config
        self.species = species_of(groups[0].sample)
        self.subjects = [_Subject(group, self.species) for group in groups]
        self.needs: list[dict[str, Any]] = [{} for _ in groups]  # the settings that are known to be right for each
        self.rivals: list[str] = []  # settings that fit nearly as well as those that were chosen
        self.objections: dict[str, dict[str, Evidence]] = defaultdict(dict)  # by finding's name, then by group's name

    @cached_property
    def stress_model(self) -> stresses.StressModel:
        return stresses.StressModel(self.subjects)

    def run_stage(self, stage: _Stage) -> None:
        evidence = [list(of_group) for of_group in stage.evidence(self)]
        for group, of_group in zip(self.originals, evidence, strict=True):
            for one in (one for one in of_group if one.level > Level.NOTE):
                self.objections[one.name].setdefault(group.name, one)
        evidence = [[one for one in of_group if one.name not in self.config.accept] for of_group in evidence]
        if self.mended != self.config or any(map(_proves_a_fault, evidence)):
            self._choose(stage, evidence)
            self.mended = mended(self.config, self.sources, zip(self.originals, self.needs, strict=True))
            self._read_again()

    def _choose(self, stage: _Stage, evidence: list[list[Evidence]]) -> None:
        """Note the option that each group needs. One that proves nothing can only side with other groups."""
        groups = [subject.group for subject in self.subjects]

        def costs(index: int, options: Iterable[Option]) -> dict[Option, float]:
            group = groups[index]
            ways = {option: replace(group.convention, **_settings(group, stage, option)) for option in options}
            return {option: sum(one.cost(way) for one in evidence[index]) for option, way in ways.items()}

        in_use = dict.fromkeys(_option_of(group, stage) for group in (*groups, *self.originals))
        faulty = {index: costs(index, stage.options) for index, one in enumerate(evidence) if _proves_a_fault(one)}
        others = [index for index, of_group in enumerate(evidence) if of_group and index not in faulty]
        for index, own in faulty.items():
            own[_option_of(groups[index], stage)] = HOPELESS
        while faulty:  # explain them all by as few mistakes as possible
            totals = {
                option: (-SHARED if option in in_use else rarity)
                + sum(min(one[option], HOPELESS) for one in faulty.values())
                for option, rarity in stage.options.items()
            }
            best, second = sorted(totals, key=totals.__getitem__)[:2]
            if not (explained := [index for index, one in faulty.items() if one[best] < HOPELESS]):
                break
            for index in explained:
                self.needs[index] |= _settings(groups[index], stage, best)
                del faulty[index]
            in_use[best] = None
            if totals[second] < totals[best] + MARGIN:
                self.rivals += [
                    f"data.{key}={b}" for key, a, b in zip(stage.keys, best, second, strict=True) if b not in (a, -1)
                ]
        for index in others:
            own = costs(index, in_use)
            best, *rest = sorted(own, key=own.__getitem__)
            if own[best] < HOPELESS and all(own[option] > own[best] + MARGIN for option in rest):
                self.needs[index] |= _settings(groups[index], stage, best)

    def _read_again(self) -> None:
        for index, group in enumerate(self.originals):
            convention = convention_of(self.mended, group.source, group.members.config_type(0))
            if convention != self.subjects[index].group.convention:
                self.subjects[index] = _Subject(group.read_as(convention), self.species)
                vars(self).pop("stress_model", None)  # it was fitted to the group as it read before

    def findings(self) -> Iterator[Finding]:
        overrides = overrides_between(self.config, self.mended)
        rivals = " and ".join(dict.fromkeys(self.rivals)).replace("=None", "=null")
        for name, by_group in self.objections.items():
            strongest = max(by_group.values(), key=lambda one: one.level)
            text = f"{first_few(list(by_group), SHOWN)}: {strongest.seen}"
            mend = overrides if strongest.level == Level.FAIL else ()
            if not mend:
                text += ". Check how it was written"
            elif rivals:
                text, rivals = f"{text}. Check how it was written, since {rivals} fits about as well", ""
            yield Finding(strongest.level, text, name=name, mend=mend)


def _proves_a_fault(evidence: list[Evidence]) -> bool:
    return any(one.level == Level.FAIL for one in evidence)


def _option_of(group: Group, stage: _Stage) -> Option:
    units = group.units(group.convention)
    settings = asdict(group.convention) | {"energy_unit": units.energy, "length_unit": units.length}
    return tuple(settings[key] for key in stage.keys)


def _settings(group: Group, stage: _Stage, option: Option) -> dict[str, Any]:
    """Return the option by key. A unit that the group has with no setting is left unset."""
    usual = dict(zip(("energy_unit", "length_unit"), group.units(group.convention).usual, strict=True))
    settings = {key: None if value == usual.get(key) else value for key, value in zip(stage.keys, option, strict=True)}
    has_stress = group.sample.has("stress").any() and not group.convention.stress_unit
    if settings.get("forces_unit") == "eV/Angstrom" and has_stress:  # or it would follow the energy's unit
        settings["stress_unit"] = "eV/Angstrom3"
    return settings


def _examine_lengths(audit: _Audit) -> Iterator[Iterable[Evidence]]:
    return (physics.length_evidence(subject.group) for subject in audit.subjects)


def _examine_forces(audit: _Audit) -> Iterator[Iterable[Evidence]]:
    for subject, original in zip(audit.subjects, audit.originals, strict=True):
        group, evidence = subject.group, subject.own_force_evidence
        units = group.units(group.convention)
        if not evidence and original.stretch(group.convention) > 1 and units.energy == "Hartree":
            seen = "a file with its lengths in Å is not in atomic units, and most likely has its energies in eV"
            evidence = [by_size(group, name, 27.2, 0.5, seen, name == "energy_unit") for name in _UNIT_KEYS]
        yield evidence


def _examine_other_groups(audit: _Audit) -> Iterator[Iterable[Evidence]]:
    """Compare each group with the largest of those whose own physics says most."""
    if len(audit.subjects) == 1:
        return iter([[]])
    has_sign = ["forces_sign" in needs for needs in audit.needs]
    merits = [(len(one.own_force_evidence), sign) for one, sign in zip(audit.subjects, has_sign, strict=True)]
    model = audit.subjects[merits.index(max(merits))]
    coefficients = comparisons.fitted([model])

    def beside_model(subject: _Subject) -> list[Evidence]:
        if subject is model:  # it must keep its reading, whatever mends the others
            return [by_sign(model.group, "forces_sign", 1), *(by_size(model.group, n, 1, 0.2) for n in _UNIT_KEYS)]
        own = [replace(one, level=Level.NOTE) for one in subject.own_force_evidence]
        others = [] if coefficients is None else comparisons.evidence_beside(subject, model, coefficients)
        return own + [one for one in others if one.name not in {evidence.name for evidence in own}]

    return map(beside_model, audit.subjects)


def _examine_stress_order(audit: _Audit) -> Iterator[Iterable[Evidence]]:
    return stresses.stress_order_evidence(audit.subjects, audit.stress_model)


def _examine_stress_size(audit: _Audit) -> Iterator[Iterable[Evidence]]:
    """Yield for each group the best evidence that there is, whether it speaks for the stress or against it."""
    for subject in audit.subjects:
        evidence, is_sure = stresses.stress_size_evidence(subject, audit.stress_model)
        if not is_sure and subject.frames.has("stress").any():
            evidence += physics.stress_stiffness_evidence(subject.group, subject.stiffness)
        yield physics.stress_work_evidence(subject.group) or evidence


def _force_options() -> dict[Option, float]:
    """Return the units of energy and forces with the forces' sign. Forces in a unit of their own are rare."""
    options: dict[Option, float] = {}
    for energy, forces, sign in itertools.product(ENERGIES, (None, *FORCE_UNITS), (1, -1)):
        rarity = {None: 0.0, "Hartree/Bohr": 0.5 if energy == "Hartree" else 2.0, "eV/Angstrom": 2.0}.get(forces, 4.0)
        options[energy, forces, sign] = rarity + 2.5 * (energy == "Rydberg") + 1e-3 * (sign < 0)
    return options


_UNIT_KEYS = ("energy_unit", "forces_unit")
_STRESS_UNITS = {None: 0, "GPa": 0, "kbar": 0, "eV": 0.5, "bar": 1}
_STRESS_UNITS |= {"Hartree/Bohr3": 1, "eV/Angstrom3": 2, "Rydberg/Bohr3": 5}
_STRESS_OPTIONS = {(unit, sign): float(rarity) for unit, rarity in _STRESS_UNITS.items() for sign in (1, -1)}
_STAGES = [
    _Stage(("length_unit",), {(unit,): 0.0 for unit in LENGTHS}, _examine_lengths),
    _Stage((*_UNIT_KEYS, "forces_sign"), _force_options(), _examine_forces),
    _Stage((*_UNIT_KEYS, "forces_sign"), _force_options(), _examine_other_groups),
    _Stage(("stress_order",), {(order,): 0.0 for order in stresses.STRESS_ORDERS}, _examine_stress_order),
    _Stage(("stress_unit", "stress_sign"), _STRESS_OPTIONS, _examine_stress_size),
]
