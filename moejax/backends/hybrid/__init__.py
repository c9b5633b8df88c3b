"""The `hybrid` backend: base weights on GPUs, and the host refining alongside."""
