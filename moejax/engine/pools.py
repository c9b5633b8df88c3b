"""Who holds which entry of the cache, and what each entry could save a later prompt.

An entry is a page of positions, or a fixed-size value. Once nobody holds it, it keeps what it has
until it is needed for something else; a fixed-size value that is kept so is a snapshot.

A later prompt can resume from snapshots and sliding windows at only a few lengths. So those entries
do not go in the order of their age, but by how many tokens they would save, weighed against it.
"""

import collections
import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np
from jaxtyping import Bool, Int

from moejax.models.shapes import FIXED, PAGE, UNLIMITED

TokenKeys = Int[np.ndarray, " T"]  # Each token's id and phase, as one number.
Prefix = tuple[Hashable, bytes]  # The gate, and a hash of the keys of all earlier pages.
Copy = tuple[int, int, int]  # A window, and two of its entries: the source and the target.


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    count = min(len(first), len(second))
    return int(np.append(first[:count] == second[:count], False).argmin())


class Lease:
    """One sequence's entries, by window. They have the state of its first `length` tokens."""

    def __init__(
        self, gate: Hashable, keys: Callable[[int, int], TokenKeys], windows: Iterable[int]
    ) -> None:
        self.keys, self._prefixes, self.windows = keys, [(gate, b"")], tuple(windows)
        self.entries: dict[int, list[int]] = {}  # -1 for a page that has left the window.
        self.length = 0
        self.marks: set[int] = set()  # Lengths from which a later prompt is likely to resume.
        self.backup: int | None = None  # While a step checks a draft: its earlier fixed-size state.

    def prefix(self, page: int) -> Prefix:
        while (known := len(self._prefixes)) <= page:
            gate, earlier = self._prefixes[-1]
            keys = self.keys((known - 1) * PAGE, known * PAGE)
            self._prefixes.append((gate, hashlib.sha256(earlier + keys.tobytes()).digest()))
        return self._prefixes[page]


class EntryAllocator:
    """The entries of one window."""

    def __init__(self, window: int) -> None:
        self.window, self.size = window, 0
        self.idle = collections.OrderedDict[int, None]()  # The first is the next to go.
        self._holders = collections.Counter[int]()
        self._labels: dict[int, Prefix] = {}
        self._after: dict[Prefix, dict[int, TokenKeys]] = {}  # What each entry adds to a prefix.
        self._clock, self._released = 0, dict[int, int]()  # It counts the entries taken.
        self._kept: dict[int, tuple[int, int]] = {}  # The length that it serves, and its saving.

    def enlarge(self, size: int) -> None:
        self.idle = collections.OrderedDict.fromkeys([*range(self.size, size), *self.idle])
        self.size = size

    def find(self, lease: Lease, end: int) -> Int[np.ndarray, " end"]:
        """For each position: the page that has it, or the snapshot that ends with it, or -1."""
        found = np.full(end, -1)
        for start in range(0, end, PAGE):
            known = self._after.get(lease.prefix(start // PAGE), {})
            keys = lease.keys(start, min(start + PAGE, end))
            for count, entry in sorted((common_length(own, keys), e) for e, own in known.items()):
                if self.window != FIXED:
                    found[start : start + count] = entry
                elif count == len(known[entry]):
                    found[start + count - 1] = entry
        return found

    def first_needed(self, length: int | np.ndarray) -> np.ndarray:
        """The first position whose entry the token after `length` others reads."""
        return np.maximum(length - (1 if self.window == FIXED else self.window - 1), 0)

    def resumable(self, found: np.ndarray) -> Bool[np.ndarray, " end+1"]:
        """The lengths from which a sequence could go on."""
        gaps = np.append(0, np.cumsum(found < 0))
        return gaps == gaps[self.first_needed(np.arange(len(gaps)))]

    def label(self, entry: int, lease: Lease, end: int) -> None:
        """The entry has the lease's state up to `end`, which is in its page."""
        page = (end - 1) // PAGE
        self._labels[entry] = prefix = lease.prefix(page)
        self._after.setdefault(prefix, {})[entry] = lease.keys(page * PAGE, end)

    def hold(self, entry: int) -> int:
        self.idle.pop(entry, None)
        self._holders[entry] += 1
        return entry

    def take(self) -> int:
        entry, self._clock = next(iter(self.idle)), self._clock + 1
        if self.window != UNLIMITED and entry in self._labels:
            entry = min(self.idle, key=self._worth)
        self.forget(entry)
        return self.hold(entry)

    def borrow(self) -> int:
        """An entry for one step. Taking it ages no other."""
        entry = self.take()
        self._clock -= 1
        return entry

    def keep(self, entry: int, length: int, saving: int) -> None:
        """Resuming from `length` needs the entry, and spares so many tokens.

        A page may serve several lengths, of which the one that saves the most counts.
        """
        if (old := self._kept.get(entry)) is None or old[0] == length or old[1] <= saving:
            self._kept[entry] = length, saving

    def kept_lengths(self, found: np.ndarray) -> set[int]:
        return {self._kept[entry][0] for entry in self._kept.keys() & set(found.tolist())}

    def _worth(self, entry: int) -> float:
        """With the root, a long conversation outlasts many short ones, but not for ever."""
        _, saving = self._kept.get(entry, (0, 1))
        return math.sqrt(saving) / (self.size + self._clock - self._released[entry])

    def release(self, entry: int) -> None:
        self._holders[entry] -= 1
        if not self._holders[entry]:
            self.idle[entry], self._released[entry] = None, self._clock
            self.idle.move_to_end(entry, last=entry in self._labels)

    def forget(self, entry: int) -> None:
        self._kept.pop(entry, None)
        if (prefix := self._labels.pop(entry, None)) is not None:
            del self._after[prefix][entry]
            if not self._after[prefix]:
                del self._after[prefix]


class Partition:
    """A pool for each window. Full pages are shared. A step has at most `step` tokens.

    A lease has every window of pages, and the fixed-size one if its model or its gate needs it.
    """

    def __init__(self, windows: Iterable[int], step: int) -> None:
        self.pools, self._step = {window: EntryAllocator(window) for window in windows}, step
        self.paged = [pool for pool in self.pools.values() if pool.window != FIXED]

    def enlarge(self, entries: Mapping[int, int]) -> None:
        for window, pool in self.pools.items():
            pool.enlarge(entries[window])

    def resumes_at(self, lease: Lease, reusable: int) -> int:
        """The tokens that `open` would find filled."""
        return int(np.flatnonzero(self._find(lease, reusable)[1])[-1])

    def open(self, lease: Lease, reusable: int, positions: int) -> tuple[list[Copy], int] | None:
        """Entries for `positions`, with up to `reusable` already filled. None if too few are idle.

        Returns copies to make before any step, and the length that it shares with earlier tokens.
        """
        found, resumable = self._find(lease, reusable)
        lease.length = length = int(np.flatnonzero(resumable)[-1])
        fork = max(np.flatnonzero(each >= 0).max(initial=-1) + 1 for each in found.values())
        self._revalue(lease, found, resumable)
        sources = {}
        for window, pool in self._of(lease):
            whole = 0 if window == FIXED else length // PAGE
            gone = min(int(pool.first_needed(length)) // PAGE, whole)
            shared = found[window][gone * PAGE : whole * PAGE : PAGE].tolist()
            lease.entries[window] = [-1] * gone + list(map(pool.hold, shared))
            if length > whole * PAGE and (source := int(found[window][length - 1])) >= 0:
                sources[window, whole] = source
                pool.release(pool.hold(source))  # It is now the last to go.
        if not self.extend(lease, positions):
            self.close(lease, keep=False)
            return None
        self._label_pages(lease, length // PAGE * PAGE)
        self._keep_windows(lease, length, saving=length)
        copies = [(w, source, lease.entries[w][page]) for (w, page), source in sources.items()]
        return copies, int(fork)

    def extend(self, lease: Lease, positions: int) -> bool:
        """Adds entries for `positions` or, in a window, for a step, if enough are idle."""
        missing = {}
        for window, pool in self._of(lease):
            end = positions if window == UNLIMITED else min(positions, lease.length + self._step)
            missing[pool] = (1 if window == FIXED else -(-end // PAGE)) - len(lease.entries[window])
        if any(count > len(pool.idle) for pool, count in missing.items()):
            return False
        for pool, count in missing.items():
            lease.entries[pool.window] += [pool.take() for _ in range(count)]
        return True

    def advance(self, lease: Lease, length: int) -> None:
        """Its tokens have run up to there."""
        start, lease.length = lease.length, length
        self._label_pages(lease, start)
        for mark in sorted(lease.marks):
            if start < mark <= length:
                self._keep_windows(lease, mark, saving=mark)
        for pool in self.paged:
            pages = lease.entries[pool.window]
            for page in range(pool.first_needed(start) // PAGE, pool.first_needed(length) // PAGE):
                pool.release(pages[page])
                pages[page] = -1

    def snapshot(self, lease: Lease) -> Copy:
        """Keeps the lease's fixed-size state as it is now, once the caller has made the copy."""
        pool = self.pools[FIXED]
        pool.label(entry := pool.take(), lease, lease.length)
        pool.keep(entry, lease.length, saving=lease.length)
        pool.release(entry)
        return FIXED, lease.entries[FIXED][0], entry

    def spare_backups(self) -> int:
        """Each may cost a snapshot, so most of those are left alone."""
        return -(-len(self.pools[FIXED].idle) // 4)

    def back_up(self, lease: Lease) -> Copy:
        """Sets its fixed-size state aside, once the caller has made the copy."""
        lease.backup = self.pools[FIXED].borrow()
        return FIXED, lease.entries[FIXED][0], lease.backup

    def end_backup(self, lease: Lease, *, restore: bool) -> None:
        assert lease.backup is not None
        if restore:
            lease.backup, lease.entries[FIXED][0] = lease.entries[FIXED][0], lease.backup
        self.pools[FIXED].release(lease.backup)
        lease.backup = None

    def close(self, lease: Lease, *, keep: bool) -> None:
        """With `keep`, its fixed-size state becomes a snapshot."""
        if lease.backup is not None:
            self.end_backup(lease, restore=True)
        if keep and (end := lease.length):
            saving = end - max((mark for mark in lease.marks if mark < end), default=0)
            self._keep_windows(lease, end, saving)
            if FIXED in lease.windows:
                pool = self.pools[FIXED]
                pool.label(lease.entries[FIXED][0], lease, end)
                pool.keep(lease.entries[FIXED][0], end, saving)
        for window, entries in lease.entries.items():
            for entry in reversed(entries):  # A later page is useless without the earlier ones.
                if entry >= 0:
                    self.pools[window].release(entry)
        lease.entries, lease.length = {}, 0

    def forget_all(self) -> None:
        for pool in self.pools.values():
            for entry in range(pool.size):
                pool.forget(entry)

    def _of(self, lease: Lease) -> list[tuple[int, EntryAllocator]]:
        return [(window, self.pools[window]) for window in lease.windows]

    def _find(self, lease: Lease, reusable: int) -> tuple[dict[int, np.ndarray], np.ndarray]:
        found = {window: pool.find(lease, reusable) for window, pool in self._of(lease)}
        return found, np.all([self.pools[w].resumable(each) for w, each in found.items()], axis=0)

    def _keep_windows(self, lease: Lease, length: int, saving: int) -> None:
        for pool in self.paged:
            if pool.window != UNLIMITED:
                pages = lease.entries[pool.window]
                for entry in pages[pool.first_needed(length) // PAGE : -(-length // PAGE)]:
                    pool.keep(entry, length, saving)

    def _revalue(self, lease: Lease, found: dict[int, np.ndarray], resumable: np.ndarray) -> None:
        """Of the kept lengths that a prompt passes, only its marks and the last are still in use.

        Any other saves no more than the tokens since the one before it.
        """
        forgetful = [pool for window, pool in self._of(lease) if window != UNLIMITED]
        kept = {lease.length}.union(*(p.kept_lengths(found[p.window]) for p in forgetful))
        lengths = sorted(n for n in kept | lease.marks if 0 < n <= lease.length and resumable[n])
        savings = {length: length - before for before, length in itertools.pairwise([0, *lengths])}
        in_use = savings.keys() & {lease.length, *lease.marks}
        for length in sorted(savings, key=in_use.__contains__):
            for pool in forgetful:
                for entry in set(found[pool.window][pool.first_needed(length) : length].tolist()):
                    pool.keep(entry, length, length if length in in_use else savings[length])
                    if length in in_use:
                        pool.release(pool.hold(entry))

    def _label_pages(self, lease: Lease, start: int) -> None:
        for page in range(start // PAGE, -(-lease.length // PAGE)):
            for pool in self.paged:
                end = min(lease.length, (page + 1) * PAGE)
                pool.label(lease.entries[pool.window][page], lease, end)
