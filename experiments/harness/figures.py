"""One look for all figures, and means with their errors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Results = dict[str, Any]  # What an experiment's `measure` returns, and its `draw` is given.


def estimate(samples: Sequence[float] | np.ndarray) -> list[float]:
    """The mean of independent samples, and its standard error; 0 for a single one."""
    values = np.asarray(samples, float)
    return [float(values.mean()), float(values.std() / np.sqrt(max(1, len(values) - 1)))]


def panels(figure: Any, columns: int, rows: int = 1, height: float = 3.4) -> list[Any]:
    figure.set_size_inches(min(4.6 * columns, 11), height * rows)
    grid = figure.subplots(rows, columns, squeeze=False).ravel().tolist()
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return grid


def label(axes: Any, title: str, x: str, y: str, **others: Any) -> None:
    """Call it last: it adds the legend."""
    axes.set(xlabel=x, ylabel=y, **others)
    axes.set_title(title, fontsize="medium")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize="small")


def line(
    axes: Any, x: Sequence[Any], estimates: Sequence[Sequence[float]], name: str = "", **style: Any
) -> None:
    means, errors = np.transpose(estimates)
    axes.errorbar(x, means, errors, marker="o", markersize=4, capsize=2, label=name, **style)


def bars(axes: Any, estimates: Mapping[str, Sequence[float]], digits: int = 2) -> None:
    """Horizontal, the first on top, each with its value."""
    means, errors = np.transpose(list(estimates.values()))
    drawn = axes.barh(list(estimates), means, xerr=errors if errors.any() else None, capsize=2)
    axes.bar_label(drawn, [f"{mean:,.{digits}f}" for mean in means], padding=3, fontsize="small")
    axes.set_ylim(len(estimates) - 0.4, -0.6)
    axes.use_sticky_edges = bool(means.min() >= 0)
    axes.margins(x=0.25)
    axes.grid(False, axis="y")


def log_axis(axes: Any, name: str, ticks: Sequence[float] = ()) -> None:
    """With plain numbers for labels: the ticks given, or 1, 2 and 5 times each power of ten."""
    from matplotlib import ticker

    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")
    axis.set_major_locator(
        ticker.FixedLocator(ticks) if len(ticks) else ticker.LogLocator(subs=(1, 2, 5))
    )
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(ticker.NullLocator())
