from mlip.data.readers.raw import Format

FORMAT = Format("n2p2", "n2p2", lambda path: iter(()))
