"""Every format that is read, declared once. A reader imports its library when it is called: ase.io takes a while."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mlip.data.readers import arrays, ase_files, espresso, vasp, xyz
from mlip.data.readers.raw import RawFrame


@dataclass(frozen=True)
class Format:
    name: str
    title: str  # in messages
    read: Callable[..., Iterator[RawFrame]]  # from a path
    names: str = ""  # a pattern for a file's whole name, in lower case and without a suffix of compression
    # Where no format knows the name: a pattern that the name must still hold, and one for the first 8 kB.
    content: tuple[str, bytes] | None = None
    # Why a file that was recognised is passed over, unless the user names that very file. With it, whether
    # the file may hold frames all the same.
    objection: Callable[[Path], tuple[str, bool] | None] = lambda path: None
    marker: str = ""  # a format made of folders: the file that marks one
    members: tuple[str, ...] = ()  # and patterns for the files in it that are read
    needs_plain_file: bool = False  # the reader cannot decompress
    is_dft_output: bool = False  # units and signs are beyond doubt, and the user's units are meant for other files
    # For a file that several workers can share: offsets about so many bytes apart. `read` then takes two of them.
    boundaries: Callable[[str, int], list[int]] | None = None


# A count and a comment line, and then either the keys of extended XYZ or a line with an atom.
_XYZ_START = (
    rb"(?i)\A(\xef\xbb\xbf)?\s*\d+(\s*\n.*(properties|lattice) ?="
    rb"|[ \t]*(\r\n|\r(?!\n)|\n)[^\r\n]*[\r\n]+[ \t]*([a-z]{1,2}|\d{1,3})([ \t]+[-+]?\.?\d[-+.\de]*){3})"
)


def _not_named_xyz(path: Path) -> tuple[str, bool] | None:
    is_named = re.search(r"\.(ext)?xyz(\.gz|\.bz2|\.xz)?$", path.name.lower())
    return None if is_named else ("looks like XYZ; name it *.xyz to have it read", True)


FORMATS = [
    Format(
        "xyz",
        "extended XYZ",
        xyz.read_xyz,
        names=r".+\.(ext)?xyz",
        content=("", _XYZ_START),
        objection=_not_named_xyz,
        boundaries=xyz.frame_boundaries,
    ),
    Format("traj", "ASE .traj", ase_files.read_traj, names=r".+\.traj", needs_plain_file=True),
    Format("db", "ASE .db", ase_files.read_db, names=r"(?!thumbs\.db$).+\.db", needs_plain_file=True),
    Format("aselmdb", ".aselmdb", ase_files.read_lmdb, names=r".+\.aselmdb", needs_plain_file=True),
    Format(
        "outcar",
        "OUTCAR",
        vasp.read_outcar,
        names=r"(.+\.)?outcar",
        content=("outcar", rb"\A\s*vasp\.\d"),
        is_dft_output=True,
    ),
    Format(
        "vasprun",
        "vasprun.xml",
        vasp.read_vasprun,
        names=r".*vasprun.*\.xml",
        content=(r"\.xml$", rb"<modeling>"),
        is_dft_output=True,
    ),
    Format(
        "espresso",
        "pw.x output",
        espresso.read_espresso,
        names=r".+\.pwo",
        content=("", rb"(?m)^ +Program PWSCF v"),
        is_dft_output=True,
    ),
    Format(
        "npz", "MD17 .npz", arrays.read_md17, names=r".+\.npz", objection=arrays.why_not_md17, needs_plain_file=True
    ),
    Format("deepmd", "DeePMD folders", arrays.read_deepmd, marker="type.raw", members=("*.raw", "set.*/*.npy")),
]
