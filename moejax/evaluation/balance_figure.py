"""Balance over time, as a picture."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from moejax.vexpert.replay import Replay

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw(axes: "Axes", replays: Mapping[str, Replay], title: str) -> None:
    for name, replay in replays.items():
        marker = "." if len(replay.tokens) < 50 else ""
        axes.plot(replay.balance_by_step, marker=marker, label=f"{name} ({replay.balance:.2f})")
    axes.set(title=title, xlabel="step", ylabel="balance (mean / busiest device)", ylim=(0, 1.03))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower center", ncols=3, frameon=False, fontsize="small")
