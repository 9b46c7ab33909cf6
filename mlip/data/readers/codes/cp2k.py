from mlip.data.readers.raw import Format

FORMAT = Format("cp2k", "cp2k", lambda path: iter(()))
