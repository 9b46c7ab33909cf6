from mlip.data.readers.raw import Format

FORMAT = Format("hdf5", "hdf5", lambda path: iter(()))
