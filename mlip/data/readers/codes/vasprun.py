"""VASP's vasprun.xml."""

from collections.abc import Iterator

from mlip.data.readers.ase_files import from_atoms
from mlip.data.readers.compression import open_bytes
from mlip.data.readers.limits import open_text
from mlip.data.readers.raw import Format, RawFrame, UnfinishedStep
from mlip.errors import UserError


def read_vasprun(path: str) -> Iterator[RawFrame]:
    from ase.io.vasp import read_vasp_xml

    begun = ended = read = 0
    with open_text(path, "calculation>") as file:
        while block := file.read(1 << 20) + file.readline():
            begun += block.count("<calculation>")
            ended += block.count("</calculation>")
    with open_bytes(path) as file:
        for atoms in read_vasp_xml(file, slice(ended)) if ended else []:
            if atoms.calc is None or atoms.calc.results.get("energy") is None:
                break
            read += 1
            yield from_atoms(atoms)
    if read < ended:
        raise UserError("the XML is damaged here, or the step has no energy; mend or remove the file")
    if begun > ended or not begun:
        raise UnfinishedStep()


FORMAT = Format(
    "vasprun", "vasprun.xml", read_vasprun, names=r".*vasprun.*\.xml", content=("", r"<modeling>"), has_own_units=True
)
