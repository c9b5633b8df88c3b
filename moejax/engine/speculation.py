"""The scheduler's part in drafts: giving them out before a step, and undoing the wrong ones."""

import math

from moejax.engine.runner import Runner
from moejax.engine.sequence import Sequence
from moejax.models.shapes import FIXED


def propose(runner: Runner, group: list[Sequence]) -> int:
    """Gives drafts to those for which they pay. Returns the step's size, or 0 if none does."""
    most = 0
    for index, partition in enumerate(runner.partitions):
        chances = {each: each.draft_chances for each in group if each.partition == index}
        own = sorted(chances, key=chances.__getitem__, reverse=True)
        if has_fixed := FIXED in group[0].lease.windows:
            chances |= {each: [] for each in own[partition.spare_backups() :]}
        lengths = [0] * len(own)
        if any(chances.values()):
            offers = [chances[each] for each in own]
            lengths = runner.costs.choose(offers, runner.plain_size(len(own)), replays=has_fixed)
        most = max(most, len(own) + sum(lengths))
        for sequence, length in zip(own, lengths, strict=True):
            if length:
                sequence.propose(length)
                runner.totals.drafted += length
                if has_fixed:
                    runner.copy(index, partition.back_up(sequence.lease))
    if not any(each.draft for each in group):
        return 0
    # On a mesh, another partition may have more sequences than a step with drafts has room for.
    return next(n for n in (*runner.costs.sizes, *runner.sizes(drafts=False)) if n >= most)


def plain_steps(runner: Runner, group: list[Sequence]) -> float:
    """The decode loop finds no drafts, so it must end when one might pay."""
    if not (drafters := [each.drafter for each in group if each.drafter]):
        return math.inf
    chance = runner.costs.least_chance(len(group), runner.plain_size(len(group)))
    return min(each.tokens_until(chance) for each in drafters)


def settle(runner: Runner, sequence: Sequence, count: int) -> int:
    """After a step that ran `count` of its tokens: the length for which the cache has its state.

    Pages are just cut there. Fixed-size state that took in a wrong guess goes back to before the
    step, and the next one runs the accepted tokens again.
    """
    lease, end = sequence.lease, sequence.lease.length + count
    runner.totals.accepted += sequence.confirmed
    own = sequence.end_step(end)
    if lease.backup is None:
        sequence.overran = own < end
        return own
    runner.partitions[sequence.partition].end_backup(lease, restore=own < end)
    return lease.length if own < end else own
