"""Whether a store's weights are those of the model in its config.json, which users may edit."""

from collections.abc import Mapping
from typing import Any

from moejax.models.architecture import Architecture
from moejax.resplit.formats import Layout
from moejax.resplit.records import RecordLayout
from moejax.store.contents import Stored, derived
from moejax.store.manifest import TABLES, Manifest
from moejax.store.model_config import ModelConfig


def misfit(manifest: Manifest, config: ModelConfig) -> str | None:
    """What is wrong, as far as the manifest shows."""
    stacks, structure = config.architecture.stacks, config.structure
    recorded = manifest.structure or structure
    for name in [*structure, *recorded]:
        if structure.get(name) != recorded.get(name):
            if name in ("model_type", "num_attention_heads"):
                return f"its weights do not match config.json: {name} was {recorded.get(name)}"
            return mismatch(name)
    for name, stack in stacks.items():
        layout = (manifest.experts if stack.kind == "expert" else manifest.dense).get(name)
        fits = layout is None if stack.is_plain else _shape(layout) == stack.shape
        if stack.kind == "table":
            fits = manifest.files.get(table_file(name)) == Stored(stack, None).nbytes
        if not fits:
            return mismatch(name)
    gate_up, down = (stacks[name].shape for name in ("gate_up", "down"))
    shapes: dict[str, Any] = dict.fromkeys(["gate_up", "gate_up_residual", "gate_up_high"], gate_up)
    shapes |= {"down": down, "down_high": down, "neurons": (gate_up, down[::-1])}
    for name, layout in manifest.experts.items():
        size = manifest.files.get(manifest.expert_file(name))
        if _shape(layout) != shapes.get(name) or size != stacks["down"].count * layout.nbytes:
            return mismatch(name)
    if (head := manifest.dense.get("head_base")) and _shape(head) != stacks["embedding"].shape:
        return mismatch("head_base")
    return None


def dense_stacks(manifest: Manifest, architecture: Architecture) -> dict[str, Stored]:
    """Those that the Orbax checkpoint must have."""
    stored = {n: Stored(s, manifest.dense.get(n)) for n, s in architecture.stacks.items()}
    stored = {name: each for name, each in stored.items() if not each.has_own_file}
    return stored | derived(architecture, {**manifest.dense, **manifest.experts})


def dense_misfit(stored: Mapping[str, Stored], opened: Mapping[str, Any]) -> str | None:
    """From the arrays' headers, so that a wrong size costs no memory."""
    found = {name: (each.shape, each.dtype.numpy_dtype) for name, each in opened.items()}
    needed = {name: (each.shape, each.dtype) for name, each in stored.items()}
    return next((mismatch(n) for n in [*needed, *found] if needed.get(n) != found.get(n)), None)


def mismatch(name: str) -> str:
    return f"its {name:.60} weights do not match config.json"


def table_file(stack: str) -> str:
    return f"{TABLES}/{stack}.bin"


def _shape(layout: Layout | RecordLayout | None) -> Any:
    if isinstance(layout, RecordLayout):
        return _shape(layout.residual), _shape(layout.columns)
    return layout and (layout.rows, layout.columns)
