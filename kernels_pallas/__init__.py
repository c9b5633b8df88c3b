"""GPU kernels in Pallas, each beside its plain JAX twin. `kernels.Kernels` is their one entry."""
