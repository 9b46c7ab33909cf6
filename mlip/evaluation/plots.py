"""Draw small charts as images to embed in a page.

Titles and legends are left to the page, so no text from a data file ever reaches matplotlib.
"""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6b6b6b", "#332288")  # colour-blind safe


@dataclass(frozen=True)
class ColorScale:
    """This scale runs from pale yellow to red, by the logarithm of an error."""

    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "ColorScale":
        usable = [value for value in values if 0 < value < np.inf] or [1.0]
        low, high = np.quantile(usable, [0.03, 0.97])  # so that one wild value does not leave all others pale
        return cls(low, max(high, 2 * low))  # so that errors that are all alike do not look different

    def share(self, value: float) -> float:
        """Return the value's place on the scale, from 0 to 1. NaN is the worst."""
        within = max(value, self.low) if value < self.high else self.high
        return float(np.log(within / self.low) / np.log(self.high / self.low))

    @staticmethod
    def color(share: float) -> str:
        from matplotlib import colormaps, colors  # slow to import

        return colors.to_hex(colormaps["YlOrRd"](0.62 * share))  # black text stays legible on all of these


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: dict[str, np.ndarray]  # name: [points, 2]; at most as many as there are colours
    kind: Literal["line", "log", "dots", "parity", "errors", "bands", "path"] = "line"
    y_limits: tuple[float, float] | None = None
    x_ticks: Sequence[tuple[float, str]] = ()  # such as the special points of a band structure

    def image(self) -> str:
        """Return the chart as a PNG in a data URI."""
        import matplotlib.style  # slow to import, and only rank 0 draws
        from matplotlib.figure import Figure

        with matplotlib.style.context(["default", {"font.size": 9, "axes.formatter.limits": (-4, 5)}]):
            # The margins are fixed, since a layout engine would draw everything twice.
            figure = Figure(figsize=(3.6, 2.9), dpi=160)
            axes = figure.add_axes((0.235, 0.16, 0.705, 0.78), xlabel=self.x_label, ylabel=self.y_label)
            axes.spines[["top", "right"]].set_visible(False)
            axes.locator_params(nbins=5)
            {"bands": self._draw_bands, "path": self._draw_path}.get(self.kind, self._draw)(axes)
            png = io.BytesIO()
            figure.savefig(png, format="png", pil_kwargs={"compress_level": 3})
        return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()

    def _draw_bands(self, axes: Any) -> None:
        """Draw the first series as a line that NaN interrupts, and a second one as dots."""
        for points, color, style in zip(self.series.values(), COLORS, "-o", strict=False):
            axes.plot(*points.T, style, color=color, linewidth=1.1, markersize=3.5, clip_on=False)
        axes.axhline(0, color="#999999", linewidth=0.7, zorder=0)
        axes.set_xticks(*zip(*self.x_ticks, strict=True))
        axes.grid(axis="x", color="#dddddd")
        axes.margins(x=0)

    def _draw_path(self, axes: Any) -> None:
        """Draw the first series, and against an axis on the right any uncertainty and its limit."""
        axes.set_position((0.18, 0.16, 0.65, 0.78))
        energy, *errors = self.series.values()
        axes.plot(*energy.T, "o" if self.x_ticks else "o-", color=COLORS[0])
        axes.set_xticks(*(zip(*self.x_ticks, strict=True) if self.x_ticks else [(0, 0.5, 1)]))
        if errors:
            right = axes.twinx()
            right.plot(*errors[0].T, "x" if self.x_ticks else "x:", color=COLORS[1])
            right.plot(*errors[1].T, "--", color=COLORS[2], linewidth=0.9)
            right.set(ylabel="expected force error (eV/Å)", ylim=(0, None))

    def _draw(self, axes: Any) -> None:
        series = [points[np.isfinite(points).all(1)] for points in self.series.values()]
        joined = np.concatenate(series)
        if not len(joined):
            return
        for points, color in zip(series, COLORS, strict=False):
            if self.kind in ("parity", "dots"):
                size, alpha = (4.5, 0.8) if len(joined) < 400 else (2.2, 0.45)
                axes.plot(*points.T, "o", color=color, markersize=size, markeredgewidth=0, alpha=alpha)
            elif self.kind == "errors":  # [:, 1] is the error
                reach = 1.2 * np.quantile(np.abs(joined[:, 1]), 0.99) or 1.0  # the end bins hold all beyond
                edges = np.linspace(-reach, reach, 2 * min(30, max(5, int(len(joined) ** 0.5))))
                shares = 100 * np.histogram(points[:, 1].clip(-reach, reach), edges)[0] / max(len(points), 1)
                axes.stairs(shares, edges, facecolor=color + "30", edgecolor=color, linewidth=1.1, fill=True)
            else:
                width = 1.3 if len(points) < 500 else 0.5
                axes.plot(*points.T, "o-" if len(points) < 20 else "-", color=color, linewidth=width, markersize=3.5)
        if self.kind == "parity":
            ends = [joined.min(), joined.max()]
            axes.plot(ends, ends, color="#999999", linewidth=0.7, zorder=0)
        elif self.kind == "log" and 0 < 5 * joined[:, 1].min() < joined[:, 1].max():
            from matplotlib.ticker import LogLocator

            axes.set_yscale("log")
            axes.minorticks_off()
            is_narrow = joined[:, 1].max() < 300 * joined[:, 1].min()
            axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
            axes.yaxis.set_major_formatter("{x:g}")
        if self.x_ticks:
            axes.set_xticks(*zip(*self.x_ticks, strict=True))
        if self.y_limits:
            axes.set_ylim(self.y_limits)
