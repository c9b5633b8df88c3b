"""A split store's table of contents. It is written last, so a store that has one is whole."""

from pathlib import Path
from typing import Any, Final, Literal, Self

import pydantic

from moejax.errors import InputError, validated
from moejax.files import read_json
from moejax.models.architecture import Architecture
from moejax.resplit.formats import Layout
from moejax.resplit.recipe import Recipe
from moejax.resplit.records import RecordLayout, row_bytes
from moejax.store.contents import contents

KIND: Final = "moejax split store"
VERSION: Final = 2
MANIFEST, JOURNAL, LOCK = "manifest.json", "unfinished.json", ".moejax-lock"
DENSE, EXPERTS = "dense", "experts"


class Origin(pydantic.BaseModel, frozen=True):
    """Everything that decides a store's content."""

    source: str  # The hub id or folder.
    fingerprint: str
    recipe: Recipe
    calibration: str | None = None  # A digest of the calibration tokens, or how they were made.
    streamed: bool = False  # The fingerprint is then of the hub's files, and not of local ones.


class Coverage(pydantic.BaseModel, frozen=True):
    """How far the calibration text reached."""

    calibration_tokens: int = 0
    unreached_experts: int = 0  # These are rounded as if there were no text.


class Manifest(pydantic.BaseModel, frozen=True):
    kind: Literal["moejax split store"]
    version: Literal[1, 2]
    origin: Origin
    coverage: Coverage
    experts: dict[str, Layout | RecordLayout]  # Each is a file, ordered by layer and then expert.
    dense: dict[str, Layout]  # Each is an array in Orbax, beside the norms and routers.
    files: dict[str, int]  # The size of every other file.

    @pydantic.model_validator(mode="after")
    def _migrate(self) -> Self:
        """Version 1's recipes could say neither of these."""
        if self.version == 1:
            recipe = self.origin.recipe.model_copy(update={"by_neuron": False, "split_head": False})
            vars(self)["origin"] = self.origin.model_copy(update={"recipe": recipe})
        return self

    def bits(self, *stacks: str) -> float:
        """Stored bits for each weight of some expert stacks, scales and padding included."""
        sizes = {}
        for name, layout in self.experts.items():
            if isinstance(layout, RecordLayout):
                residual = layout.residual.rows * row_bytes(layout.residual)
                sizes["gate_up_residual"] = layout.residual, residual
                sizes["down_high"] = layout.columns, layout.nbytes - residual
            else:
                sizes[name] = layout, layout.nbytes
        found = [sizes[name] for name in stacks if name in sizes]
        weights = sum(layout.rows * layout.columns for layout, _ in found)
        return 8 * sum(size for _, size in found) / max(1, weights)


def stored_layouts(architecture: Architecture, recipe: Recipe) -> dict[str, Any]:
    """Of every packed stack that a store of this recipe has."""
    stored = contents(architecture, recipe)
    return {name: each.layout for name, each in stored.items() if each.layout}


def is_store(folder: Path) -> bool:
    """Whether a folder is meant to be a split store, even a broken or unfinished one."""
    if any((folder / name).exists() for name in (JOURNAL, LOCK, f"{EXPERTS}/gate_up.bin")):
        return True
    manifest = folder / MANIFEST
    return manifest.is_file() and KIND.encode() in manifest.read_bytes()


def require_store(folder: Path) -> None:
    if not is_store(folder):
        raise InputError(f"{folder} is not a split store; run `moejax convert` first")


def read_manifest(folder: Path) -> Manifest:
    """Reads a store's manifest, and checks that every file it lists is there in full."""
    if not (folder / MANIFEST).exists():
        raise InputError(
            f"{folder} is a half-written store; run the same `moejax convert` again to finish it"
        )
    data = read_json(folder / MANIFEST)
    check_version(folder, data, VERSION)
    manifest = validated(Manifest, data, folder / MANIFEST)
    for name, size in manifest.files.items():
        if not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")
        # Users may edit the JSON settings, and one that is cut off does not parse.
        if not name.endswith(".json") and (found := (folder / name).stat().st_size) != size:
            raise damaged(folder, f"{name} is truncated or altered ({found} bytes, not {size})")
    return manifest


def check_version(path: Path, data: dict[str, Any], newest: int) -> None:
    if isinstance(version := data.get("version"), int) and version > newest:
        raise InputError(
            f"{path} has format version {version}, from a newer moejax; this one reads up to"
            f" version {newest}, so upgrade it"
        )


def damaged(folder: Path, problem: str) -> InputError:
    return InputError(f"the store {folder} is damaged: {problem}; delete it and convert again")
