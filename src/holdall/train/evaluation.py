"""Judging the weights of a trainer where they lie, in the memory that its step leaves."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from holdall.api.model import Model
from holdall.base.errors import BudgetError, InputError
from holdall.base.units import format_size
from holdall.ir.encodings import stored_form
from holdall.ir.graph import Graph
from holdall.ir.types import Array
from holdall.ir.weights import FileWeight, OpenFile, Weights, ZeroWeight
from holdall.ops.builder import GraphBuilder
from holdall.plan.problem import aligned
from holdall.rewrite.dropout import without_dropout
from holdall.runtime import Options, Session
from holdall.runtime.feeds import Shapes
from holdall.runtime.state import InMemory, State
from holdall.system.ranks import Ranks
from holdall.train.judges import Arrays, Judge
from holdall.train.objectives import Objective
from holdall.train.step import LOSS, Target, forward, graph_for

SCORED = "scored_labels"
Watcher: TypeAlias = Callable[[Judge, Arrays, Arrays], None]  # Is shown each batch's results and feed.


class Tally:
    """One evaluation under way: the mean loss over its batches' labels, and what the objective's judge gathers."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self.judge, self._sums = objective, objective.judge(), np.zeros(2)

    def add(self, results: Arrays, feed: Arrays) -> None:
        terms = self._objective.terms(feed)
        self._sums += terms, float(results[LOSS]) * terms
        self.judge.add(results, feed)

    def figures(self, ranks: Ranks) -> dict[str, Any]:
        terms, total = map(math.fsum, ranks.gathered(*self._sums).T)
        if not terms:
            raise InputError("there is nothing to evaluate on: no example has a label that counts")
        return {LOSS: total / terms, SCORED: int(terms), **self.judge.figures(total / terms, ranks)}


class Evaluator:
    """Computes a loss and its judge's measures. It is only good until the weights next change or move.

    Args:
        weights: A session's are read where they lie, and are moved to its spill file if that leaves too little room.
    """

    def __init__(self, model: Model, objective: Objective, weights: Weights, options: Options) -> None:
        self._model, self._objective, self._weights, self._options = model, objective, weights, options
        self._may_spill = options.spill
        self._session: Session | None = None
        self._idle_bytes = 0
        self._targets: Mapping[str, Target] = {}

    def figures(self, batches: Iterable[Arrays], ranks: Ranks, watcher: Watcher | None = None) -> dict[str, Any]:
        """The loss and the judge's measures, over every label of every rank's batches."""
        tally = Tally(self._objective)
        with ranks.together():
            for feed in map(self._objective.completed, batches):
                tally.add(results := self._results(feed), feed)
                if watcher:
                    watcher(tally.judge, results, feed)
                del feed, results  # The budget has room for one batch.
            return tally.figures(ranks)

    def _results(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        try:
            return self._session_for(feed).run(feed)
        except BudgetError as error:
            minimum = error.minimum_bytes + self._idle_bytes
        if self._may_spill and isinstance(self._weights, State):
            self._may_spill = False
            self.close()
            self._weights.spill_all()
            return self._results(feed)
        raise BudgetError(
            f"evaluating this batch takes {format_size(minimum)} ({minimum} bytes) with the optimizer's state; "
            "raise the budget to that, or use a smaller batch",
            minimum,
        )

    def _session_for(self, feed: Mapping[str, Array]) -> Session:
        targets = self._objective.targets(feed)
        if self._session is None or targets != self._targets:
            self.close()
            weights = self._weights.in_place() if isinstance(self._weights, State) else self._weights
            in_memory = [name for name, weight in weights.items() if isinstance(stored_form(weight), InMemory)]
            self._idle_bytes = _idle_bytes(self._model, weights, in_memory)
            self._session = _open_session(
                self._model, self._objective, targets, weights, self._options, self._idle_bytes
            )
            self._targets = targets
        return self._session

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None


def evaluation_budget(
    model: Model, objective: Objective, state: State, options: Options, batches: Sequence[Shapes], wanted_bytes: int
) -> int:
    """A budget in which every evaluation of these batches will work: `wanted_bytes`, or else more. It runs nothing."""
    nowhere = OpenFile(os.devnull)
    types = {name: state.current[name].type for name in state.changing}
    moved = {name: FileWeight(nowhere, 0, x) if options.spill else ZeroWeight(x) for name, x in types.items()}
    weights = state.seen_with(moved)
    idle_bytes = _idle_bytes(model, weights, () if options.spill else types)
    with closing(_open_session(model, objective, objective.targets({}), weights, options, 0)) as session:
        while True:
            session.budget = max(wanted_bytes - idle_bytes, 1)
            try:
                for shapes in batches:
                    session.plan(objective.completed_shapes(shapes))
            except BudgetError as error:
                wanted_bytes = error.minimum_bytes + idle_bytes
            else:
                return wanted_bytes


def judging_session(model: Model, objective: Objective, options: Options) -> Session:
    """A session that gives the loss of a model's own weights, and what the objective's judge reads."""
    return _open_session(model, objective, objective.targets({}), model.store, options, 0)


def _idle_bytes(model: Model, weights: Weights, in_memory: Iterable[str]) -> int:
    """What the trainer has in memory and the plan does not count: the optimizer's state, and the ends of pages."""
    sizes = ((stored_form(weights[name]).nbytes, name in model.graph.parameters) for name in in_memory)
    return sum(aligned(nbytes, mmap.PAGESIZE) - nbytes * is_read for nbytes, is_read in sizes)


def _open_session(
    model: Model,
    objective: Objective,
    targets: Mapping[str, Target],
    weights: Weights,
    options: Options,
    idle_bytes: int,
) -> Session:
    build = partial(_judging_graph, objective=objective)
    if isinstance(options.budget, int):
        options = replace(options, budget=max(options.budget - idle_bytes, 1))
    return Session(build(model.graph, targets), weights, options, partial(graph_for, model, targets, build))


def _judging_graph(model: Graph, targets: Mapping[str, Target], objective: Objective) -> Graph:
    builder = GraphBuilder()
    with builder.active():
        outputs, batch, loss = forward(builder, without_dropout(replace(model, updates={})), targets, objective.loss)
        results = {LOSS: loss, **objective.judge().results(outputs, batch)}
    return builder.finish(results)
