"""These tests need NVIDIA's compiler, but no GPU; `make test-gpu-compile` runs them.

Mosaic compiles for only one architecture in a process, which `--gpu` names.
"""

import gc
import os
import tempfile

import pytest

_dump = tempfile.TemporaryDirectory()
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["MOSAIC_GPU_DUMP_TO"] = f"{_dump.name}/dump"


def pytest_addoption(parser):
    parser.addoption("--gpu", type=int, default=90, help="The compute capability, such as 89.")


def pytest_collection_finish():
    """As in the folder above, whose fixtures these environments cannot import."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def capability(pytestconfig):
    return pytestconfig.getoption("gpu")
