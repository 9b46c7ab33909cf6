"""The race's table and its picture."""

from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.peers.race.entrants import ENTRANTS
from benchmarks.peers.race.timing import Results

COLORS = {"mlip": "C0", "symmetrix": "C1", "nep": "C3"}


def table(results: Results) -> Iterator[str]:
    """In Markdown."""
    sizes = list(next(iter(results.values()))["us_per_atom"])
    header = ["entrant", "test force MAE (meV/Å)", *(f"µs an atom, {size:,} atoms" for size in sizes)]
    rows = [header + ["time over NEP's"] * ("nep" in results)]
    for name, result in results.items():
        times = result["us_per_atom"]
        rows.append([name, f"{1e3 * result['forces_mae']:.1f}", *(f"{times[size]:.1f}" for size in sizes)])
        if "nep" in results:
            rows[-1].append(" / ".join(f"{times[size] / results['nep']['us_per_atom'][size]:.2f}" for size in sizes))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        yield f"| {' | '.join(map(str.ljust, row, widths))} |"


def plot(results: Results, title: str, path: Path) -> None:
    figure = Figure(figsize=(5, 3.5), layout="constrained")
    axes, size = figure.subplots(), max(next(iter(results.values()))["us_per_atom"])
    points = {name: (result["us_per_atom"][size], 1e3 * result["forces_mae"]) for name, result in results.items()}
    for name, point in points.items():
        color = COLORS[ENTRANTS[name].environment]
        axes.semilogx(*point, "o", color=color)
        axes.annotate(ENTRANTS[name].label, point, (0, 7), textcoords="offset points", ha="center", color=color)
    times, errors = zip(*points.values(), strict=True)
    axes.set(title=f"{title}, {size:,} atoms, one thread", xlim=(min(times) / 3, max(times) * 2))
    axes.set(xlabel="time of a step (µs an atom)", ylabel="test force MAE (meV/Å)", ylim=(0, 1.2 * max(errors)))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
