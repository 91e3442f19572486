"""Other arrangements of the same work, which a tiling may turn into better loops. Only their price can tell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from holdall.plan.costs import DiskCosts
from holdall.plan.problem import Block, Loop, Storage, streams_in
from holdall.plan.recompute import Lifetimes, recomputing

MANY_READINGS = 2  # A value that is made twice has its inputs read so often.


def made_twice(lifetimes: Lifetimes, tiled: Sequence[Block], huge: int) -> dict[Storage, int]:
    """The values to drop so that each huge one between two loops is made again in the second, from smaller inputs.

    So is the largest of all, such as a step's logits, if a loop avoids it only by reading a weight many times.
    """
    crossing = {stream.whole for stream, _, _ in streams_in(tiled)}
    crossing.update(each for block in tiled if isinstance(block, Loop) for each in block.writes)
    reread = {stream.whole for stream, _, repeats in streams_in(tiled) if repeats > MANY_READINGS}
    dropped, largest = {}, max(lifetimes.uses, key=lambda each: each.size, default=None)
    for storage in lifetimes.uses:
        if (storage in crossing or storage is largest) and storage.size > huge:
            if not (maker := lifetimes.maker(storage)) or not (position := lifetimes.before_last_use(storage)):
                continue
            is_cheap = storage in crossing and sum(each.size for each in maker.reads) < storage.size
            if is_cheap or (storage is largest and not reread.isdisjoint(maker.reads)):
                dropped[storage] = position
    return dropped


def postponed(lifetimes: Lifetimes, tiled: Sequence[Block], huge: int, disk: DiskCosts) -> Iterator[list[Block]]:
    """Yields orders in which a loop that waits for the disk makes its own inputs, to hide its transfers behind.

    That is how a tied embedding's update gets the head's gradient. The huge inputs of the moved tasks are made again:
    from values that are kept for that, and then from nothing huge.
    """
    starved = [block for block in tiled if isinstance(block, Loop) and _disk_seconds(block, disk) > block.seconds]
    makers: dict[Block, int] = {}
    for storage in (each for loop in starved for each in loop.loads if len(lifetimes.uses.get(each, ())) == 2):
        maker = lifetimes.maker(storage)
        if maker and len(maker.writes) == 1 and not maker.checks_data:
            makers[maker] = lifetimes.uses[storage][1]
    makers = {maker: reader for maker, reader in makers.items() if lifetimes.blocks[reader] not in makers}
    if not makers:
        return
    order = sorted(enumerate(lifetimes.blocks), key=lambda pair: (makers.get(pair[1], pair[0]), pair[0]))
    moved = Lifetimes([block for _, block in order])
    inputs = (each for maker in makers for each in maker.reads if each in moved.uses and each.size > huge)
    dropped = {each: position for each in inputs if (position := moved.before_last_use(each))}
    sources = [each for storage in dropped if (maker := moved.maker(storage)) for each in maker.reads]
    yield recomputing(moved, dict.fromkeys((each for each in sources if each in moved.uses), len(order)) | dropped)
    if sources:
        yield recomputing(moved, dropped)


def _disk_seconds(loop: Loop, disk: DiskCosts) -> float:
    return sum(
        repeats * (stream.loads * disk.read + stream.stores * disk.write) * stream.whole.size
        for stream, _, repeats in streams_in([loop])
    )
