"""How the sessions of one process that have `budget="auto"` share its memory.

Each claims the peak of its plans. One that needs a new plan may take what the others leave, or else an even share.
Where the claims then come to too much, the largest of the others give their memory back, and ask again before their
next run.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from holdall.base.errors import BudgetError
from holdall.base.units import format_size
from holdall.compiler.summary import PlanSummary
from holdall.rewrite.config import RewriterConfig
from holdall.runtime.arena import Arena
from holdall.runtime.state import State
from holdall.system.forks import Lock
from holdall.system.limits import auto_budget

NOTICED_CHANGE = 1 / 32  # Of the free memory. Following every small change would cost a search each time.

# Takes a budget and gives all of a session's plans inside it, by their shapes. A run in stages has None.
Planner = Callable[[int], Mapping[Hashable, PlanSummary | None]]


class Claim(NamedTuple):
    """The most that a session holds: in its arena, which other sessions may share, and outside it."""

    arena_bytes: int = 0
    fixed_bytes: int = 0


class _Pool:
    """All the shares of the process. Its lock is taken before any session's."""

    def __init__(self) -> None:
        self.lock, self._total_bytes = Lock(), 0
        self.shares: weakref.WeakSet[Share] = weakref.WeakSet()

    def total_bytes(self) -> int:
        """The memory that is free, with what the sessions hold of it already."""
        shares = list(self.shares)
        ranks = max(each.local_ranks for each in shares)
        own_bytes = sum(x.state.own_bytes for x in shares) + sum(x.nbytes for x in {x.arena for x in shares})
        found = auto_budget(
            threads=sum(1 if each.arena.nbytes else each.threads for each in shares),  # The disk's starts at each run.
            own_bytes=own_bytes * ranks,
            mapped_bytes=sum(each.state.mapped_bytes for each in shares),
        )
        found //= ranks
        if abs(found - self._total_bytes) > NOTICED_CHANGE * found:
            self._total_bytes = found
        return self._total_bytes


_pool = _Pool()


class Share:
    """One session's part of the process's memory."""

    def __init__(self, state: State, arena: Arena, threads: int, spill: bool, rewriter: RewriterConfig | None) -> None:
        self.state, self.arena, self.threads, self._spill = state, arena, threads, spill
        self.local_ranks = _local_ranks(rewriter)
        self._claim = Claim()
        self._least_bytes = 0  # The `minimum_bytes` of the last plan that did not fit an even share.
        self._admitted: set[Hashable] = set()  # The shapes whose plans the claim covers.

    @contextlib.contextmanager
    def locked(self, shapes: Hashable, planner: Planner) -> Iterator[None]:
        """Holds the session's lock, once the other sessions have left room for the plan of these shapes."""
        while True:
            with self.state.lock:
                if shapes in self._admitted:
                    yield
                    return
            self.admit(planner, shapes)

    def admit(self, planner: Planner, *shapes: Hashable) -> None:
        """Plans inside this session's share, and makes room for the plans. The session's lock must be free.

        Raises:
            BudgetError: If no plan fits even with the others' memory given back.
        """
        with _pool.lock:
            _pool.shares.add(self)
            others, total_bytes = [each for each in _pool.shares if each is not self], _pool.total_bytes()
            pinned_bytes = sum(each.state.own_bytes for each in others if not each._spill)
            most = max(total_bytes - pinned_bytes, 0)
            budget = min(max(self._even_share(total_bytes, others), self._least_bytes), most)
            try:
                plans = self._planned(planner, budget)
            except BudgetError as error:
                if error.minimum_bytes > most:
                    raise _refusal(most, pinned_bytes, error.minimum_bytes) from None
                self._least_bytes = budget = error.minimum_bytes
                plans = self._planned(planner, budget)
            self._claim = _claim_of(plans.values(), budget)
            for other in sorted(others, key=lambda each: -sum(each._claim)):
                if self._claimed_with(others) > total_bytes:
                    other._vacate()
            self._admitted = {*plans, *shapes}

    def leave(self) -> None:
        with _pool.lock:
            _pool.shares.discard(self)

    def _planned(self, planner: Planner, budget: int) -> Mapping[Hashable, PlanSummary | None]:
        with self.state.lock:
            self._admitted = set()
            if sum(self._claim) > budget:
                self._vacate()
            return planner(budget)

    def _vacate(self) -> None:
        with self.state.lock:
            self._admitted = set()
            self.arena.free()
            self.state.set_aside((), spill=self._spill)
            self._claim = Claim(0, self.state.own_bytes)

    def _even_share(self, total_bytes: int, others: Sequence[Share]) -> int:
        """An even share of the memory, with what the others do not use of theirs."""
        wants = [(x._claim.fixed_bytes if x.arena is self.arena else sum(x._claim), x._least_bytes) for x in others]
        for index, (wanted, least) in enumerate(sorted(wants)):
            total_bytes -= min(wanted, max(total_bytes // (len(wants) - index + 1), least))
        return max(total_bytes, 0)

    def _claimed_with(self, others: Sequence[Share]) -> int:
        arenas: dict[Arena, int] = {}
        for each in (self, *others):
            arenas[each.arena] = max(arenas.get(each.arena, 0), each._claim.arena_bytes)
        return sum(arenas.values()) + sum(each._claim.fixed_bytes for each in (self, *others))


def _local_ranks(rewriter: RewriterConfig | None) -> int:
    """How many ranks of this session's job share the machine's memory."""
    if rewriter is None or rewriter._replicas() == 1:
        return 1
    from holdall.system.ranks import may_have_peers, world

    return world().local_size if may_have_peers() else 1


def _claim_of(plans: Iterable[PlanSummary | None], budget: int) -> Claim:
    peak_bytes = fixed_bytes = 0
    for plan in plans:
        if plan is None:  # Stages are planned only as a run reaches them.
            return Claim(0, budget)
        peak_bytes, fixed_bytes = max(peak_bytes, plan.peak_bytes), max(fixed_bytes, plan.peak_bytes - plan.arena_bytes)
    return Claim(peak_bytes - fixed_bytes, fixed_bytes)


def _refusal(free_bytes: int, pinned_bytes: int, minimum: int) -> BudgetError:
    beside = f" beside the {format_size(pinned_bytes)} that other trainers keep with spill=False" * bool(pinned_bytes)
    return BudgetError(
        f"only {format_size(free_bytes)} of memory is free{beside}, and no plan was found that fits; "
        f"{format_size(minimum)} ({minimum} bytes) works, so free some memory, or use smaller inputs",
        minimum,
    )
