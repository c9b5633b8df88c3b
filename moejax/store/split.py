"""Opens a split store."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from host_ffi.memory import mapping_on_demand, memory_limit
from moejax.errors import InputError
from moejax.files import read_json
from moejax.models.backend import Backend, ExpertPool, Experts
from moejax.models.decoder import Decoder
from moejax.models.families import family_of
from moejax.resplit.formats import Packed
from moejax.resplit.records import by_row
from moejax.store.arrays import load_arrays
from moejax.store.contents import SPLIT_HEAD, Stored, derived
from moejax.store.manifest import DENSE, EXPERTS, damaged, read_manifest
from moejax.store.pool import stacks_to_preload


class SplitStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        config = read_json(folder / "config.json")
        self.architecture = family_of(config).architecture(config)
        for name, stack in self.architecture.stacks.items():
            layout: Any = self.manifest.experts.get(name) or self.manifest.dense.get(name)
            fits = stack.kind == "float" or (
                layout and (layout.rows, layout.columns) == stack.shape
            )
            if fits and layout and stack.kind == "expert":
                fits = (
                    self.manifest.files.get(f"{EXPERTS}/{name}.bin") == stack.count * layout.nbytes
                )
            if not fits:
                raise self._mismatch(name)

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

    def load(self, backend: Backend) -> Decoder:
        dense = self.read_dense()
        weights = {name: jax.device_put(dense.pop(name)) for name in list(dense)}
        return Decoder(self.architecture, weights, self.map_experts(backend.experts))

    def read_dense(self, *, for_gpu: bool = False) -> dict[str, Any]:
        """Every stack but the experts', in host memory. A GPU has no use for a split head."""
        try:
            arrays = load_arrays(self.folder / DENSE)
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(self.folder, "its dense weights cannot be read") from error
        layouts, stacks = self.manifest.dense, self.architecture.stacks
        stored = {n: Stored(s, layouts.get(n)) for n, s in stacks.items() if s.kind != "expert"}
        stored |= derived(self.architecture, {**layouts, **self.manifest.experts})
        weights: dict[str, Any] = {}
        for name, each in stored.items():
            if name not in arrays or arrays[name].shape != each.shape:
                raise self._mismatch(name)
            if not (for_gpu and name in SPLIT_HEAD):
                weights[name] = Packed(arrays[name], layouts[name]) if each.layout else arrays[name]
        if "head_base" in weights:
            head = weights[self.architecture.head]
            weights["head_rows"] = by_row(head.layout, head.data[0])
        return weights

    def map_experts(self, experts: Experts, held: Mapping[str, float] | None = None) -> ExpertPool:
        """With GPUs, which also have the dense weights, `held` is their share of each stack."""
        files = self.manifest.files
        pool = {name: files[f"{EXPERTS}/{name}.bin"] for name in self.manifest.experts}
        dense = sum(files.values()) - sum(pool.values()) if held is None else 0
        preloaded, stacks = stacks_to_preload(pool, held or {}, dense, memory_limit()), {}
        for name, layout in self.manifest.experts.items():
            with mapping_on_demand(name not in preloaded):
                stacks[name] = experts.open(self.folder / EXPERTS / f"{name}.bin", layout)
        return ExpertPool(**stacks, activation=self.architecture.activation)

    def _mismatch(self, name: str) -> InputError:
        return damaged(self.folder, f"its {name} weights do not match config.json")
