"""A hub model's shards, fetched just before a conversion needs them and deleted after."""

import contextlib
import fnmatch
import functools
import glob
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moejax.errors import InputError
from moejax.files import digest
from moejax.store.hub import (
    SIDE_FILES,
    check_snapshot,
    fetch_again,
    hub_errors,
    list_files,
    listed_shards,
)
from moejax.store.hub_hashes import has_hash
from moejax.store.shard_index import INDEX
from moejax.store.shards import Tensor, open_shard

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

    def __init__(self, model: str, snapshot: Path) -> None:
        from huggingface_hub import HfApi

        self._model, self._snapshot, self._files = model, snapshot, list_files(model, snapshot)
        shards = listed_shards(model, snapshot, self._files)
        fetch = functools.partial(
            HfApi().parse_safetensors_file_metadata, model, revision=snapshot.name
        )
        with hub_errors(model), ThreadPoolExecutor(_HEADER_THREADS) as threads:
            headers = dict(zip(shards, threads.map(fetch, shards), strict=True))
        self.tensors = {
            name: RemoteTensor(each.dtype, tuple(each.shape), name, shard, self)
            for shard, header in headers.items()
            for name, each in header.tensors.items()
        }
        # Of the files, and not the commit: a new model card must not restart days of work.
        named = {*SIDE_FILES, INDEX, *shards, *fnmatch.filter(self._files, "model*.safetensors")}
        self.fingerprint = digest(sorted(each for each in self._files.items() if each[0] in named))
        self._locks = {shard: threading.Lock() for shard in headers}
        self._open: dict[str, dict[str, Tensor]] = {}
        self._folder: Path | None = None

    def peak_bytes(self, steps: Sequence[Iterable[str]]) -> int:
        """The most that is on disk, if each step reads the named tensors."""
        pairs = itertools.pairwise([*map(self._shards_of, steps), []])
        return max(sum(self._files[name].size for name in {*now, *then}) for now, then in pairs)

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
        from huggingface_hub import hf_hub_download

        with self._locks[shard]:
            if shard not in self._open:
                if (path := self._snapshot / shard).exists():
                    check_snapshot(self._model, self._snapshot, [glob.escape(shard)], set())
                else:
                    assert self._folder is not None, "shards are fetched only during a conversion"
                    with hub_errors(self._model):
                        path = Path(
                            hf_hub_download(
                                self._model,
                                shard,
                                revision=self._snapshot.name,
                                local_dir=self._folder,
                            )
                        )
                    if not has_hash(path, expected := self._files[shard].hash):
                        fetch_again(self._model, self._snapshot, path, expected)
                self._open[shard] = open_shard(path)
            return self._open[shard]

    def _shards_of(self, tensors: Iterable[str]) -> list[str]:
        """Those to fetch, in the order of their first use."""
        shards = dict.fromkeys(self.tensors[name].shard for name in tensors)
        return [shard for shard in shards if not (self._snapshot / shard).exists()]
