"""Leave out the stages after fitting, for tests that look at nothing they make.

`python -m tests.workflows.fit_only` is the `mlip` command without them.
"""

import sys
from unittest import mock

from mlip.cli.main import main
from mlip.workflows.train import run

FIT_ONLY = ("-m", "tests.workflows.fit_only", "train")  # in place of train.py


def _unchanged(model, data, world):
    return model


def _mark_as_finished(model, data, folder, world):
    world.on_main(lambda: folder.write(folder.results, '{"test": {"frames": 0}}'))


STAND_INS = {"calibrate": _unchanged, "audit": _unchanged, "report": _mark_as_finished}


def left_out(*stages):
    """Return a context manager that leaves out these stages, by default all."""
    return mock.patch.multiple(run, **{stage: STAND_INS[stage] for stage in stages or STAND_INS})


def on_rank(rank):
    """Leave them out of a process of tests.faults, as its `prepare`."""
    left_out().start()


if __name__ == "__main__":
    with left_out():
        sys.exit(main())
