"""Fits a job into its budget. Of one for the process, the plan gets what Python, the graphs and the data leave."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from holdall import _native
from holdall.base.errors import BudgetError
from holdall.base.units import MIB, format_size
from holdall.base.uses import Use, largest_uses
from holdall.compiler.summary import PlanSummary
from holdall.ir.types import TensorType
from holdall.jobs.settings import Resources
from holdall.runtime import Session
from holdall.runtime.feeds import Shapes, checked_shapes
from holdall.runtime.session import PLANNING_BYTES
from holdall.system.limits import auto_budget, current_resident_bytes, has_ulimit, peak_resident_bytes
from holdall.train.training import Training

if TYPE_CHECKING:
    from holdall.data.batches import Batches

Feed: TypeAlias = Mapping[str, TensorType]

# What becomes resident only as the run goes: the kernels' code, and the buffers for reading and writing files.
RUNNING_BYTES = 6 * MIB
STACK_BYTES = 64 << 10  # The part of its stack that a thread touches.
STAGING_BYTES = 24 * MIB  # For compiling the stages that only a run reaches.
PLANNING_GROWTH = 1 / 16  # How much planning is expected to add to the process. If it adds more, it may be done again.
PLAN_BYTES_PER_CALL = 2 << 10  # What a plan that was searched for keeps. The search itself leaves as much once.
DRIFT_BYTES = 1 * MIB  # How far the same work differs in size from one process to the next.
_BEFORE_STEPS = "opening the model and its tokenizer, reading the data, and planning"


class Inputs(NamedTuple):
    """What a refusal calls the feeds, and how the user makes them smaller."""

    what: str = "the inputs"
    remedy: str = "give smaller inputs"
    are_held: bool = False  # They are the job's own state, so a budget for the model covers them too.


def batch_inputs(batches: Batches) -> Inputs:
    is_cut = batches.examples.row_bytes > 0  # Only texts have those.
    flags = " or ".join(
        ["--batch-size"] * (batches.size > batches.ranks and not batches.is_fixed) + ["--max-length"] * is_cut
    )
    return Inputs(f"a batch of {batches.size:,}", flags and f"lower {flags}")


class Fit(NamedTuple):
    """A job's plans inside its budget. `needed_bytes` is the predicted peak of what that budget bounds."""

    budget_bytes: int
    needed_bytes: int
    is_for_process: bool
    figures: dict[str, Any]
    session: Session
    shapes: Sequence[Shapes]

    def figures_after_run(self, seconds: list[float]) -> dict[str, Any]:
        """The figures with what was measured. A run in stages has by then planned those whose sizes depend on data."""
        measured = {"step_seconds": seconds, "measured_process_bytes": peak_resident_bytes()}
        if self.session.last_plan is None:
            return self.figures | measured
        ran = self.session.last_plan().to_dict() | {"plan_seconds": self.figures["plan_seconds"]}
        growth = max(ran["peak_bytes"] - self.figures["peak_bytes"], 0)
        return {**self.figures, **ran, "process_bytes": self.figures["process_bytes"] + growth} | measured


def _settled_bytes() -> int:
    """The resident size, once all that is free has gone back to the system."""
    gc.collect()
    _native.trim_heap()
    return current_resident_bytes()


def _whole_mebibytes(count: float) -> int:
    return math.ceil(count / MIB) * MIB


def _feed_bytes(given: Feed, shapes: Shapes, session: Session) -> int:
    """The memory for one feed: the session's inputs, and also the arrays as read where they must be converted."""
    wanted = {name: each.dtype for name, each in session.inputs.items()}
    others = [each for name, each in given.items() if name not in wanted or each.dtype != wanted[name]]
    return sum(map(nbytes, [*others, *(TensorType(wanted[name], shape) for name, shape in shapes.items())]))


def nbytes(array: TensorType) -> int:
    return math.prod(map(int, array.shape)) * array.dtype.itemsize


def shapes_of(feed: Feed) -> Shapes:
    return {name: tuple(map(int, each.shape)) for name, each in feed.items()}


def fit_budget(
    resources: Resources,
    job: Session | Training,
    feeds: Sequence[Feed],
    other_bytes: int = 0,
    *,
    uses: Sequence[Use] = (),
    inputs: Inputs = Inputs(),  # noqa: B008
    runs: Batches | None = None,
    widened: Callable[[int], int] | None = None,
) -> Fit:
    """Gives the session its share of the budget, and plans every feed that it will meet.

    Args:
        feeds: The usual one first.
        other_bytes: What the command will hold later, beside one feed.
        uses: More of that, which a refusal may name. One with the remedy of `inputs` is counted with those.
        runs: The batches that will run, some of which may have shapes that are planned only when they are met.
        widened: Raises the plans' peak to what other work needs that runs in their place.

    Raises:
        BudgetError: With a budget that works, of the kind that was given.
    """
    session, shapes = job.session if isinstance(job, Training) else job, list(map(shapes_of, feeds))
    if isinstance(job, Training):
        shapes = list(map(job.feed_shapes, shapes))
    shapes = [checked_shapes(each, session.inputs) for each in shapes]
    feed_bytes = max(map(partial(_feed_bytes, session=session), feeds, shapes))
    later_bytes = RUNNING_BYTES + STACK_BYTES * session.threads + STAGING_BYTES * session.is_staged + other_bytes
    later_bytes += feed_bytes + sum(each.nbytes for each in uses)
    plans_later = bool(runs and runs.examples.is_unpadded)
    later_bytes += PLANNING_BYTES * plans_later
    started = time.perf_counter()
    if resources.budget is not None:
        plans, needed, most = _fit_model(resources, session, shapes, feed_bytes * inputs.are_held, inputs, widened)
        peak_bytes = needed - feed_bytes * inputs.are_held
        figures = _figures(plans, peak_bytes, current_resident_bytes() + later_bytes + peak_bytes, started)
        return Fit(most, needed, False, figures, session, shapes)
    budget, session.counts_plans, resident_bytes = resources.process_budget, False, _settled_bytes()
    limit = resident_bytes + auto_budget(threads=session.threads) if budget == "auto" else budget
    overhead = _whole_mebibytes(resident_bytes * (1 + PLANNING_GROWTH) + later_bytes)
    account = _Account(budget == "auto", session.threads, session.spills, Use(feed_bytes, *inputs[:2]), uses)
    started = time.perf_counter()
    # Large plans get less in the first round, since a second would double the wait for step 1.
    spare_bytes = PLAN_BYTES_PER_CALL * session.call_count * (len(shapes) + 1) - int(resident_bytes * PLANNING_GROWTH)
    spare_bytes = max(min(spare_bytes, (limit - overhead) // 8), 0) if isinstance(limit, int) else 0
    is_expected = True
    while True:
        session.budget = max(limit - overhead - spare_bytes, 0) if isinstance(limit, int) else "min"
        plans = []  # Those of the last round go first.
        plans, peak_bytes, thread_bytes = plan_all(session, shapes)
        peak_bytes = widened(peak_bytes) if widened else peak_bytes
        measured = _whole_mebibytes(_settled_bytes() + later_bytes)
        # What planning was only expected to add is no reason to refuse.
        is_overestimate = is_expected and not plans and isinstance(limit, int) and measured < overhead
        overhead, is_expected = measured if is_overestimate else max(overhead, measured), False
        reached = peak if (peak := peak_resident_bytes()) > resources.earlier_peak_bytes else 0
        process_bytes = max(overhead + peak_bytes, _whole_mebibytes(reached + DRIFT_BYTES))
        if not isinstance(limit, int) or (plans and process_bytes <= limit):
            break
        had_spare, spare_bytes = spare_bytes, 0
        if (had_spare or is_overestimate) and not plans and process_bytes <= limit:
            continue
        if process_bytes > max(limit, overhead + peak_bytes):  # Smaller steps would not help.
            raise account.refusal_for(limit, process_bytes, [Use(reached, _BEFORE_STEPS)])
        if not plans or session.budget == max(limit - overhead, 0):
            raise account.refusal(limit, process_bytes, peak_bytes, thread_bytes)
    if isinstance(limit, int):
        session.reworded = lambda error: account.refusal(
            limit, overhead + error.minimum_bytes, error.minimum_bytes, 0, " up to this stage of the run"
        )
    session.counts_plans = plans_later
    figures = _figures(plans, peak_bytes, process_bytes, started)
    return Fit(limit if isinstance(limit, int) else process_bytes, process_bytes, True, figures, session, shapes)


def _figures(plans: Sequence[PlanSummary], peak_bytes: int, process_bytes: int, started: float) -> dict[str, Any]:
    highest = {"peak_bytes": peak_bytes, "spill_bytes": max(each.spill_bytes for each in plans)}
    return (
        plans[0].to_dict() | highest | {"process_bytes": process_bytes, "plan_seconds": time.perf_counter() - started}
    )


def _fit_model(
    resources: Resources,
    session: Session,
    shapes: Sequence[Shapes],
    held_bytes: int,
    inputs: Inputs,
    widened: Callable[[int], int] | None,
) -> tuple[list[PlanSummary], int, int]:
    """Plans inside a budget for the model alone. Returns the plans, the bytes that they need, and the budget's."""
    limit = resources.options.budget_bytes()
    if isinstance(limit, int) and (held_bytes or not resources.options.is_auto):
        session.budget = max(limit - held_bytes, 0)
    plans, peak_bytes, _ = plan_all(session, shapes)
    needed = held_bytes + (widened(peak_bytes) if widened else peak_bytes)
    if isinstance(limit, int) and (not plans or needed > limit):
        raise BudgetError(
            f"a budget of {format_size(limit)} is too little for {inputs.what}; "
            f"{format_size(needed)} ({needed} bytes) works" + f", or {inputs.remedy}" * bool(inputs.remedy),
            needed,
        )
    return plans, needed, limit if isinstance(limit, int) else needed


def plan_all(session: Session, shapes: Sequence[Shapes]) -> tuple[list[PlanSummary], int, int]:
    """The plans and their highest peak. If one does not fit: none, a budget for all, and the threads' part of that."""
    plans = []
    for each in shapes:
        try:
            plans.append(session.plan(each))
        except BudgetError as error:
            minimum, thread_bytes = error.minimum_bytes, error._thread_bytes
            break
    else:
        return plans, max(each.peak_bytes for each in plans), 0
    # The plans of `min` are made in full, since they too take memory, which the budget to be named must have.
    session.budget = "min"
    return [], max(minimum, *(session.plan(x).peak_bytes for x in (each, *shapes))), thread_bytes


class _Account(NamedTuple):
    """What a refusal needs in order to say where the memory goes."""

    is_auto: bool
    threads: int
    spills: bool
    feed: Use
    others: Sequence[Use]

    def refusal(
        self, limit: int, process_bytes: int, plan_bytes: int, scratch_bytes: int, extent: str = ""
    ) -> BudgetError:
        with_feed = [each for each in self.others if each.remedy and each.remedy == self.feed.remedy]
        plan_remedy = self.feed.remedy if self.spills else "leave out --no-spill"
        uses = [
            self.feed._replace(nbytes=sum(each.nbytes for each in (self.feed, *with_feed))),
            Use(STACK_BYTES * (self.threads - 1) + scratch_bytes, f"{self.threads} threads", "lower --threads"),
            Use(plan_bytes - scratch_bytes, "the plan", plan_remedy),
            *(each for each in self.others if each not in with_feed),
        ]
        uses.append(Use(_whole_mebibytes(process_bytes - sum(each.nbytes for each in uses)), "Python and the graphs"))
        return self.refusal_for(limit, process_bytes, uses, extent)

    def refusal_for(self, limit: int, process_bytes: int, uses: Sequence[Use], extent: str = "") -> BudgetError:
        minimum = _whole_mebibytes(process_bytes + 2 * DRIFT_BYTES)
        problem = f"{format_size(limit)} is too little"
        if self.is_auto:
            problem = f"only {format_size(limit)} of memory is free" + " under ulimit" * has_ulimit()
            if auto_budget() - auto_budget(threads=self.threads) >= minimum - limit + DRIFT_BYTES:
                problem += f", which counts the stacks of {self.threads} threads (lower --threads)"
        return BudgetError(
            f"{problem}; --budget {minimum // MIB}MiB works{extent}, with {largest_uses(uses, minimum)}", minimum
        )
