"""`mlip calibrate` writes a model again, with an uncertainty."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from mlip.config.overrides import compose_data
from mlip.core.errors import UserError

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "mlip calibrate",
        description="Write a copy of a model that also holds an uncertainty, fitted as at the end of training.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file, run folder or checkpoint folder")
    add("overrides", nargs="*", metavar="data.KEY=VALUE", help="how to read the frames (default: as the run did)")
    add("--output", metavar="FILE", type=Path, required=True, help="the model file to write")
    add("--datadir", metavar="PATH", help="the model's training data (default: where the run read it)")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: a GPU if there is one")
    options = parser.parse_intermixed_args(arguments)
    request = compose_data(options.overrides)
    request = request.with_path(options.datadir) if options.datadir else request

    # torch takes seconds to import
    from mlip.models.file.model_file import read_model
    from mlip.parallel.world import World
    from mlip.system.devices import choose_device
    from mlip.workflows.calibration import calibrated
    from mlip.workflows.evaluate.own_frames import recorded_datasets

    model, output = read_model(options.model), options.output.expanduser()
    _check_output(output, model.path)
    datasets = recorded_datasets(model, request.values)
    precision = "float64" if model.provenance.get("precision") == "float64" else "float32"
    model = calibrated(model, datasets, World(device=choose_device(options.device)), precision)
    if model.uncertainty is None:
        raise UserError(f"{model.path} cannot be given an uncertainty, for the cause above")
    try:
        model.save(output)
    except OSError as error:
        raise UserError(f"cannot write {output} ({error.strerror}); choose another --output") from error
    log.info("Model: %s", output)


def _check_output(output: Path, source: Path | None) -> None:
    if not output.parent.is_dir():
        raise UserError(f"there is no folder {output.parent}; choose another --output")
    if output.exists() and output.resolve() != source:
        raise UserError(f"{output} exists, and is not the file of MODEL; remove it, or choose another --output")
    if output.exists() and output.resolve().with_name("manifest.json").exists():
        raise UserError(f"{output} is part of a checkpoint, which a change would damage; choose another --output")
