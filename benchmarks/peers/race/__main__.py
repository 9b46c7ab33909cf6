"""Force error and speed in ASE dynamics on one thread, for mlip, NEP, and MACE run by Symmetrix.

python -m benchmarks.peers.race DATADIR [--folder FOLDER] [--seconds S] [--peers NAME ...] [--plot PNG]

An entrant whose model is already in FOLDER/<name of DATADIR>/<entrant> is not trained again. The results go to
race.json beside those folders. A time is the median over turns of the mean over a turn's steps.
"""

import argparse
import json
from pathlib import Path

from benchmarks.peers.__main__ import write_split
from benchmarks.peers.environments import DEFAULT_FOLDER
from benchmarks.peers.race.entrants import ENTRANTS, Training
from benchmarks.peers.race.report import plot, table
from benchmarks.peers.race.timing import race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datadir", type=Path)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="for environments, models and results")
    parser.add_argument("--seconds", type=float, default=300, help="of each training, except mlip-default's 20 epochs")
    parser.add_argument("--peers", nargs="+", choices=ENTRANTS, default=list(ENTRANTS), help="the entrants, mlip's too")
    parser.add_argument("--plot", type=Path, metavar="PNG")
    options = parser.parse_args()

    datadir, folder = options.datadir.resolve(), options.folder.resolve()
    training = Training(datadir, folder, options.seconds, *write_split(datadir, folder / datadir.name / "data"))
    results = race({name: training.model_of(name) for name in options.peers}, folder, training.runs)
    (training.runs / "race.json").write_text(json.dumps(results, indent=1))
    print(*table(results), sep="\n")
    if options.plot:
        plot(results, datadir.name, options.plot)


if __name__ == "__main__":
    main()
