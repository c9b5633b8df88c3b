"""A Hugging Face checkpoint, checked against its architecture and read one matrix at a time."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np

from moejax.errors import InputError
from moejax.files import digest, read_json
from moejax.models.architecture import Latent
from moejax.models.backend import ExpertPool
from moejax.models.decoder import Decoder
from moejax.models.families import family_of
from moejax.store.arrays import aligned
from moejax.store.hub import SIDE_FILES, shard_paths
from moejax.store.pool import require_memory_for_original
from moejax.store.remote import RemoteShards, RemoteTensor
from moejax.store.shards import DTYPES, Tensor, map_shard

_FP8, _SCALES = "F8_E4M3", "_scale_inv"
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(DTYPES[_FP8]).astype(np.float32)


class _Source(NamedTuple):
    tensor: str
    shape: tuple[int, ...]
    expert: int | None = None  # Of a tensor that holds them all.
    rows: slice | np.ndarray = slice(None)
    transposed: bool = False


class Checkpoint:
    def __init__(self, folder: Path, remote: Callable[[], RemoteShards] | None = None) -> None:
        """With `remote`, the folder need not have the shards."""
        self.folder = folder
        if not (folder / "config.json").exists():
            raise InputError(f"{folder} is not a model: it has no config.json")
        config = read_json(folder / "config.json")
        family = family_of(config)
        self._settings, self.architecture = family.settings(config), family.architecture(config)
        self._stacks = self.architecture.stacks
        self.remote = remote() if remote else None
        shards = [] if self.remote else shard_paths(folder)
        mapped = {name: each for shard in shards for name, each in map_shard(shard).items()}
        self._tensors: Mapping[str, Tensor | RemoteTensor] = (
            self.remote.tensors if self.remote else mapped
        )
        first = self.architecture.sparse_layers[0]
        self._templates = dict(family.tensors) | {
            name: templates
            for name, templates in family.fused.items()
            if templates[0].format(layer=first) in self._tensors
        }
        # Some tools save a tied head beside the embedding that it repeats.
        self._tied = self._tensors.keys() & (self._templates["head"] * self.architecture.tied_head)
        self._check()
        self.side_files = [folder / name for name in SIDE_FILES if (folder / name).exists()]
        stats = {file: file.stat() for file in shards + self.side_files}
        # Changes whenever a file does, without reading the weights.
        local = [(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]
        self.fingerprint = self.remote.fingerprint if self.remote else digest(local)

    def read(self, stack: str, index: int, rows: slice = slice(None)) -> np.ndarray:
        """Rows of an entry of one of the model's stacks, in its own precision or from FP8."""
        start, stop, _ = rows.indices(self._stacks[stack].shape[0])
        parts = []
        for source in self._sources(stack, index):
            if source.transposed:
                return self._read(source)[rows]
            own = np.arange(source.shape[source.expert is not None])[source.rows]
            if len(wanted := own[max(start, 0) : max(stop, 0)]):
                in_order = isinstance(source.rows, slice)  # A slice copies nothing.
                chosen = slice(wanted[0], wanted[-1] + 1) if in_order else wanted
                parts.append(self._read(source._replace(rows=chosen)))
            start, stop = start - len(own), stop - len(own)
        for head in self._tied if stack == "embedding" else ():
            if not np.array_equal(self._tensors[head].values[rows], parts[0]):
                raise _unexpected(head)
        if stack in self._settings.GAINS_FROM_ONE:
            return 1 + parts[0].astype(np.float32)
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(np.float32) for part in parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def tensors_of(self, layer: int | None, *stacks: str) -> list[str]:
        """Those that are read for a layer's entries of some stacks, or of all."""
        names = [
            source.tensor + ending
            for name in stacks or self._stacks
            for index in self._stacks[name].indices(layer)
            for source in self._sources(name, index)
            for ending in ("", _SCALES)
        ]
        return [name for name in names if name in self._tensors] + [*self._tied] * (layer is None)

    def load(self) -> Decoder:
        """The whole model, unquantized."""
        dtypes = {name: self._loaded_dtype(name) for name in self._stacks}
        require_memory_for_original(
            sum(s.count * math.prod(s.shape) * dtypes[n].itemsize for n, s in self._stacks.items())
        )
        weights = {name: self._load_stack(name, dtype) for name, dtype in dtypes.items()}
        pool = ExpertPool(
            weights.pop("gate_up"), weights.pop("down"), activation=self.architecture.activation
        )
        return Decoder(self.architecture, weights, pool)

    def _loaded_dtype(self, name: str) -> np.dtype:
        stack = self._stacks[name]
        sources = (s for index in range(stack.count) for s in self._sources(name, index))
        narrow = stack.kind != "float" and all(
            self._tensors[source.tensor].dtype == "BF16" for source in sources
        )
        return np.dtype(ml_dtypes.bfloat16 if narrow else np.float32)

    def _load_stack(self, name: str, dtype: np.dtype) -> jax.Array:
        stack = self._stacks[name]
        values = aligned((stack.count, *stack.shape), dtype)
        for index in range(stack.count):
            values[index] = self.read(name, index)
        # XLA's CPU backend would widen a whole bfloat16 stack to take one slice of it.
        return jax.device_put(values.view(np.uint16) if dtype.itemsize == 2 else values)

    def _sources(self, name: str, index: int) -> Iterator[_Source]:
        stack, templates = self._stacks[name], self._templates[name]
        position, member = divmod(index, stack.per_layer)
        shapes = [(rows, stack.columns) for rows in stack.parts] if templates[1:] else [stack.shape]
        for template, shape in zip(templates, shapes, strict=True):
            tensor = template.format(layer=stack.layers[position], expert=member)
            if stack.kind == "expert" and "{expert}" not in template:
                yield _Source(tensor, (stack.per_layer, *shape), member)
            elif name in ("key_up", "value_up"):
                yield self._head_source(tensor, member, keys=name == "key_up")
            elif name == "delta_taps":
                yield _Source(tensor, (stack.columns, 1, shape[0]), transposed=True)
            elif heads := self._settings.interleaved.get(name):
                yield _Source(tensor, shape, rows=_by_part(stack.parts, heads))
            else:
                yield _Source(tensor, shape)

    def _head_source(self, tensor: str, head: int, *, keys: bool) -> _Source:
        """One tensor has each head's key rows and then its value rows. Keys' act on queries."""
        latent = self.architecture.mixers[0]
        assert isinstance(latent, Latent)
        size = latent.key_dim + latent.value_dim
        middle = head * size + latent.key_dim
        rows = slice(head * size, middle) if keys else slice(middle, (head + 1) * size)
        return _Source(tensor, (latent.heads * size, latent.rank), rows=rows, transposed=keys)

    def _read(self, source: _Source) -> np.ndarray:
        def of_expert(name: str) -> np.ndarray:
            values = self._tensors[name].values
            return values if source.expert is None else values[source.expert]

        values = of_expert(source.tensor)[source.rows]
        if self._tensors[source.tensor].dtype == _FP8:
            rows, columns = self._block(source)
            scales = of_expert(source.tensor + _SCALES).astype(np.float32)
            scales = scales[np.arange(source.shape[-2])[source.rows] // rows]
            values = _FP8_VALUES[values.view(np.uint8)]
            for block, scale in enumerate(scales.T):
                values[:, block * columns : (block + 1) * columns] *= scale[:, None]
        if not _finite(values):
            raise InputError(f"the tensor {source.tensor} holds NaN or infinite weights")
        return (
            np.ascontiguousarray(values.reshape(len(values), -1).T) if source.transposed else values
        )

    def _block(self, source: _Source) -> tuple[int, int]:
        if (quantization := self._settings.quantization_config) is None or not source.shape[1:]:
            raise InputError(
                f"the tensor {source.tensor} is FP8, which only a matrix can be, and only with a"
                " quantization_config in config.json"
            )
        return quantization.weight_block_size

    def _check(self) -> None:
        expected: set[str] = set()
        for name, stack in self._stacks.items():
            for source in (s for index in range(stack.count) for s in self._sources(name, index)):
                expected.add(source.tensor)
                if self._find(source.tensor, source.shape).dtype == _FP8:
                    blocks = zip(source.shape[-2:], self._block(source), strict=True)
                    shape = *source.shape[:-2], *(-(-size // block) for size, block in blocks)
                    self._find(source.tensor + _SCALES, shape)
                    expected.add(source.tensor + _SCALES)
        for name in sorted(self._tensors.keys() - expected):
            if not self._is_spare(name):
                raise _unexpected(name)
        if self._tied and not self.remote:
            self.read("embedding", 0, slice(1))  # A head of its own is found before any work.

    def _find(self, name: str, shape: tuple[int, ...]) -> Tensor | RemoteTensor:
        if (tensor := self._tensors.get(name)) is None:
            raise InputError(f"{self.folder} lacks the tensor {name}")
        if tensor.shape != shape:
            raise InputError(
                f"the tensor {name} has shape {tensor.shape}, but config.json implies {shape}"
            )
        if tensor.dtype not in DTYPES:
            raise InputError(
                f"the tensor {name} is {tensor.dtype}; moejax reads {', '.join(DTYPES)}"
            )
        return tensor

    def _is_spare(self, name: str) -> bool:
        """Whether a tensor that the model does not need is one that checkpoints often have."""
        tensor, layer = self._tensors[name], re.match(r"model\.layers\.(\d{1,9})\.", name)
        if layer and 0 <= int(layer[1]) - self.architecture.depth < self._settings.unused_layers:
            return True
        if name in self._tied:  # `read` compares the values.
            return tensor.dtype in DTYPES and tensor.shape == self._stacks["embedding"].shape
        drafts = name.startswith("mtp.")  # Layers that guess further tokens.
        return drafts or name.endswith(".rotary_emb.inv_freq") or math.prod(tensor.shape) == 0


def _by_part(parts: tuple[int, ...], heads: int) -> np.ndarray:
    """The rows of a tensor that has each head's share of every part, in the order of the parts."""
    rows = np.arange(sum(parts)).reshape(heads, -1)
    return np.concatenate(np.split(rows, np.cumsum(parts[:-1]) // heads, axis=1), axis=None)


def _unexpected(tensor: str) -> InputError:
    return InputError(f"the tensor {tensor} is not part of the model in config.json")


def _finite(values: np.ndarray) -> bool:
    if values.dtype == ml_dtypes.bfloat16:  # Ten times as fast as its own isfinite.
        return bool((values.view(np.uint16) & 0x7FFF).max() < 0x7F80)
    return bool(np.isfinite(values).all())
