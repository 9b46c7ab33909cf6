"""The entrants take turns, so that a change in the machine's speed falls on all of them."""

import json
import statistics
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ase.io

from benchmarks.peers.environments import python_of
from benchmarks.peers.race.entrants import ENTRANTS, one_thread
from benchmarks.peers.race.structures import starting_points

STEPS = 25  # of a turn: enough for its share of neighbour-list rebuilds
LEAST_ROUNDS, SECONDS = 3, 30  # further rounds start until this time has passed

Results = dict[str, dict[str, Any]]  # by entrant: forces_mae in eV/Å; us_per_atom and its turns, by count of atoms


class Remote:
    """A worker process, which ends when `stack` closes."""

    def __init__(self, name: str, model: Path, environments: Path, log: Path, stack: ExitStack) -> None:
        environment, self.log = ENTRANTS[name].environment, log
        command = [python_of(environment, environments), "-m", "benchmarks.peers.race.worker", environment, str(model)]
        with open(log, "w") as errors:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self.process = stack.enter_context(subprocess.Popen(command, env=one_thread(), text=True, **streams))

    def ask(self, *request: Any) -> Any:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise SystemExit(f"A worker failed; see {self.log}")
        return json.loads(answer)


def race(models: dict[str, Path], environments: Path, runs: Path) -> Results:
    test_file, start_file = runs / "data" / "test.xyz", runs / "start.xyz"
    structures, femtoseconds = starting_points(test_file)
    ase.io.write(start_file, structures)
    workers, results = {}, {}
    with ExitStack() as stack:
        for name, model in models.items():
            worker = workers[name] = Remote(name, model, environments, runs / f"{name}-timing.log", stack)
            turns = {len(atoms): [] for atoms in structures}
            results[name] = {"forces_mae": worker.ask("force_mae", str(test_file)), "turns": turns}
            worker.ask("start", str(start_file), femtoseconds)
        rounds, deadline = 0, time.monotonic() + SECONDS
        while rounds < LEAST_ROUNDS or time.monotonic() < deadline:
            for index, size in enumerate(map(len, structures)):
                for name, worker in workers.items():
                    results[name]["turns"][size].append(1e6 * worker.ask("turn", index, STEPS) / size)
            rounds += 1
    for result in results.values():
        result["us_per_atom"] = {size: statistics.median(turns) for size, turns in result["turns"].items()}
    return results
