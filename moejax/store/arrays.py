"""Named arrays in an Orbax checkpoint."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp


def _checkpointer(**options: bool) -> ocp.Checkpointer:
    """For this process alone. By default Orbax would wait for every process of a job."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(me, {me}, barrier_sync_key_prefix=f"process {me}")
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, **options)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def save_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Replaces `folder`, which appears only once it is complete."""
    if jax.process_index() > 0:
        return _save_from_another_process(folder, arrays)
    # Packed weights do not compress.
    try:
        with _checkpointer(use_compression=False) as checkpointer:
            checkpointer.save(folder, dict(arrays), force=True)
    except ValueError as error:  # This is how TensorStore reports a failed write.
        raise OSError(str(error).split(" [")[0]) from None


def _save_from_another_process(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """In any process of a job but the first, Orbax leaves NumPy arrays out, and says nothing."""
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f"{folder.name}.") as drafts:
        for name, array in arrays.items():
            np.save(Path(drafts, f"{name}.npy"), array)
        command = [sys.executable, "-m", __name__, drafts, str(folder)]
        saving = subprocess.run(
            command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True
        )
    if saving.returncode:
        raise OSError(saving.stderr.strip().rpartition("\n")[2])


def load_arrays(folder: Path) -> dict[str, np.ndarray]:
    with _checkpointer() as checkpointer:
        return checkpointer.restore(folder)


if __name__ == "__main__":
    files = Path(sys.argv[1]).iterdir()
    save_arrays(Path(sys.argv[2]), {f.stem: np.asarray(np.load(f, mmap_mode="r")) for f in files})
