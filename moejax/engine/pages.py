"""Who holds which page of the cache, and what each page could save a later prompt."""

import collections
import dataclasses
import hashlib
from collections.abc import Hashable, Iterable

import numpy as np
from jaxtyping import Int

from moejax.models.batch import PAGE

# A token's id and phase, as one number that is not negative.
Keys = Int[np.ndarray, " T"]
# The gate, and a hash of the keys of all earlier pages.
Prefix = tuple[Hashable, bytes]


@dataclasses.dataclass
class Lease:
    """One sequence's pages. The first `length` positions are filled."""

    prefix: Prefix  # Of the page that has position `length`.
    pages: list[int] = dataclasses.field(default_factory=list)
    length: int = 0


class PagePool:
    """Full pages are shared. Those that nobody holds keep their tokens until they are needed."""

    def __init__(self, pages: Iterable[int]) -> None:
        self._idle = collections.OrderedDict.fromkeys(pages)  # The first is the next to go.
        self._holders: collections.Counter[int] = collections.Counter()
        self._keys = {page: np.full(PAGE, -1, np.int64) for page in self._idle}
        self._prefix: dict[int, Prefix] = {}
        self._after: dict[Prefix, list[int]] = {}

    @property
    def held(self) -> int:
        return len(self._keys) - len(self._idle)

    def open(
        self, gate: Hashable, keys: Keys, positions: int, *, can_copy: bool
    ) -> tuple[Lease, int | None] | None:
        """Pages for `positions`, filled with as many of `keys` as are known. None if too few.

        If the last of those share a page with other tokens, that page comes too: the caller must
        copy it to the lease's unfinished one before any step.
        """
        lease = Lease((gate, b""))
        while True:
            source, count = self._best(lease.prefix, keys[lease.length : lease.length + PAGE])
            if source is None or count < PAGE:
                break
            lease.pages.append(source)
            lease.prefix, lease.length = self._next(lease.prefix, source), lease.length + PAGE
        idle = sum(page in self._idle for page in lease.pages)
        if -(-positions // PAGE) - len(lease.pages) > len(self._idle) - idle:
            return None
        for page in lease.pages:
            self._hold(page)
        if source is not None and source in self._idle:
            self._idle.move_to_end(source)
        self.grow(lease, positions)
        if source is None or not can_copy:
            return lease, None
        self.record(lease, keys[lease.length : lease.length + count])
        return lease, source

    def grow(self, lease: Lease, positions: int) -> bool:
        """Whether the lease now has room for that many."""
        while len(lease.pages) * PAGE < positions:
            if not self._idle:
                return False
            self._forget(page := next(iter(self._idle)))
            self._hold(page)
            lease.pages.append(page)
        return True

    def record(self, lease: Lease, keys: Keys) -> None:
        """The lease's next positions have been filled with these."""
        while len(keys):
            index, offset = divmod(lease.length, PAGE)
            page, count = lease.pages[index], min(len(keys), PAGE - offset)
            if not offset:
                self._prefix[page] = lease.prefix
                self._after.setdefault(lease.prefix, []).append(page)
            self._keys[page][offset : offset + count] = keys[:count]
            keys, lease.length = keys[count:], lease.length + count
            if offset + count == PAGE:
                lease.prefix = self._next(lease.prefix, page)

    def close(self, lease: Lease) -> None:
        """A later page is useless without the earlier ones, so it will go before them."""
        for page in reversed(lease.pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._idle[page] = None
                self._idle.move_to_end(page, last=page in self._prefix)

    def forget_all(self) -> None:
        for page in list(self._prefix):
            self._forget(page)

    def _best(self, prefix: Prefix, keys: Keys) -> tuple[int | None, int]:
        """The page after `prefix` that begins with the most of `keys`, and how many."""
        pages = self._after.get(prefix)
        if not pages or not len(keys):
            return None, 0
        same = np.stack([self._keys[page][: len(keys)] for page in pages]) == keys
        counts = np.logical_and.accumulate(same, axis=1).sum(axis=1)
        return (pages[counts.argmax()], int(counts.max())) if counts.any() else (None, 0)

    def _next(self, prefix: Prefix, page: int) -> Prefix:
        return prefix[0], hashlib.sha256(prefix[1] + self._keys[page].tobytes()).digest()

    def _hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] += 1

    def _forget(self, page: int) -> None:
        if (prefix := self._prefix.pop(page, None)) is not None:
            self._keys[page][:] = -1
            self._after[prefix].remove(page)
            if not self._after[prefix]:
                del self._after[prefix]
