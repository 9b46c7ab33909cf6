from mlip.data.frames import HEAD, UNNAMED, Frames, Indices  # noqa: F401
