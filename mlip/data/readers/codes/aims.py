from mlip.data.readers.raw import Format

FORMAT = Format("aims", "aims", lambda path: iter(()))
