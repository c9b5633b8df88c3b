import mock_hub
import pytest
import safetensors.numpy


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """The usual one may already have a store of the same weights."""
    monkeypatch.setenv("MOEJAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(checkpoint, tmp_path, own_cache, monkeypatch):
    tensors = safetensors.numpy.load_file(checkpoint / "model.safetensors")
    files = mock_hub.repository(checkpoint, tensors, mock_hub.shard)
    with mock_hub.serving(files, tmp_path / "hub", monkeypatch) as server:
        yield server
