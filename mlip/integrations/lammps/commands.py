"""Read a script, and have LAMMPS run it."""

import contextlib
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlip.core.errors import UserError
from mlip.system.memory import OutOfMemory

_INCLUDE = re.compile(r"""^[ \t]*(?:include|jump)[ \t]+(?:"([^"]+)"|'([^']+)'|([^\s#]+))""", re.MULTILINE)
_NO_MEMORY = re.compile(r"Failed to (re)?allocate \d+ bytes|bad_alloc")


def read_script(script: Path) -> str:
    try:
        return script.read_text("utf-8", "surrogateescape")
    except OSError as error:
        raise UserError(f"cannot read the LAMMPS script {script} ({error.strerror})") from error


def with_includes(text: str, expand: Callable[[str], str] = str) -> str:
    """Return the text, and after it the files that it includes, as far as they exist and `expand` can name them."""
    texts, seen = [text], set[str]()
    for one in texts:
        for name in {"".join(groups) for groups in _INCLUDE.findall(one)} - seen:
            seen.add(name)
            with contextlib.suppress(UserError):
                texts.append(read_script(Path(expand(name))))
    return "\n".join(texts)


def execute(lammps: Any, file: Path, script: Path) -> None:
    """Have LAMMPS run `file`. A message calls it `script`."""
    try:
        lammps.file(str(file))
    except Exception as error:
        if _NO_MEMORY.search(cause := str(error).strip()):
            raise OutOfMemory(f"{script}: LAMMPS ran out of memory; use fewer atoms. {cause}") from error
        raise UserError(f"{script}: LAMMPS stopped: {cause}") from error


def execute_text(lammps: Any, commands: str, script: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:  # a file and not a string, so that `jump SELF` works
        part = Path(folder, script.name)
        part.write_text(commands + "\n", "utf-8", "surrogateescape")
        execute(lammps, part, script)
