"""`mlip export` writes a model for a LAMMPS that has no Python."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "mlip export",
        description="Write a potential file, a plugin with which plain `lmp` runs it, and the plugin's sources.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file, run folder or checkpoint folder")
    add("--output", metavar="DIR", type=Path, required=True, help="the folder to write; an earlier export is replaced")
    add("--head", metavar="NAME", help="the level of theory, for a model with several")
    add("--charge", type=float, metavar="Q", help="of the whole box, for a model with several states")
    add("--spin", type=float, metavar="M", help="the multiplicity, likewise")
    options = parser.parse_args(arguments)

    from mlip.integrations.lammps.export import PLUGIN, POTENTIAL, export  # torch takes seconds to import
    from mlip.models.file.model_file import read_model

    folder = options.output.expanduser()
    export(read_model(options.model), folder, options.head, options.charge, options.spin)
    lines = (
        f'plugin load "{folder.absolute() / PLUGIN}"\npair_style mlip\npair_coeff * * "{folder.absolute() / POTENTIAL}"'
    )
    log.info("Put these lines in a LAMMPS script, with the element of each atom type:\n%s ELEMENT ...", lines)
