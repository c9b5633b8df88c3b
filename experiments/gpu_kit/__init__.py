"""A first run on a bare GPU machine. docs/gpu-kit.md is the guide."""
