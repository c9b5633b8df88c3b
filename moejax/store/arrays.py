"""Named arrays in an Orbax checkpoint."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp


def save_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Replaces `folder`, which appears only once it is complete."""
    # Packed weights do not compress.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False)
    try:
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(folder, dict(arrays), force=True)
    except ValueError as error:  # This is how TensorStore reports a failed write.
        raise OSError(str(error).split(" [")[0]) from None


def load_arrays(folder: Path) -> dict[str, np.ndarray]:
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        return checkpointer.restore(folder)
