"""A recipe says how many bits each kind of weight gets."""

from pathlib import Path
from typing import Literal, Self

import pydantic

from moejax.errors import InputError
from moejax.files import read_settings
from moejax.resplit.codebooks import Codebook, codebooks
from moejax.resplit.formats import Layout
from moejax.resplit.records import RecordLayout

_HEAD_BASE = 2
_OTHER_NAMES = {"standard": "default"}  # By this name, it is used whatever the source.


class Recipe(pydantic.BaseModel, frozen=True, extra="forbid"):
    """Bits for each weight, without the 0.125 that scales add."""

    version: Literal[1] = 1
    base: float  # Gate and up, for every expert.
    residual: float | None = None  # Gate and up, for refined experts. None leaves experts unsplit.
    high: float | None = None  # In place of a residual: a second, separate copy.
    down_low: float
    down_high: float | None = None
    dense: float  # Attention, and the SwiGLU of dense layers.
    attention_out: float | None = None  # Attention's output projection, unless it is as `dense`.
    vocabulary: float  # The embedding and the output head.
    by_neuron: bool = True  # Whether a residual and high down are stored as neurons' records.
    split_head: bool = True

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.residual is not None and self.high is not None:
            raise ValueError("give residual or high, not both")
        if (self.residual is None and self.high is None) != (self.down_high is None):
            raise ValueError(
                "give both residual and down_high, or neither; high may replace residual"
            )
        return self

    @property
    def has_records(self) -> bool:
        return self.by_neuron and self.residual is not None

    def codebooks(self, stack: str) -> dict[tuple[str, ...], Codebook]:
        """How to round one of the model's stacks: each codebook, by the stored stacks it yields."""
        if stack == "gate_up" and self.residual is not None:
            if together := codebooks().get(f"{self.base:g}+{self.residual:g}"):
                return {("gate_up", "gate_up_residual"): together}
            parts = {"gate_up": self.base, "gate_up_residual": self.residual}
            return {(stored,): _codebook(bits) for stored, bits in parts.items()}
        if stack == "gate_up" and self.high is not None:
            return {("gate_up",): _codebook(self.base), ("gate_up_high",): _codebook(self.high)}
        if stack == "down" and self.down_high is not None:
            return {("down",): _codebook(self.down_low), ("down_high",): _codebook(self.down_high)}
        bits = {
            "gate_up": self.base,
            "down": self.down_low,
            "embedding": self.vocabulary,
            "head": self.vocabulary,
            "head_base": _HEAD_BASE,
        }
        if stack.startswith("attention_out") and self.attention_out is not None:
            bits[stack] = self.attention_out
        return {(stack,): _codebook(bits.get(stack, self.dense))}

    def layouts(self, stack: str, rows: int, columns: int) -> dict[str, Layout]:
        """The matrices that one of the model's is rounded to."""
        return {
            stored: Layout(columns, rows, format)
            if stored == "down_high" and self.has_records
            else Layout(rows, columns, format)
            for names, codebook in self.codebooks(stack).items()
            for stored, format in zip(names, codebook.formats, strict=True)
        }

    def expert_layouts(self, width: int, inner: int) -> dict[str, Layout | RecordLayout]:
        """The stored stacks of an expert."""
        layouts = self.layouts("gate_up", 2 * inner, width) | self.layouts("down", width, inner)
        if not self.has_records:
            return dict(layouts)
        records = RecordLayout(layouts.pop("gate_up_residual"), layouts.pop("down_high"))
        return {**layouts, "neurons": records}


def _codebook(bits: float) -> Codebook:
    if (name := f"{bits:g}") not in codebooks():
        whole = sorted(other for other in codebooks() if "+" not in other)
        raise InputError(f"there is no format of {name} bits; choose from {', '.join(whole)}")
    return codebooks()[name]


def load_recipe(name: str | Path) -> Recipe:
    """A shipped recipe by its name, or a user's by the path of its TOML file."""
    name = _OTHER_NAMES.get(str(name).lower(), name)
    recipe = read_settings(Recipe, "recipes", name)
    # Not in the class: a store has its own tables, and opens without its recipe's codebooks.
    for stack in ("gate_up", "down", "qkv", "attention_out", "head"):
        recipe.codebooks(stack)
    return recipe
