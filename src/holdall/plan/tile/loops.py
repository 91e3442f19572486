"""The tiling pass: loops wherever a task is too large, or a large temporary need never be whole."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from holdall import _native
from holdall.plan.costs import HANDOVER_SECONDS
from holdall.plan.problem import Block, Home, Loop, Storage, Stream, Task, replaced_by
from holdall.plan.tile.geometry import Axis, Geometry
from holdall.plan.tile.region import Proposal, Region, Rules, is_better

MOST_DEPTH = _native.MAX_LOOP_DEPTH - 1  # One more may run over micro-batches.
HORIZON = 64  # A seed is taken to be like an earlier one if this many tasks from it on are alike.


class Choice(NamedTuple):
    """A loop, with the rules and the axis of its seed from which it was grown."""

    proposal: Proposal
    rules: Rules
    axis: Axis


def count_readers(tasks: Iterable[Task]) -> Counter[Storage]:
    return Counter(storage for task in tasks for storage in task.reads)


def tiled(tasks: Sequence[Task], rules: Rules, depth: int = 0) -> list[Block]:
    """The tasks, with loops in place of those that the rules call for. `depth` loops are around them."""
    waiting: deque[Block] = deque(tasks)
    done: list[Block] = []
    kinds: dict[Block, int] = {}
    numbers: dict[object, int] = {}
    choices: dict[tuple[int, ...], Choice | None] = {}

    def kind(block: Block) -> int:
        if isinstance(block, Task) and block not in kinds:
            homes, readers = [x.home for x in block.reads], [rules.readers.get(x, 0) for x in block.writes]
            kinds[block] = numbers.setdefault((id(rules.geometry(block)), *homes, *readers), len(numbers))
        return kinds.get(block, -1)

    while waiting:
        seed, choice = waiting[0], None
        if isinstance(seed, Task) and (need := _need(seed, rules)) is not None:
            # The layers of a model repeat, so what was best for one is tried first for the next.
            key = tuple([kinds.get(block) or kind(block) for block in islice(waiting, HORIZON)])
            if key not in choices or ((known := choices[key]) and not (choice := _again(known, seed, waiting))):
                choice = choices[key] = _choose(seed, need, waiting, rules, depth)
        if choice is None:
            done.append(waiting.popleft())
            continue
        before, after = _take_out(waiting, [task for task, _ in choice.proposal.members])
        waiting.extendleft(reversed([*before, _loop(choice.proposal, choice.rules, depth), *after]))
    return done


def _need(task: Task, rules: Rules) -> int | None:
    """The bytes that a task needs, if they or its results are so large that a loop may be called for."""
    storages = task.reads + task.writes
    if task.scratch + sum([each.size for each in storages]) <= rules.large:
        return None
    need = task.scratch + sum({each.replaces or each: each.size for each in storages if rules.counts(each)}.values())
    is_large = any(each.size > rules.large and each.home == Home.TEMPORARY for each in task.writes)
    return need if is_large or need > rules.limit else None


def _again(known: Choice, seed: Task, waiting: deque[Block]) -> Choice | None:
    """The loop that `seed` grows in the way of an earlier one, if it comes out the same."""
    if known.axis.summed and replaced_by(seed):
        return None
    region = Region(known.rules, seed, known.axis)
    proposal = region.grown_to(len(known.proposal.members), islice(waiting, 1, None))
    return known._replace(proposal=proposal) if proposal and proposal[1:] == known.proposal[1:] else None


def _choose(seed: Task, need: int, waiting: deque[Block], rules: Rules, depth: int) -> Choice | None:
    """The best loop that starts at `seed`, if it is better than none."""
    best: Choice | None = None
    for nests in (False, True)[: 1 + (depth + 1 < MOST_DEPTH)]:
        each = replace(rules, nests=True) if nests else rules
        for axis in rules.geometry(seed).axes:
            if axis.summed and replaced_by(seed):
                continue
            proposal = Region(each, seed, axis).best(islice(waiting, 1, None))
            if proposal and (best is None or is_better(proposal, best.proposal, rules.limit)):
                best = Choice(proposal, each, axis)
        if need <= rules.limit or (best and best.proposal.need <= rules.limit):
            break
    if best is None or best.proposal.need > max(need, rules.limit):
        return None
    return None if need <= rules.limit and best.proposal.saving <= 0 else best


def _take_out(waiting: deque[Block], members: Sequence[Task]) -> tuple[list[Block], list[Block]]:
    """Removes all up to the last member, and returns the others: those that the members need, and the rest."""
    missing, others = set[Block](members), []
    while missing:
        block = waiting.popleft()
        if block not in missing:
            others.append(block)
        missing.discard(block)
    needed = {storage for task in members for storage in task.reads}
    changed = {old for task in members for old in replaced_by(task)}
    before, after = [], []
    for block in reversed(others):
        if (
            not needed.isdisjoint(block.writes)
            or not changed.isdisjoint(block.reads)
            or (changed and block.checks_data)
        ):
            before.append(block)
            needed.update(block.reads)
        else:
            after.append(block)
    return before[::-1], after[::-1]


def _loop(proposal: Proposal, rules: Rules, depth: int) -> Loop:
    members, units, piece = proposal.members, proposal.units, proposal.piece
    spans: dict[Storage, int] = {}  # 0 unless every use cuts the storage alike.
    uncut: dict[Storage, bool] = {}
    for task, axis in members:
        for storage, dim, span in zip(task.reads + task.writes, axis.dims, axis.span_bytes, strict=True):
            spans[storage] = span if span and storage.size % span == 0 and spans.get(storage, span) == span else 0
            uncut[storage] = dim < 0 and uncut.get(storage, True)
    written = {storage for task, _ in members for storage in task.writes}
    read_here = count_readers(task for task, _ in members)

    tiles: dict[Storage, Storage] = {}
    streams = []
    for storage, span in spans.items():
        vanishes = (
            storage in written
            and storage.home == Home.TEMPORARY
            and read_here[storage] == rules.readers.get(storage, 0)
        )
        if span and (vanishes or rules.streams(storage)):
            tiles[storage] = storage.copy(storage.size // units * piece)
            if not vanishes:
                # Inside another loop, what a stream writes is a sum that the outer iterations add to.
                streams.append(
                    Stream(tiles[storage], storage, span, storage not in written or depth > 0, storage in written)
                )

    iterations = -(-units // piece)
    geometries: dict[Task, Geometry] = {}
    for task, axis in members:
        geometry, in_tile = rules.geometry(task), [each in tiles for each in task.reads + task.writes]
        inner = task.on(tuple(map(tiles.get, task.reads, task.reads)), tuple(map(tiles.get, task.writes, task.writes)))
        inner.seconds = (task.seconds + (iterations - 1) * axis.iteration_seconds) / iterations
        inner.cuts += (geometry.cuts(axis, in_tile),)
        geometries[inner] = geometry.inside_loop(axis, in_tile, units, piece) if rules.nests else geometry
    body: list[Block] = list(geometries)
    if rules.nests:
        body = tiled(list(geometries), _inner_rules(rules, geometries, tiles, streams, uncut), depth + 1)

    own = set(tiles.values())

    def outer(part: Callable[[Block], Iterable[Storage]]) -> tuple[Storage, ...]:
        return tuple(dict.fromkeys(storage for block in body for storage in part(block) if storage not in own))

    return Loop(
        units,
        piece,
        proposal.slots,
        body,
        streams,
        reads=tuple(storage for storage in outer(lambda block: block.reads) if storage not in written),
        writes=outer(lambda block: block.writes),
        loads=outer(lambda block: block.loads) + tuple(stream.whole for stream in streams if not stream.stores),
        stores=outer(lambda block: block.stores) + tuple(stream.whole for stream in streams if stream.stores),
        steady=frozenset(storage for storage, span in spans.items() if span),
        seconds=iterations * (sum(block.seconds for block in body) + len(streams) * HANDOVER_SECONDS),
    )


def _inner_rules(
    rules: Rules,
    geometries: dict[Task, Geometry],
    tiles: dict[Storage, Storage],
    streams: list[Stream],
    uncut: dict[Storage, bool],
) -> Rules:
    """The rules inside a loop: stream only what it leaves whole, and shrink only its own tiles."""
    readers = count_readers(geometries)
    readers.update([*(stream.tile for stream in streams), *(storage for storage in uncut if storage not in tiles)])

    def streamable(storage: Storage) -> bool:
        return uncut.get(storage, False) and rules.streams(storage)

    return replace(
        rules,
        limit=rules.limit // 2,
        counts=streamable,
        streams=streamable,
        geometry=geometries.__getitem__,
        readers=readers,
        nests=False,
    )
