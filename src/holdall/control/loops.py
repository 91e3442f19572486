"""The loop: its primitive, its gradient, and how one is recorded."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import compress

from holdall import ops
from holdall.base.errors import InputError
from holdall.control.primitives import Control
from holdall.control.tracing import (
    Closure,
    Inner,
    Site,
    Tracer,
    as_condition,
    common_type,
    custom_gradient_refusal,
    operand_gradients,
    spread,
)
from holdall.ir.layout import replaced
from holdall.ir.primitive import Backward, Gradients
from holdall.ir.sizes import Dim, names_in
from holdall.ir.types import INT64, ValueType
from holdall.ops.creation import grads_or_zeros
from holdall.ops.substitution import replayed
from holdall.ops.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Loop(Control):
    """Runs its body until that says to stop, and gives the last carried values and every iteration's pieces, stacked.

    The inputs are whether to start, the `carried` values, and other operands. The body takes all but the first.
    It gives whether to go on, the next carried values, and that iteration's pieces.
    """

    carried: int = 0

    def gradient(self, back: Backward) -> Gradients:
        """One loop notes the values that each iteration started from, and another runs them again, last to first."""
        self.require_gradient()
        body, count = self.graphs[0], self.carried
        start, initial, fixed = back.inputs[0], back.inputs[1 : 1 + count], back.inputs[1 + count :]
        floats = [x.dtype.kind == "f" for x in initial]
        wanted = [*floats, *back.wanted[1 + count :]]

        def noting(inner: Inner, carried: list[Tensor]) -> list[Tensor]:
            going, *results = replayed(body, [*carried, *fixed], {}).values()
            return [going, *results[:count], going, *carried]

        marks, *history = looped(start, noting, initial)[count:]

        def going_back(inner: Inner, carried: list[Tensor]) -> list[Tensor]:
            index, flowing, totals = carried[0] - 1, carried[1 : 1 + sum(floats)], carried[1 + sum(floats) :]
            of_pieces = [None if grad is None else ops.take(grad, index, 0) for grad in back.grads[count:]]
            operands = [*(ops.take(each, index, 0) for each in history), *fixed]
            parts = operand_gradients(inner, body, operands, [None, *spread(flowing, floats), *of_pieces], wanted)
            return [index > 0, index, *parts[: len(flowing)], *map(ops.add, totals, parts[len(flowing) :])]

        iterations = ops.scalar(marks.shape[0], INT64)
        totals = [*compress([*grads_or_zeros(back)[:count], *map(ops.zeros_like, fixed)], wanted)]
        return [None, *spread(looped(iterations > 0, going_back, [iterations, *totals])[1:], wanted)]


def looped(
    start: Tensor,
    trace: Tracer,
    initial: Sequence[Tensor],
    site: Site | None = None,
    iterations: Callable[[], Dim | None] = lambda: None,
    changing_axes: Collection[tuple[int, int]] = (),
) -> list[Tensor]:
    """The last carried values, and then each piece of all iterations, stacked.

    The tracer gives whether to go on, the next carried values, and the pieces. It is called again, with a name for
    each size that changed, until none does. `iterations` then says how many there will be, if it can.
    `changing_axes` are the values and axes that are known to change.
    """
    closure, start, count = Closure(site), as_condition(start), len(initial)
    site, types = closure.site, [x.type for x in initial]
    for index, axis in changing_axes:
        dtype, shape = types[index]
        types[index] = ValueType(dtype, replaced(shape, axis, site.size(f"loop value {index}.{axis}")))

    def body(inner: Inner, carried: list[Tensor]) -> list[Tensor]:
        going, *others = trace(inner, carried)
        if len(others) < count:
            raise InputError(f"the loop carries {count} values, but its body gives {len(others)}")
        return [as_condition(going), *others]

    while True:
        builder = Inner(closure, body, types, site.numbers or {})
        pairs = zip(types, builder.results[1:], strict=False)
        wider = [common_type([old, new.type], site, f"loop value {i}", set()) for i, (old, new) in enumerate(pairs)]
        if wider == types:
            break
        types = wider
    graph, changing = builder.graph(1 + count), names_in(*site.sizes_in(types))
    _, *given = (value.type for value in graph.outputs.values())
    results = [common_type([x], site, f"result {i}", builder.own_sizes | changing) for i, x in enumerate(given)]
    carried, length = count + len(closure.assigned), site.size("turns") if (known := iterations()) is None else known
    results[carried:] = [ValueType(dtype, (length, *shape)) for dtype, shape in results[carried:]]
    refusal = "a captured loop has no gradient if its values change shape" * bool(changing)
    loop = Loop(tuple(results), site.sizes_in(results), (graph,), custom_gradient_refusal(builder) or refusal, carried)
    return closure.applied(loop, [start, *initial], count)
