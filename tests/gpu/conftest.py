"""These tests need NVIDIA's compiler, but no GPU; `make test-gpu-compile` runs them."""

import os
import tempfile

_dump = tempfile.TemporaryDirectory()
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["MOEJAX_TEST_DUMP"] = f"{_dump.name}/dump"
os.environ["XLA_FLAGS"] = f"--xla_dump_to={_dump.name}/dump --xla_dump_emitter_re=ptx"
