"""A split store's table of contents. It is written last, so a store that has one is whole."""

from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

import pydantic

from moejax.errors import InputError, validated
from moejax.files import read_json
from moejax.models.architecture import Architecture
from moejax.resplit.formats import Format, Layout
from moejax.resplit.recipe import Recipe
from moejax.resplit.records import RecordLayout, row_bytes
from moejax.store.checksums import CHANGED, is_seal_broken
from moejax.store.contents import contents
from moejax.store.hashes import recall
from moejax.store.model_config import EDITABLE

KIND: Final = "moejax split store"
VERSION: Final = 2
MANIFEST, JOURNAL, LOCK = "manifest.json", "unfinished.json", ".moejax-lock"
DENSE, EXPERTS, TABLES = "dense", "experts", "tables"
REVISION = "-revision-"  # Between those names and a number, once the weights have been replaced.

# A store may come from anyone, so the names in its records must stay inside its folder.
InnerName = Annotated[str, pydantic.StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class RevisedError(InputError):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"the weights of {folder} were replaced since it was opened; run again")


class Origin(pydantic.BaseModel, frozen=True):
    """Where a store came from, and everything that decides its weights."""

    source: str  # The hub id or folder.
    fingerprint: str  # Of the places and times of the source's files.
    recipe: Recipe
    calibration: str | None = None  # A digest of the calibration tokens, or how they were made.
    hub_revision: str | None = None  # As the user named it.
    weights: str | None = None  # A hash of the source's. Earlier stores and random ones lack it.

    def has_weights_of(self, new: "Origin") -> bool:
        """Whether this store was made from the weights that the new one would be."""
        weights = self.weights or recall(("weights", self.fingerprint))
        return weights == new.weights if weights else self.fingerprint == new.fingerprint

    def has_settings_of(self, other: "Origin") -> bool:
        return (self.recipe, self.calibration) == (other.recipe, other.calibration)

    def has_source_of(self, other: "Origin") -> bool:
        return (self.source, self.hub_revision) == (other.source, other.hub_revision)

    def serves_for(self, new: "Origin") -> bool:
        """Whether converting would give this store's weights again."""
        return self.has_settings_of(new) and self.has_weights_of(new)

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
    files: dict[InnerName, pydantic.NonNegativeInt]  # The size of every other file.
    checksums: dict[str, str] = {}  # Of the same files. Version 1 was written with none.
    revision: pydantic.NonNegativeInt = 0  # How often the weights have been replaced.
    structure: dict[str, str] = {}  # What config.json must go on saying. Earlier stores lack it.

    @pydantic.model_validator(mode="after")
    def _migrate(self) -> Self:
        if self.version == 1:
            vars(self)["origin"] = self.origin.in_version_1()
        elif unchecked := self.files.keys() - self.checksums.keys():
            raise ValueError(f"{min(unchecked)} has no checksum")
        for name, layout in {**self.experts, **self.dense}.items():
            parts = [layout] if isinstance(layout, Layout) else [layout.residual, layout.columns]
            if not all(_is_decodable(part.format) for part in parts):
                raise ValueError(f"the format of {name:.60} is not one that moejax decodes")
        return self

    @property
    def weight_files(self) -> list[str]:
        return sorted(self.files.keys() - self.side_files)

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
        return [name for name in self.files if "/" not in name or name in EDITABLE]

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


def _is_decodable(format: Format) -> bool:
    tables = [table for plane in format.planes for table in plane.tables]
    levels = [format.zero, *(level for table in tables for level in table)]
    return (
        len(format.planes) in (1, 2)
        and all(1 <= plane.half_bits <= 8 for plane in format.planes)
        and all(len(table) == 16 for table in tables)
        and all(0 <= level <= 255 for level in levels)
    )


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
    mendable = problem.startswith(EDITABLE) or "config.json" in problem
    remedy = "mend or restore that file" if mendable else "delete it, and convert or fetch it again"
    return InputError(f"the store {folder} is damaged: {problem}; {remedy}")
