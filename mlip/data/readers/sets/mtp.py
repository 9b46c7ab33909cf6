from mlip.data.readers.raw import Format

FORMAT = Format("mtp", "mtp", lambda path: iter(()))
