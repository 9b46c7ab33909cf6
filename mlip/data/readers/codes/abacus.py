from mlip.data.readers.raw import Format

FORMAT = Format("abacus", "abacus", lambda path: iter(()))
