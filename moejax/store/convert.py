"""Turns a checkpoint into a split store, with a few matrices in memory at a time."""

from pathlib import Path

import numpy as np

from host_ffi import Host
from moejax.errors import InputError
from moejax.files import replacing
from moejax.models.layers import swiglu
from moejax.progress import Progress
from moejax.resplit.calibrated import Moments, Rounded, Rounder, not_finite
from moejax.store.activations import Observed, Sample, Stream, observe_head, observe_layer
from moejax.store.checkpoint import Checkpoint
from moejax.store.manifest import MANIFEST, Coverage, Manifest, Origin, read_manifest
from moejax.store.writer import StoreWriter, claim


def write_store(
    checkpoint: Checkpoint,
    origin: Origin,
    folder: Path,
    host: Host,
    progress: Progress,
    sample: Sample | None = None,
) -> Manifest:
    """Converts into `folder`, resuming an interrupted run. A store that is already there stays."""
    # Two streams take turns on disk, and a third is the draft of the next.
    scratch_bytes = 3 * sample.stream_bytes(checkpoint.architecture) if sample else 0
    with claim(folder, progress):
        if (folder / MANIFEST).exists():
            manifest = read_manifest(folder)
            if manifest.origin != origin:
                raise InputError(
                    f"{folder} already holds a store, from other weights or settings;"
                    " delete it or choose another folder"
                )
            return manifest
        writer = StoreWriter(folder, checkpoint.architecture, origin, scratch_bytes)
        rounder = Rounder(host, origin.recipe)
        conversion = _Conversion(checkpoint, writer, rounder)
        steps = [*range(checkpoint.architecture.depth), None]  # None is what lies outside layers.
        task = "Converting" if sample is None else "Converting with calibration"
        for layer in steps[writer.steps_done :]:
            progress(task, writer.steps_done, len(steps))
            if sample is None:
                conversion.round_plainly(layer)
            else:
                conversion.round_for_sample(layer, sample)
            writer.commit_step()
        progress(task, len(steps), len(steps))
        return writer.finish(checkpoint.side_files)


class _Conversion:
    def __init__(self, checkpoint: Checkpoint, writer: StoreWriter, rounder: Rounder) -> None:
        self._checkpoint, self._writer, self._rounder = checkpoint, writer, rounder
        self._architecture = checkpoint.architecture
        self._stacks = checkpoint.architecture.stacks

    def round_plainly(self, layer: int | None) -> None:
        for name, stack in self._stacks.items():
            for index in stack.indices(layer):
                self._store(name, index, self._checkpoint.read(name, index), None)

    def round_for_sample(self, layer: int | None, sample: Sample) -> None:
        architecture, stream = self._architecture, self._load_stream(sample)
        indices = {
            name: index
            for name, stack in self._stacks.items()
            for index in stack.indices(layer)
            if stack.kind != "expert"
        }
        weights = {name: self._checkpoint.read(name, index) for name, index in indices.items()}
        if layer is None:
            head = "embedding" if architecture.tied_head else "head"
            moments = {
                head: observe_head(architecture, sample.backend, weights["final_norm"], stream)
            }
        else:
            observed = observe_layer(architecture, sample.backend, weights, stream)
            moments = observed.moments
        for name, index in indices.items():
            self._store(name, index, weights[name], moments.get(name))
        if layer is None:
            return
        if "router" in weights:
            stream += self._round_experts(layer, observed).reshape(stream.shape)
        if not np.isfinite(stream).all():
            raise not_finite(f"layer {layer}")
        with replacing(self._stream_path(layer + 1)) as file:
            np.save(file, stream)

    def _round_experts(self, layer: int, observed: Observed) -> np.ndarray:
        """Returns what the layer's experts add to the stream."""
        outputs, unreached = np.zeros_like(observed.x), 0
        for expert, index in enumerate(self._stacks["gate_up"].indices(layer)):
            gate_up, down = (self._checkpoint.read(name, index) for name in ("gate_up", "down"))
            visits = observed.visits(expert)
            unreached += not len(visits.rows)
            rounded = self._rounder.expert(
                gate_up, down, swiglu, observed.x, observed.moments["router"], visits, outputs
            )
            self._write(index, rounded)
        self._writer.coverage = Coverage(
            calibration_tokens=len(outputs),
            unreached_experts=self._writer.coverage.unreached_experts + unreached,
        )
        return outputs * np.float32(self._architecture.residual_multiplier)

    def _store(self, name: str, index: int, weights: np.ndarray, moments: Moments | None) -> None:
        if self._stacks[name].kind == "float":
            self._writer.write(name, index, weights)
        elif moments is None:
            self._write(index, self._rounder.plain(name, weights))
        else:
            self._write(index, self._rounder.dense(name, weights, moments))

    def _write(self, index: int, rounded: Rounded) -> None:
        for stored, tiles in rounded.items():
            self._writer.write(stored, index, tiles)

    def _load_stream(self, sample: Sample) -> Stream:
        """The residual stream that enters this step. It is on disk, so a conversion can resume."""
        if step := self._writer.steps_done:
            return np.load(self._stream_path(step))
        embedded = self._checkpoint.read("embedding", 0)[sample.windows()].astype(np.float32)
        return embedded * np.float32(self._architecture.embedding_multiplier)

    def _stream_path(self, step: int) -> Path:
        return self._writer.work_folder / f"stream-{step % 2}.npy"
