"""Runs the installed library through JAX, on an emulated CPU that has AVX2 but not AVX-512."""

import jax
import numpy as np

from host_ffi import Host, instruction_sets

jax.config.update("jax_platforms", "cpu")
assert instruction_sets() == ["avx2", "portable"], instruction_sets()
weights, x = np.arange(60, dtype=np.float32).reshape(1, 3, 20), np.ones((1, 20), np.float32)
result = jax.ShapeDtypeStruct((1, 3), np.float32)
product = Host.choose(threads=2).call("float_linear", result, weights, np.int32(0), x)
assert product.tolist() == [[190, 590, 990]], product
print("The installed library runs without AVX-512")
