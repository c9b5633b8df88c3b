import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moejax.engine.pools import Lease, Partition
from moejax.models.shapes import FIXED, PAGE, UNLIMITED


class Text:
    """A sequence whose tokens change from 0 to 1 at `fork`."""

    def __init__(self, windows, gate, fork, length):
        self.gate, self.fork, self.length = gate, fork, length
        self.lease = Lease(
            gate, lambda start, end: np.int64(np.arange(start, end) >= fork), windows
        )

    def history(self, end):
        return self.gate, min(self.fork, end), end


def place(text, window, position):
    if window == FIXED:
        return window, text.lease.entries[window][0], 0
    return window, text.lease.entries[window][position // PAGE], position % PAGE


@pytest.mark.parametrize("windows", [[UNLIMITED], [150, UNLIMITED], [FIXED, UNLIMITED], [FIXED, 9]])
@given(seed=st.integers(0, 2**16))
def test_a_pool_never_claims_what_an_entry_does_not_hold(windows, seed):
    """Against a plain record of the gate and the whole history behind each position."""
    generator, partition = np.random.default_rng(seed), Partition(windows, step=PAGE)
    partition.enlarge(dict.fromkeys(windows, 9))
    memory, running, reused = {}, [], 0

    def copy(window, source, target):
        memory.update({(window, target, n): memory.get((window, source, n)) for n in range(PAGE)})

    for _ in range(120):
        text = Text(windows, *(generator.integers([2, 3, 400]) * [1, 130, 1] + [0, 0, 2]).tolist())
        if len(running) < 3 and (
            opened := partition.open(text.lease, text.length - 1, text.length)
        ):
            for each in opened[0]:
                copy(*each)
            running.append(text)
            reused += text.lease.length
        for text in running:
            start = text.lease.length
            for window, pool in partition.pools.items():
                for at in range(pool.first_needed(start), start):
                    assert memory[place(text, window, at)] == text.history(at + 1)
        text = running[generator.integers(len(running))]
        if text.lease.length < text.length and partition.extend(text.lease, text.length):
            end = min(text.length, text.lease.length + generator.integers(1, PAGE + 1))
            for at in range(text.lease.length, end):
                memory.update({place(text, w, at): text.history(at + 1) for w in windows})
            partition.advance(text.lease, end)
            if FIXED in windows and generator.random() < 0.3:
                copy(*partition.snapshot(text.lease))
        else:
            partition.close(text.lease, keep=True)
            running.remove(text)
        for window, pool in partition.pools.items():
            held = {entry for each in running for entry in each.lease.entries[window]} - {-1}
            assert held == set(range(pool.size)) - set(pool.idle)
    assert reused
