"""Stop a run, and look at what it has left in its folder."""

import signal

from mlip.training.passes import Passes


def signal_at(monkeypatch, step, number=signal.SIGUSR1):
    backward = Passes.run
    calls = []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == step:
            signal.raise_signal(number)
        return backward(*arguments)

    monkeypatch.setattr(Passes, "run", interrupted)


def checkpoints(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def history(folder):
    """metrics.csv without its seconds."""
    rows = [line.split(",") for line in (folder / "metrics.csv").read_text().splitlines()]
    return [row[:2] + row[3:] for row in rows]
