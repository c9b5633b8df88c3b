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
from moejax.store.checksums import CHANGED, is_seal_broken
from moejax.store.contents import contents

KIND: Final = "moejax split store"
VERSION: Final = 2
MANIFEST, JOURNAL, LOCK = "manifest.json", "unfinished.json", ".moejax-lock"
DENSE, EXPERTS, TABLES = "dense", "experts", "tables"
REVISION = "-revision-"  # Between those names and a number, once the weights have been replaced.
EDITABLE = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


class RevisedError(InputError):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"the weights of {folder} were replaced since it was opened; run again")


class Origin(pydantic.BaseModel, frozen=True):
    """Everything that decides a store's content."""

    source: str  # The hub id or folder.
    fingerprint: str
    recipe: Recipe
    calibration: str | None = None  # A digest of the calibration tokens, or how they were made.
    streamed: bool = False  # The fingerprint is then of the hub's files, and not of local ones.

    def has_settings_of(self, other: "Origin") -> bool:
        """Whether at most the source's files differ."""
        return self.model_copy(update={"fingerprint": other.fingerprint}) == other

    def in_version_1(self) -> Self:
        """Its recipes could say neither of these."""
        recipe = self.recipe.model_copy(update={"by_neuron": False, "split_head": False})
        return self.model_copy(update={"recipe": recipe})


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
    checksums: dict[str, str] = {}  # Of the same files. Version 1 has none.
    revision: int = 0  # How often the weights have been replaced.

    @pydantic.model_validator(mode="after")
    def _migrate(self) -> Self:
        if self.version == 1:
            vars(self)["origin"] = self.origin.in_version_1()
        return self

    @property
    def dense_folder(self) -> str:
        return f"{DENSE}{REVISION}{self.revision}" if self.revision else DENSE

    @property
    def experts_folder(self) -> str:
        return f"{EXPERTS}{REVISION}{self.revision}" if self.revision else EXPERTS

    @property
    def dense_files(self) -> list[str]:
        return [name for name in self.files if name.startswith(f"{self.dense_folder}/")]

    @property
    def side_files(self) -> list[str]:
        """The settings and the tokenizer."""
        return [name for name in self.files if "/" not in name]

    @property
    def table_files(self) -> list[str]:
        """No revision changes them."""
        return [name for name in self.files if name.startswith(f"{TABLES}/")]

    def expert_file(self, stack: str) -> str:
        return f"{self.experts_folder}/{stack}.bin"

    def is_editable(self, name: str) -> bool:
        return name in EDITABLE or (self.version == 1 and name.endswith(".json"))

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
    if any((folder / name).exists() for name in (JOURNAL, LOCK)):
        return True
    if any(folder.glob(f"{EXPERTS}*/gate_up.bin")):
        return True
    manifest = folder / MANIFEST
    return manifest.is_file() and KIND.encode() in manifest.read_bytes()


def require_store(folder: Path) -> None:
    if not is_store(folder):
        raise InputError(f"{folder} is not a split store; run `moejax convert` first")


def read_manifest(folder: Path) -> Manifest:
    """Reads a store's manifest, and checks that every file it lists is there in full."""
    manifest = parse_manifest(folder)
    for name, size in manifest.files.items():
        if problem := size_problem(folder / name, size, editable=manifest.is_editable(name)):
            if was_revised(folder, manifest):
                return read_manifest(folder)
            raise damaged(folder, f"{name} {problem}")
    return manifest


def parse_manifest(folder: Path) -> Manifest:
    """Looks at no other file."""
    if not (folder / MANIFEST).exists():
        raise InputError(
            f"{folder} is a half-written store, with no {MANIFEST};"
            " run the same `moejax convert` again to finish it"
        )
    data = read_json(folder / MANIFEST)
    check_version(folder / MANIFEST, data, VERSION)
    if is_seal_broken(data):
        raise damaged(folder, f"{MANIFEST} {CHANGED}")
    return validated(Manifest, data, folder / MANIFEST)


def was_revised(folder: Path, manifest: Manifest) -> bool:
    """If so, the files of this manifest's weights may be gone."""
    return parse_manifest(folder).revision != manifest.revision


def size_problem(path: Path, size: int, *, editable: bool) -> str | None:
    try:
        found = path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return "is missing"
    if found == size or editable:
        return None
    return f"is truncated or altered ({found} bytes, not {size})"


def check_version(path: Path, data: dict[str, Any], newest: int) -> None:
    if isinstance(version := data.get("version"), int) and version > newest:
        raise InputError(
            f"{path} has format version {version}, from a newer moejax; this one reads up to"
            f" version {newest}, so upgrade it"
        )


def damaged(folder: Path, problem: str) -> InputError:
    return InputError(f"the store {folder} is damaged: {problem}; delete it and convert again")
