"""Making and saving a figure. matplotlib is an extra, so only `new_figure` imports it."""

from pathlib import Path
from typing import TYPE_CHECKING

from moejax.errors import InputError
from moejax.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")


def new_figure(path: Path, width: float = 8) -> "Figure":
    """Call it before long work: it refuses a figure that could not be saved to `path`."""
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"a figure's name must end in {', '.join(FORMATS)}, unlike {path}")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("drawing needs matplotlib: install moejax's extra [plot]") from None
    return Figure(figsize=(width, 3.8), layout="constrained")


def save(figure: "Figure", path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)
