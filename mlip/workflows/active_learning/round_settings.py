"""Give each round its settings for training: the user's, on the loop's copy of the data."""

import dataclasses
import math
from typing import Any

from mlip.config.overrides import Request
from mlip.config.schema import BUDGET, DEFAULT_EPOCHS
from mlip.data.dataset import Dataset
from mlip.data.sampling.plan import default_batch_size
from mlip.workflows.active_learning.folder import LoopFolder, Round

LEAST_STEPS = 400  # the default epochs on a handful of frames give a model that is of no use in dynamics
# The other `data.*` keys say how to read, split and choose frames. They had their effect when the copy was made.
_STILL_APPLY = ("batch_size", "max_atoms", "cache_dir", "head_weights", "mask_fixed_atoms", "accept")


def round_request(request: Request, first: Dataset, new_frames: int, folder: LoopFolder, current: Round) -> Request:
    """Return what the round trains with. `first` is the user's data, to which the loop has added `new_frames`."""
    values: dict[str, Any] = {
        key: value
        for key, value in request.values.items()
        if not key.startswith("data.") or key.removeprefix("data.") in _STILL_APPLY
    }
    # Every label that was paid for is trained on, so no further frames are held out.
    values |= {"run_dir": str(current.run.path), "data.path": str(folder.data.resolve()), "data.valid_fraction": 0.0}
    if weights := values.get("data.head_weights"):  # a head of weight 0 was not copied
        values["data.head_weights"] = {name: weight for name, weight in weights.items() if weight} or None
    if all(values.get(key) is None for key in BUDGET):
        batch_size = first.config.batch_size or default_batch_size(first.train.sizes)
        if DEFAULT_EPOCHS * math.ceil((len(first.train) + new_frames) / batch_size) < LEAST_STEPS:
            values["trainer.max_steps"] = LEAST_STEPS
            values.setdefault("trainer.validate_every", LEAST_STEPS // 20)
    return dataclasses.replace(request, values=values)
