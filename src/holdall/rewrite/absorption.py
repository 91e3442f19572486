"""Lets a few queries attend to a sequence without projecting each of its positions to a key and a value.

For one head, query @ (x @ w).T is (query @ w.T) @ x.T, and weights @ (x @ w) is (weights @ x) @ w. In the last layer of
a classifier, which has one query, that saves six products over the whole sequence in each training step.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from holdall import ops
from holdall.ir.graph import Graph, Node, Value
from holdall.ir.sizes import Dim, typical
from holdall.ops.attention import HEADS_INSIDE, Attention
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import ADD
from holdall.ops.products import Matmul
from holdall.ops.tensor import Tensor
from holdall.ops.views import Reshape, Transpose, transposed
from holdall.rewrite.matching import Copier, either_order, operands, origin, rewritten

LEAST_GAIN = 4  # In arithmetic. The products that are left are small, and so slower.
_FOR_EACH_LEADING = Matmul(batch=1, rows=2, terms=1)


class _Projection(NamedTuple):
    """x[batch, positions, width] @ weight + bias, split into heads."""

    x: Value
    weight: Value
    bias: Value | None


def absorb_projections(graph: Graph) -> Graph:
    uses = graph.use_counts()
    found = {node: pair for node in graph.nodes if (pair := _projections(node, uses))}

    def rule(node: Node, copy: Copier) -> list[Tensor] | None:
        # Nothing reads the statistics, so the result stands in for them.
        return [_attended(node, *found[node], copy)] * 2 if node in found else None

    return rewritten(graph, rule) if found else graph


def _projections(node: Node, uses: Counter[Value]) -> tuple[_Projection, _Projection] | None:
    """The projections that make an attention's keys and values, if it is much cheaper without them."""
    if not isinstance(node.primitive, Attention) or uses[node.outputs[1]]:
        return None
    if node.inputs[0].type.shape[1] != node.inputs[1].type.shape[1]:
        return None
    keys, values = (_projection(each, uses) for each in node.inputs[1:3])
    queries, (_, _, positions, features) = node.inputs[0].type.shape[2], node.inputs[1].type.shape
    if not (keys and values and isinstance(queries, int)):
        return None
    with_keys, without = typical(positions * features), queries * typical(positions + features)
    return (keys, values) if 0 < LEAST_GAIN * without <= with_keys else None


def _projection(heads: Value, uses: Counter[Value]) -> _Projection | None:
    for split in operands(heads, Transpose(HEADS_INSIDE)):
        primitive, sources = origin(split)
        if not isinstance(primitive, Reshape) or sources[0].type.shape[:-1] != split.type.shape[:2]:
            return None
        whole = sources[0]
        for product, bias in [*either_order(operands(whole, ADD)), (whole, None)]:
            factors = operands(product, Matmul(batch=0, rows=2, terms=1))
            fits = product.type == whole.type and (bias is None or bias.type.shape == whole.type.shape[-1:])
            if len(factors) == 2 and fits and all(uses[each] == 1 for each in (heads, split, whole, product)):
                return _Projection(*factors, bias)
    return None


def _attended(node: Node, keys: _Projection, values: _Projection, copy: Copier) -> Tensor:
    attention, query = node.primitive, copy(node.inputs[0])
    assert isinstance(attention, Attention)
    key_features, value_features = (each.type.shape[3] for each in node.inputs[1:3])
    heads = query.shape[1]

    def by_head(x: Tensor, weight: Tensor) -> Tensor:
        return ops.swapaxes(apply(_FOR_EACH_LEADING, ops.swapaxes(x, 0, 1), weight), 0, 1)

    def split(weight: Value, features: Dim) -> Tensor:
        return ops.swapaxes(ops.reshape(copy(weight), (weight.type.shape[0], heads, features)), 0, 1)

    pulled_back = by_head(query, transposed(split(keys.weight, key_features)))
    scores = apply(_FOR_EACH_LEADING, pulled_back, transposed(copy(keys.x)))
    if keys.bias:  # The softmax cancels it, but it has to stay among the weights that train.
        scores = scores + ops.sum(query * ops.reshape(copy(keys.bias), (heads, 1, key_features)), -1, keepdims=True)
    limits = attention.limits([*map(copy, node.inputs[3:])])
    mask = attention.whole_mask(limits, scores.shape[3], scores.dtype)
    weights = attention.dropped(_weights(attention, scores * attention.scale, mask), limits)
    result = by_head(apply(_FOR_EACH_LEADING, weights, copy(values.x)), split(values.weight, value_features))
    if values.bias is None:
        return result
    return result + ops.sum(weights, -1, keepdims=True) * ops.reshape(copy(values.bias), (heads, 1, value_features))


def _weights(attention: Attention, scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return ops.softmax(scores)
    if not attention.zero_empty_rows:
        return ops.softmax(scores + mask)
    # A NaN that was made and then replaced would still reach the gradient.
    is_empty = ops.equal(ops.max(mask, -1, keepdims=True), -math.inf)
    return ops.where(is_empty, 0, ops.softmax(ops.where(is_empty, 0, scores + mask)))
