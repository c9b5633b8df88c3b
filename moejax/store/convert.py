"""Turns a checkpoint into a split store, with a few experts' worth of memory."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from host_ffi import Host
from moejax.models.architecture import Architecture
from moejax.models.shapes import StackShape
from moejax.models.tables import encode_rows
from moejax.progress import Progress
from moejax.resplit.calibrated import (
    Expert,
    Moments,
    Rounded,
    Rounder,
    describe_spans,
    not_finite,
    run_expert,
)
from moejax.resplit.quantize import row_pieces
from moejax.resplit.statistics import Inputs
from moejax.store.activations import LayerPass, Observed, Passage, Sample, observe_head
from moejax.store.checkpoint import Checkpoint
from moejax.store.manifest import Coverage, Origin
from moejax.store.refresh import refresh
from moejax.store.schedule import Schedule
from moejax.store.writer import StoreWriter, claim, is_finished

_EXPERT = "gate_up", "down"
_Read = Callable[[int, slice], np.ndarray]  # Some rows of an entry.


def write_store(
    checkpoint: Checkpoint,
    origin: Origin,
    folder: Path,
    host: Host,
    progress: Progress,
    sample: Sample | None = None,
) -> None:
    """Converts into `folder`, resuming an interrupted run. Weights that are already there stay."""
    architecture, remote = checkpoint.architecture, checkpoint.remote
    steps = [*range(architecture.depth), None]  # None is what lies outside layers.
    scratch_bytes = calibration_bytes(architecture, math.prod(sample.shape)) if sample else 0
    if remote:
        reads = [checkpoint.tensors_of(layer) for layer in steps]
        reads[0] += checkpoint.tensors_of(None, "embedding") if sample else []
        scratch_bytes += remote.peak_bytes(reads)
    with claim(folder, progress), contextlib.ExitStack() as fetching:
        if is_finished(folder, origin):
            refresh(folder, checkpoint.folder, origin)
            return
        checkpoint.check_tied_head()
        writer = StoreWriter(folder, checkpoint.config, origin, scratch_bytes)
        fetch = remote and fetching.enter_context(remote.fetching(writer.work_folder, reads))
        task = "Converting" if sample is None else "Converting with calibration"
        for layer in steps[writer.steps_done :]:
            progress(task, writer.steps_done, len(steps))
            if fetch:
                fetch(writer.steps_done)
            _Step(checkpoint, writer, Rounder(host, origin.recipe), layer, progress).run(sample)
        progress(task, len(steps), len(steps))
        fetching.close()
        writer.finish(checkpoint.folder)


def calibration_bytes(architecture: Architecture, tokens: int) -> int:
    """On disk: what enters and leaves a layer, the same of its experts, and its other weights."""
    dense = [s for s in architecture.stacks.values() if s.kind not in ("expert", "table")]
    weights = max(
        sum(len(stack.indices(layer)) * math.prod(stack.shape) for stack in dense)
        for layer in range(architecture.depth)
    )
    each = (architecture.streams.count + 1) * architecture.width + architecture.reused_positions
    return 4 * (tokens * (2 * each + 1) + weights)


class _Step:
    """Converts one layer, or what lies outside the layers."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        writer: StoreWriter,
        rounder: Rounder,
        layer: int | None,
        progress: Progress,
    ) -> None:
        self._checkpoint, self._writer, self._rounder = checkpoint, writer, rounder
        self._architecture, self._layer, self._progress = checkpoint.architecture, layer, progress
        self._stacks = {
            name: stack
            for name, stack in self._architecture.stacks.items()
            if layer in stack.layers
        }
        if layer is None and "head_base" in writer.contents:
            self._stacks["head_base"] = writer.contents["head_base"].stack
        self._rows = sum(stack.per_layer * stack.shape[0] for stack in self._stacks.values())
        self._dense = [name for name, stack in self._stacks.items() if stack.kind != "expert"]
        self._schedule = Schedule(writer, rounder.host.threads, self._report)

    def run(self, sample: Sample | None) -> None:
        with self._schedule:
            if sample is None:
                for name in self._dense:
                    self._round_stack(name, None)
                if "gate_up" in self._stacks:
                    self._round_experts_plainly()
            elif self._layer is None:
                self._round_outside(sample)
            else:
                self._round_layer(self._layer, sample)
        if self._writer.rows_done:
            self._report(self._rows)
        self._writer.commit_step()

    def _report(self, rows: int) -> None:
        name = "The vocabulary" if self._layer is None else f"Layer {self._layer}"
        self._progress(name, rows, self._rows)

    def _round_outside(self, sample: Sample) -> None:
        architecture = self._architecture
        final = architecture.streams.final_stacks(architecture.width)
        weights = {name: self._mapped_weights(name) for name in final}
        moments = observe_head(
            self._rounder.host,
            architecture,
            weights,
            self._passage(sample, architecture.depth).stream,
        )
        spans = describe_spans(self._architecture.head, moments)
        for name in self._stacks:
            self._round_stack(
                name, spans if name in (self._architecture.head, "head_base") else None
            )

    def _round_layer(self, layer: int, sample: Sample) -> None:
        # A run that resumes within the layer repeats its forward pass, which is the cheap part.
        if layer == 0 and not self._writer.rows_done:
            self._embed(sample)
        before, after = self._passage(sample, layer), self._passage(sample, layer + 1)
        width = self._architecture.width
        x, mixed = (self._activations(name, sample, width) for name in ("inputs", "mixed"))
        run = LayerPass(
            self._rounder.host,
            self._architecture.single_layer(layer),
            {name: self._mapped_weights(name) for name in self._dense},
            self._activations("ids", sample, 1, np.int32)[..., 0],
        )
        observed = run.observe(before, after, x)
        experts_inputs = observed.moments.pop("gate_up", None)
        for name in self._dense:
            self._round_stack(name, describe_spans(name, observed.moments.pop(name, ())))
        if experts_inputs:
            mixed[:] = 0
            flat = (each.reshape(-1, width) for each in (x, mixed))
            self._round_experts(observed, experts_inputs[0], *flat)
        run.finish(after.stream, mixed)
        if not all(np.isfinite(window).all() for window in after.stream):
            raise not_finite(f"layer {layer}")
        for each in jax.tree.leaves(after):
            each.flush()

    def _round_stack(self, name: str, spans: list[Inputs] | None) -> None:
        stack = self._stacks[name]
        if self._schedule.skip(stack.per_layer * stack.shape[0]):
            return
        read = (
            self._centred_head()
            if name == "head_base"
            else functools.partial(self._checkpoint.read, name)
        )
        for index in stack.indices(self._layer):
            for rows in self._pieces(stack):
                job = functools.partial(self._round_piece, name, read, index, rows, spans)
                self._schedule.submit(rows.stop - rows.start, job)

    def _centred_head(self) -> _Read:
        """Writes the head's mean row, and returns a reader of the rows less that."""
        read, stack = (
            functools.partial(self._checkpoint.read, self._architecture.head),
            self._stacks["head_base"],
        )
        sums = [np.sum(read(0, rows), axis=0, dtype=np.float64) for rows in self._pieces(stack)]
        mean = (np.sum(sums, axis=0) / stack.shape[0]).astype(np.float32)
        self._write(0, {"head_mean": mean})
        return lambda index, rows: read(index, rows).astype(np.float32) - mean

    def _round_piece(
        self, name: str, read: _Read, index: int, rows: slice, spans: list[Inputs] | None
    ) -> None:
        weights = read(index, rows)
        if self._stacks[name].is_plain:
            self._write(index, {name: weights})
        elif self._stacks[name].kind == "table":
            self._write(index, {name: encode_rows(weights)}, rows.start)
        elif not spans:
            self._write(index, self._rounder.plain(name, weights), rows.start)
        else:
            self._write(index, self._rounder.dense(name, weights, spans), rows.start)

    def _round_experts_plainly(self) -> None:
        def round_expert(index: int) -> None:
            gate_up, down = (self._checkpoint.read(name, index) for name in _EXPERT)
            self._write(index, self._rounder.plain_expert(gate_up, down))

        rows = sum(self._stacks[name].shape[0] for name in _EXPERT)
        for index in self._stacks["gate_up"].indices(self._layer):
            self._schedule.submit(rows, functools.partial(round_expert, index))

    def _round_experts(
        self, observed: Observed, moments: Moments, x: np.ndarray, mixed: np.ndarray
    ) -> None:
        activation = self._architecture.activation

        def round_expert(index: int, expert: Expert) -> None:
            self._write(index, self._rounder.expert(expert, activation, x, moments))

        rows = sum(self._stacks[name].shape[0] for name in _EXPERT)
        for number, index in enumerate(self._stacks["gate_up"].indices(self._layer)):
            # Here and not in the job, so that outputs are added in one order.
            gate_up, down = (self._checkpoint.read(name, index) for name in _EXPERT)
            biased, visits = "gate_up_bias" in self._stacks, observed.visits(number)
            bias = (
                self._checkpoint.read("gate_up_bias", index) if biased else np.zeros(len(gate_up))
            )
            expert = run_expert(
                self._rounder.host, gate_up, down, bias, activation, x, visits, mixed
            )
            self._schedule.submit(rows, functools.partial(round_expert, index, expert))
        self._schedule.wait()  # No commit may count this layer before its step does.
        unreached = self._architecture.experts.count - len(np.unique(observed.experts))
        self._writer.coverage = Coverage(
            calibration_tokens=len(x),
            unreached_experts=self._writer.coverage.unreached_experts + unreached,
        )

    def _write(self, index: int, rounded: Rounded, first_row: int = 0) -> None:
        for stored, values in rounded.items():
            self._writer.write(stored, index, values, first_row)

    def _pieces(self, stack: StackShape) -> list[slice]:
        if stack.is_plain:
            return [slice(0, stack.shape[0])]
        return row_pieces(self._rounder.host, *stack.shape)

    def _embed(self, sample: Sample) -> None:
        ids = sample.windows().ravel()
        self._writer.check_space()  # A model that writes its own text has put a store in the cache.
        saved = self._activations("ids", sample, 1, np.int32)
        saved[:] = ids.reshape(saved.shape)
        stream: Any = self._passage(sample, 0).stream
        flat = stream.reshape(len(ids), -1, self._architecture.width)
        for rows in self._pieces(self._architecture.stacks["embedding"]):
            table = self._checkpoint.read("embedding", 0, rows)
            for token in np.flatnonzero((ids >= rows.start) & (ids < rows.stop)):
                row = table[ids[token] - rows.start].astype(np.float32)
                flat[token] = row * self._architecture.embedding_multiplier
        stream.flush()
        saved.flush()

    def _passage(self, sample: Sample, layer: int) -> Passage:
        """What enters a layer. Two sets of files take turns."""
        architecture, turn = self._architecture, layer % 2
        wide, reused = (
            architecture.streams.count * architecture.width,
            architecture.reused_positions,
        )
        chosen = self._activations(f"chosen-{turn}", sample, reused, np.int32) if reused else None
        return Passage(self._activations(f"stream-{turn}", sample, wide), chosen)

    def _activations(
        self, name: str, sample: Sample, width: int, dtype: type = np.float32
    ) -> np.memmap:
        shape = (*sample.shape, width)
        with (self._writer.work_folder / name).open("a+b") as file:
            # A full disk must fail a write here: in a mapped file's hole it would be a signal.
            while (missing := 4 * math.prod(shape) - file.tell()) > 0:
                file.write(bytes(min(missing, 2**20)))
            file.flush()
            return np.memmap(file, dtype, "r+", shape=shape)

    def _mapped_weights(self, name: str) -> Any:
        """The layer's entries of a stack, widened, in a file that lasts as long as they do."""
        stack = self._stacks[name]
        if stack.kind == "table":
            return self._checkpoint.table(name)
        dtype = np.uint32 if stack.kind == "integer" else np.float32
        with tempfile.TemporaryFile(dir=self._writer.work_folder) as file:
            for index in stack.indices(self._layer):
                for rows in self._pieces(stack):
                    values = self._checkpoint.read(name, index, rows)
                    file.write(np.ascontiguousarray(values, dtype).data)
            file.flush()
            return np.asarray(np.memmap(file, dtype, "r", 0, (stack.per_layer, *stack.shape)))
