"""Balance over time, as a picture."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from moejax.errors import InputError
from moejax.files import replacing
from moejax.vexpert.replay import Replay

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")


def new_figure(path: Path, width: float = 8) -> "Figure":
    """Call it before a long replay: it refuses a figure that could not be saved to `path`."""
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"a figure's name must end in {', '.join(FORMATS)}, unlike {path}")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("drawing needs matplotlib: install moejax's extra [plot]") from None
    return Figure(figsize=(width, 3.8), layout="constrained")


def draw(axes: "Axes", replays: Mapping[str, Replay], title: str) -> None:
    for name, replay in replays.items():
        marker = "." if len(replay.tokens) < 50 else ""
        axes.plot(replay.balance_by_step, marker=marker, label=f"{name} ({replay.balance:.2f})")
    axes.set(title=title, xlabel="step", ylabel="balance (mean / busiest device)", ylim=(0, 1.03))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower center", ncols=3, frameon=False, fontsize="small")


def save(figure: "Figure", path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)
