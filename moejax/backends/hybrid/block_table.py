"""The kernels' block sizes for each GPU architecture: the shipped ones, under any tuned here."""

from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

import pydantic

from kernels_pallas.blocks import Blocks
from moejax.errors import validated
from moejax.files import cache_folder, read_json, write_json
from moejax.store.manifest import check_version


class BlockTable(pydantic.BaseModel, extra="forbid"):
    version: Literal[1] = 1
    architectures: dict[Annotated[str, pydantic.Field(pattern="^sm_[0-9]{2,3}$")], Blocks] = {}


def tuned_path() -> Path:
    return cache_folder() / "blocks.json"


def _read(path: Path) -> BlockTable:
    if not path.exists():
        return BlockTable()
    check_version(path, data := read_json(path), 1)
    return validated(BlockTable, data, path)


def blocks_for(capability: int) -> Blocks:
    """Those of the newest architecture in the table that is not newer than this one."""
    text = (resources.files("moejax.configs") / "blocks.json").read_bytes()
    table = BlockTable.model_validate_json(text).architectures | _read(tuned_path()).architectures
    return table[f"sm_{max(n for name in table if (n := int(name[3:])) <= capability)}"]


def save_blocks(capability: int, blocks: Blocks) -> None:
    table = _read(path := tuned_path())
    table.architectures[f"sm_{capability}"] = blocks
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, table)
