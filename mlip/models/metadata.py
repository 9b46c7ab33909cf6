"""A `ModelSpec` as the JSON of a model file, in every format that was ever written. See docs/formats.md."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from mlip.config.fields import build, field_names
from mlip.config.schema import ModelConfig
from mlip.errors import UserError
from mlip.models.backbone import ModelSpec
from mlip.models.terms import TERMS
from mlip.quantities import QUANTITIES
from mlip.registry import ARCHITECTURES

FORMAT_VERSION = 2
UNITS = {"energy": "eV", "length": "Angstrom"}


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
        "units": _units(spec.outputs),
    }


def read_spec(metadata: dict[str, Any]) -> ModelSpec:
    """A UserError says why a sound file cannot be used here. Any other error means that it is damaged."""
    if (found := metadata["format_version"]) > FORMAT_VERSION:
        raise UserError(
            f"it has format version {found}, and this mlip reads up to {FORMAT_VERSION}; install a newer mlip"
        )
    if found == 1:
        metadata = _from_format_1(metadata)
    architecture, outputs = _architecture(metadata), tuple(metadata["outputs"])
    if unknown := [*(metadata["terms"].keys() - TERMS), *(set(outputs) - QUANTITIES.keys())]:
        raise UserError(f"it has {', '.join(unknown)}, which this mlip does not know; install a newer mlip")
    if metadata["units"] != _units(outputs):
        raise UserError(f"its units are {metadata['units']}, and mlip works in {_units(outputs)} only")
    try:
        arguments = metadata["arguments"] | {"name": metadata["architecture"]}
        terms = [build(TERMS[n], values, f"{n}.", field_names(TERMS[n])) for n, values in metadata["terms"].items()]
        return ModelSpec(
            arguments=build(architecture.Arguments, arguments, "arguments.", required=field_names(ModelConfig)),
            constants=build(architecture.Constants, metadata["constants"], "constants."),
            version=metadata["architecture_version"],
            elements=tuple(metadata["elements"]),
            terms=tuple(terms),
            outputs=outputs,
            mean_neighbors=float(metadata["statistics"]["mean_neighbors"]),
            energy_scale=float(metadata["statistics"]["energy_scale"]),
        )
    except UserError as error:
        raise ValueError(str(error)) from error


def _units(outputs: tuple[str, ...]) -> dict[str, str]:
    return UNITS | {name: QUANTITIES[name].unit for name in outputs}


def _architecture(metadata: dict[str, Any]) -> Any:
    name, version, plugin = metadata["architecture"], metadata["architecture_version"], metadata["plugin"]
    if plugin and name not in ARCHITECTURES.names():
        raise UserError(f"its architecture {name!r} comes from the plugin {plugin!r}, which is not installed here")
    architecture = ARCHITECTURES[name]
    if version > architecture.version:
        raise UserError(
            f"it needs version {version} of the architecture {name}, and this is {architecture.version}; "
            f"install a newer {plugin or 'mlip'}"
        )
    return architecture


def _from_format_1(metadata: dict[str, Any]) -> dict[str, Any]:
    """Those files left out the constants, which format_1.json keeps as they were."""
    implied = json.loads(Path(__file__).with_name("format_1.json").read_text("utf-8"))
    name, arguments = metadata["architecture"], dict(metadata["arguments"])
    statistics = {key: arguments.pop(key) for key in ("mean_neighbors", "energy_scale")}
    max_l = arguments.pop("max_l")
    return metadata | {
        "architecture_version": 1,
        "plugin": None,
        "arguments": arguments | {"max_l": max_l or 2} if name == "tesseral" else arguments,
        "constants": implied["constants"].get(name, {}),
        "statistics": statistics,
        "terms": implied["terms"],
        "outputs": [],
    }
