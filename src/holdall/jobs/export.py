"""`export`: a model as a folder that runs from C or C++, with no Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from holdall import _native
from holdall.api.model import Model, bound_graph, unmerged
from holdall.api.saving import files_of
from holdall.base.errors import BudgetError, InputError
from holdall.base.units import MIB, format_size
from holdall.compiler.binding import Bound
from holdall.compiler.compiler import Compiler
from holdall.compiler.lowered import Lowered
from holdall.compiler.summary import PlanSummary
from holdall.description import describe
from holdall.description.family import with_mask
from holdall.description.signature import token_input
from holdall.formats.exported import LIBRARY, exported_files, isas, runtime_file
from holdall.io.folders import FolderWriter, listed, require_replaceable
from holdall.ir.types import TensorType
from holdall.jobs.data import as_fed, open_model
from holdall.jobs.memory import PLAN_BYTES_PER_CALL, STACK_BYTES, nbytes, plan_all, shapes_of
from holdall.jobs.planning import feed_of_shapes
from holdall.jobs.settings import ModelName, Path, Resources, checked_path, job
from holdall.models.names import MASK
from holdall.plan.problem import Home, aligned
from holdall.runtime import Options, Session
from holdall.runtime.feeds import Shapes, checked_shape

PROGRAM_BYTES = 5 * MIB  # A small program, with the system's C and C++ libraries.


@job
def export(
    model: ModelName,
    output: Path,
    *,
    shape: Shapes | Sequence[Shapes] = (),
    adapter: Path | None = None,
    budget: int | str | None = None,
    process_budget: int | str | None = None,
    threads: int | None = None,
    spill: bool = True,
) -> dict[str, Any]:
    """Plans a model, and writes a folder with which C or C++ runs it with no Python. Returns the plans' figures.

    Args:
        shape: The inputs' shapes by name, or a list of such dictionaries for several plans. An input may be left out
            if its sizes are fixed, or are those of another.
        budget: The most that a network holds, as for `compile`. With neither budget, the plans are the fastest.
        process_budget: The most that a small program with one network holds, all told.
        threads: The most that a network can use. By default, this machine's cores.
    """
    folder = checked_path("output", output) or ""
    if budget is not None and process_budget is not None:
        raise InputError("budget bounds the model's memory and process_budget the whole process; give one of them")
    options = Options(process_budget if budget is None else budget, threads, spill)
    if options.is_auto:
        raise InputError("a budget of auto would be this machine's; give a size or min, or leave --budget out")
    require_replaceable(folder)
    given = _sets_of_shapes(shape)
    names = [name for each in given for name in each]
    fed = as_fed(open_model(model, None, Resources(spill=False), adapter), names)
    fed = unmerged(with_mask(fed) if MASK in names else fed)
    feeds = [feed_of_shapes(fed, each) for each in given]
    # A network keeps the weights that runs update in its memory, so that it can go from any plan to any other.
    options = replace(options, spill=options.spill and not fed.graph.updates)
    graph_for = partial(bound_graph, fed)
    session = Session(fed.graph, fed.store, options, graph_for, new_compiler=_ExportCompiler)
    plans, other_bytes = _fitted(session, feeds, is_for_process=budget is None)
    # A plan with no bindings has a graph that was built for its sizes, so the usual graph's limit is not its own.
    _require_positions(fed, [feed for feed, plan in zip(feeds, plans, strict=True) if plan.origin.bindings])
    peak_bytes = max(plan.peak_bytes for plan in plans)
    most_bytes = peak_bytes if session.budget == "min" else session.budget
    writer = FolderWriter(listed(exported_files(plans, session.weights.current, most_bytes)), files_of(fed))
    writer.write(folder)
    session.close()
    described = [
        {"shapes": {name: [*each.shape] for name, each in feed.items()}, **plan.to_dict()}
        for feed, plan in zip(feeds, plans, strict=True)
    ]
    figures = {"peak_bytes": peak_bytes, "process_bytes": peak_bytes + other_bytes, "folder_bytes": writer.nbytes}
    return plans[0].to_dict() | figures | {"threads": session.threads, "plans": described}


class _ExportCompiler(Compiler):
    """Plans with all weights and constants in a file, and with scratch for each instruction set that may run it."""

    def _prepare(self, lowered: Lowered) -> None:
        for slot in lowered.slots:
            if slot.home == Home.HELD or slot.constant is not None:
                slot.home = Home.FILE

    def bind(self, bindings: Mapping[str, int]) -> Bound:
        bound = super().bind(bindings)
        sizes = np.array([_native.scratch_sizes(bound.calls, isa) for isa in isas()], np.int64)
        bound.scratch = sizes.max(axis=0) * bound.workers
        return bound


def _sets_of_shapes(shape: Shapes | Sequence[Shapes]) -> Sequence[Shapes]:
    sets = [shape] if isinstance(shape, Mapping) else shape
    if not isinstance(sets, list | tuple) or not all(isinstance(each, Mapping) for each in sets):
        raise InputError(f"shape is like {{'input_ids': (1, 128)}}, or a list of such dictionaries, but got {shape!r}")
    return [{name: checked_shape(name, sizes) for name, sizes in each.items()} for each in sets] or [{}]


def _fitted(
    session: Session, feeds: Sequence[Mapping[str, TensorType]], *, is_for_process: bool
) -> tuple[list[PlanSummary], int]:
    """Plans each feed inside the session's budget. Returns the plans, and what a process holds beside one."""
    _require_straight(session.is_staged)
    limit, shapes = session.budget, list(map(shapes_of, feeds))
    # A run touches a fifth of the library, but where the page cache has it in large pieces, they are mapped whole.
    other_bytes = PROGRAM_BYTES + runtime_file(LIBRARY).nbytes + STACK_BYTES * session.threads
    other_bytes += PLAN_BYTES_PER_CALL * session.call_count * len(feeds)
    other_bytes += max(sum(map(nbytes, feed.values())) for feed in feeds)
    reserved = other_bytes * is_for_process
    session.counts_plans, session.budget = False, max(limit - reserved, 0) if isinstance(limit, int) else limit
    plans, peak_bytes, _ = plan_all(session, shapes)
    if not plans:
        assert isinstance(limit, int)
        least = aligned(peak_bytes + reserved, MIB)
        raise BudgetError(
            f"{format_size(limit)} is too little; {'--budget' if is_for_process else 'a budget of'} {least // MIB}MiB "
            f"works, with {format_size(peak_bytes)} for the plan; smaller shapes take less",
            least,
        )
    _require_straight(any(plan.largest_stage for plan in plans))
    return plans, other_bytes


def _require_positions(model: Model, feeds: Sequence[Mapping[str, TensorType]]) -> None:
    """Refuses texts that are longer than the model's table of positions, on which every run would fail."""
    longest, tokens = describe(model).longest_input, str(token_input(model.graph))
    if longest and (length := max((int(feed[tokens].shape[1]) for feed in feeds), default=0)) > longest:
        raise InputError(f"the model takes at most {longest} tokens, but {tokens!r} has {length}; shorten its --shape")


def _require_straight(is_staged: bool) -> None:
    if is_staged:
        raise InputError(
            "this model runs in stages, since a branch, a loop or a size depends on its data, and each stage is "
            "planned as the run reaches it; that takes Python, so run it with ha.compile or holdall.lite"
        )
