from mlip.data.readers.raw import Format

FORMAT = Format("gaussian", "gaussian", lambda path: iter(()))
