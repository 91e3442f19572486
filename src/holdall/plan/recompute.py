"""Dropping values that wait a long time for their next reader, and making them again when it comes."""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

from holdall.ir.types import Array
from holdall.plan.order import with_early_commits
from holdall.plan.problem import (
    Block,
    Home,
    Loop,
    Storage,
    Task,
    inputs_of,
    live_bytes,
    outputs_of,
    reading,
    replaced_by,
)

LONGEST_CHAIN = 24  # The tasks that one value may take to make again from those that are kept.
ANCHOR_SPACING = 6


class Lifetimes:
    """Where each temporary is written and read."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self.uses: dict[Storage, list[int]] = {}
        self.changed_in_loops = {old for block in blocks if isinstance(block, Loop) for old in replaced_by(block)}
        for position, block in enumerate(blocks):
            self.uses.update((each, []) for each in outputs_of(block) if each.home == Home.TEMPORARY)
            for storage in inputs_of(block) + outputs_of(block):
                if storage in self.uses:
                    self.uses[storage].append(position)

    def maker(self, storage: Storage) -> Task | None:
        """The task that writes a temporary, if it can run again. A loop's commit cannot be put off to wait for it."""
        block = self.blocks[self.uses[storage][0]]
        if not isinstance(block, Task) or not block.repeatable:
            return None
        return block if self.changed_in_loops.isdisjoint(block.reads) else None

    def before_last_use(self, storage: Storage) -> int | None:
        """The position after which only its last reader needs it, if it has several readers."""
        uses = sorted(set(self.uses[storage]))
        return uses[-2] if len(uses) > 2 else None

    def live_bytes(self) -> Array:
        """The size of the temporaries that are alive at each block."""
        spans = ((uses[0], uses[-1] + 1, storage.size) for storage, uses in self.uses.items())
        return live_bytes(spans, len(self.blocks))

    def fullest(self) -> int:
        return int(self.live_bytes().argmax())

    def anchors(self, cutoff: int) -> list[Storage]:
        """Evenly spaced values that die before `cutoff` but are kept, so that no long chain is made again."""
        lengths: dict[Storage, int] = {}
        for storage, uses in self.uses.items():
            if uses[-1] <= cutoff and (task := self.maker(storage)):
                lengths[storage] = (1 + max((lengths.get(each, 0) for each in task.reads), default=0)) % ANCHOR_SPACING
        return [storage for storage, length in lengths.items() if length == 0]

    def chain(self, storage: Storage, cutoff: int, anchors: Container[Storage]) -> tuple[float, list[Storage]] | None:
        """The seconds to make a value again for its first reader after `cutoff`, and the live values that takes."""
        uses = self.uses[storage]
        needed_at = uses[bisect_right(uses, cutoff)]
        tasks: dict[Task, None] = {}
        live: list[Storage] = []
        missing = [storage]
        while missing:
            task = self.maker(missing.pop())
            if task is None or len(tasks) == LONGEST_CHAIN:
                return None
            if task not in tasks:
                tasks[task] = None
                for each in task.reads:
                    if each in self.uses and each.size * LONGEST_CHAIN > storage.size:
                        (live if self.uses[each][-1] >= needed_at or each in anchors else missing).append(each)
        return sum(task.seconds for task in tasks), live


def ladder(lifetimes: Lifetimes, pivot: int, rungs: int) -> Iterator[dict[Storage, int]]:
    """Ever larger sets of values to drop while the block at `pivot` runs."""
    waiting = [each for each, uses in lifetimes.uses.items() if uses[0] <= pivot < uses[-1] and each.size]
    anchors = dict.fromkeys(lifetimes.anchors(pivot), len(lifetimes.blocks))
    chains = {each: chain for each in waiting if (chain := lifetimes.chain(each, pivot, anchors))}
    total, dropped, dropped_bytes, rung = sum(each.size for each in chains), {}, 0, 0
    for storage in cheapest_first(chains):
        dropped[storage] = pivot
        dropped_bytes += storage.size
        if dropped_bytes * rungs // total > rung:
            rung = dropped_bytes * rungs // total
            yield anchors | dropped


def cheapest_first(chains: Mapping[Storage, tuple[float, list[Storage]]]) -> Iterator[Storage]:
    """The values in the order in which to drop them: the cheapest to make again for their size first.

    A value's price includes the dropped values that it touches, which leaves evenly spaced checkpoints.
    """
    neighbours: dict[Storage, list[Storage]] = defaultdict(list)
    for storage, (_, sources) in chains.items():
        for source in sources:
            neighbours[storage].append(source)
            neighbours[source].append(storage)

    leader: dict[Storage, Storage] = {}  # A forest over the dropped values; each tree is a run of neighbours.
    seconds: dict[Storage, float] = {}

    def top(storage: Storage) -> Storage:
        while leader[storage] is not storage:
            leader[storage] = storage = leader[leader[storage]]
        return storage

    heap = [(chain[0] / each.size, index, each) for index, (each, chain) in enumerate(chains.items())]
    heapq.heapify(heap)
    while heap:
        price, index, storage = heapq.heappop(heap)
        runs = dict.fromkeys(top(each) for each in neighbours[storage] if each in leader)
        joined = chains[storage][0] + sum(seconds[run] for run in runs)
        if joined / storage.size > price:
            heapq.heappush(heap, (joined / storage.size, index, storage))
            continue
        leader.update(dict.fromkeys([storage, *runs], storage))
        seconds[storage] = joined
        yield storage


def recomputing(lifetimes: Lifetimes, dropped: Mapping[Storage, int]) -> list[Block]:
    """The blocks, with each dropped value made again for the readers after its given position.

    Values that have died are made again too, where that needs them, unless their given position is the end.
    """
    copies: dict[Storage, Storage] = {}
    result: list[Block] = []

    def is_gone(storage: Storage, position: int, wanted: Storage) -> bool:
        if storage in copies or storage not in lifetimes.uses or not lifetimes.maker(storage):
            return False
        if storage in dropped:
            return dropped[storage] < position
        return lifetimes.uses[storage][-1] < position and storage.size * LONGEST_CHAIN > wanted.size

    for position, block in enumerate(lifetimes.blocks):
        stack = [each for each in inputs_of(block) if each in dropped]
        while stack:
            storage = stack[-1]
            task = lifetimes.maker(storage)
            if task is None or not is_gone(storage, position, storage):
                stack.pop()
            elif missing := [each for each in task.reads if is_gone(each, position, storage)]:
                stack += missing
            else:
                reads = tuple(copies.get(each, each) for each in task.reads)
                writes = tuple(each.copy(each.size) for each in task.writes)
                pairs = zip(task.writes, writes, strict=True)
                copies.update([(old, new) for old, new in pairs if is_gone(old, position, old)])
                result.append(again := task.on(reads, writes))
                again.recomputed = True
        result.append(reading(block, copies))
    return with_early_commits(result)
