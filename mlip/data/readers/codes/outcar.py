"""VASP's output through ASE's parsers. They drop a last step that was cut short in silence, so that is checked here."""

from collections.abc import Iterator

from mlip.data.readers.ase_files import from_atoms
from mlip.data.readers.limits import open_text
from mlip.data.readers.raw import Format, RawFrame, UnfinishedStep

_END_OF_STEP = "FREE ENERGIE OF THE ION-ELECTRON SYSTEM"


def read_outcar(path: str) -> Iterator[RawFrame]:
    from ase.io.vasp_parsers import vasp_outcar_parsers as outcar

    # Only the parsers that are needed: those of k-points and moments fail on some sound files.
    header = outcar.OutcarHeaderParser([outcar.SpeciesTypes(), outcar.IonsPerSpecies()])
    parser = outcar.OutcarChunkParser(
        parsers=[outcar.Cell(), outcar.PositionsAndForces(), outcar.Stress(), outcar.Energy()]
    )
    with open_text(path, _END_OF_STEP) as file:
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


FORMAT = Format(
    "outcar", "OUTCAR", read_outcar, names=r"(.+\.)?outcar", content=("outcar", r"\A\s*vasp\.\d"), has_own_units=True
)
