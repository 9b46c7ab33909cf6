from mlip.evaluation.grouping import read_together  # noqa: F401
