"""Tell what one file is: data in some format, or something to pass over, with or without a warning."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from mlip.core.errors import UserError
from mlip.readers.compression import as_text, open_bytes, plain_name
from mlip.readers.discovery.unsupported import hint_for
from mlip.readers.formats import FORMATS
from mlip.readers.limits import MAX_LINE
from mlip.readers.raw import Format


@dataclass(frozen=True)
class PassedOver:
    reason: str  # it includes a hint, if the user may have meant the file as data
    may_be_frames: bool = False
    is_copy: bool = False  # it repeats data that is read
    is_side_file: bool = False  # it is no loss, if the output of a DFT code is read from its folder, or just above


HEAD = 16_384  # characters by which a file is recognised; a job script may have printed its own first
NOT_DATA = PassedOver("not a data format")
PREDICTIONS = "predictions that mlip wrote"

# Files of these names are no loss even if they cannot be opened. What mlip writes for a run or a cache is among them.
_NEVER_FRAMES = re.compile(
    r"(readme|licen[cs]e|incar|kpoints|potcar|poscar|contcar|wavecar|chg|events\.out\.tfevents\.).*"
    r"|.*\.(md|rst|pdf|html|png|jpe?g|svg|gif|py|sh|ipynb|ya?ml|toml|csv|upf|safetensors|bin|lock|failed)"
    r"|(metrics|verdict|split|state|manifest)\.json|train\.log|lost\+found"
    r"|(vaspout|vaspwave|charge-density|wfc\w*)\.h(df)?5"
)


def classify(path: Path, alone: bool = False) -> Format | PassedOver:
    """Return a file's format, or the reason to pass it over. `alone` means that the user named this very file."""
    name = plain_name(path).lower()
    by_name = [known for known in FORMATS if re.fullmatch(known.names, name, re.DOTALL)]
    if not path.is_file():
        if not os.path.lexists(path):
            raise FileNotFoundError(path)
        if by_name:
            raise UserError(f"{path} is a broken link or not a regular file; mend or remove it")
        if path.exists():
            return NOT_DATA
        return _unopened(path, f"a broken link to {path.readlink()}; mend or remove it")
    found = next((known for known in by_name if not known.disclaims(path)), None)
    head = ""
    if not found:
        with as_text(open_bytes(path)) as file:
            head = file.read(HEAD)
    if found := found or next((known for known in FORMATS if _has_content_of(known, name, head)), None):
        objection = None if alone else found.objection(path)
        return PassedOver(*objection) if objection else found
    if not _NEVER_FRAMES.fullmatch(name) and (hint := hint_for(name, head)):
        return PassedOver(hint[0], may_be_frames=True, is_side_file=hint[1])
    return NOT_DATA


def format_of_folder(path: Path) -> Format | None:
    return next((known for known in FORMATS if known.marker and (path / known.marker).is_file()), None)


def unreadable(path: Path, error: Exception) -> PassedOver:
    hint = "check its permissions" if isinstance(error, PermissionError) else "check that it is whole"
    return _unopened(path, f"not readable ({getattr(error, 'strerror', None) or error}); {hint}")


def own_predictions(path: Path) -> PassedOver | None:
    """Recognise mlip's predictions by name and keys: a user's file may have the name, or be renamed predictions."""
    if plain_name(path).lower() != "predictions.xyz":
        return None
    with open_bytes(path) as file:
        file.readline(MAX_LINE)
        comment = file.readline(MAX_LINE)
    if b"MLIP_set=" not in comment or b"MLIP_origin=" not in comment:
        return None
    # Away from the files that are written with them, the user may have put them among the data on purpose.
    is_in_place = any(path.with_name(name).exists() for name in ("metrics.json", "report.html", "train.log"))
    return PassedOver(f"{PREDICTIONS}; rename the file to have it read", may_be_frames=not is_in_place)


def _unopened(path: Path, reason: str) -> PassedOver:
    return PassedOver(reason, may_be_frames=not _NEVER_FRAMES.fullmatch(plain_name(path).lower()))


def _has_content_of(known: Format, name: str, head: str) -> bool:
    return bool(known.content and re.search(known.content[0], name) and re.search(known.content[1], head))
