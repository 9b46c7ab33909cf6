"""`mlip select` takes a pool of frames on disk, and writes a file of those that are worth labelling."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mlip.core.errors import UserError
from mlip.core.text import Table, counted, symbols
from mlip.data.frames import Frames
from mlip.integrations.model import Model
from mlip.models.file.model_file import ModelFile, read_model
from mlip.preparation.evaluation_sets import load_sets
from mlip.system.atomic import write_atomically
from mlip.workflows.active_learning.selection import select
from mlip.workflows.evaluate.run_settings import fitting_config
from mlip.workflows.teaching.structures import ORIGIN, UNCERTAINTY, as_xyz, bare_structure

log = logging.getLogger(__name__)

SHOWN = 20  # frames in the table


def select_from_pool(model_path: str, values: Mapping[str, Any], count: int, output: Path) -> None:
    """Write the `count` best frames of the pool that the `data.*` values describe."""
    _check_output(output)
    file = read_model(model_path)
    model = Model(file)
    model.predict([], head=model.heads[0], uncertainty=True)  # refuses a model with none, before the pool is read
    config = fitting_config(file, values)
    if config.head is not None:
        file.spec.conditions.head_index(config.head)  # refuses one that the model lacks
    pool = list(load_sets(config, model.cutoff, known=file.spec.conditions, needs_labels=False).sets.values())
    size = sum(map(len, pool))
    if count > size:
        raise UserError(f"--count {count} is more than the {counted(size, 'frame')} in {config.path}; lower it")
    _check_elements(pool, file)
    needs_state = len(model.states) > 1
    structures = (bare_structure(frames, index, needs_state) for frames in pool for index in range(len(frames)))
    chosen = select(model, tqdm(structures, total=size, unit=" frames", leave=False, disable=None), count)
    _check_output(output)  # a large pool takes a while
    write_atomically(output, as_xyz(chosen))

    rows = [[atoms.info[ORIGIN], f"{1000 * atoms.info[UNCERTAINTY]:.1f}"] for atoms in chosen[:SHOWN]]
    title = "Selected" if len(chosen) <= SHOWN else f"The first {SHOWN} that were selected"
    log.info("%s", Table(title, [("frame", ""), ("force uncertainty", "meV/Å")], rows))
    log.info("Wrote %s of %s, with no labels, to %s", f"{len(chosen):,}", counted(size, "frame"), output)


def _check_output(output: Path) -> None:
    # Even an earlier selection is kept: it may have been labelled in place.
    if os.path.lexists(output):
        raise UserError(f"{output} exists, and mlip select replaces nothing; remove it, or give another --output")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the folder of {output} ({error}); give another --output") from error
    if not os.access(output.parent, os.W_OK):
        raise UserError(f"cannot write in {output.parent}; give another --output")


def _check_elements(pool: Sequence[Frames], model: ModelFile) -> None:
    for frames in pool:
        if unknown := sorted(set(frames.elements) - set(model.spec.elements)):
            first = int(frames.count_of(unknown).nonzero()[0][0])
            raise UserError(
                f"the pool has {symbols(unknown)}, first in {frames.origin(first)}, and the model knows only "
                f"{symbols(model.spec.elements)}; label some such frames and train on them first, or remove them"
            )
