"""The search for plans that write nothing: they tile, and recompute as much as they must."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from holdall.plan.candidates import Candidates, Tactic
from holdall.plan.checkpoints import Checkpoints, Drops, Segments
from holdall.plan.problem import Storage
from holdall.plan.residency import Priced

FINER_TACTICS = ((8, 32), (16, 64))  # For where checkpoints take most of the room.
REFINED, REFINEMENTS = 2, 3  # So many tactics get so many more tries at dropping just enough.
SPARE_SHARE = 0.03  # Of the room: what is left for transfers in flight where it is fullest.
NEAR_LEAST = 1.2  # Shorter segments recompute less, so they are preferred while they need at most this much more.


class Trial(NamedTuple):
    """A tactic that has been tried with so many bytes dropped. `hope` is its likely time with just enough."""

    hope: float
    tactic: Tactic
    twice: Mapping[Storage, int]
    dropped_bytes: int
    floor_bytes: int


def preferred_segments(checkpoints: Checkpoints) -> Segments:
    leanest = checkpoints.segmentings[-1]
    return next(each for each in checkpoints.segmentings if each.need <= NEAR_LEAST * leanest.need)


def unwritten_plans(candidates: Candidates, aim: int) -> Iterator[Priced]:
    """Yields plans that fit in `aim` bytes. Longer segments are tried only if the preferred ones give none."""
    checkpoints, room = candidates.analysis.checkpoints, aim - candidates.fixed_bytes
    is_roomy, found = checkpoints.waiting_bytes < room, False
    preferred, leanest = preferred_segments(checkpoints), checkpoints.segmentings[-1]
    for segments in (preferred,) if preferred is leanest else (preferred, leanest):
        if not found and (is_roomy or segments.kept_bytes + segments.segment_bytes // 2 < room):
            for plan in _with_drops(candidates, Drops(checkpoints, segments), aim, is_roomy):
                found = True
                yield plan


def _with_drops(candidates: Candidates, drops: Drops, aim: int, is_roomy: bool) -> Iterator[Priced]:
    """Tries each tactic with nothing dropped or with all, and then seeks the right amount for the most hopeful."""
    room, iterations = aim - candidates.fixed_bytes, candidates.work.units // candidates.work.piece
    target, first_bytes = aim - int(SPARE_SHARE * room), 0 if is_roomy else drops.total_bytes
    dropped, trials = drops.dropped(first_bytes), list[Trial]()

    def tactics() -> Iterator[Tactic]:
        yield from candidates.tactics(aim)
        for limit, large in FINER_TACTICS:
            if len(trials) < REFINED or trials[-1] is min(trials, key=lambda each: each.hope):
                yield Tactic(room // limit, room // large, streams=True)

    for tactic in tactics():
        for tiling in candidates.tilings(tactic, dropped):
            timeline = candidates.timeline(tiling.blocks, tactic)
            if first_bytes + timeline.floor_bytes - aim > drops.total_bytes or timeline.widest_bytes > aim:
                continue
            plan, wanted = timeline.priced(aim), first_bytes + timeline.floor_bytes - target
            if timeline.floor_bytes <= aim:
                yield plan
            hope = plan.seconds + (drops.seconds(wanted) - drops.seconds(first_bytes)) * iterations
            twice = {storage: position for storage, position in tiling.dropped.items() if storage not in dropped}
            trials.append(Trial(hope, tactic, twice, first_bytes, timeline.floor_bytes))

    for _, tactic, doubled, amount, floor_bytes in sorted(trials, key=lambda each: each.hope)[:REFINED]:
        low, high = -1, drops.total_bytes + 1  # Amounts that are too small, and that are enough.
        for _ in range(REFINEMENTS):
            low, high = (amount, high) if floor_bytes > aim else (low, amount)
            if high == 0 or low == drops.total_bytes or 2 * target - aim <= floor_bytes <= aim:
                break
            amount = min(max(amount + floor_bytes - target, 0), drops.total_bytes)
            amount = amount if low < amount < high else (low + high) // 2
            tiling = candidates.tiling(tactic, {**doubled, **drops.dropped(amount)})
            timeline = candidates.timeline(tiling.blocks, tactic)
            if (floor_bytes := timeline.floor_bytes) <= aim:
                yield timeline.priced(aim)
