from mlip.data.readers.raw import Format

FORMAT = Format("pymatgen_json", "pymatgen_json", lambda path: iter(()))
