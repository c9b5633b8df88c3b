"""A Hugging Face checkpoint, checked against its architecture and read one matrix at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
import safetensors

from moejax.errors import InputError
from moejax.files import digest, read_json
from moejax.models.backend import ExpertPool
from moejax.models.decoder import Decoder
from moejax.models.families import family_of
from moejax.store.hub import SIDE_FILES

_DTYPES = ("F32", "F16", "BF16")


class _Source(NamedTuple):
    tensor: str
    shape: tuple[int, ...]
    part: int | slice  # One expert of a tensor that holds them all, or everything.


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / "config.json").exists():
            raise InputError(f"{folder} is not a model: it has no config.json")
        config = read_json(folder / "config.json")
        self._family = family_of(config)
        self.architecture = self._family.architecture(config)
        self._stacks = self.architecture.stacks
        shards = self._shards()
        self._tensors = {name: tensor for shard in shards for name, tensor in self._open(shard)}
        self._check()
        self.side_files = [folder / name for name in SIDE_FILES if (folder / name).exists()]
        stats = {file: file.stat() for file in shards + self.side_files}
        # Changes whenever a file does, without reading the weights.
        self.fingerprint = digest(
            [(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]
        )

    def read(self, stack: str, index: int) -> np.ndarray:
        """One entry of one of the architecture's stacks, in the checkpoint's own precision."""
        parts = []
        for source in self._sources(stack, index):
            parts.append(self._tensors[source.tensor][source.part])
            if not _finite(parts[-1]):
                raise InputError(f"the tensor {source.tensor} holds NaN or infinite weights")
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(np.float32) for part in parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def load(self) -> Decoder:
        """The whole model, unquantized."""
        weights = {name: self._load_stack(name) for name in self._stacks}
        pool = ExpertPool(weights.pop("gate_up"), weights.pop("down"))
        return Decoder(self.architecture, weights, pool)

    def _load_stack(self, name: str) -> jax.Array:
        stack = self._stacks[name]
        sources = (s for index in range(stack.count) for s in self._sources(name, index))
        narrow = stack.kind != "float" and all(
            self._tensors[source.tensor].get_dtype() == "BF16" for source in sources
        )
        values = _aligned((stack.count, *stack.shape), ml_dtypes.bfloat16 if narrow else np.float32)
        for index in range(stack.count):
            values[index] = self.read(name, index)
        # XLA's CPU backend would widen a whole bfloat16 stack to take one slice of it.
        return jax.device_put(values.view(np.uint16) if narrow else values)

    def _shards(self) -> list[Path]:
        single, index = (self.folder / f"model.safetensors{end}" for end in ("", ".index.json"))
        if single.exists():
            return [single]
        if not index.exists():
            raise InputError(f"{self.folder} has no model.safetensors; other formats are not read")
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict) or any(Path(str(n)).name != n for n in names.values()):
            raise InputError(f"{index} must have a weight_map that names files beside it")
        return [self.folder / name for name in sorted(set(names.values()))]

    def _open(self, shard: Path) -> Iterator[tuple[str, Any]]:
        try:
            file = safetensors.safe_open(shard, framework="numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"{shard} is missing, truncated or damaged: {error}") from None
        for name in file.keys():  # noqa: SIM118 (it is not a dict)
            canonical = name
            for alias, ending in self._family.aliases.items():
                if name.endswith(alias):
                    canonical = name.removesuffix(alias) + ending
            yield canonical, file.get_slice(name)

    def _sources(self, name: str, index: int) -> Iterator[_Source]:
        stack, templates = self._stacks[name], self._family.tensors[name]
        position, expert = divmod(index, stack.per_layer)
        shapes = [(rows, stack.columns) for rows in stack.parts] if templates[1:] else [stack.shape]
        for template, shape in zip(templates, shapes, strict=True):
            tensor = template.format(layer=stack.layers[position], expert=expert)
            if stack.kind == "expert" and "{expert}" not in template:
                yield _Source(tensor, (stack.per_layer, *shape), expert)
            else:
                yield _Source(tensor, shape, slice(None))

    def _check(self) -> None:
        unused = set(self._tensors)
        for name, stack in self._stacks.items():
            for source in (s for index in range(stack.count) for s in self._sources(name, index)):
                if source.tensor not in self._tensors:
                    raise InputError(f"{self.folder} lacks the tensor {source.tensor}")
                tensor = self._tensors[source.tensor]
                shape, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
                if shape != source.shape:
                    raise InputError(
                        f"the tensor {source.tensor} has shape {shape},"
                        f" but config.json implies {source.shape}"
                    )
                if dtype not in _DTYPES:
                    raise InputError(
                        f"the tensor {source.tensor} is {dtype}; moejax reads {', '.join(_DTYPES)}"
                    )
                unused.discard(source.tensor)
        # Some tools save a tied head beside the embedding that it repeats.
        (head,) = self._family.tensors["head"]
        if head in unused and np.array_equal(self._tensors[head][:], self.read("embedding", 0)):
            unused.remove(head)
        if unused:
            raise InputError(f"the tensor {min(unused)} is not part of the model in config.json")


def _finite(values: np.ndarray) -> bool:
    if values.dtype == ml_dtypes.bfloat16:  # Ten times as fast as its own isfinite.
        return bool((values.view(np.uint16) & 0x7FFF).max() < 0x7F80)
    return bool(np.isfinite(values).all())


def _aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """An empty array that `jax.device_put` takes without copying."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    storage = np.empty(size + 64, np.uint8)
    return storage[-storage.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
