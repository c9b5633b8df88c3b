"""A hub model's shards, fetched just before a conversion needs them and deleted after."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moejax.errors import InputError
from moejax.store.hub import listed_shards
from moejax.store.hub_requests import ask_hub
from moejax.store.model_config import ModelConfig
from moejax.store.shards import Tensor, open_shard
from moejax.store.snapshot import Snapshot

_HEADER_THREADS = 8


class RemoteTensor(NamedTuple):
    """Known from its shard's header alone."""

    dtype: str
    shape: tuple[int, ...]
    name: str
    shard: str
    shards: "RemoteShards"

    def take(self, rows: np.ndarray, length: int) -> np.ndarray:
        return self.shards.open(self.shard)[self.name].take(rows, length)


class RemoteShards:
    """Shards that are already in the hub's cache are read there, and never deleted."""

    def __init__(self, snapshot: Snapshot, config: ModelConfig) -> None:
        from huggingface_hub import HfApi

        def header(shard: str) -> Any:
            read, commit = HfApi().parse_safetensors_file_metadata, snapshot.folder.name
            return ask_hub(snapshot.name, lambda: read(snapshot.model, shard, revision=commit))

        self._snapshot, self.files = snapshot, snapshot.files
        self.index = index = listed_shards(snapshot, config)
        with ThreadPoolExecutor(_HEADER_THREADS) as threads:
            headers = dict(zip(index.needed, threads.map(header, index.needed), strict=True))
        self.tensors = {
            name: RemoteTensor(each.dtype, tuple(each.shape), name, shard, self)
            for shard, header in headers.items()
            for name, each in header.tensors.items()
            if index.has(shard, name)
        }
        self._locks = {shard: threading.Lock() for shard in headers}
        self._open: dict[str, dict[str, Tensor]] = {}
        self._folder: Path | None = None

    def peak_bytes(self, steps: Sequence[Iterable[str]]) -> int:
        """The most that is on disk, if each step reads the named tensors."""
        pairs = itertools.pairwise([*map(self._shards_of, steps), []])
        return max(sum(self.files[name].size for name in {*now, *then}) for now, then in pairs)

    @contextlib.contextmanager
    def fetching(
        self, folder: Path, steps: Sequence[Iterable[str]]
    ) -> Iterator[Callable[[int], None]]:
        """Gives a function to call before each step. The next one's shards arrive meanwhile."""
        from huggingface_hub.utils import disable_progress_bars

        self._folder, ended, ahead = folder, threading.Event(), list[threading.Thread]()

        def fetch(shards: list[str]) -> None:
            with contextlib.suppress(InputError):  # The step that needs it will try, and report.
                for shard in itertools.takewhile(lambda _: not ended.is_set(), shards):
                    self.open(shard)

        def begin(step: int) -> None:
            while ahead:
                ahead.pop().join()
            wanted = self._shards_of(itertools.chain(*steps[step : step + 2]))
            for shard in self._locks.keys() - set(wanted):
                self._open.pop(shard, None)
                (folder / shard).unlink(missing_ok=True)
            # A daemon, so that an interruption does not wait for gigabytes to arrive.
            ahead.append(threading.Thread(target=fetch, args=[wanted], daemon=True))
            ahead[0].start()

        try:
            with disable_progress_bars():
                yield begin
                begin(len(steps))
        finally:
            ended.set()

    def open(self, shard: str) -> dict[str, Tensor]:
        with self._locks[shard]:
            if shard not in self._open:
                if (path := self._snapshot.folder / shard).exists():
                    self._snapshot.check([shard])
                else:
                    assert self._folder is not None, "shards are fetched only during a conversion"
                    path = self._snapshot.fetch_into(self._folder, shard)
                self._open[shard] = open_shard(path)
            return self._open[shard]

    def _shards_of(self, tensors: Iterable[str]) -> list[str]:
        """Those to fetch, in the order of their first use."""
        shards = dict.fromkeys(self.tensors[name].shard for name in tensors)
        return [shard for shard in shards if not (self._snapshot.folder / shard).exists()]
