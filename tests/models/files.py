"""Read and change the metadata of model files."""

import contextlib
import functools
import json
import operator

from safetensors import safe_open
from safetensors.torch import load_file, save_file

ABSENT = "(no such key)"


def metadata(path):
    with safe_open(path, "pt") as opened:
        return json.loads(opened.metadata()["mlip"])


def write(path, source, changes=(), tensors=None):
    """`changes` has values by their place in the metadata: a tuple of keys."""
    header = metadata(source)
    for (*parents, key), value in dict(changes).items():
        with contextlib.suppress(LookupError, TypeError):  # an earlier change took the place away
            parent = functools.reduce(operator.getitem, parents, header)
            if value is ABSENT:
                del parent[key]
            else:
                parent[key] = json.loads(json.dumps(value))
    save_file(load_file(source) | (tensors or {}), path, {"mlip": json.dumps(header)})
    return path
