from mlip.data.readers.raw import Format

FORMAT = Format("ml_ab", "ml_ab", lambda path: iter(()))
