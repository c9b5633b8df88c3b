"""Turns a checkpoint into a split store, one matrix at a time."""

from pathlib import Path

from host_ffi import Host
from moejax.errors import InputError
from moejax.progress import Progress
from moejax.resplit.quantize import quantize
from moejax.store.checkpoint import Checkpoint
from moejax.store.manifest import MANIFEST, Manifest, Origin, read_manifest
from moejax.store.writer import StoreWriter, claim


def write_store(
    checkpoint: Checkpoint, origin: Origin, folder: Path, host: Host, progress: Progress
) -> Manifest:
    """Converts into `folder`, resuming an interrupted run. A store that is already there stays."""
    with claim(folder, progress):
        if (folder / MANIFEST).exists():
            manifest = read_manifest(folder)
            if manifest.origin != origin:
                raise InputError(
                    f"{folder} already holds a store, from other weights or settings;"
                    " delete it or choose another folder"
                )
            return manifest
        architecture = checkpoint.architecture
        writer = StoreWriter(folder, architecture, origin)
        steps = [*range(architecture.depth), None]
        for layer in steps[writer.steps_done :]:
            progress("Converting", writer.steps_done, len(steps))
            for name, stack in architecture.stacks.items():
                for index in stack.indices(layer):
                    weights = checkpoint.read(name, index)
                    if stack.kind == "float":
                        writer.write(name, index, weights)
                        continue
                    for names, codebook in origin.recipe.codebooks(name).items():
                        packed = quantize(host, weights, codebook)
                        for stored, tiles in zip(names, packed, strict=True):
                            writer.write(stored, index, tiles)
            writer.commit_step()
        progress("Converting", len(steps), len(steps))
        return writer.finish(checkpoint.side_files)
