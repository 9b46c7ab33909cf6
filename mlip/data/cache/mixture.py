from mlip.data.mixture import Mixture  # noqa: F401
