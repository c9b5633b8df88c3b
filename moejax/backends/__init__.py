"""Where a step's arithmetic runs: in plain JAX, in the host's kernels, on a GPU or on a mesh."""
