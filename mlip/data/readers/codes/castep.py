from mlip.data.readers.raw import Format

FORMAT = Format("castep", "castep", lambda path: iter(()))
