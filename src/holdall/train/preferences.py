"""Direct preference optimization: a loss on pairs of answers, against the model that the training began from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from holdall import ops
from holdall.api.model import Model, bound_graph, transformed
from holdall.base.errors import InputError
from holdall.data.examples import Origin
from holdall.description.decoder import without_cache
from holdall.description.signature import LABELS, prediction_name, tokens_name
from holdall.formats.merging import adapted_among
from holdall.ir.blocks import BLOCKS
from holdall.ir.encodings import EncodedWeight
from holdall.ir.graph import Graph
from holdall.ir.sizes import typical
from holdall.ir.types import Array
from holdall.ops.builder import GraphBuilder
from holdall.ops.functional import IGNORED_LABEL
from holdall.ops.tensor import Tensor
from holdall.rewrite.dropout import without_dropout
from holdall.runtime.feeds import Shapes
from holdall.system.ranks import Ranks
from holdall.train.judges import SCORES, Arrays, Judge, Tensors, Verdict
from holdall.train.losses import Loss, next_labels, next_token_loss
from holdall.train.metrics import summed
from holdall.train.objectives import NamedObjective
from holdall.train.task import Task

REFERENCE = "reference"  # The output with its losses, and the start of the names of its own weights.


class PreferenceObjective(NamedObjective):
    """TRL's sigmoid loss. Each even row of a batch has a chosen answer, and the next one the rejected answer."""

    def __init__(self, model: Model, loss: Loss) -> None:
        super().__init__(model, loss._replace(name="causal_lm"))
        self.name, self.beta = loss.name, loss.beta

    def margins(self, outputs: Mapping[str, Tensor], labels: Tensor) -> Tensor:
        """By how much more the chosen answer of each pair has gained in log-probability than the rejected one."""
        own = next_token_loss(self.judged(outputs), labels, "none")
        reference = ops.where(ops.not_equal(next_labels(labels), IGNORED_LABEL), outputs[REFERENCE], 0)
        # With an axis for the pairs, unlike with strided slices, the planner can take a few of them at a time.
        gains = ops.sum(ops.stop_gradient(reference) - own, 1).reshape(-1, 2)
        return ops.sum(gains * (1 - 2 * ops.arange(2)).astype(gains.dtype), 1)

    def mean_loss(self, outputs: Mapping[str, Tensor], labels: Tensor) -> Tensor:
        margins = self.beta * self.margins(outputs, labels)
        scored = ops.sum(ops.not_equal(labels[0::2, 1:], IGNORED_LABEL).astype("int64"), 1)
        # Minus the logarithm of the sigmoid, as the cross-entropy of a first class that leads by the margin.
        logits = ops.stack([margins, margins * 0], 1)
        return ops.cross_entropy(logits, ops.where(scored > 0, scored * 0, IGNORED_LABEL))

    def judge(self) -> Judge:
        return PreferenceJudge(self)

    def completed_shapes(self, shapes: Shapes) -> Shapes:
        completed = super().completed_shapes(shapes)
        if (rows := completed[LABELS][0]) % 2:
            raise InputError(f"dpo takes two rows for each pair, but the batch has {rows}; give an even number")
        return completed

    def terms(self, feed: Mapping[str, Array]) -> int:
        return int((feed[LABELS][0::2, 1:] != IGNORED_LABEL).any(1).sum())


class PreferenceJudge(Judge):
    """Counts the pairs whose chosen answer has gained more than the rejected one."""

    metrics = ("accuracy",)

    def __init__(self, objective: PreferenceObjective) -> None:
        self._objective, self._counts = objective, np.zeros(2, np.int64)

    def results(self, outputs: Tensors, batch: Tensors) -> dict[str, Tensor]:
        return {SCORES: self._objective.margins(outputs, batch[LABELS])}

    def add(self, results: Arrays, feed: Arrays) -> None:
        self._counts += int((results[SCORES] > 0).sum()), int(self._objective.terms(feed))

    def figures(self, loss: float, ranks: Ranks) -> dict[str, Any]:
        right, pairs = summed(self._counts, ranks).tolist()
        return {"accuracy": right / pairs}

    def verdicts(self, results: Arrays, feed: Arrays, origins: Sequence[Origin]) -> Iterator[Verdict]:
        for margin in (self._objective.beta * results[SCORES]).tolist():
            yield Verdict(float(np.logaddexp(0, -margin)), {"margin": round(margin, 6)}, margin > 0)


def with_reference(model: Model, task: Task) -> Model:
    """A task's model without dropout, and with each token's loss under the model of before step 1 as an output.

    The two share each weight that does not train, so with new adapters the reference has none of its own. It runs
    first, and its logits are gone before the trained model begins.
    """
    reference = task.judged if adapted_among(task.model.store) else without_cache(task.model)
    trained = {name for name, each in task.working.graph.parameters.items() if each.trainable}
    copies = {f"{REFERENCE}/{name}": reference.store[name] for name in reference.graph.parameters if name in trained}
    return transformed(model, partial(_beside, reference, trained), copies)


def _beside(reference: Model, trained: set[str], graph: Graph) -> Graph:
    shapes, other = {name: x.type.shape for name, x in graph.inputs.items()}, reference.graph
    if shapes != {name: x.type.shape for name, x in other.inputs.items()}:
        other = bound_graph(reference, {name: tuple(map(typical, shape)) for name, shape in shapes.items()})
    other = without_dropout(replace(other, outputs={REFERENCE: other.outputs[prediction_name(other)]}, updates={}))
    graph, builder = without_dropout(replace(graph, updates={})), GraphBuilder()
    with builder.active():
        builder.include(replace(graph, nodes=(), outputs={}))  # Its inputs and weights, since the reference runs first.
        feed = {name: Tensor(value) for name, value in builder.inputs.items()}
        for name, each in other.parameters.items():
            own = f"{REFERENCE}/{name}" if name in trained else name
            known = builder.parameters.get(own)
            feed[name] = Tensor(known.value) if known else builder.parameter(own, each.value.type, False)
            if name in trained and isinstance(x := reference.store[name], EncodedWeight) and x.encoding in BLOCKS:
                # A product with blocks rounds its input, unlike that with the trained twin. A sum is plain numbers.
                feed[name] = feed[name] + 0
        inputs = {**other.inputs, **{name: each.value for name, each in other.parameters.items()}}
        logits = builder.include(replace(other, inputs=inputs, parameters={}), feed=feed)[REFERENCE]
        before = {REFERENCE: next_token_loss(logits, feed[tokens_name(graph)].astype("int64"), "none")}
        outputs = builder.include(graph)
    return builder.finish(outputs | before)
