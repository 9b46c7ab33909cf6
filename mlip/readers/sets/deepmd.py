"""Read DeePMD's folders of arrays. Nothing in them is unpickled."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlip.core.errors import UserError
from mlip.readers.lines import element_of
from mlip.readers.raw import Format, RawFrame


def read_deepmd(path: str, element_names: list[str] | None) -> Iterator[RawFrame]:
    """Yield the frames, in eV and Å. The box's rows are lattice vectors; the virial is in eV, as xx xy xz yx ... zz."""
    system = Path(path)
    names, named_by = _kinds(system, element_names)
    elements = np.array([_element(name) for name in names], int)
    fixed_types = np.array((system / "type.raw").read_text("utf-8-sig").split(), float).astype(int)
    periodic = not (system / "nopbc").exists()

    for folder in sorted(entry for entry in system.glob("set.*") if entry.is_dir()) or [system]:
        arrays = _load_set(folder, len(fixed_types), periodic)
        for index in range(len(arrays["coord"])):
            frame = {name: np.array(array[index], float) for name, array in arrays.items()}
            types = frame["real_atom_types"].astype(int) if "real_atom_types" in frame else fixed_types
            real = types >= 0  # the mixed format pads with virtual atoms
            if types.max() >= len(elements) or not elements[types[real]].all():
                raise UserError(f"{named_by} ({' '.join(names)[:400]}) must name a chemical element for every type")
            cell = frame["box"].reshape(3, 3) if periodic else np.zeros((3, 3))
            info = {name: frame[name] for name in frame.keys() & {"energy", "virial"}}
            by_atom = {name: frame[name].reshape(-1, 3)[real] for name in frame.keys() & {"coord", "force"}}
            yield RawFrame(elements[types[real]], by_atom.pop("coord"), cell, np.full(3, periodic), info, by_atom)


def _element(kind: str) -> int:
    """Return a type's atomic number, or 0 for a spin model's virtual atoms, such as Fe_spin."""
    return 0 if kind.lower().endswith("_spin") else element_of(kind)


def _kinds(system: Path, element_names: list[str] | None) -> tuple[list[str], str]:
    """Return the name of each type, such as Fe or Fe1, and where the names are from."""
    if (file := system / "type_map.raw").is_file():
        names = file.read_text("utf-8-sig").split()
        if not all(re.fullmatch(r"Type_\d+", name) for name in names) or not element_names:  # dpdata's placeholders
            return names, "type_map.raw"
    if not element_names:
        raise UserError(
            'type_map.raw is missing; write it with the element of each type, one a line, or set "data.element_names='
            '[Si,O]"'
        )
    return element_names, "data.element_names"


def _load_set(folder: Path, atoms: int, periodic: bool) -> dict[str, np.ndarray]:
    """Return the arrays of a `set.*` folder, or of a system in raw text, each as `[frames, values]`."""
    widths = {"coord": 3 * atoms, "box": 9, "energy": 1, "force": 3 * atoms, "virial": 9, "real_atom_types": atoms}
    arrays: dict[str, np.ndarray] = {}
    for name, width in widths.items():
        if (file := folder / f"{name}.npy").is_file():
            array = np.load(file, mmap_mode="r", allow_pickle=False)
        elif (file := folder / f"{name}.raw").is_file():
            array = np.loadtxt(file, encoding="utf-8-sig")
        elif name == "coord" or (name == "box" and periodic):
            hint = " (mark molecules with a nopbc file)" if name == "box" else ""
            raise UserError(f"{folder.name}/{name}.npy is missing{hint}")
        else:
            continue
        frames = len(arrays["coord"]) if arrays else array.size // width
        if array.size != frames * width:
            raise UserError(
                f"{folder.name}/{file.name} has {array.size} values, not {width} for each of {frames} frames"
            )
        arrays[name] = array.reshape(frames, width)
    return arrays


FORMAT = Format(
    "deepmd",
    "DeePMD folders",
    read_deepmd,
    marker="type.raw",
    members=("*.raw", "set.*/*.npy"),
    settings=("element_names",),
)
