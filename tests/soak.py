"""Stop and kill a two-rank run at random moments; it must still end as an undisturbed one.

python -m tests.soak [BLOWS] [key=value ...]
"""

import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.ranks import run_ranks, started, wait_for
from tests.samples import arguments, write_data

STOPS = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP


def strike(processes, number, rng, logs):
    """Send the signal to one rank or to both. No rank may die of one that it was not sent."""
    victims = rng.choice([[0], [1], [0, 1], [1, 0]])
    for rank in victims:
        processes[rank].send_signal(number)
    statuses = [process.wait(60 if number == signal.SIGKILL else 30) for process in processes]
    expected = [(-number if rank in victims else 1) if number == signal.SIGKILL else 75 for rank in (0, 1)]
    assert statuses == expected, (number, victims, statuses, (logs / "0").read_text(), (logs / "1").read_text())
    return victims


def soak(home, blows, *overrides):
    """Every other blow is a kill. Returns how many of each kind there were."""
    steps = 60 + 3 * blows  # a blow lets the run gain between two and three
    settings = [
        "parallel=fsdp2",
        f"trainer.max_steps={steps}",
        "trainer.checkpoint_every=2",
        "parallel.timeout=20",
        *overrides,
    ]
    data, folder, logs = write_data(home / "data"), home / "run", home / "logs"
    words = ["train.py", *arguments(data, folder, *settings)]
    partial, rng, counts = folder / "checkpoints/.partial", random.Random(0), Counter()

    def stamp():
        try:
            return partial.stat().st_mtime_ns
        except FileNotFoundError:
            return None

    def newest():
        return max((int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*")), default=0)

    for blow in range(blows):
        moment, before = ("saving", "training", "saving", "training", "starting")[blow % 5], stamp()
        goal, number = newest() + rng.choice((0, 2, 2, 4)), rng.choice(STOPS) if blow % 2 else signal.SIGKILL
        with started(2, *words, logs=logs) as processes:
            marker = "waits for" if moment == "starting" else "Training:"
            wait_for(lambda marker=marker: marker in (logs / "0").read_text() or processes[0].poll() is not None)
            if moment == "starting":  # with both ranks' handlers in place, somewhere between meeting and building
                wait_for(lambda: "waits for" in (logs / "1").read_text())
                time.sleep(rng.uniform(0, 1))
            else:  # by steps, not seconds, so that a slow machine also has something to resume
                wait_for(lambda goal=goal: newest() >= goal)
            time.sleep(rng.uniform(0, 0.1))
            if moment == "saving":
                wait_for(lambda before=before: stamp() not in (None, before))
                time.sleep(rng.uniform(0, 0.03))
            assert [process.poll() for process in processes] == [None, None], (logs / "0").read_text()
            victims = strike(processes, number, rng, logs)
        assert "damaged" not in (logs / "0").read_text()
        kind = "kills in a save" if stamp() not in (None, before) else "other kills"
        counts[kind if number == signal.SIGKILL else "stops"] += 1
        print(f"{blow + 1}: {number.name} to {victims} while {moment}; at step {newest()}", flush=True)

    run_ranks(2, *words, logs=logs)
    run_ranks(2, "train.py", *arguments(data, home / "undisturbed", *settings), logs=logs)
    for name in ("model.safetensors", f"checkpoints/step-{steps}/model.safetensors", "metrics.json"):
        assert (folder / name).read_bytes() == (home / "undisturbed" / name).read_bytes(), name
    return counts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        counts = soak(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 100, *sys.argv[2:])
    print(", ".join(f"{count} {kind}" for kind, count in counts.items()) + ": the same model, byte for byte")
