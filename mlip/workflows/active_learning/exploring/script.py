"""Explore with the user's own LAMMPS script, into which the last model is put."""

import logging
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms

from mlip.config.learning import LearnConfig
from mlip.core.errors import UserError
from mlip.integrations.lammps.commands import read_script
from mlip.system.signals import stop_request
from mlip.workflows.active_learning.exploring.walkers import COLLAPSED, SAMPLE_EVERY, as_frame, nearest_contacts

log = logging.getLogger(__name__)

SAMPLES_PER_FRAME = 25  # about so many frames are saved for each one that is labelled
_MODEL = r"""^([ \t]*pair_coeff[ \t]+\*[ \t]+\*[ \t]+{style})("[^"]*"|'[^']*'|\S+)((?:.*&[ \t]*\n)*.*)"""


def with_model(script: str, model: Path, samples: Path, frames: int) -> str:
    """Return the script with this model in place of the one that it names, and with a watch that saves frames."""
    text = read_script(Path(script).expanduser()).removeprefix("\ufeff")
    text = re.sub(r"^[ \t]*plugin[ \t]+load.*mlipplugin.*", "", text, flags=re.MULTILINE)  # of an exported model
    steps = sum(map(int, re.findall(r"^[ \t]*run[ \t]+(\d+)", text, re.MULTILINE)))
    every = steps // (SAMPLES_PER_FRAME * frames) + 1 if steps else SAMPLE_EVERY
    watch = f'fix mlip_learn all mlip/watch file """{samples}""" every {every}'
    pattern = _MODEL.format(style=r"mlip[ \t]+" if re.search(r"^[ \t]*pair_style[ \t]+hybrid", text, re.M) else "")
    text, count = re.subn(pattern, lambda line: f'{line[1]}"""{model}"""{line[3]}\n{watch}', text, flags=re.MULTILINE)
    if not count:
        raise UserError(f"learn.script={script} needs the lines `pair_style mlip` and `pair_coeff * * MODEL ELEMENTS`")
    return text


def script_samples(learn: LearnConfig, model: Path, folder: Path, seed: int, given: Sequence[Atoms]) -> Iterator[Atoms]:
    """Yield the sound frames of a run in the empty `folder`. Each atom has the inputs of one of its element."""
    assert learn.script
    script, samples, output = (folder.absolute() / name for name in ("script.in", "samples.xyz", "lammps.out"))
    script.write_text(with_model(learn.script, model.absolute(), samples, learn.frames), errors="surrogateescape")
    # In a process of its own, since a poor model can make LAMMPS abort.
    command = [sys.executable, "-m", "mlip", "lammps", str(script), "-log", "none", "-var", "learn_seed", str(seed)]
    with output.open("w") as file, stop_request().at_once():
        status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file).returncode
    if not (samples.exists() and samples.stat().st_size):
        reason = output.read_text(errors="replace").strip()[-500:]
        raise UserError(f"learn.script={learn.script} gave no frame; {output} ends with:\n{reason}")
    if status:
        log.warning("LAMMPS stopped early, as %s says; its frames until then are used", output)
    donors = sum(given[1:], given[0].copy())
    donor_of = {number: index for index, number in enumerate(donors.numbers)}
    for saved in ase.io.iread(samples, format="extxyz", do_not_split_by_at_sign=True):
        saved = saved[np.isin(saved.numbers, donors.numbers)]  # without the atoms of other pair styles
        atoms = donors[[donor_of[number] for number in saved.numbers]]
        atoms.set_constraint()
        atoms.positions, atoms.cell, atoms.pbc = saved.positions, saved.cell, saved.pbc
        if nearest_contacts(atoms).min() > 0.85 * COLLAPSED:
            yield as_frame(atoms, "script", f"step {saved.info['MLIP_step']} of {learn.script}, with elements")
