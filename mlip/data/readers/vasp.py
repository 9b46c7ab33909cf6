"""VASP's output through ASE's parsers. They drop a last step that was cut short in silence, so that is checked here."""

import io
from collections.abc import Iterator

from mlip.data.readers.ase_files import from_atoms
from mlip.data.readers.compression import open_bytes
from mlip.data.readers.limits import open_limited
from mlip.data.readers.raw import RawFrame, UnfinishedStep
from mlip.errors import UserError

_END_OF_STEP = "FREE ENERGIE OF THE ION-ELECTRON SYSTEM"


def read_outcar(path: str) -> Iterator[RawFrame]:
    from ase.io.vasp_parsers import vasp_outcar_parsers as outcar

    # Only the parsers that are needed: those of k-points and moments fail on some sound files.
    header = outcar.OutcarHeaderParser([outcar.SpeciesTypes(), outcar.IonsPerSpecies()])
    parser = outcar.OutcarChunkParser(
        parsers=[outcar.Cell(), outcar.PositionsAndForces(), outcar.Stress(), outcar.Energy()]
    )
    with io.TextIOWrapper(open_limited(path, _END_OF_STEP.encode()), encoding="latin-1") as file:
        try:
            parser.header = header.build(outcar.build_header(file))
        except outcar.ParseError as error:
            raise UnfinishedStep() if "Incomplete" in str(error) else error from None
        lines, unfinished = [], True
        for line in file:
            lines.append(line)
            unfinished = unfinished or "- Iteration" in line or "TOTAL-FORCE" in line
            if _END_OF_STEP in line:
                lines += [file.readline() for _ in range(4)]
                if not lines[-1].endswith("\n"):
                    raise UnfinishedStep()
                yield from_atoms(parser.build(lines))
                lines, unfinished = [], False
    if unfinished:
        raise UnfinishedStep()


def read_vasprun(path: str) -> Iterator[RawFrame]:
    from ase.io.vasp import read_vasp_xml

    begun = ended = read = 0
    with open_limited(path, b"calculation>") as file:
        while block := file.read(1 << 20) + file.readline():
            begun += block.count(b"<calculation>")
            ended += block.count(b"</calculation>")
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
