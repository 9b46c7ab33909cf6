"""Turn the metadata of each earlier format of model files into that of the next. No other module knows of them."""

import json
from pathlib import Path
from typing import Any

FORMAT_VERSION = 5  # that new files get

Metadata = dict[str, Any]


def upgraded(metadata: Metadata, version: int) -> Metadata:
    """Return the metadata of a file of this `version` as today's format has it."""
    for upgrade in (_from_format_1, _from_format_2, dict, _from_format_4)[version - 1 :]:  # 4 only added tensors
        metadata = upgrade(metadata)
    return metadata


def _from_format_1(metadata: Metadata) -> Metadata:
    """Add the constants that those files left out, which format_1.json keeps as they were."""
    implied = json.loads(Path(__file__).with_name("format_1.json").read_text("utf-8"))
    name, arguments = metadata["architecture"], dict(metadata["arguments"])
    statistics = {key: arguments.pop(key) for key in ("mean_neighbors", "energy_scale")}
    max_l = arguments.pop("max_l")
    return metadata | {
        "architecture_version": 1,
        "plugin": None,
        "arguments": arguments | {"max_l": 2 if max_l is None else max_l} if name == "tesseral" else arguments,
        "constants": implied["constants"].get(name, {}),
        "statistics": statistics,
        "terms": implied["terms"],
        "outputs": [],
    }


def _from_format_2(metadata: Metadata) -> Metadata:
    """Add empty conditions, since those models took no notice of heads, charge or spin."""
    arguments = {"electrostatics": False} | metadata["arguments"]
    return metadata | {"arguments": arguments, "conditions": {"heads": [], "states": [], "lone_atoms": []}}


def _from_format_4(metadata: Metadata) -> Metadata:
    """Switch off the term for cohesion, which those models lack."""
    return metadata | {"arguments": {"cohesion": False} | metadata["arguments"]}
