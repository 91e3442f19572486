"""Judging the weights of a trainer where they lie, in the memory that its step leaves."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from holdall import ops
from holdall.budget import format_size
from holdall.errors import BudgetError, InputError
from holdall.ir.graph import Graph, Node
from holdall.ir.types import Array
from holdall.ir.weights import Weights
from holdall.model import Model
from holdall.ops.builder import GraphBuilder
from holdall.ops.pointwise import LESS_EQUAL, MULTIPLY, UNIFORM, WHERE
from holdall.ops.tensor import Tensor
from holdall.ranks import Ranks
from holdall.rewrite.matching import Copier, operands, rewritten, viewed
from holdall.runtime import Options, Session
from holdall.runtime.state import InMemory
from holdall.train.losses import LABELS
from holdall.train.objectives import NamedObjective, Objective
from holdall.train.step import LOSS, Target, forward, graph_for

CORRECT = "correct"


class Evaluator:
    """It is only good until the weights next change or move."""

    def __init__(self, model: Model, objective: Objective, weights: Weights, options: Options) -> None:
        self._model, self._objective, self._weights = model, objective, weights
        self._build = partial(_judging_graph, objective=objective)
        idle = (weight for name, weight in weights.items() if name not in model.graph.parameters)
        self._idle_bytes = sum(weight.nbytes for weight in idle if isinstance(weight, InMemory))
        budget = options.budget
        self._options = (
            replace(options, budget=max(budget - self._idle_bytes, 1)) if isinstance(budget, int) else options
        )
        self._session: Session | None = None
        self._targets: Mapping[str, Target] = {}

    def figures(self, batches: Iterable[Mapping[str, Array]], ranks: Ranks) -> dict[str, float]:
        """Means over every label of every rank's batches, so a short batch counts for less."""
        sums = np.zeros(3)
        with ranks.together():
            for batch in batches:
                sums += self._sums(self._objective.completed(batch))
            terms, loss, correct = map(math.fsum, ranks.gathered(*sums).T)
        if not terms:
            raise InputError("there is nothing to evaluate on: no batch has a label that counts")
        figures = {"loss": loss / terms}
        if self._objective.name == "cross_entropy":
            figures["accuracy"] = correct / terms
        if self._objective.name == "causal_lm":
            figures["perplexity"] = math.inf if loss / terms > math.log(sys.float_info.max) else math.exp(loss / terms)
        return figures

    def _sums(self, feed: Mapping[str, Array]) -> tuple[int, float, int]:
        try:
            results = self._session_for(feed).run(feed)
        except BudgetError as error:
            minimum = error.minimum_bytes + self._idle_bytes
            raise BudgetError(
                f"evaluating this batch takes {format_size(minimum)} ({minimum} bytes) with the optimizer's state; "
                "raise the budget to that, or use a smaller batch",
                minimum,
            ) from None
        terms = self._objective.terms(feed)
        return terms, float(results[LOSS]) * terms, int(results.get(CORRECT, 0))

    def _session_for(self, feed: Mapping[str, Array]) -> Session:
        targets = self._objective.targets(feed)
        if self._session is None or targets != self._targets:
            self.close()
            graph, rebuild = (
                self._build(self._model.graph, targets),
                partial(graph_for, self._model, targets, self._build),
            )
            self._session, self._targets = Session(graph, self._weights, self._options, rebuild), targets
        return self._session

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None


def _judging_graph(model: Graph, targets: Mapping[str, Target], objective: Objective) -> Graph:
    builder = GraphBuilder()
    with builder.active():
        outputs, batch, loss = forward(builder, _without_dropout(replace(model, updates={})), targets, objective.loss)
        results = {LOSS: loss}
        if isinstance(objective, NamedObjective) and objective.name == "cross_entropy":
            # An ignored label is no class, so it is never hit.
            results[CORRECT] = ops.sum(ops.equal(ops.argmax(objective.judged(outputs), -1), batch[LABELS]))
    return builder.finish(results)


def _without_dropout(graph: Graph) -> Graph:
    """`dropout` gives where(p <= uniform draws, x * scale, 0)."""

    def rule(node: Node, copy: Copier) -> list[Tensor] | None:
        match operands(node.outputs[0], WHERE):
            case (kept, scaled_up, _) if (compared := operands(kept, LESS_EQUAL)) and (
                x := operands(scaled_up, MULTIPLY)
            ):
                return [copy(x[0])] if operands(viewed(compared[1]), UNIFORM) else None
        return None

    return rewritten(graph, rule).pruned()
