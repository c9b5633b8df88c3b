"""Opens a split store."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from host_ffi.memory import mapping_on_demand, memory_limit
from moejax.errors import InputError
from moejax.files import digest, read_json
from moejax.models.backend import Backend, ExpertPool, Experts
from moejax.models.decoder import Decoder
from moejax.models.tables import Table, open_table
from moejax.resplit.formats import Packed
from moejax.resplit.records import by_row
from moejax.store.arrays import UNREADABLE, load_arrays, open_arrays
from moejax.store.contents import SPLIT_HEAD
from moejax.store.fit import dense_misfit, dense_stacks, misfit, mismatch, table_file
from moejax.store.hashes import content_hash
from moejax.store.integrity import require_intact
from moejax.store.manifest import RevisedError, damaged, read_manifest, was_revised
from moejax.store.model_config import CONFIG, ModelConfig
from moejax.store.pool import stacks_to_preload

P = ParamSpec("P")
T = TypeVar("T")


def again_if_revised(read: Callable[P, T]) -> Callable[P, T]:
    """Starts a function that opens a store again, if its weights are replaced meanwhile."""

    @functools.wraps(read)
    def repeating(*arguments: P.args, **keywords: P.kwargs) -> T:
        while jax.process_count() == 1:  # One of a job's processes cannot go back alone.
            with contextlib.suppress(RevisedError):
                return read(*arguments, **keywords)
        return read(*arguments, **keywords)

    return repeating


class SplitStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        config = ModelConfig(read_json(folder / CONFIG))
        self.architecture = config.architecture
        if problem := misfit(self.manifest, config):
            raise damaged(folder, problem)

    @property
    def identity(self) -> str:
        """It differs between stores whose weights do, and outlasts a change of the template."""
        manifest = self.manifest
        weights = [
            manifest.checksums.get(name) or content_hash(self.folder / name)  # Version 1 has none.
            for name in manifest.weight_files
        ]
        return digest(weights, manifest.experts, manifest.dense, self.architecture)

    def summary(self) -> dict[str, Any]:
        """Bits for each weight are those that the files hold, scales and padding included."""
        manifest, stacks = self.manifest, self.architecture.stacks
        dense = [
            (stacks[name].count, layout)
            for name, layout in manifest.dense.items()
            if name in stacks
        ]
        dense_weights = sum(count * layout.rows * layout.columns for count, layout in dense)
        return {
            "path": str(self.folder),
            "base_bits": manifest.bits("gate_up", "down"),
            "residual_bits": manifest.bits("gate_up_residual"),
            "high_bits": manifest.bits("gate_up_high"),
            "high_down_bits": manifest.bits("down_high"),
            "dense_bits": 8 * sum(count * layout.nbytes for count, layout in dense) / dense_weights,
            "bytes": sum(manifest.files.values()),
        } | manifest.coverage.model_dump()

    def load(self, backend: Backend, *, preload: bool = True) -> Decoder:
        dense = self.read_dense()
        weights = {name: jax.device_put(dense.pop(name)) for name in list(dense)}
        return Decoder(
            self.architecture, weights, self.map_experts(backend.experts, preload=preload)
        )

    def read_dense(self, *, for_gpu: bool = False) -> dict[str, Any]:
        """Every stack but the experts', in host memory. A GPU has no use for a split head."""
        manifest, stored = self.manifest, dense_stacks(self.manifest, self.architecture)
        with self._reading():
            require_intact(self.folder, manifest, manifest.side_files + manifest.dense_files)
            try:
                problem = dense_misfit(stored, open_arrays(self.folder / manifest.dense_folder))
                arrays = {} if problem else load_arrays(self.folder / manifest.dense_folder)
            except UNREADABLE as error:
                raise damaged(self.folder, "its dense weights cannot be read") from error
            if problem:
                raise damaged(self.folder, problem)
        stacks = self.architecture.stacks
        weights: dict[str, Any] = {
            n: self._table(n) for n, s in stacks.items() if s.kind == "table"
        }
        for name, each in stored.items():
            if 0 < each.stack.below <= 2**32 and int(arrays[name].max()) >= each.stack.below:
                raise damaged(self.folder, mismatch(name))
            if not (for_gpu and name in SPLIT_HEAD):
                layout = manifest.dense.get(name)
                weights[name] = Packed(arrays[name], layout) if layout else arrays[name]
        if "head_base" in weights:
            head = weights[self.architecture.head]
            weights["head_rows"] = by_row(head.layout, head.data[0])
        return weights

    def map_experts(
        self, experts: Experts, held: Mapping[str, float] | None = None, *, preload: bool = True
    ) -> ExpertPool:
        """With GPUs, which also have the dense weights, `held` is their share of each stack."""
        manifest, files = self.manifest, self.manifest.files
        pool = {name: files[manifest.expert_file(name)] for name in manifest.experts}
        dense = sum(files[name] for name in manifest.dense_files) if held is None else 0
        preloaded = stacks_to_preload(pool, held or {}, dense, memory_limit()) if preload else ()
        stacks = {}
        for name, layout in manifest.experts.items():
            with self._reading(), mapping_on_demand(name not in preloaded):
                stacks[name] = experts.open(self.folder / manifest.expert_file(name), layout)
                if name in preloaded:
                    require_intact(
                        self.folder, manifest, [manifest.expert_file(name)], in_pool=True
                    )
        return ExpertPool(**stacks, activation=self.architecture.activation)

    def expert_bytes(self, stack: str) -> np.ndarray:
        """A stack's file, mapped and unchecked."""
        with self._reading():
            return np.memmap(self.folder / self.manifest.expert_file(stack), np.uint8, "r")

    def _table(self, name: str) -> Table:
        """It is never read ahead, so only `verify` checks it."""
        return open_table(self.folder / table_file(name), self.architecture.stacks[name].columns)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Files that a revision has removed are not damage."""
        try:
            yield
        except (InputError, OSError):
            if was_revised(self.folder, self.manifest):
                raise RevisedError(self.folder) from None
            raise
