"""A Hugging Face checkpoint, checked against its architecture and read one matrix at a time."""

import fnmatch
import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from moejax.errors import InputError
from moejax.files import digest
from moejax.models.backend import ExpertPool
from moejax.models.decoder import Decoder
from moejax.models.shapes import without_variant
from moejax.models.tables import Table
from moejax.progress import Progress, quietly
from moejax.store.arrays import aligned
from moejax.store.hashes import content_hashes, recall, remember
from moejax.store.model_config import ModelConfig, note_adapter, read_config
from moejax.store.packings import is_of_activations
from moejax.store.pool import require_memory_for_original
from moejax.store.remote import RemoteShards
from moejax.store.shard_index import INDEX, read_index
from moejax.store.shards import Stored, open_shard
from moejax.store.snapshot import Snapshot
from moejax.store.sources import Source, Sources, is_unused
from moejax.store.tensors import Tensors

_VOCABULARY, _COMPARED_ROWS = {"embedding", "head"}, 1024
_FINGERPRINTED = (  # Stored fingerprints depend on this, so it does not grow with the side files.
    "config.json",
    "hf_quant_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


class Checkpoint:
    def __init__(
        self, folder: Path, streamed: Snapshot | None = None, progress: Progress = quietly
    ) -> None:
        """If it is `streamed`, the folder need not have the shards."""
        self.folder, self._progress = folder, progress
        self.config = config = ModelConfig(read_config(folder))
        self._settings, self.architecture = config.settings, config.architecture
        self._stacks = self.architecture.stacks
        self.remote = RemoteShards(streamed, config) if streamed else None
        self._index = index = self.remote.index if self.remote else read_index(folder, config)
        stored: Mapping[str, Stored] = self.remote.tensors if self.remote else {}
        if not self.remote:
            opened = ((shard, open_shard(folder / shard)) for shard in index.needed)
            stored = {n: t for shard, own in opened for n, t in own.items() if index.has(shard, n)}
        stored = {name: stored[name] for name in stored if not self._is_spare(name, stored[name])}
        self._tensors = Tensors(folder, stored, self._settings.quantization_config)
        shapes = self._tensors.shapes
        self._sources = Sources(config.family, self._settings, self.architecture, shapes)
        self._tied = shapes.keys() & self._sources.tied_head
        self._check(stored)
        note_adapter(folder)

    @functools.cached_property
    def weights_hash(self) -> str:
        """Of the shards' bytes and of how they are read, wherever they are and however old."""
        shards, stated = self._index.needed, self._settings.quantization_config
        if self.remote:
            hashes = [self.remote.files[shard].hash for shard in shards]
        else:
            hashes = content_hashes([self.folder / shard for shard in shards], self._progress)
        found = digest(sorted(hashes), self.config.structure, stated and stated.blocks)
        # An earlier store knows only its source's fingerprint, which a later touch would change.
        if recall(key := ("weights", self.fingerprint)) != found:
            remember(key, found)
        return found

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes whenever a file does, without reading the weights."""
        if self.remote:
            files = self.remote.files
            named = {*_FINGERPRINTED, INDEX, *self._index.needed}
            named.update(fnmatch.filter([n for n in files if "/" not in n], "model*.safetensors"))
            return digest(sorted(each for each in files.items() if each[0] in named))
        paths = (self.folder / name for name in [*self._index.shards, *_FINGERPRINTED])
        stats = {path: path.stat() for path in paths if path.exists()}
        return digest([(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()])

    def check_tied_head(self) -> None:
        """`read` does so too, but a conversion comes to the embedding last."""
        if self._tied and not self.remote:
            for start in range(0, self.architecture.vocabulary, _COMPARED_ROWS):
                self.read("embedding", 0, slice(start, start + _COMPARED_ROWS))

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
                raise _not_tied(head)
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
        if stack.kind != "expert":  # They can be tuned, and bfloat16 would lose small steps.
            return np.dtype(np.uint32 if stack.kind == "integer" else np.float32)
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
        ends = {self._sources.of(n, 0)[0].tensor for n in self._stacks.keys() & _VOCABULARY}
        if len(lacked := ends - self._tensors.shapes.keys()) == 1 < len(ends):
            raise InputError(
                f"{self.folder} lacks the tensor {min(lacked)}; if the embedding is also the head,"
                " set tie_word_embeddings to true in config.json"
            )
        for name, stack in self._stacks.items():
            for source in self._all_sources(name, range(stack.count)):
                if source.tensor not in checked:
                    checked.add(source.tensor)
                    integers = stack.kind == "integer"
                    self._tensors.check(source.tensor, source.shape, integers=integers)
        for head in self._tied:  # `read` compares the values.
            if self._tensors.shapes[head] != (shape := self._stacks["embedding"].shape):
                raise _not_tied(head)
            self._tensors.check(head, shape)
            checked.add(head)
        expected = {each for name in checked for each in self._tensors.stored_as(name)}
        if spare := stored.keys() - expected:
            raise InputError(f"the tensor {min(spare)} is not part of the model in config.json")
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


def _not_tied(head: str) -> InputError:
    return InputError(
        f"the tensor {head} differs from the embedding, to which config.json ties it; to use it,"
        " set tie_word_embeddings to false there"
    )
