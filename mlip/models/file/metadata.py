"""Write a `ModelSpec` as the JSON of a model file, and read it back. See docs/formats.md."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

from mlip.config.fields import REQUIRED, build, checked, field_names, number
from mlip.config.schema import ModelConfig
from mlip.core.conditions import MAX_HEADS, Conditions, LoneAtom, State
from mlip.core.errors import UserError
from mlip.core.periodic_table import LAST_ELEMENT
from mlip.core.quantities import QUANTITIES
from mlip.core.registry import ARCHITECTURES
from mlip.models.file.upgrades import FORMAT_VERSION, upgraded
from mlip.models.spec import TERMS, ModelSpec, term_class
from mlip.models.terms.network import Network

UNITS = {"energy": "eV", "length": "Angstrom"}
MAX_KNOTS, MAX_LONE_ATOMS = 10_000, 100_000
MAX_CHARACTERS, MAX_DEPTH = 10_000_000, 32  # of the JSON
# What mlip reads of a provenance. The rest is only shown.
_READ_BACK = {"step": int, "data": dict, "optimizer": dict, "fingerprints": dict}


@dataclasses.dataclass(frozen=True)
class _Statistics:
    mean_neighbors: float = number(REQUIRED, least=0, most=10**6)  # zero for data that has no pairs
    energy_scale: float = number(REQUIRED, above=0, most=1e12)


@dataclasses.dataclass(frozen=True)
class _Conditions:
    heads: tuple[str, ...]
    states: tuple[tuple[float, ...], ...]
    lone_atoms: tuple[tuple[float, ...], ...]

    def checked(self, elements: tuple[int, ...]) -> Conditions:
        if not all(math.isfinite(value) for row in (*self.states, *self.lone_atoms) for value in row):
            raise ValueError("conditions must hold finite numbers")
        atoms = tuple(LoneAtom(int(head), int(element), *rest) for head, element, *rest in self.lone_atoms)
        conditions = Conditions(self.heads, tuple(State(charge, spin) for charge, spin in self.states), atoms)
        if conditions != conditions.joined() or len({atom[:-1] for atom in atoms}) < len(atoms):
            raise ValueError("conditions must hold nothing twice")
        if not all(0 <= atom.head < conditions.head_count and atom.element in elements for atom in atoms):
            raise ValueError("each of conditions.lone_atoms must have one of the model's heads and elements")
        if len(self.heads) > MAX_HEADS or len(conditions.knots) > MAX_KNOTS or len(atoms) > MAX_LONE_ATOMS:
            limits = f"{MAX_HEADS} heads, {MAX_KNOTS:,} charges and spins, and {MAX_LONE_ATOMS:,} lone atoms"
            raise ValueError(f"conditions are beyond the limits of {limits}")
        return conditions


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Header:
    """Holds the keys that are the same for every architecture."""

    format_version: int = number(REQUIRED, least=1)
    architecture: str
    architecture_version: int = number(REQUIRED, least=1)
    plugin: str | None
    elements: tuple[int, ...] = number(REQUIRED, least=1, most=LAST_ELEMENT)
    statistics: _Statistics
    outputs: tuple[str, ...]
    conditions: _Conditions


def write_spec(spec: ModelSpec) -> dict[str, Any]:
    arguments = dataclasses.asdict(spec.arguments)
    name = arguments.pop("name")
    return {
        "format_version": FORMAT_VERSION,
        "architecture": name,
        "architecture_version": spec.version,
        "plugin": ARCHITECTURES.package(name),
        "elements": spec.elements,
        "arguments": arguments,
        "constants": dataclasses.asdict(spec.constants),
        "statistics": {"mean_neighbors": spec.mean_neighbors, "energy_scale": spec.energy_scale},
        "terms": {term.name: dataclasses.asdict(term) for term in spec.terms},
        "outputs": spec.outputs,
        "conditions": dataclasses.asdict(spec.conditions),
        "units": _units(spec.outputs),
    }


def read_metadata(text: str) -> tuple[ModelSpec, dict[str, Any]]:
    """Return the spec and the provenance, with every value checked.

    A UserError says why a sound file cannot be used here. Any other error means that it is damaged.
    """
    metadata = _parsed(text)
    with _as_damage():
        version = checked(_Header, "format_version", metadata["format_version"])
    if version > FORMAT_VERSION:
        raise UserError(
            f"it has format version {version}, and this mlip reads up to {FORMAT_VERSION}; install a newer mlip"
        )
    metadata = upgraded(metadata, version)
    return _spec(metadata), _provenance(metadata["provenance"])


def _parsed(text: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it has {len(text):,} characters, beyond the limit of {MAX_CHARACTERS:,}")
    with contextlib.suppress(RecursionError):
        level = [metadata := json.loads(text)]
        for _ in range(MAX_DEPTH + 1):
            containers = [one.values() if isinstance(one, dict) else one for one in level if type(one) in (dict, list)]
            if not containers:
                return metadata
            level = [item for container in containers for item in container]
    raise ValueError(f"it is nested beyond the limit of {MAX_DEPTH} levels")


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    """Report a value that the config's checks refuse as damage, since mlip would not have written it."""
    try:
        yield
    except UserError as error:
        raise ValueError(str(error)) from error


def _spec(metadata: dict[str, Any]) -> ModelSpec:
    with _as_damage():
        header = build(_Header, {name: metadata[name] for name in field_names(_Header)})
    architecture, outputs = _architecture(header), header.outputs
    if unknown := [*(metadata["terms"].keys() - TERMS), *(set(outputs) - QUANTITIES.keys())]:
        raise UserError(f"it has {', '.join(unknown)}, which this mlip does not know; install a newer mlip")
    if metadata["units"] != _units(outputs):
        raise UserError(f"its units are {metadata['units']}, and mlip works in {_units(outputs)} only")
    if Network.name not in metadata["terms"]:
        raise ValueError(f"terms.{Network.name} is missing")
    if not all(QUANTITIES[name].from_descriptors for name in outputs):
        raise ValueError(f"outputs={list(outputs)} holds a quantity that is not read off the descriptors")
    if not 0 < len(header.elements) == len(set(header.elements)):
        raise ValueError("elements must hold at least one atomic number, and none twice")
    with _as_damage():
        arguments = metadata["arguments"] | {"name": header.architecture}
        kinds = [term_class(name) for name in metadata["terms"]]
        terms = [build(kind, metadata["terms"][kind.name], f"{kind.name}.", field_names(kind)) for kind in kinds]
        spec = ModelSpec(
            arguments=build(architecture.Arguments, arguments, "arguments.", required=field_names(ModelConfig)),
            constants=build(architecture.Constants, metadata["constants"], "constants."),
            version=header.architecture_version,
            elements=header.elements,
            terms=tuple(terms),
            outputs=outputs,
            mean_neighbors=header.statistics.mean_neighbors,
            energy_scale=header.statistics.energy_scale,
            conditions=header.conditions.checked(header.elements),
        )
    spec = spec.completed()  # which also puts the terms in order
    if misfits := sorted({term.name for term in spec.terms} ^ metadata["terms"].keys()):
        raise ValueError(f"terms.{misfits[0]} does not go with the outputs, arguments and conditions")
    if spec.arguments.electrostatics and "charges" not in outputs:
        raise ValueError("electrostatics needs charges among the outputs")
    return spec


def _provenance(provenance: Any) -> dict[str, Any]:
    if not isinstance(provenance, dict):
        raise ValueError("provenance must be an object")
    for key, kind in _READ_BACK.items():
        if key in provenance and not isinstance(provenance[key], kind):
            raise ValueError(f"provenance.{key} must be {'a whole number' if kind is int else 'an object'}")
    if not isinstance(provenance.get("replay") or {}, dict):
        raise ValueError("provenance.replay must be an object or null")
    return provenance


def _units(outputs: tuple[str, ...]) -> dict[str, str]:
    return UNITS | {name: QUANTITIES[name].unit for name in outputs}


def _architecture(header: _Header) -> Any:
    name, version, plugin = header.architecture, header.architecture_version, header.plugin
    if plugin and name not in ARCHITECTURES.names():
        raise UserError(f"its architecture {name!r} comes from the plugin {plugin!r}, which is not installed here")
    architecture = ARCHITECTURES[name]
    if version > architecture.version:
        raise UserError(
            f"it needs version {version} of the architecture {name}, and this is {architecture.version}; "
            f"install a newer {plugin or 'mlip'}"
        )
    return architecture
