"""One commit of a hub model, in the Hugging Face cache. A file is compared once with its hash."""

import contextlib
import dataclasses
import functools
import glob
import re
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from host_ffi.cores import available_cores
from moejax.errors import InputError
from moejax.files import replacing
from moejax.store.hashes import file_state, has_hash, recall, remember
from moejax.store.hub_requests import PATIENCE, RateLimitedError, UnavailableError, ask_hub
from moejax.store.integrity import parsing_problem
from moejax.store.model_config import EDITABLE
from moejax.store.shard_index import is_inner_name

_COMMIT = re.compile("[0-9a-f]{40}")
_PATIENCE_WITH_A_COPY = 10.0  # Seconds.


@dataclasses.dataclass(frozen=True)
class HubFile:
    """Its `repr` is part of a streamed checkpoint's fingerprint."""

    size: int
    blob: str  # Git's hash: of the content, or of a pointer to a large file.
    hash: str = dataclasses.field(repr=False)  # Of the content.


class Snapshot:
    def __init__(self, model: str, revision: str | None = None) -> None:
        """Asks the hub which commit the revision is. Without an answer, it is the last one used."""
        from huggingface_hub import HfApi  # Not at the top: the import is slow.

        self.model, self.name = model, f"{model}@{revision}" if revision else model
        self._root, self._revision = _root(model), revision or "main"
        if not is_inner_name(self._revision):
            raise InputError(f"the revision {revision!r} is not a branch, a tag or a commit")
        cached, self.offline = cached_snapshot(model, revision), False
        ask = functools.partial(HfApi().model_info, model, revision=self._revision, timeout=30)
        try:
            commit = ask_hub(self.name, ask, _PATIENCE_WITH_A_COPY if cached else PATIENCE).sha
        except UnavailableError as error:
            if cached is None:
                raise
            commit, self.offline = cached.name, not isinstance(error, RateLimitedError)
            if not self.offline:
                problem = f"the hub is limiting requests for {self.name} (429)"
                warnings.warn(f"{problem}; using the commit that is in the cache", stacklevel=2)
        if not _COMMIT.fullmatch(str(commit)):
            raise InputError(f"cannot download {self.name}: the hub names no commit for it")
        self.folder = self._root / "snapshots" / str(commit)
        self._earlier = {path.resolve() for path in self.folder.parent.rglob("*")}
        self._is_first = cached is None

    @functools.cached_property
    def files(self) -> dict[str, HubFile]:
        from huggingface_hub import HfApi
        from huggingface_hub.hf_api import RepoFile

        def ask() -> list[object]:
            return [*HfApi().list_repo_tree(self.model, revision=self.folder.name, recursive=True)]

        if self.offline:
            raise InputError(
                f"{self.name} is not fully downloaded, and the hub cannot be reached or refuses it"
            )
        return {
            file.path: HubFile(
                file.size, file.blob_id, file.lfs.sha256 if file.lfs else file.blob_id
            )
            for file in ask_hub(self.name, ask)
            if isinstance(file, RepoFile)
        }

    def missing_bytes(self, names: Iterable[str]) -> int:
        missing = (name for name in names if not (self.folder / name).exists())
        return sum(self.files[name].size for name in missing if name in self.files)

    def fetch(self, names: Iterable[str], *, quiet: bool = True) -> None:
        """Those of these files that the commit has."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        download = functools.partial(
            snapshot_download,
            self.model,
            revision=self.folder.name,
            allow_patterns=[*map(glob.escape, names := list(names))],
            local_files_only=self.offline,
        )
        with disable_progress_bars() if quiet else contextlib.nullcontext():
            ask_hub(self.name, download)
        self.check(names)
        if self._is_first:
            self.make_current()

    def make_current(self) -> None:
        """Call it once all is there. Until then, the last whole commit serves without a network."""
        if cached_snapshot(self.model, self._revision) != self.folder:
            ref = self._root / "refs" / self._revision
            with contextlib.suppress(OSError):  # A cache that cannot be written still serves.
                ref.parent.mkdir(parents=True, exist_ok=True)
                with replacing(ref) as file:
                    file.write(self.folder.name.encode())

    def fetch_into(self, folder: Path, name: str) -> Path:
        """Leaves the cache alone."""
        if not has_hash(self._download(name, folder), self.files[name].hash):
            self._fetch_again(name, self.files[name].hash, folder)
        return folder / name

    def check(self, names: Iterable[str]) -> None:
        """Replaces a file that lacks its hash, unless it is a setting that the user has edited."""
        paths = {name: self.folder / name for name in names if (self.folder / name).is_file()}
        unchecked = (name for name, path in paths.items() if not recall(_checked(path)))
        hashes = {name: expected for name in unchecked if (expected := self._hash_of(name))}
        with ThreadPoolExecutor(available_cores()) as threads:
            matches = list(threads.map(has_hash, map(paths.__getitem__, hashes), hashes.values()))
        for name, good in zip(hashes, matches, strict=True):
            if not good and not self._is_edited(name):
                paths[name].unlink()  # All before any is fetched, so that none can pass as edited.
                continue
            if not good:
                advice = "delete it unless you edited it"
                warnings.warn(f"{paths[name]} differs from the hub's; {advice}", stacklevel=2)
            remember(_checked(paths[name]), "yes")
        for name in [name for name in hashes if not paths[name].exists()]:
            self._fetch_again(name, hashes[name], None)
            remember(_checked(paths[name]), "yes")

    def _hash_of(self, name: str) -> str | None:
        """The cache links to a file by its hash, so an earlier download needs no network."""
        path = self.folder / name
        linked = path.readlink().name if path.is_symlink() else ""
        if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", linked) and path.resolve() in self._earlier:
            return linked
        return self.files[name].hash if not self.offline and name in self.files else None

    def _is_edited(self, name: str) -> bool:
        path = self.folder / name
        return name in EDITABLE and path.resolve() in self._earlier and not parsing_problem(path)

    def _fetch_again(self, name: str, expected: str, elsewhere: Path | None) -> None:
        """A bad file never stays."""
        problem = f"{name} of {self.name} does not match the hub's hash"
        warnings.warn(f"{problem}; fetching it again", stacklevel=2)
        (path := (elsewhere or self.folder) / name).unlink(missing_ok=True)
        try:
            self._download(name, elsewhere, force=True)
        except InputError as error:
            raise InputError(f"{problem}, and {error}") from None
        if not has_hash(path, expected):
            path.unlink()
            raise InputError(f"{problem}, even when fetched again; check the network and the disk")

    def _download(self, name: str, elsewhere: Path | None, *, force: bool = False) -> Path:
        from huggingface_hub import hf_hub_download

        def ask() -> str:
            return hf_hub_download(
                self.model,
                name,
                revision=self.folder.name,
                local_dir=elsewhere,
                force_download=force,
            )

        return Path(ask_hub(self.name, ask))


def cached_snapshot(model: str, revision: str | None) -> Path | None:
    """The one that was last used for this revision."""
    commit, root = revision or "main", _root(model)
    if is_inner_name(commit) and (ref := root / "refs" / commit).is_file():
        commit = ref.read_text(errors="replace").strip()
    found = _COMMIT.fullmatch(commit) and (root / "snapshots" / commit).is_dir()
    return root / "snapshots" / commit if found else None


def _root(model: str) -> Path:
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / f"models--{model.replace('/', '--')}"


def _checked(path: Path) -> object:
    return "compared with the hub", file_state(path)
