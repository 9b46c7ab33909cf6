"""`mlip learn` trains, explores, selects and labels, in rounds."""

import argparse
import os
from collections.abc import Sequence

from mlip.cli.train import compose_jobs
from mlip.config.learning import KINDS, LearnConfig, split_learn_words
from mlip.core.errors import UserError
from mlip.system.launcher import detect_launch

_KEYS = f"""the main keys, beside all those of mlip train; docs/learning.md has the rest:
  run_dir=DIR                the loop's folder; the same command carries on in it
  learn.calculator=PATH      an ASE calculator, such as ase.calculators.emt.EMT. With none,
                             the frames to label are written out, and the loop waits
  learn.calculator_options=  its keyword arguments, as "{{NAME:VALUE,...}}"
  learn.temperature=600      in K, or a range such as "[300,1800]"; learn.pressure likewise, in GPa
  learn.explore=[...]        some of {", ".join(KINDS)}
  learn.tolerance={LearnConfig.tolerance:<11}the force RMSE on new frames, in eV/Å, at which the loop stops
  learn.rounds=10            the most rounds, of learn.frames={LearnConfig.frames} labels each
  learn.workers=1            frames that are labelled at once; with learn.slurm=true, as jobs"""


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "mlip learn",
        description="Train, explore by dynamics, select, label, and train again. Leaves DIR/model.safetensors.",
        epilog=_KEYS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", metavar="KEY=VALUE", help="see below")
    parser.add_argument("--datadir", metavar="PATH", help="structures or labelled frames: a file or a folder")
    parser.add_argument("--config-dir", metavar="DIR", help="a folder with presets of your own, as in mlip train")
    options = parser.parse_intermixed_args(arguments)
    if (ranks := detect_launch(os.environ).size) > 1:
        raise UserError(
            f"mlip learn runs in one process, and was started as {ranks}; start it with no launcher, "
            "and let the calculator start the ranks of its DFT code"
        )
    if strays := [word for word in options.words if "=" not in word and not word.startswith("~")]:
        raise UserError(f"cannot use {strays[0]!r} here; an override is text of the form KEY=VALUE")
    learn, words = split_learn_words(options.words)
    flags = [f"--config-dir={options.config_dir}"] if options.config_dir else []
    (request,) = compose_jobs(words + flags, options.datadir)
    if not request.values.get("data.path"):
        raise UserError("mlip learn needs a structure or labelled frames to begin with; give --datadir PATH")
    if not request.values.get("run_dir"):
        raise UserError("mlip learn needs a folder in which it can carry on; give run_dir=DIR")
    from mlip.workflows.active_learning.job import run_learning  # torch takes seconds to import

    run_learning(request, learn)
