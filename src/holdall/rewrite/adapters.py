"""Low-rank adapters in a graph: a weight W acts as W + scale * left @ right, and that sum is never made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from holdall import ops
from holdall.base.errors import InputError
from holdall.ir.graph import Graph, Node, Value
from holdall.ir.weights import Weights
from holdall.ops.builder import GraphBuilder
from holdall.ops.experts import ExpertMatmul, expert_linear
from holdall.ops.functional import RANDOM_KEY, dropped, keyed_uniform
from holdall.ops.indexing import Take
from holdall.ops.interpreter import apply
from holdall.ops.products import Matmul
from holdall.ops.tensor import Tensor
from holdall.ops.views import Reshape, Transpose
from holdall.ops.windows import Conv
from holdall.rewrite.matching import Copier, origin, rewritten

_KEY = str(RANDOM_KEY.name)
_KEYS_APART = 1 << 44  # From one layer's keys for dropout to the next's, and from those of the model's own dropout.


class Rows(Enum):
    """What a layer takes the rows of its weight for."""

    OUTPUTS = auto()  # As PyTorch's linear layers and convolutions do.
    INPUTS = auto()
    TOKENS = auto()  # An embedding looks them up.
    EXPERTS = auto()  # The weight is a stack of linear layers, and each factor a stack of theirs.


class Factors(NamedTuple):
    """The names of one weight's two factors, which are [rows, rank] and [rank, all the weight's other axes]."""

    left: str
    right: str
    scale: float

    @classmethod
    def of(cls, name: str, rows: Rows, scale: float) -> Factors:
        """Names the factors of a weight. As in PEFT, A is the one that meets the input."""
        a, b = f"{name}/lora_A", f"{name}/lora_B"
        return cls(b, a, scale) if rows in (Rows.OUTPUTS, Rows.EXPERTS) else cls(a, b, scale)


def _applied(node: Node) -> tuple[Value, Value, Rows] | None:
    """For a layer that can take an adapter: its weight, the view of it that it reads, and its `Rows`."""
    match node.primitive, node.inputs:
        case Conv(groups=1, relu=False), (_, kernel, *_):
            maker, sources = origin(kernel)
            is_lifted = isinstance(maker, Reshape) and sources[0].type.shape[:2] == kernel.type.shape[:2]  # From 1-D.
            return sources[0] if is_lifted else kernel, kernel, Rows.OUTPUTS
        case Matmul(batch=0, terms=1, relu=False), (_, matrix, *_) if matrix.type.rank == 2:
            maker, sources = origin(matrix)
            return (sources[0], matrix, Rows.OUTPUTS) if isinstance(maker, Transpose) else (matrix, matrix, Rows.INPUTS)
        case ExpertMatmul(backwards=False), (_, stack, _):
            return stack, stack, Rows.EXPERTS
        case Take(), (table, *_) if table.type.rank == 2:
            return table, table, Rows.TOKENS
    return None


def adaptable(graph: Graph) -> dict[str, list[Rows]]:
    """The weights that nothing but linear layers, experts, convolutions and embeddings read, and how each does."""
    uses = graph.use_counts()
    layers: defaultdict[Value, list[tuple[Value, Rows]]] = defaultdict(list)
    for node in graph.nodes:
        if (applied := _applied(node)) and applied[0].name in graph.parameters:
            layers[applied[0]].append(applied[1:])
    found = {}
    for weight, readers in layers.items():
        views = {view for view, _ in readers} - {weight}
        if uses[weight] + sum(uses[each] - 1 for each in views) == len(readers):
            found[weight.name] = [rows for _, rows in readers]
    return found


def adapted(graph: Graph, adapters: Mapping[str, Factors], factors: Weights, dropout: float = 0) -> Graph:
    """The graph with the adapters beside their layers. `dropout` is on what the adapters read, as in PEFT."""
    uses, layers = graph.use_counts(), adaptable(graph)
    if lost := [x for x in adapters if x not in layers and x in graph.parameters and uses[graph.parameters[x].value]]:
        raise InputError(f"{lost[0]!r} has an adapter, but this graph reads it in no plain layer; merge the adapter")
    builder = GraphBuilder()
    tensors = {name: builder.parameter(name, weight.type, True) for name, weight in factors.items()}
    own_key = builder.parameter(_KEY, RANDOM_KEY.type, False) if dropout and _KEY not in graph.parameters else None
    numbers = iter(range(1, len(graph.nodes) + 1))

    def rule(node: Node, copy: Copier) -> list[Tensor] | None:
        applied = _applied(node)
        if applied is None or applied[0].name not in adapters:
            return None
        (weight, view, rows), x = applied, copy(node.inputs[0])
        adapter = adapters[weight.name]
        left, right = tensors[adapter.left], tensors[adapter.right]
        frozen = apply(node.primitive, *map(copy, node.inputs))
        with builder.named(f"{node.name}/lora", node.hints):
            if dropout and rows != Rows.TOKENS:
                key = copy(graph.parameters[_KEY].value) if own_key is None else own_key
                x = dropped(x, dropout, keyed_uniform(x.shape, key + next(numbers) * _KEYS_APART))
            if isinstance(node.primitive, Conv):
                narrow = apply(node.primitive, x, ops.reshape(right, (-1, *view.type.shape[1:])))
                return [frozen + ops.moveaxis(_scaled(ops.moveaxis(narrow, 1, -1), adapter.scale) @ left.T, -1, 1)]
            if rows == Rows.EXPERTS:
                chosen = copy(node.inputs[2])
                return [frozen + expert_linear(_scaled(expert_linear(x, right, chosen), adapter.scale), left, chosen)]
            down, up = (right.T, left.T) if rows == Rows.OUTPUTS else (left, right)
            narrow = ops.take(down, copy(node.inputs[1]), 0) if rows == Rows.TOKENS else x @ down
            return [frozen + _scaled(narrow, adapter.scale) @ up]

    def advance_key() -> None:
        if dropout and _KEY not in builder.updates:
            builder.updates[_KEY] = Tensor(builder.parameters[_KEY].value) + 1

    return rewritten(graph, rule, builder, advance_key)


def _scaled(narrow: Tensor, scale: float) -> Tensor:
    return narrow if scale == 1 else narrow * scale
