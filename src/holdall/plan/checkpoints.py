"""Recomputing by segments: the forward pass is cut where little crosses, and only what crosses must be kept.

In a stack of layers the cuts fall between the layers. The backward pass makes a segment's other values again when it
comes to them, so it holds the checkpoints and one segment. Any memory beyond that keeps the dearest of those values.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import deque
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from holdall.plan.problem import Storage, live_bytes
from holdall.plan.recompute import Lifetimes, cheapest_first
from holdall.plan.uses import summed

BRIEF_SHARE = 1 / 200  # Of the time. A value that waits for less, as logits do, is left to the tiling.
SMALL_RATIO = 64  # A value this much smaller than the usual one is always kept.
SEGMENT_GROWTH = math.sqrt(2)


class Segments(NamedTuple):
    """A way to cut the forward pass, with the bytes of its checkpoints and of its largest segment."""

    checkpoints: list[Storage]
    kept_bytes: int
    segment_bytes: int

    @property
    def need(self) -> int:
        return self.kept_bytes + self.segment_bytes


class Checkpoints:
    """The values that are `waiting` at the fullest point of some tasks, and the ways to keep fewer of them."""

    def __init__(self, lifetimes: Lifetimes) -> None:
        self.lifetimes, self.pivot = lifetimes, lifetimes.fullest()
        clock = [0.0, *accumulate(block.seconds for block in lifetimes.blocks)]
        self._last_forward = {}  # For each value made by then, the last use up to the pivot.
        waiting = []
        for storage, uses in lifetimes.uses.items():
            if later := bisect_right(uses, self.pivot):
                self._last_forward[storage] = uses[later - 1]
                if later < len(uses) and clock[uses[later]] - clock[uses[later - 1] + 1] > BRIEF_SHARE * clock[-1]:
                    waiting.append(storage)
        self.waiting_bytes = sum(each.size for each in waiting)
        usual = sum(each.size**2 for each in waiting) / max(self.waiting_bytes, 1)
        self.waiting = [each for each in waiting if each.size * SMALL_RATIO > usual]
        self._clock = clock

    @cached_property
    def segmentings(self) -> list[Segments]:
        """Ways to cut, from short segments to long ones. The last needs least."""
        if not self.waiting:
            return [Segments([], 0, 0)]
        uses, made = self.lifetimes.uses, [0] * (self.pivot + 2)
        for storage in self.waiting:
            made[uses[storage][0] + 1] += storage.size
        before, prices = list(accumulate(made)), self._prices()  # By cut, which lies before the task of its number.
        found: list[Segments] = []
        limit = float(max(made))
        while not found or (limit < 2 * found[-1].need and len(found[-1].checkpoints) > 0):
            cuts = _cheapest_cuts(before, prices, limit)
            crossing = [
                storage
                for storage, last in self._last_forward.items()
                if bisect_right(cuts, uses[storage][0]) < bisect_right(cuts, last)
            ]
            edges = [0, *(before[cut] for cut in cuts), before[-1]]
            widest = max(upper - lower for lower, upper in pairwise(edges))
            found.append(Segments(crossing, sum(each.size for each in crossing), widest))
            limit *= SEGMENT_GROWTH
            if widest > min(each.need for each in found):
                break
        return found[: found.index(min(found, key=lambda each: each.need)) + 1]

    def _prices(self) -> list[float]:
        """For each cut, the bytes that cross it, counted for less the more arithmetic their being kept saves."""
        blocks, uses, length = self.lifetimes.blocks, self.lifetimes.uses, self.pivot + 1
        spans = ((uses[each][0] + 1, last + 1, each.size) for each, last in self._last_forward.items())
        crossing = live_bytes((span for span in spans if span[1] - span[0] <= max(length // 4, 8)), length) + 1.0
        # A task runs again only if a waiting value that depends on it is made before the next cut.
        needed_at = {storage: uses[storage][0] for storage in self.waiting}
        reach = np.zeros(length, np.int64)
        for position in reversed(range(length)):
            reach[position] = first = min([self.pivot, *(needed_at.get(x, length) for x in blocks[position].writes)])
            for storage in blocks[position].reads:
                needed_at[storage] = min(first, needed_at.get(storage, length))
        saved = summed(np.arange(length) + 1, reach + 1, np.diff(self._clock[: length + 1]), length)
        saved_bytes = saved.clip(0) * self.waiting_bytes / self._clock[length]
        return list((crossing**2 / (crossing + saved_bytes)).tolist())


class Drops:
    """The values to drop under one way to cut, the cheapest to make again first."""

    def __init__(self, checkpoints: Checkpoints, segments: Segments) -> None:
        lifetimes, self._pivot = checkpoints.lifetimes, checkpoints.pivot
        self._kept = dict.fromkeys(segments.checkpoints, len(lifetimes.blocks))
        # The last segment's result is used up before anything is made again, so it takes no room from a segment.
        last = max(checkpoints.waiting, key=lambda each: lifetimes.uses[each][0], default=None)
        if last and any(last.size <= each.size for each in segments.checkpoints):
            self._kept[last] = len(lifetimes.blocks)
        waiting = [each for each in checkpoints.waiting if each not in self._kept]
        chains = {each: chain for each in waiting if (chain := lifetimes.chain(each, self._pivot, self._kept))}
        self._order = list(cheapest_first(chains))
        self._bytes = [0, *accumulate(each.size for each in self._order)]
        self._seconds = [0, *accumulate(chains[each][0] for each in self._order)]
        self.total_bytes = self._bytes[-1]

    def _count(self, nbytes: int) -> int:
        return min(bisect_left(self._bytes, nbytes), len(self._order))

    def dropped(self, nbytes: int) -> dict[Storage, int]:
        """The argument of `recomputing` that drops at least so many bytes, or all."""
        return self._kept | dict.fromkeys(self._order[: self._count(nbytes)], self._pivot) if nbytes > 0 else {}

    def seconds(self, nbytes: int) -> float:
        return self._seconds[self._count(nbytes)]


def _cheapest_cuts(before: list[int], prices: list[float], limit: float) -> list[int]:
    """The cuts of least total price between which at most `limit` bytes are made, by a sliding minimum."""
    previous, window = [0], deque([(0.0, 0)])
    for cut in range(1, len(before)):
        while before[cut] - before[window[0][1]] > limit:
            window.popleft()
        total = window[0][0] + prices[cut]
        previous.append(window[0][1])
        while window and window[-1][0] >= total:
            window.pop()
        window.append((total, cut))
    cuts = [previous[-1]]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return cuts[-2::-1]
