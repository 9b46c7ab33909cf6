"""Write a folder with which any `lmp` runs a model: its potential file, the plugin, and the plugin's sources."""

import contextlib
from pathlib import Path

from mlip.core.errors import UserError
from mlip.inference.native.compiler import CannotBuild, sources_with_engine
from mlip.inference.native.potential_file import obstacle, potential_file
from mlip.inference.select import select_engine
from mlip.inference.states import StateReader
from mlip.integrations.lammps.pair import SOURCE, load_pair_style
from mlip.integrations.lammps.script import open_lammps
from mlip.models.file.model_file import ModelFile
from mlip.system.atomic import write_atomically

POTENTIAL, PLUGIN, SOURCES = "potential.mlip", "mlipplugin.so", "plugin-source"


def export(file: ModelFile, folder: Path, head: str | None, charge: float | None, spin: float | None) -> None:
    if reason := obstacle(file.spec):
        raise UserError(f"{file.path} cannot be exported, because {reason}; run it with `mlip lammps`")
    capabilities = select_engine(file, "cpu", "float64").capabilities
    index = capabilities.conditions.head_index(head, "--head NAME")
    state = StateReader(capabilities).of_setting(charge, spin, "mlip export", "--")
    contents = {folder / POTENTIAL: potential_file(file, index, state)}
    for source in (*sources_with_engine(SOURCE), SOURCE.with_name("CMakeLists.txt")):
        contents[folder / SOURCES / source.name] = source.read_bytes()
    _write(contents, folder)
    try:
        with contextlib.closing(open_lammps(["-screen", "none", "-log", "none"])) as lammps:
            library = load_pair_style(lammps)
    except (CannotBuild, UserError) as reason:
        hint = f"Mend that, or build it as {folder / SOURCES / 'CMakeLists.txt'} says"
        raise UserError(f"{folder / POTENTIAL} is written, but the plugin is not: {reason}. {hint}") from None
    _write({folder / PLUGIN: Path(library._name).read_bytes()}, folder)


def _write(contents: dict[Path, bytes], folder: Path) -> None:
    """Replace each file whole, so that a running job keeps the plugin that it has loaded."""
    try:
        (folder / SOURCES).mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            write_atomically(path, content)
    except OSError as error:
        raise UserError(f"cannot write to {folder} ({error.strerror}); choose another --output") from error
