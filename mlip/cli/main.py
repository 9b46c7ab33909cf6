"""The `mlip` command: picks a subcommand, and turns errors into an exit status."""

import argparse
import errno
import importlib
import os
import sys
from collections.abc import Sequence

import mlip
from mlip.errors import TrainingError, UserError
from mlip.training.log import show_messages
from mlip.training.signals import Stopped

COMMANDS = {
    "train": "train a potential",
    "evaluate": "errors, predictions and a report for a model",
    "inspect": "show what would be read from a data folder, and cache it",
    "lammps": "run a LAMMPS input script with a model",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    listing = "commands:\n" + "\n".join(f"  {name:10}{job}" for name, job in COMMANDS.items())
    parser = argparse.ArgumentParser("mlip", epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=mlip.__version__)
    parser.add_argument("command", choices=COMMANDS, help="each has its own --help")
    command = parser.parse_args(arguments[:1]).command
    try:
        show_messages(always=True)
        importlib.import_module(f"mlip.cli.{command}").main(arguments[1:])
    except (UserError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except BrokenPipeError:  # as in `mlip inspect | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(f"error: {error}. What was saved before is whole: make room and repeat the command", file=sys.stderr)
        return 1
    except Stopped as stop:
        print(stop, file=sys.stderr)
        return 75
    return 0
