from mlip.data.readers.raw import Format

FORMAT = Format("orca", "orca", lambda path: iter(()))
