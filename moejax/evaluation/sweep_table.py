"""What a sweep found, as a table and as a plot."""

import csv
import dataclasses
import io
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moejax.errors import InputError
from moejax.evaluation import figures
from moejax.evaluation.quality import Quality
from moejax.files import replacing
from moejax.output import check_output, table_text
from moejax.umia.base import Gate

VERSION = 1
_FORMULA_STARTS = tuple("=+-@\t\r\n")
_COLUMNS, _LONGEST_LABEL = 3, 40  # Of the plot's panels, and in characters.


class Point(NamedTuple):
    name: str
    budget: float | None  # None for a gate that has none.
    gate: Gate  # As it was scored.
    scores: dict[str, Quality]  # By the text's name.


@dataclasses.dataclass(frozen=True)
class Sweep:
    points: list[Point]
    settings: dict[str, Any]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One for each text, gate and budget."""
        return [self._row(point, text) for text in self.points[0].scores for point in self.points]

    def summary(self) -> dict[str, Any]:
        return {"version": VERSION} | self.settings | {"rows": self.rows}

    def save(self, path: str | Path) -> None:
        """As JSON, which has the settings too, or as CSV."""
        check_paths(path := Path(path), None)
        text = (
            self._csv() if path.suffix.lower() == ".csv" else json.dumps(self.summary(), indent=1)
        )
        with replacing(path) as file:
            file.write(text.encode())

    def plot(self, path: str | Path) -> None:
        """KL against the bytes read, with a panel for each text and a line for each gate."""
        check_paths(None, path := Path(path))
        figure, texts = figures.new_figure(path), list(self.points[0].scores)
        names = list(dict.fromkeys(point.name for point in self.points))
        shape = -(-len(texts) // _COLUMNS), min(len(texts), _COLUMNS)
        figure.set_size_inches(2.2 + 4.4 * shape[1], max(3.8 * shape[0], 0.25 * len(names)))
        for place, text in enumerate(texts, start=1):
            axes = figure.add_subplot(*shape, place)
            lines = [self._line(axes, text, name, number) for number, name in enumerate(names)]
            if all(point.scores[text].kl > point.scores[text].kl_error for point in self.points):
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")
                axes.yaxis.set_minor_formatter(_minor_labels(*axes.get_ylim()))
            axes.set(xlabel="read to refine (MB a token)", ylabel="KL from the reference (nats)")
            axes.set_title(_label(text), parse_math=False)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25, which="both")
        # A legend would drop a label that starts with an underscore, so they are set afterwards.
        legend = figure.legend(lines, ["gate"] * len(names), loc="outside right", frameon=False)
        for entry, name in zip(legend.get_texts(), names, strict=True):
            entry.set(text=_label(name), parse_math=False)
        figures.save(figure, path)

    def __str__(self) -> str:
        lines = [["text", "gate", "budget", "refined", "host MB", "KL", "KL vs first", "top-1"]]
        for row in self.rows:
            difference = "{kl_difference:+.4f} ± {kl_difference_error:.4f}"
            lines.append(
                [
                    row["text"],
                    row["gate"],
                    "" if row["budget"] is None else f"{row['budget']:g}",
                    f"{row['mean_refined']:.2f}",
                    f"{row['host_bytes_per_token'] / 1e6:,.2f}",
                    "{kl:.4f} ± {kl_error:.4f}".format_map(row),
                    "" if row["kl_difference"] is None else difference.format_map(row),
                    f"{row['top1']:.3f}",
                ]
            )
        return table_text(lines)

    def _row(self, point: Point, text: str) -> dict[str, Any]:
        firsts = [each for each in self.points if each.name == self.points[0].name]
        paired = [each for each in firsts if each.budget == point.budget or len(firsts) == 1]
        found, kl_difference, error = point.scores[text], None, None
        if paired and paired[0] is not point:
            kl_difference, error = found.minus(paired[0].scores[text])
        level: Any = getattr(point.gate, "level", None)
        return {
            "text": text,
            "gate": point.name,
            "budget": point.budget,
            "level": None if level is None or np.ndim(level) else float(level),
            **found.summary(),
            "kl_difference": kl_difference,
            "kl_difference_error": error,
        }

    def _csv(self) -> str:
        rows: list[dict[str, Any]] = [row | {"version": VERSION} for row in self.rows]
        writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
        writer.writeheader()
        for row in rows:
            writer.writerow(row | {key: _never_a_formula(row[key]) for key in ("text", "gate")})
        return text.getvalue()

    def _line(self, axes: Any, text: str, name: str, number: int) -> Any:
        scores = [point.scores[text] for point in self.points if point.name == name]
        values = sorted(
            (each.host_bytes_per_token / 1e6, each.kl, each.kl_error) for each in scores
        )
        marker = "osD^v<>"[number % 7]
        return axes.errorbar(*np.transpose(values), marker=marker, markersize=4, capsize=2)


def check_paths(table: Path | None, plot: Path | None) -> None:
    """Refuses files that could not be written, matplotlib's absence included."""
    if check_output(table) and table and table.suffix.lower() not in (".csv", ".json"):
        raise InputError(f"a table's name must end in .csv or .json, unlike {table}")
    if check_output(plot) and plot:
        figures.new_figure(plot)


def _never_a_formula(name: str) -> str:
    return "'" * name.lstrip(" ").startswith(_FORMULA_STARTS) + name


def _label(name: str) -> str:
    shown = "".join(each if each.isprintable() else " " for each in name)
    half = _LONGEST_LABEL // 2
    return shown if len(shown) <= _LONGEST_LABEL else f"{shown[:half]}…{shown[-half:]}"


def _minor_labels(low: float, high: float) -> Any:
    """Those at 2 and 5, or all where the range is narrow."""
    return lambda value, _: f"{value:g}" if high < 5 * low or f"{value:e}"[0] in "25" else ""
