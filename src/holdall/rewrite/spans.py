"""Proves that a mask hides all but a band of keys around each query, so that attention can take spans in its place.

The mask is read as a formula, back through views and pointwise nodes, as far as comparisons of a key's position with a
query's. Those cut the distances between the two into a few stretches. If the formula can give only one hiding number in
all stretches but one, that one is the band, and the formula with its comparisons decided is what remains of the mask.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from holdall import ops
from holdall.ir.graph import Value
from holdall.ir.sizes import Dim, Shape, typical
from holdall.ir.types import BOOL, INT64
from holdall.ops.attention import HIDDEN, Limits, Spans
from holdall.ops.creation import Iota, Scalar
from holdall.ops.interpreter import apply, at_once
from holdall.ops.pointwise import ADD, LESS, LESS_EQUAL, SUBTRACT, WHERE, Pointwise
from holdall.ops.slicing import Slice
from holdall.ops.tensor import Tensor
from holdall.ops.views import Broadcast, Reshape, Transpose
from holdall.rewrite.matching import number, origin

MOST_STEPS = 128  # Exporters' formulas take a few dozen.
MOST_NUMBERS = 8
_QUERIES, _KEYS = -2, -1


class _Index(NamedTuple):
    """Where an axis is read: at `start`, plus the position along one of the scores' axes, counted from the last."""

    axis: int | None
    start: Dim = 0


_Place: TypeAlias = tuple[_Index, ...]


class _Linear(NamedTuple):
    """The integer `query` * (the query's position) + `key` * (the key's) + `offset`."""

    query: int
    key: int
    offset: Dim


@dataclass(eq=False)
class _Term:
    """A value as the scores see it. Without `parts` it is taken as it comes."""

    value: Value
    place: _Place
    parts: list[_Term] = field(default_factory=list)
    edge: Dim | None = None  # Of a comparison: its result changes where the key is this far after the query.
    before_edge: bool = False  # Its result for earlier keys.

    def edges(self) -> Iterator[Dim]:
        if self.edge is not None:
            yield self.edge
        for part in self.parts:
            yield from part.edges()


def band_of(mask: Tensor, scores: Shape) -> tuple[Spans, Limits] | None:
    """The spans that an additive mask over `scores` provably comes to, with what is left of it inside them."""
    place = _aligned(mask.shape, tuple(map(_Index, range(-len(scores), 0))))
    term = _Reader().term(mask.value, place)
    edges = sorted(set(term.edges()), key=typical)
    if not edges or not all(isinstance(edge - edges[0], int) for edge in edges):
        return None
    distances = [edges[0] - 1, *edges]  # One from each stretch.
    numbers = [_numbers(term, distance) for distance in distances]
    shown = [index for index, each in enumerate(numbers) if not (each and len(each) == 1 and each[0] <= HIDDEN)]
    fills = {each[0] for index, each in enumerate(numbers) if each and index not in shown}
    if len(shown) != 1 or len(fills) != 1:
        return None
    first, end = [None, *edges][shown[0]], [*edges, None][shown[0]]
    (queries, keys), positions = scores[-2:], ops.arange(scores[-2])
    width = None if first is None or end is None else typical(end - first)
    return Spans(end in (1, keys - queries + 1), width, fills.pop()), Limits(
        ops.scalar(0, INT64) if first is None else positions + first,
        ops.scalar(keys, INT64) if end is None else positions + end,
        mask=None if numbers[shown[0]] == [0] else _decided(term, distances[shown[0]], scores),
    )


def _aligned(shape: Shape, place: _Place) -> _Place:
    """Where an operand that broadcasts is read."""
    own = place[len(place) - len(shape) :]
    return tuple(_Index(None) if size == 1 else index for size, index in zip(shape, own, strict=True))


def _behind_views(value: Value, place: _Place) -> tuple[Value, _Place]:
    """The value that some views show, and where that is read. It stops at a view that merges or splits axes."""
    while True:
        match origin(value):
            case Broadcast(), (x,):
                place = _aligned(x.type.shape, place)
            case Transpose(axes), (x,):
                place = tuple(place[axes.index(axis)] for axis in range(len(axes)))
            case Slice(axis, start, _, 1), (x,):
                place = (*place[:axis], _Index(place[axis].axis, place[axis].start + start), *place[axis + 1 :])
            case Reshape(shape), (x,) if _long_sizes(shape) == _long_sizes(x.type.shape):
                long = (index for size, index in zip(shape, place, strict=True) if size != 1)
                place = tuple([_Index(None) if size == 1 else next(long) for size in x.type.shape])
            case _:
                return value, place
        value = x


def _long_sizes(shape: Shape) -> list[Dim]:
    return [size for size in shape if size != 1]


class _Reader:
    """Reads a formula in a bounded number of steps. What lies beyond them is taken as it comes."""

    def __init__(self) -> None:
        self._steps = iter(range(MOST_STEPS, 0, -1))

    def term(self, value: Value, place: _Place) -> _Term:
        value, place = _behind_views(value, place)
        primitive, inputs = origin(value)
        if not isinstance(primitive, Pointwise) or not next(self._steps, 0):
            return _Term(value, place)
        gap = self._combined(inputs, place, -1) if primitive in (LESS, LESS_EQUAL) else None
        if gap and (gap.query, gap.key) in ((1, -1), (-1, 1)):
            # The comparison holds where key * distance + offset < 0, once an equality is counted into the offset.
            offset = gap.offset - int(primitive == LESS_EQUAL)
            return _Term(value, place, edge=-offset if gap.key > 0 else offset + 1, before_edge=gap.key > 0)
        return _Term(value, place, [self.term(x, _aligned(x.type.shape, place)) for x in inputs])

    def _linear(self, value: Value, place: _Place) -> _Linear | None:
        value, place = _behind_views(value, place)
        if value.type.dtype != INT64 or not next(self._steps, 0):
            return None
        match origin(value):
            case Scalar(word=word), _ if abs(typical(word)) < 2**40:  # So that nothing wraps around.
                return _Linear(0, 0, word)
            case Iota(), _ if place[0].axis in (None, _QUERIES, _KEYS):
                return _Linear(place[0].axis == _QUERIES, place[0].axis == _KEYS, place[0].start)
            case primitive, inputs if primitive in (ADD, SUBTRACT):
                return self._combined(inputs, place, 1 if primitive == ADD else -1)
        return None

    def _combined(self, inputs: tuple[Value, ...], place: _Place, sign: int) -> _Linear | None:
        a, b = (self._linear(x, _aligned(x.type.shape, place)) for x in inputs)
        return a and b and _Linear(a.query + sign * b.query, a.key + sign * b.key, a.offset + sign * b.offset)


def _outcome(term: _Term, distance: Dim) -> bool:
    assert term.edge is not None
    return (typical(distance - term.edge) < 0) == term.before_edge


def _numbers(term: _Term, distance: Dim) -> list[float] | None:
    """The few numbers that a term can be for a key so far after its query, or None if it can be any."""
    if term.edge is not None:
        return [_outcome(term, distance)]
    if (known := number(term.value)) is not None:
        return [known]
    primitive, inputs = origin(term.value)
    choices = [_numbers(part, distance) for part in term.parts]
    found: list[float] | None = None
    if primitive == WHERE and choices and (branches := [choices[1 if each else 2] for each in choices[0] or ()]):
        found = None if None in branches else [each for branch in branches for each in branch or ()]
    elif primitive and choices and None not in choices:
        columns = zip(*itertools.product(*filter(None, choices)), strict=True)
        with at_once():
            operands = [ops.constant(np.array(each, x.type.dtype)) for each, x in zip(columns, inputs, strict=True)]
            found = apply(primitive, *operands).array.tolist()
    if found is None or len(set(found)) > MOST_NUMBERS:
        return [False, True] if term.value.type.dtype == BOOL else None
    # Zeros of both signs are kept apart, since a quotient can tell them apart.
    return list({repr(each): each for each in found}.values())


def _decided(term: _Term, distance: Dim, scores: Shape) -> Tensor:
    """The term for a key so far after its query, with the scores' rank and only those of their sizes that it needs."""
    if term.edge is not None:
        return ops.scalar(_outcome(term, distance), BOOL)
    if term.value.node and any(True for _ in term.edges()):
        return apply(term.value.node.primitive, *(_decided(part, distance, scores) for part in term.parts))
    x = Tensor(term.value)
    for own, (axis, start) in enumerate(term.place):
        if (count := 1 if axis is None else scores[axis]) != x.shape[own]:
            x = apply(Slice(own, start, count, 1), x)
    axes = [index.axis for index in term.place]
    x = ops.transpose(x, sorted(range(x.ndim), key=lambda own: axes[own] or 0))
    return ops.reshape(x, [scores[axis] if axis in axes else 1 for axis in range(-len(scores), 0)])
