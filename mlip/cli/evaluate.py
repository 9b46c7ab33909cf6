"""`mlip evaluate` writes errors, predictions and a report, for a model or a committee."""

import argparse
import os
import re
from collections.abc import Sequence

from mlip.core.errors import UserError
from mlip.system.allocator import keep_freed_memory


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "mlip evaluate",
        description="Print a model's errors, and write metrics.json, verdict.json, predictions.xyz and report.html.",
        epilog="Words of the form data.KEY=VALUE say how to read the frames, as in training.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("words", nargs="+", metavar="MODEL", help="a model file, run folder or checkpoint folder; several: a committee")
    add("--datadir", metavar="PATH", help="a file or a folder, each file a set (default: the run's own test frames)")
    add("--output", metavar="DIR", default="evaluation", help="the folder to write (default: ./evaluation)")
    add("--head", metavar="NAME", help="the head for frames that name none, and for the checks")
    add("--checks", action="store_true", help="add dimer curves, dynamics, and a crystal's or molecule's properties")
    add("--check-seconds", type=float, metavar="S", help="the time for all checks together (default: 180)")
    add("--check-temperature", type=float, metavar="K", help="that of the hot particle (default: by the material)")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: a GPU if there is one")
    add("--dtype", choices=("float32", "float64"), default="float32", help="default: float32")
    options = parser.parse_intermixed_args(arguments)
    overrides = [word for word in options.words if re.match(r"[\w.+]+=", word) and not os.path.exists(word)]
    paths = [word for word in options.words if word not in overrides]
    if not paths:
        raise UserError("no MODEL was given; name a model file, a run folder or a checkpoint folder")
    from mlip.api import evaluate  # torch takes seconds to import

    keep_freed_memory()
    names = "output", "checks", "check_seconds", "check_temperature", "device", "dtype", "head"
    evaluate(paths, options.datadir, *overrides, **{name: getattr(options, name) for name in names})
