"""What conversion has read or saved must not stay in its memory."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from moejax import InputError
from moejax.store.array_writer import save_arrays
from moejax.store.arrays import load_arrays
from moejax.store.shards import open_shard, whole

VALUES = np.arange(2**20, dtype=np.float32).reshape(16, -1)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def resident_bytes(path):
    mappings = Path("/proc/self/smaps").read_text()
    sizes = re.findall(rf"{re.escape(str(path))}\n.*?Rss:\s*(\d+)", mappings, re.DOTALL)
    return 1024 * sum(map(int, sizes))


@on_linux
def test_saving_a_mapped_array_gives_its_pages_back(tmp_path):
    VALUES.tofile(path := tmp_path / "values")
    mapped = np.asarray(np.memmap(path, np.float32, "r", shape=VALUES.shape))
    assert (mapped == VALUES).all() and resident_bytes(path) > 0
    save_arrays(tmp_path / "saved", {"values": mapped})
    assert resident_bytes(path) == 0
    np.testing.assert_array_equal(load_arrays(tmp_path / "saved")["values"], VALUES)


@on_linux
def test_reading_a_shard_keeps_none_of_it(tmp_path):
    safetensors.numpy.save_file({"values": VALUES}, path := tmp_path / "one.safetensors")
    tensor = open_shard(path)["values"]
    np.testing.assert_array_equal(whole(tensor), VALUES)
    assert resident_bytes(path) == 0


def test_a_shard_that_is_cut_short_while_in_use(tmp_path):
    safetensors.numpy.save_file({"values": VALUES}, path := tmp_path / "one.safetensors")
    tensor = open_shard(path)["values"]
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match="was truncated"):
        whole(tensor)
