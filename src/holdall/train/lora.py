"""Low-rank adapters: a frozen weight W acts as W + left @ right, and only the two thin factors train."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from holdall import ops
from holdall.api.model import Model, transformed
from holdall.ir.graph import Graph, Node, Value
from holdall.ir.sizes import typical
from holdall.ir.types import Array, ValueType
from holdall.ir.weights import CHUNK_BYTES, Weight, Weights, ZeroWeight
from holdall.ops.builder import GraphBuilder
from holdall.ops.interpreter import apply, at_once
from holdall.ops.products import Matmul
from holdall.ops.tensor import Tensor
from holdall.ops.views import Reshape, Transpose
from holdall.ops.windows import Conv
from holdall.rewrite.matching import Copier, origin, rewritten
from holdall.train.fresh import fresh_weight


class Adapter(NamedTuple):
    """The names of one weight's two factors, which are [rows, rank] and [rank, all the weight's other axes]."""

    left: str
    right: str


def _applied(node: Node) -> tuple[Value, bool] | None:
    """What a linear layer or a convolution applies to its input, and whether that has a row for each output."""
    match node.primitive, node.inputs:
        case Conv(groups=1, relu=False), (_, kernel, *_):
            maker, sources = origin(kernel)
            is_lifted = isinstance(maker, Reshape) and sources[0].type.shape[:2] == kernel.type.shape[:2]  # From 1-D.
            return sources[0] if is_lifted else kernel, True
        case Matmul(batch=0, terms=1, relu=False), (_, matrix, *_) if matrix.type.rank == 2:
            maker, sources = origin(matrix)
            return (sources[0], True) if isinstance(maker, Transpose) else (matrix, False)
    return None


def adaptable(graph: Graph) -> dict[str, bool]:
    """The weights that only linear layers and convolutions read, and for each whether its rows are outputs."""
    uses = graph.use_counts()
    layers: defaultdict[Value, list[Node]] = defaultdict(list)
    rows_are_outputs = {}
    for node in graph.nodes:
        if (applied := _applied(node)) and applied[0].name in graph.parameters:
            layers[applied[0]].append(node)
            rows_are_outputs[applied[0]] = applied[1]
    found = {}
    for weight, nodes in layers.items():
        views = {node.inputs[1] for node in nodes} - {weight}
        if uses[weight] + sum(uses[each] - 1 for each in views) == len(nodes):
            found[weight.name] = rows_are_outputs[weight]
    return found


def matrix_shape(weight: Weight) -> tuple[int, int]:
    rows, *others = map(typical, weight.type.shape)
    return rows, math.prod(others)


class Adapters:
    """The factors of all adapted weights. As in PEFT, A meets the input and is random, and B starts at zero."""

    def __init__(self, store: Weights, rows_are_outputs: Mapping[str, bool], rank: int, key: int) -> None:
        self.of: dict[str, Adapter] = {}
        self.factors: dict[str, Weight] = {}
        for index, (name, is_mirrored) in enumerate(rows_are_outputs.items()):
            dtype, (rows, columns) = store[name].type.dtype, matrix_shape(store[name])
            down, up = ((rank, columns), (rows, rank)) if is_mirrored else ((rows, rank), (rank, columns))
            a, b = f"{name}/lora_A", f"{name}/lora_B"
            self.factors[a] = fresh_weight(down, dtype, math.prod(down) // rank, key + index)
            self.factors[b] = ZeroWeight(ValueType(dtype, up))
            self.of[name] = Adapter(b, a) if is_mirrored else Adapter(a, b)

    def added_to(self, model: Model) -> Model:
        return transformed(model, partial(_adapted, adapters=self.of, factors=self.factors), self.factors)

    def merged(self, weights: Weights) -> dict[str, Weight]:
        return {name: Merged(weights[name], weights[x.left], weights[x.right]) for name, x in self.of.items()}


def _adapted(graph: Graph, adapters: Mapping[str, Adapter], factors: Weights) -> Graph:
    builder = GraphBuilder()
    tensors = {name: builder.parameter(name, weight.type, True) for name, weight in factors.items()}

    def rule(node: Node, copy: Copier) -> list[Tensor] | None:
        applied = _applied(node)
        if applied is None or applied[0].name not in adapters:
            return None
        (weight, rows_are_outputs), x = applied, copy(node.inputs[0])
        left, right = (tensors[name] for name in adapters[weight.name])
        frozen = apply(node.primitive, *map(copy, node.inputs))
        with builder.named(f"{node.name}/lora", node.hints):
            if isinstance(node.primitive, Conv):
                narrow = apply(node.primitive, x, ops.reshape(right, (-1, *node.inputs[1].type.shape[1:])))
                return [frozen + ops.moveaxis(ops.linear(ops.moveaxis(narrow, 1, -1), left), -1, 1)]
            return [frozen + (x @ right.T @ left.T if rows_are_outputs else x @ left @ right)]

    return rewritten(graph, rule, builder)


class Merged(Weight):
    """A weight with its adapter added, a few rows at a time as it is read."""

    def __init__(self, base: Weight, left: Weight, right: Weight) -> None:
        self.type, self._base, self._left, self._right = base.type, base, left, right

    def array(self) -> Array:
        raw = np.empty(self.nbytes, np.uint8)
        self.read_into(raw)
        return self.shaped(raw)

    def read_into(self, target: Array, start: int = 0) -> None:
        left, right, end = self._left.array(), self._right.array(), start + len(target)
        row_bytes = right[0].nbytes
        step, last = max(CHUNK_BYTES // 4 // row_bytes, 1), -(-end // row_bytes)
        for top in range(start // row_bytes, last, step):
            factor, offset = left[top : min(top + step, last)], top * row_bytes
            raw = np.empty(len(factor) * row_bytes, np.uint8)
            self._base.read_into(raw, offset)
            with at_once():  # Our own product gives a row the same bits, whichever rows come with it.
                raw.view(self.type.dtype)[:] += ops.matmul(factor, right).numpy().reshape(-1)
            part = raw[max(start - offset, 0) : end - offset]
            target[max(offset - start, 0) :][: len(part)] = part
