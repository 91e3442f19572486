"""When each storage is in memory, and the transfers that move it out and back.

A storage must be in memory while a block uses it. The interval between two uses costs either memory or transfers; a
weight has one more, from the end of one run to the start of the next. Intervals are spent in memory in order of the
time that they save for the scarce memory that they take, and what room is left lets transfers overlap the arithmetic.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from holdall import _native
from holdall.ir.types import Array
from holdall.plan.alias import Roots
from holdall.plan.costs import DiskCosts
from holdall.plan.problem import Block, Home, Loop, Repeat, Storage, Task, aligned, run_counts
from holdall.plan.traffic import Moves, Player, panel_widths
from holdall.plan.uses import Uses, summed

TRANSFER_SHARES = (0.15, 0.08, 0.04)  # Of the room: what may be kept free for transfers in flight,
TRANSFER_BYTES = 96 << 20  # up to this much.
LEADS = (1, 3, 8)  # Every transfer gets its own duration to hide in, and then more, since it waits behind others.


@dataclass(eq=False, slots=True)
class Stays:
    """Stretches of blocks during which a root has bytes in the arena. Each is used from `first` to `last`.

    For its transfers' sake it holds them from `start` to `end`, which stay between `earliest` and `latest`.
    """

    root: Array
    size: Array
    times: Array  # How often it happens in a run.
    loaded: Array
    first: Array
    last: Array
    start: Array
    end: Array
    earliest: Array
    latest: Array
    # For each store: its stay, the block that it follows, and the stay's next block that writes, or -1.
    stores: tuple[Array, Array, Array]

    def moves(self) -> Moves:
        loaded, (stored, write, rewrite) = np.flatnonzero(self.loaded), self.stores
        stay = np.concatenate([loaded, stored])
        start = np.concatenate([self.start[loaded], write + 1])
        due = np.concatenate([self.first[loaded], np.where(rewrite < 0, self.end[stored] + 1, rewrite)])
        return Moves(stay, start, due, self.size[stay], np.arange(len(stay)) >= len(loaded), self.times[stay])

    def last_stores(self) -> tuple[Array, Array]:
        """The stays that store, and the block that the last store of each follows."""
        written = np.full(len(self.root), -1)
        np.maximum.at(written, *self.stores[:2])
        return np.flatnonzero(written >= 0), written[written >= 0]


@dataclass(eq=False, slots=True)
class Residency:
    """What is in memory when, and what that costs."""

    pinned: list[Storage]  # In memory for the whole run, outside the arena.
    stays: Stays
    fixed_bytes: int
    peak_bytes: int
    read_bytes: int
    written_bytes: int
    seconds: float


class Priced(NamedTuple):
    """A candidate plan, with what it is expected to cost."""

    seconds: float
    written_bytes: int
    timeline: Timeline


def movable_homes(spill: bool) -> tuple[Home, ...]:
    """The homes of the storages that can wait on disk."""
    return (Home.FILE, Home.TEMPORARY, Home.STATE) if spill else (Home.FILE,)


def pinned_bytes(storage: Storage) -> int:
    """The memory that a storage takes outside the arena. A mapped weight may start anywhere in a page."""
    if storage.home == Home.FILE:
        return aligned(storage.size + mmap.PAGESIZE - 1, mmap.PAGESIZE)
    return aligned(storage.size, mmap.PAGESIZE) if storage.home == Home.STATE else storage.size


def tile_spans(loop: Loop, roots: Roots) -> dict[Storage, list[int]]:
    """The first and last block of a loop's body that uses each tile, but for those of streams."""
    others = {roots[each] for each in (*loop.reads, *loop.writes, *(stream.tile for stream in loop.streams))}
    spans: dict[Storage, list[int]] = {}
    for position, block in enumerate(loop.body):
        for root in map(roots.__getitem__, block.reads + block.writes):
            if root not in others:
                spans.setdefault(root, [position, position])[1] = position
    return spans


def workspace_bytes(block: Block, roots: Roots) -> int:
    """What a block needs besides the storages that it reads and writes."""
    if isinstance(block, Task):
        return block.scratch
    changes = [0] * (len(block.body) + 1)
    for root, (first, last) in tile_spans(block, roots).items():
        changes[first] += aligned(root.size)
        changes[last + 1] -= aligned(root.size)
    live = (held + workspace_bytes(each, roots) for each, held in zip(block.body, accumulate(changes), strict=False))
    return max(live) + block.slots * sum(aligned(root.size) for root in {roots[each.tile] for each in block.streams})


class Timeline:
    """The memory that a list of blocks needs at each of them, with every interval kept and with none.

    An interval goes by the number of the use before it. No stay crosses an edge of one of the `repeats`, since
    each iteration must find the arena as the first did.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        roots: Roots,
        disk: DiskCosts,
        movable: Sequence[Home],
        repeats: Sequence[Repeat] = (),
    ) -> None:
        self.blocks, self.roots, self.disk, self.repeats = blocks, roots, disk, repeats
        self.uses = uses = Uses(blocks, roots)
        self.clock = np.cumsum([0.0, *(block.seconds for block in blocks)])
        is_movable = uses.at(*movable)
        self._is_fixed = ~(is_movable | uses.at(Home.TEMPORARY, Home.CARRIED))
        self._is_pinnable = is_movable & ~uses.at(Home.TEMPORARY) & ~uses.is_streamed
        self._pinned_sizes = np.zeros_like(uses.sizes)
        outside = np.flatnonzero((self._is_pinnable | self._is_fixed) & ~uses.at(Home.FEED))
        self._pinned_sizes[outside] = [pinned_bytes(uses.roots[each]) for each in outside.tolist()]
        self.fixed_bytes = int(self._pinned_sizes[self._is_fixed].sum())

        self._edges = np.array([0, *(edge for each in repeats for edge in (each.start, each.end)), len(blocks)])
        self._section = np.asarray(self._edges.searchsorted(uses.position, "right")) - 1
        self._next = np.roll(uses.position, -1)
        self._in_arena = ~self._is_fixed[uses.root]
        is_inner, may_move = self._in_arena & ~uses.is_last, is_movable[uses.root] & ~uses.is_last
        self._crosses = may_move & (self._section != np.roll(self._section, -1))  # Kept only by pinning.
        self._swaps = is_inner & uses.swaps  # Never kept.
        self._optional = may_move & (self._next > uses.position + 1) & ~self._crosses & ~self._swaps
        self._use_sizes = uses.aligned_sizes[uses.root] * self._in_arena
        lasts = is_inner & ~(self._optional | self._crosses | self._swaps)
        upper = np.where(lasts, self._next, uses.position + 1)
        self.needed = summed(uses.position, upper, self._use_sizes, len(blocks))
        self._workspaces = np.array([*(workspace_bytes(block, roots) for block in blocks), 0], np.int64)
        self.needed += self._workspaces
        self.floor_bytes = self.fixed_bytes + int(self.needed.max())

    @property
    def widest_bytes(self) -> int:
        """What the largest block needs by itself, which no recomputing can lower."""
        position = self.uses.position
        widths = summed(position, position + 1, self._use_sizes, len(self.blocks)) + self._workspaces
        return self.fixed_bytes + int(widths.max())

    @cached_property
    def panels(self) -> dict[Storage, int]:
        never_whole = np.flatnonzero(self.uses.at(Home.TEMPORARY) & ~self.uses.is_used).tolist()
        return panel_widths(self.blocks, {self.uses.roots[each] for each in never_whole}) if never_whole else {}

    @cached_property
    def _player(self) -> Player:
        return Player(self.blocks, self.repeats, self.panels, self.disk)

    def _keep(self, live: Array, room: float, share: float) -> tuple[Array, Array]:
        """Chooses the intervals to keep and the weights to pin, and adds them to `live`.

        They are taken in order of the time that they save for the scarce memory that they take.
        """
        uses, length = self.uses, len(self.blocks)
        pinnable, is_pinnable = np.flatnonzero(self._is_pinnable), self._is_pinnable[uses.root]
        # Each use has a claim on the blocks before it, if it is a weight's first, and one on the blocks after it.
        claims: Array = np.zeros((len(uses.root), 2, 3), np.int64)
        claims[:, 0, 1], claims[:, 0, 2] = uses.position * (uses.is_first & is_pinnable), self._use_sizes
        claims[:, 1, 0], claims[:, 1, 2] = uses.position + 1, self._use_sizes
        upper = np.where(uses.is_last, length + 1, self._next)
        claims[:, 1, 1] = np.where(self._optional | is_pinnable, upper, uses.position + 1)
        claims = claims.reshape(-1, 3)
        slack = self._pinned_sizes[pinnable] - uses.aligned_sizes[pinnable]
        wanted = live + summed(claims[:, 0], claims[:, 1], claims[:, 2], length + 1)[:-1] + slack.sum()
        if wanted.max() <= room:
            live[:] = wanted
            return self._optional, self._is_pinnable
        room -= min(share * room, TRANSFER_BYTES)

        intervals = np.flatnonzero(self._optional)
        begins = np.concatenate([2 * intervals + 1, 2 * np.flatnonzero(uses.is_first & is_pinnable)])
        ends = np.concatenate([2 * intervals + 2, 2 * np.flatnonzero(uses.is_last & is_pinnable) + 2])
        requests = np.column_stack([begins, ends, np.concatenate([np.zeros_like(intervals), slack])])
        scarcity = np.concatenate([[0], np.cumsum(np.maximum(wanted - room, 0) + 1)])
        scarce = scarcity[self._next[intervals]] - scarcity[uses.position[intervals] + 1]
        scarce = np.concatenate([scarce, np.full(len(pinnable), scarcity[-1])])
        sizes = uses.sizes[np.concatenate([uses.root[intervals], pinnable])]
        stored = np.concatenate([uses.at(Home.TEMPORARY)[uses.root[intervals]], uses.at(Home.STATE)[pinnable]])
        saving = self.disk.of_each(sizes, False) + stored * self.disk.of_each(sizes, True)
        order = np.argsort(-(saving / (sizes + 1) / np.maximum(scarce, 1)), kind="stable")

        held, granted = np.zeros(len(claims), np.int64), np.zeros(len(order), np.int64)
        _native.grant(live, int(room), claims, requests[order], held, granted)
        is_pinned, chosen = np.zeros_like(self._is_pinnable), order[granted == 1] - len(intervals)
        is_pinned[pinnable[chosen[chosen >= 0]]] = True
        return held[1::2] == 1, is_pinned

    def _stays(self, is_kept: Array, is_pinned: Array) -> Stays:
        uses, length = self.uses, len(self.blocks)
        closes = uses.is_last | self._swaps | self._crosses | (self._optional & ~is_kept)
        in_arena = self._in_arena & ~is_pinned[uses.root]
        opens = np.roll(closes, 1) & in_arena
        heads, tails = np.flatnonzero(opens), np.flatnonzero(closes & in_arena)
        root, first, last = uses.root[heads], uses.position[heads], uses.position[tails]
        is_later = ~uses.is_first[heads]
        # It cannot be loaded before it is on disk.
        gone = np.maximum(np.where(is_later, uses.position[heads - 1], -1), uses.last_stream_before(root, first))
        earliest = np.maximum(gone + 1, self._edges[self._section[heads]])
        following = np.where(uses.is_last[tails], length, self._next[tails])
        latest = np.minimum(following, self._edges[self._section[tails] + 1]) - 1

        # A write is stored if the disk is asked for it before the next write.
        writes = np.flatnonzero(uses.writes & in_arena)
        written, stay = uses.keys[writes], opens.cumsum()[writes] - 1
        rewritten = np.minimum(np.append(written[1:], 1 << 62)[: len(writes)], uses.key(uses.root[writes], length))
        at_end = uses.key(np.flatnonzero(uses.at(Home.STATE)), length)
        asked = np.sort(np.concatenate([uses.keys[heads[is_later]], uses.streams, at_end]))
        is_stored = asked.searchsorted(written, "right") < asked.searchsorted(rewritten, "right")
        rewrite: Array = uses.position[writes] + rewritten - written
        rewrite[rewrite > last[stay]] = -1
        stores = stay[is_stored], uses.position[writes][is_stored], rewrite[is_stored]
        counts, loaded = run_counts(self.repeats, length)[first], is_later | uses.is_read_first[root]
        return Stays(
            root, uses.sizes[root], counts, loaded, first, last, first.copy(), last.copy(), earliest, latest, stores
        )

    def _overlap(self, stays: Stays, live: Array, room: int, leads: Sequence[int]) -> None:
        """Starts loads early and ends stores late, where there is room."""
        loaded, (stored, written) = np.flatnonzero(stays.loaded), stays.last_stores()
        order = np.argsort(np.concatenate([stays.first[loaded], stays.last[stored]]), kind="stable")
        stay, writes = np.concatenate([loaded, stored])[order], order >= len(loaded)
        moment = self.clock[np.concatenate([stays.first[loaded], written + 1])[order]]
        for lead in leads:
            sizes = self.uses.aligned_sizes[stays.root[stay]]
            seconds = lead * self.disk.of_each(sizes, writes)
            start, end = stays.start[stay], stays.end[stay] + 1
            sooner = (self.clock.searchsorted(moment - seconds, "right") - 1).clip(stays.earliest[stay], start)
            later = self.clock.searchsorted(moment + seconds).clip(end, stays.latest[stay] + 1)
            wishes = np.column_stack([np.where(writes, end, start), np.where(writes, later, sooner), sizes])
            _native.stretch(live, room, wishes)
            stays.start[stay[~writes]], stays.end[stay[writes]] = wishes[~writes, 0], wishes[writes, 0] - 1
            is_met = wishes[:, 0] == wishes[:, 1]
            stay, writes, moment = stay[is_met], writes[is_met], moment[is_met]

    def priced(self, capacity: float) -> Priced:
        residency = self.residency(capacity)
        return Priced(residency.seconds, residency.written_bytes, self)

    def residency(self, capacity: float, share: float = TRANSFER_SHARES[0], leads: Sequence[int] = LEADS) -> Residency:
        """The cheapest residency that it finds within `capacity`, or one at `floor_bytes` if that is larger."""
        live, room = self.needed.copy(), max(capacity, self.floor_bytes) - self.fixed_bytes
        is_kept, is_pinned = self._keep(live, room, share)
        stays = self._stays(is_kept, is_pinned)
        if capacity == math.inf:
            room = live.max()  # Or a swap's transfers would take back the memory that it frees.
        self._overlap(stays, live, int(room), leads)
        outside = np.concatenate([np.flatnonzero(self._is_fixed), np.flatnonzero(is_pinned)])
        return Residency(
            [self.uses.roots[each] for each in outside.tolist()],
            stays,
            int(self._pinned_sizes[outside].sum()),
            self.fixed_bytes + int(live.max()),
            *self._player.played(stays.moves()),
        )
