"""These are the functions of the Python API. docs/api.md describes them."""

import filecmp
import functools
import itertools
import logging
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mlip.config.overrides import Request, compose, compose_data
from mlip.config.schema import DataConfig, build_section
from mlip.core.errors import Stopped, UserError
from mlip.data.frames import set_digests
from mlip.data.sampling.heads import commonest_head
from mlip.evaluation import evaluate as evaluation
from mlip.evaluation.checks.suite import run_checks
from mlip.evaluation.output import prepare_output
from mlip.inference.committee import shared_conditions
from mlip.inference.select import model_files
from mlip.integrations.calculator import MLIPCalculator
from mlip.integrations.model import Model
from mlip.integrations.watch import Watch as Watch  # a public name
from mlip.models.file.model_file import ModelFile, read_model
from mlip.parallel.agreement import check_agreement
from mlip.parallel.watchdog import watched
from mlip.parallel.world import join
from mlip.preparation.evaluation_sets import EvaluationSets, load_sets
from mlip.readers.sources import Structures, sources_in_memory
from mlip.scoring.scores import check_states
from mlip.system.launcher import detect_launch
from mlip.system.log import show_messages
from mlip.system.signals import handled, stop_request
from mlip.system.torch_state import ordinary_torch
from mlip.workflows.evaluate.own_frames import own_sets, recorded_settings
from mlip.workflows.evaluate.run_settings import fitting_config

log = logging.getLogger(__name__)

Location = str | os.PathLike[str]
Frames = Location | Structures


@ordinary_torch()
def load(path: Location, device: str = "auto", dtype: str = "float32") -> Model:
    """Return the model in a model file, a run folder or a checkpoint folder."""
    return Model(read_model(path), device, dtype)


@ordinary_torch()
def train(frames: Frames, *overrides: str, init_from: Model | Location | None = None) -> Model:
    """Train as `train.py` does with these overrides, and return the best model. It fine-tunes `init_from`, if given.

    frames: a path, a list of `Atoms`, or a dict of such lists under `train`, `valid` and `test*`.
    """
    from mlip.workflows.train.run import run_training  # slow to import

    if isinstance(frames, Mapping) and not all(re.fullmatch("train|valid|test.*", str(name)) for name in frames):
        raise UserError(f"frames has the keys {list(frames)}; beside train it may have valid and test*")
    if frames is None or (isinstance(frames, Mapping) and not frames.get("train")):
        raise UserError("there are no frames to train on; give a path, a list of ase.Atoms, or a dict with train")
    request, structures = _with_frames(compose(overrides), frames)
    show_messages()
    try:
        with handled(is_command=False), ExitStack() as held:
            if init_from is not None:
                request = request.with_values({"init_from": str(_on_disk(init_from, held))})
            config = run_training(request, structures, is_command=False)
    except Stopped as stop:
        raise KeyboardInterrupt(str(stop)) from None
    return load(str(config.run_dir), config.trainer.device, config.inference_precision)


@ordinary_torch()
def evaluate(
    model: Model | Location | Iterable[Model | Location],
    frames: Frames | None = None,
    *overrides: str,
    output: Location | None = None,
    checks: bool = False,
    device: str | None = None,
    dtype: str | None = None,
    check_seconds: float | None = None,
    head: str | None = None,
    check_temperature: float | None = None,
) -> evaluation.Evaluation:
    """Return the errors by set and the verdict, as `mlip evaluate` finds them. Write files only into `output`.

    model: a `Model` or a path; several are a committee. frames: as for `train`, with any names; by default the test
    frames of the model's run. overrides: `data.KEY=VALUE`. device, dtype: as for `load`; by default the `Model`'s.
    check_seconds: the time for all `checks` together; 180 by default. head: that of the frames that name none.
    check_temperature: that of the hot particle in K; by default it suits the material.
    """
    show_messages()
    if check_seconds is not None and not (checks and check_seconds > 0):
        raise UserError("--check-seconds needs a time above 0, and --checks")
    if check_temperature is not None and not (checks and 0 < check_temperature < float("inf")):
        raise UserError("--check-temperature needs a temperature above 0 K, and --checks")
    request, structures = _with_frames(compose_data(overrides), frames)
    device, dtype = device or getattr(model, "device", "auto"), dtype or getattr(model, "dtype", "float32")
    launch, folder = detect_launch(os.environ), None if output is None else Path(output).expanduser()
    with watched(launch) as watchdog, stop_request().at_once():
        models = model_files(model)
        # Before there is a group: a first build of the cache may take longer than any collective may wait.
        config, loaded = _sets(models, request, structures, head)
        sets, found = loaded.sets, loaded.findings
        with join(launch, str(device), watchdog=watchdog) as world:
            settings = {"--dtype": dtype, "--checks": checks, "--head": head, "data.max_atoms": config.max_atoms}
            check_agreement(world, settings | set_digests(sets), models=models)
            if folder:
                world.on_main(lambda: prepare_output(folder, config.path))
            checked = head or commonest_head(sets.values())
            options: dict[str, Any] = {"head": checked, "uncertainty": all(one.uncertainty for one in models)}
            calculator = MLIPCalculator(models, device=str(world.device), dtype=str(dtype), **options)
            check = functools.partial(run_checks, seconds=check_seconds, kelvin=check_temperature) if checks else None
            return evaluation.evaluate(calculator, sets, folder, world, config.max_atoms, check, found)


def _on_disk(model: Model | Location, held: ExitStack) -> Location:
    """Return a model's path. If a `Model`'s own file has moved or changed, a copy lasts as long as `held` does."""
    if not isinstance(model, Model):
        return model
    model.save(copy := Path(held.enter_context(tempfile.TemporaryDirectory(prefix="mlip-")), "in-memory.safetensors"))
    return model.path if model.path and model.path.is_file() and filecmp.cmp(model.path, copy, False) else copy


def _sets(
    models: Sequence[ModelFile], request: Request, structures: Structures | None, head: str | None
) -> tuple[DataConfig, EvaluationSets]:
    cutoff = max(one.spec.reach.cutoff for one in models)
    known = shared_conditions([one.spec.conditions for one in models])
    if head is not None:
        known.head_index(head)  # refuses one that the model lacks
    if "data.path" in request.values:
        if structures is not None:  # they are read twice, and may be an iterator
            structures = {source.name: source.structures for source in sources_in_memory(structures)}
        config = fitting_config(models[0], ({"data.head": head} if head else {}) | dict(request.values), structures)
        loaded = load_sets(config, cutoff, structures, known=known)
        for model, frames in itertools.product(models, loaded.sets.values()):
            check_states(model, frames)
        return config, loaded
    config = build_section("data", recorded_settings(models[0]) | dict(request.values))
    loaded = own_sets(models[0], config, cutoff, known)
    _check_same_tests(models)
    return config, loaded


def _check_same_tests(models: Sequence[ModelFile]) -> None:
    """Refuse a committee whose members split one set of data differently, since it has no test frames in common."""
    first, prints = models[0], models[0].recorded("fingerprints")
    tested = [name for name in prints if name.startswith("test")] or list(prints)
    for other in (one for one in models if any(one.recorded("fingerprints").get(n) != prints[n] for n in tested)):
        doubt = f"these are the test frames of {first.path}, and {other.path} may have been trained on them"
        if other.recorded("data").get("path") == first.recorded("data")["path"]:
            raise UserError(f"{doubt}, since it split the same data differently; give other frames with --datadir")
        log.warning("%s", doubt)


def _with_frames(request: Request, frames: Frames | None) -> tuple[Request, Structures | None]:
    if isinstance(frames, str | os.PathLike):
        return request.with_path(os.fspath(frames)), None
    return (request, None) if frames is None else (request.with_values({"data.path": ""}), frames)
