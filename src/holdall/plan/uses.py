"""Where each storage is used, as flat arrays, so that a candidate plan of thousands of blocks is quick to judge."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, count

import numpy as np

from holdall import _native
from holdall.ir.types import Array
from holdall.plan.alias import Roots
from holdall.plan.problem import Block, Home, Loop


class Uses:
    """The uses in memory of each root and its successors, sorted by root and then by position.

    `root`, `position`, `writes`, `swaps`, `is_first` and `is_last` have an entry for each use. The other arrays have
    one for each of `roots`. A key is a root and a position in one number, which sorts in the same way.
    """

    def __init__(self, blocks: Sequence[Block], roots: Roots) -> None:
        self.length, self._stride = len(blocks), len(blocks) + 2
        groups = [part for block in blocks for part in (block.reads, block.writes)]
        loops = [position for position, block in enumerate(blocks) if isinstance(block, Loop)]
        groups += [blocks[position].loads + blocks[position].stores for position in loops]
        storages = list(chain.from_iterable(groups))
        used = list(map(roots.get, storages, storages))
        numbers = dict(zip(dict.fromkeys(used), count()))
        self.roots = list(numbers)
        self.sizes = np.array([root.size for root in numbers], np.int64)
        self.aligned_sizes = self.sizes + -self.sizes % _native.ALIGNMENT
        self._homes = np.fromiter((root.home for root in numbers), np.int64, len(numbers))

        root = np.fromiter(map(numbers.__getitem__, used), np.int64, len(used))
        group = np.arange(len(groups)).repeat(np.fromiter(map(len, groups), np.int64, len(groups)))
        whole = int(group.searchsorted(2 * len(blocks)))
        self.streams = np.sort(self.key(root[whole:], np.array(loops, np.int64)[group[whole:] - 2 * len(blocks)]))
        self.is_streamed = np.bincount(root[whole:], minlength=len(numbers)) > 0

        # Twice the key, and one more for a write. What is carried is held from the first block to the last.
        events = 2 * self.key(root[:whole], 0) + group[:whole]
        carried = 2 * self.key(np.flatnonzero(self.at(Home.CARRIED)), 0)
        swapped = events[[index for index in range(whole) if storages[index].swapped]]
        events = np.sort(np.concatenate([events, carried, carried + 2 * (len(blocks) - 1)]))
        opens, closes = edges(events >> 1)
        self.keys, self.writes = events[closes] >> 1, events[closes] % 2 == 1
        self.root, self.position = np.divmod(self.keys, self._stride)
        self.is_first, self.is_last = edges(self.root)
        self.swaps = np.zeros(len(self.keys), bool)  # The writes after which it must leave memory.
        self.swaps[self.keys.searchsorted(swapped[swapped % 2 == 1] >> 1)] = True
        self.is_used, self.is_read_first = np.zeros((2, len(numbers)), bool)
        self.is_used[self.root] = True
        self.is_read_first[self.root[self.is_first]] = events[opens][self.is_first] % 2 == 0
        self.is_read_first &= ~self.at(Home.CARRIED)

    def key(self, root: Array, position: Array | int) -> Array:
        return np.asarray(root * self._stride + position)

    def at(self, *homes: Home) -> Array:
        """Whether each root has one of these homes."""
        return np.asarray(np.array([each in homes for each in Home])[self._homes])

    def last_stream_before(self, root: Array, position: Array) -> Array:
        """The position of the last loop that streams each root before a position, or -1."""
        earlier = np.concatenate([[-1], self.streams])[self.streams.searchsorted(self.key(root, position))]
        return np.asarray(np.maximum(earlier - self.key(root, 0), -1))

    def extents(self) -> tuple[Array, Array]:
        """The first position at which each root is used or streamed, and the one after the last."""
        root, position = np.divmod(np.sort(np.concatenate([self.keys, self.streams])), self._stride)
        is_first, is_last = edges(root)
        return position[is_first], position[is_last] + 1


def edges(values: Array) -> tuple[Array, Array]:
    """Whether each entry is the first of a run of equal ones, and whether it is the last."""
    changes = np.ones(len(values) + 1, bool)
    changes[1:-1] = values[1:] != values[:-1]
    return changes[:-1], changes[1:]


def summed(lower: Array, upper: Array, amounts: Array, length: int) -> Array:
    """The sum of the amounts whose `[lower, upper)` covers each position, and the one after the last."""
    changes = np.zeros(length + 1, amounts.dtype)
    np.add.at(changes, lower, amounts)
    np.subtract.at(changes, upper, amounts)
    return changes.cumsum()
