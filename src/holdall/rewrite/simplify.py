"""Sets of local rules, and the one walk that applies any of them. No bit changes, unless it is aggressive."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence

from holdall import ops
from holdall.ir.graph import RECOMPUTED, Graph, Node, Value
from holdall.ir.primitive import Primitive
from holdall.ops.builder import GraphBuilder
from holdall.ops.interpreter import result_types
from holdall.ops.pointwise import Cast, Copy
from holdall.ops.slicing import Split
from holdall.ops.tensor import Tensor
from holdall.ops.views import Broadcast, Reshape, Transpose
from holdall.rewrite.arithmetic import approximated, identical
from holdall.rewrite.constants import folded
from holdall.rewrite.matching import Copier, origin, rewritten

LocalRule = Callable[[Primitive, tuple[Value, ...]], Tensor | None]  # A simpler form of a node's only result.


def _joined_views(outer: Primitive, inputs: tuple[Value, ...]) -> Tensor | None:
    inner, sources = origin(inputs[0])
    if type(inner) is not type(outer):
        return None
    match outer, inner:
        case Reshape(shape), Reshape():
            return ops.reshape(Tensor(sources[0]), shape)
        case Broadcast(shape), Broadcast():
            return ops.broadcast_to(Tensor(sources[0]), shape)
        case Transpose(second), Transpose(first):
            return ops.transpose(Tensor(sources[0]), [first[axis] for axis in second])
    return None


def _bypassed(primitive: Primitive, inputs: tuple[Value, ...]) -> Tensor | None:
    """The input of a node that changes nothing."""
    x = inputs[0]
    if isinstance(primitive, (Reshape, Broadcast)):
        return Tensor(x) if primitive.shape == x.type.shape else None
    changes_type_only = type(primitive) in (Split, Cast, Copy)
    return Tensor(x) if changes_type_only and primitive.infer([x.type]) == [x.type] else None


RULE_SETS: dict[str, LocalRule] = {
    "layout": _joined_views,
    "dependency": _bypassed,
    "constfold": folded,
    "arithmetic": identical,
}


def simplify(graph: Graph, rule_sets: Collection[str], aggressive: bool) -> Graph:
    is_arithmetic = "arithmetic" in rule_sets
    rules = [RULE_SETS[name] for name in rule_sets] + [approximated] * (aggressive and is_arithmetic)
    builder = _Simplifier(rules, shares=is_arithmetic)
    return rewritten(graph, builder.copied, builder)


class _Simplifier(GraphBuilder):
    """A builder that tries the rules on each node. They are written in ops, so what they make is simplified too."""

    def __init__(self, rules: Sequence[LocalRule], shares: bool) -> None:
        super().__init__()
        self._rules, self._shares = rules, shares
        self._known: dict[Hashable, list[Tensor]] = {}

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._simplest(primitive, tuple(map(self.value_of, inputs)), None)

    def copied(self, node: Node, copy: Copier) -> list[Tensor]:
        return self._simplest(node.primitive, tuple([self.value_of(copy(x)) for x in node.inputs]), node)

    def _simplest(self, primitive: Primitive, values: tuple[Value, ...], original: Node | None) -> list[Tensor]:
        # A recomputed node equals its original, and is there so as not to be shared with it.
        key = primitive, values, self.label is not None and self.label.name.startswith(RECOMPUTED)
        if (known := self._known.get(key)) is not None:
            return known
        for rule in self._rules if values else ():
            if (simpler := rule(primitive, values)) is not None:
                results = [simpler]
                break
        else:
            types = [x.type for x in values]
            if original and types == [x.type for x in original.inputs]:
                results = self._copy(original, values)
            else:
                results = self._add(primitive, values, result_types(primitive, types))
        # Each use of a weight keeps its own transpose, so that each gradient can be made in the weight's layout.
        if self._shares and not (isinstance(primitive, Transpose) and values[0].name in self.parameters):
            self._known[key] = results
        return results
