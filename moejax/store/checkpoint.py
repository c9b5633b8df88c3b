"""A Hugging Face checkpoint, checked against its architecture and read one matrix at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from moejax.errors import InputError
from moejax.files import digest
from moejax.models.backend import ExpertPool
from moejax.models.decoder import Decoder
from moejax.models.families import family_of
from moejax.models.shapes import without_variant
from moejax.models.tables import Table
from moejax.store.arrays import aligned
from moejax.store.hub import SIDE_FILES
from moejax.store.packings import is_of_activations
from moejax.store.pool import require_memory_for_original
from moejax.store.remote import RemoteShards
from moejax.store.shard_index import read_config, shards_of
from moejax.store.shards import Stored, open_shard
from moejax.store.sources import Source, Sources, is_unused
from moejax.store.tensors import Tensors


class Checkpoint:
    def __init__(self, folder: Path, remote: Callable[[], RemoteShards] | None = None) -> None:
        """With `remote`, the folder need not have the shards."""
        self.folder = folder
        if not (folder / "config.json").exists():
            raise InputError(f"{folder} is not a model: it has no config.json")
        self.config = config = read_config(folder)
        family = family_of(config)
        self._settings, self.architecture = family.settings(config), family.architecture(config)
        self._stacks = self.architecture.stacks
        self.remote = remote() if remote else None
        shards = {} if self.remote else shards_of(folder)
        stored: Mapping[str, Stored] = self.remote.tensors if self.remote else {}
        if not self.remote:
            opened = (open_shard(folder / shard) for shard, needed in shards.items() if needed)
            stored = {name: tensor for shard in opened for name, tensor in shard.items()}
        stored = {name: stored[name] for name in stored if not self._is_spare(name, stored[name])}
        self._tensors = Tensors(folder, stored, self._settings.quantization_config)
        self._sources = Sources(family, self._settings, self.architecture, self._tensors.shapes)
        self._tied = stored.keys() & ([self._sources.head] * self.architecture.tied_head)
        self._check(stored)
        self.side_files = [folder / name for name in SIDE_FILES if (folder / name).exists()]
        present = [folder / shard for shard in shards if (folder / shard).exists()]
        stats = {file: file.stat() for file in present + self.side_files}
        # Changes whenever a file does, without reading the weights.
        local = [(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]
        self.fingerprint = self.remote.fingerprint if self.remote else digest(local)

    def read(self, stack: str, index: int, rows: slice = slice(None)) -> np.ndarray:
        """Rows of an entry of one of the model's stacks, in its own precision or unpacked."""
        shape, sources = self._stacks[stack], self._sources.of(stack, index)
        if shape.kind == "integer":
            return self._integers(sources[0], shape.below)[rows]
        if sources[0].transposed:
            whole = _joined([self._read(source) for source in sources])
            values = np.ascontiguousarray(whole.reshape(len(whole), -1).T[sources[0].order][rows])
        else:
            values = self._rows(sources, np.arange(*rows.indices(shape.shape[0])))
        for head in self._tied if stack == "embedding" else ():
            if not np.array_equal(self._tensors.read(head, None, rows), values):
                raise _unexpected(head)
        if (name := without_variant(stack)) in self._settings.GAINS_FROM_ONE:
            return 1 + values.astype(np.float32)
        if factor := self._settings.factors.get(name):
            return values.astype(np.float32) * np.float32(factor)
        return values

    def table(self, stack: str) -> Table:
        """It reads the checkpoint's own files."""
        sources = self._sources.of(stack, 0)

        def read(rows: np.ndarray) -> np.ndarray:
            wanted, places = np.unique(rows, return_inverse=True)
            return self._rows(sources, wanted).astype(np.float32)[places]

        return Table(None, self._stacks[stack].columns, read)

    def tensors_of(self, layer: int | None, *stacks: str) -> list[str]:
        """Those that are read for a layer's entries of some stacks, or of all."""
        names = [
            source.tensor
            for name in stacks or self._stacks
            for source in self._all_sources(name, self._stacks[name].indices(layer))
        ]
        names += [*self._tied] * (layer is None)
        return [each for name in dict.fromkeys(names) for each in self._tensors.stored_as(name)]

    def load(self) -> Decoder:
        """The whole model, unquantized."""
        tables = {name for name, stack in self._stacks.items() if stack.kind == "table"}
        dtypes = {name: self._loaded_dtype(name) for name in self._stacks if name not in tables}
        require_memory_for_original(
            sum(
                self._stacks[name].count * math.prod(self._stacks[name].shape) * dtype.itemsize
                for name, dtype in dtypes.items()
            )
        )
        weights: dict[str, Any] = {name: self.table(name) for name in tables}
        weights |= {name: self._load_stack(name, dtype) for name, dtype in dtypes.items()}
        pool = ExpertPool(
            weights.pop("gate_up"), weights.pop("down"), activation=self.architecture.activation
        )
        return Decoder(self.architecture, weights, pool)

    def _loaded_dtype(self, name: str) -> np.dtype:
        stack = self._stacks[name]
        if stack.is_plain:
            return np.dtype(np.float32 if stack.kind == "float" else np.uint32)
        narrow = all(
            self._tensors.fits_bfloat16(source.tensor) and not source.times
            for source in self._all_sources(name, range(stack.count))
        )
        return np.dtype(ml_dtypes.bfloat16 if narrow else np.float32)

    def _load_stack(self, name: str, dtype: np.dtype) -> jax.Array:
        stack = self._stacks[name]
        values = aligned((stack.count, *stack.shape), dtype)
        for index in range(stack.count):
            values[index] = self.read(name, index)
        # XLA's CPU backend would widen a whole bfloat16 stack to take one slice of it.
        return jax.device_put(values.view(np.uint16) if dtype.itemsize == 2 else values)

    def _all_sources(self, name: str, indices: range) -> Iterator[Source]:
        for index in indices:
            for source in self._sources.of(name, index):
                yield from (source, source.times) if source.times else (source,)

    def _rows(self, sources: list[Source], wanted: np.ndarray) -> np.ndarray:
        """`wanted` ascends, and counts through the sources one after another."""
        parts, first = [], 0
        for source in sources:
            count = source.shape[source.expert is not None]
            own = range(count)[source.rows] if isinstance(source.rows, slice) else source.rows
            low, high = np.searchsorted(wanted, [first, first + len(own)])
            if low < high:
                places = wanted[low:high] - first
                chosen = places + own.start if isinstance(own, range) else own[places]
                parts.append(self._read(source._replace(rows=chosen)))
            first += len(own)
        return _joined(parts)

    def _integers(self, source: Source, below: int) -> np.ndarray:
        values = self._tensors.read(source.tensor, None, slice(None)).astype(np.int64)
        if values.min() < 0 or int(values.max()) >= below:
            raise InputError(f"the tensor {source.tensor} must hold numbers from 0 to {below - 1}")
        return values.view(np.uint32) if below > 2**32 else values.astype(np.uint32)

    def _read(self, source: Source) -> np.ndarray:
        values = self._tensors.read(source.tensor, source.expert, source.rows)
        return values * self._read(source.times).astype(np.float32) if source.times else values

    def _check(self, stored: Mapping[str, Stored]) -> None:
        checked: set[str] = set()
        for name, stack in self._stacks.items():
            for source in self._all_sources(name, range(stack.count)):
                if source.tensor not in checked:
                    checked.add(source.tensor)
                    integers = stack.kind == "integer"
                    self._tensors.check(source.tensor, source.shape, integers=integers)
        for head in self._tied:  # `read` compares the values.
            if self._tensors.shapes[head] == (shape := self._stacks["embedding"].shape):
                self._tensors.check(head, shape)
                checked.add(head)
        expected = {each for name in checked for each in self._tensors.stored_as(name)}
        if spare := stored.keys() - expected:
            raise _unexpected(min(spare))
        if self._tied and not self.remote:
            self.read("embedding", 0, slice(1))  # A head of its own is found before any work.

    def _is_spare(self, name: str, tensor: Stored) -> bool:
        """Whether it is one that checkpoints often have, and that no model needs."""
        unused = is_unused(name, self._settings) or is_of_activations(name)
        return unused or math.prod(tensor.shape) == 0


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _unexpected(tensor: str) -> InputError:
    return InputError(f"the tensor {tensor} is not part of the model in config.json")
