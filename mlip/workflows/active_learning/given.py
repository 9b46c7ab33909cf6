"""Read what a loop begins with: labelled frames, or structures in any format that ASE reads."""

import io
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms
from ase.io.formats import UnknownFileTypeError, filetype, ioformats

from mlip.config.schema import OFF, DataConfig
from mlip.core.conditions import DEFAULT_HEAD
from mlip.core.errors import UserError
from mlip.core.quantities import FORMS
from mlip.core.text import counted, first_few
from mlip.data.cache.build import open_cache
from mlip.data.dataset import NOTHING_KNOWN, Dataset
from mlip.data.frames import Frames
from mlip.data.reading import found_sources, usable_frames
from mlip.data.sampling.heads import with_unnamed_as, with_zero_spins_as_singlets
from mlip.readers.discovery.files import NoData
from mlip.readers.labels import is_label_key
from mlip.readers.limits import open_text
from mlip.readers.raw import RawFrame
from mlip.readers.sources import Source, sources_in_memory
from mlip.workflows.teaching.calculators import described
from mlip.workflows.teaching.structures import bare_structure

log = logging.getLogger(__name__)

FEWEST_FRAMES = 3  # of a data set. Fewer labelled frames are structures that a relaxation has left its results on
_PER_ATOM_INPUTS = ("initial_", "tags", "masses")  # how the names of their arrays begin
# ASE has a format for each of these endings, but a file that it cannot read is more likely a note or a log.
_OFTEN_OTHER = (".md", ".txt", ".log", ".out", ".in", ".py", ".json", ".xml", ".html", ".png", ".dat", ".cfg", ".inp")


@dataclass(frozen=True)
class Given:
    """These are the frames that a loop explores from. Its new labels belong to their head."""

    frames: Frames
    sources: list[Source]
    config: DataConfig  # by which results from elsewhere are read too
    head: str
    dataset: Dataset | None = None  # if the frames have labels

    @classmethod
    def labelled(cls, dataset: Dataset) -> "Given":
        heads = dataset.train.head_names()
        if len(heads) > 1 and dataset.config.head not in heads:
            raise UserError(
                f"the training frames have the heads {first_few(heads, 20)}; "
                "name the one that new labels belong to with data.head=NAME"
            )
        head = heads[0] if len(heads) == 1 else dataset.config.head or DEFAULT_HEAD
        frames = dataset.train.of_head(dataset.train.heads.index(head))
        if not (frames.weights > 0).any():
            raise UserError(f"every training frame of the head {head} has the weight 0; choose another data.head")
        return cls(frames.select(frames.weights > 0), dataset.sources, dataset.config, head, dataset)

    @classmethod
    def unlabelled(cls, config: DataConfig, cutoff: float) -> "Given":
        sources = sources_in_memory(_structures_under(Path(config.path)))
        frames = usable_frames(open_cache(sources, config, cutoff), sources, config)
        frames = with_zero_spins_as_singlets(frames, config, NOTHING_KNOWN)[0]
        names = first_few([source.name for source in sources], 10)
        log.info("The loop begins with %s and no label: %s", counted(len(frames), "structure"), names)
        return cls(with_unnamed_as(frames, head := config.head or DEFAULT_HEAD), sources, config, head)

    @property
    def is_data_set(self) -> bool:
        return self.dataset is not None and len(self.frames) >= FEWEST_FRAMES

    @cached_property
    def needs_state(self) -> bool:
        return len(np.unique((self.dataset.train if self.dataset else self.frames).conditions()[:, 1:], axis=0)) > 1

    def structures(self, indices: Iterable[int]) -> dict[int, Atoms]:
        """Return frames with no labels, and with what each atom tells a calculator, such as its magnetic moment."""
        found = {index: bare_structure(self.frames, index, self.needs_state) for index in indices}
        files, places = self.frames.column("source"), self.frames.column("frame")
        for file in {files[index] for index in found}:  # the cache holds no such values
            if self.dataset and not any(map(_is_input, self.frames.store.records[file]["present"])):
                continue
            wanted = {places[index]: atoms for index, atoms in found.items() if files[index] == file}
            for place, raw in zip(range(max(wanted) + 1), self.sources[file].read(self.config), strict=False):
                if place in wanted and isinstance(raw, RawFrame):
                    names = filter(_is_input, raw.arrays) if self.dataset else raw.arrays.keys() - {"move_mask"}
                    for name in names:
                        values = raw.arrays[name]
                        wanted[place].new_array(name, values[:, 0] if values.shape[1:] == (1,) else values)
                    if (is_fixed := raw.fixed_directions().any(axis=1)).any():
                        wanted[place].set_constraint(FixAtoms(mask=is_fixed))
        return found


def _is_input(name: str) -> bool:
    return name.startswith(_PER_ATOM_INPUTS)


def has_labels(config: DataConfig) -> bool:
    """Return whether the data is meant as labelled. In doubt it is, so that no DFT is paid for over a misspelt key."""
    try:
        sources = found_sources(config, None)[0]
    except NoData:  # such as a POSCAR
        return False
    if any(config.key(form) not in (None, OFF) for form, quantity in FORMS.items() if quantity.is_label):
        return True
    try:
        return any(not isinstance(raw, RawFrame) or _has_label(raw) for one in sources for raw in one.read(config))
    except UserError:  # reading it as data gives the cause
        return True


def _has_label(raw: RawFrame) -> bool:
    vectors = [name for name, values in raw.arrays.items() if values.shape[1:] == (3,) and values.dtype.kind == "f"]
    may_be_forces = any(not name.startswith(("momenta", "vel", "magmom", "initial_")) for name in vectors)
    return bool(raw.label_keys) or may_be_forces or any(map(is_label_key, raw.info))


def _structures_under(root: Path) -> dict[str, list[Atoms]]:
    found = {}
    for path in sorted(root.rglob("*")) if root.is_dir() else [root]:
        name = path.relative_to(root).as_posix() if root.is_dir() else path.name
        if path.is_dir() or (root.is_dir() and "/." in f"/{name}"):
            continue
        try:
            found[name] = _read(path)
        except Exception as error:  # a parser meets a damaged file with any error
            is_other = isinstance(error, UnknownFileTypeError) or path.suffix.lower() in _OFTEN_OTHER
            if not (is_other and root.is_dir()):
                raise UserError(
                    f"{path} is neither labelled data nor a structure that ASE can read ({described(error)}); "
                    "check the file, and that its name shows its format"
                ) from error
            log.info("Passing over %s, in which ASE finds no structure", first_few([name], 1))
    if not any(found.values()):
        raise UserError(f"{root} holds no labelled frames, and no structure that ASE can read, such as a POSCAR")
    labelled = [name for name in found for atoms in found[name] if "forces" in getattr(atoms.calc, "results", {})]
    if len(labelled) >= FEWEST_FRAMES:
        raise UserError(
            f"{labelled[0]} has labels that mlip cannot read; write it as extended XYZ, with or without them"
        )
    return {name: [_as_start(atoms, name) for atoms in structures] for name, structures in found.items()}


def _read(path: Path) -> list[Atoms]:
    source: Any = str(path.absolute())
    if not (known := ioformats.get(filetype(source))):
        raise UnknownFileTypeError(path.suffix)
    if known.acceptsfd and (known.name == "cif" or not known.isbinary):
        with open_text(path) as file:
            source = io.BytesIO(file.read().encode()) if known.isbinary else io.StringIO(file.read())
        source.name = str(path)  # an old POSCAR takes its elements from the POTCAR beside it
    return list(ase.io.iread(source, ":", known.name, do_not_split_by_at_sign=True))


def _as_start(atoms: Atoms, name: str) -> Atoms:
    if any(min(site.values()) < 0.99 for site in atoms.info.get("occupancy", {}).values()):
        raise UserError(f"{name} has partly occupied sites; give ordered cells, and the loop mixes their metals itself")
    start = atoms.copy()
    start.arrays.pop("momenta", None)
    moments = getattr(atoms.calc, "results", {}).get("magmoms", start.arrays.pop("magmom", None))
    if moments is not None and not start.has("initial_magmoms"):
        start.set_initial_magnetic_moments(moments)
    return start
