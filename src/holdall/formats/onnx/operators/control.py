"""If, Loop and Scan. Each is one node if it can be; otherwise it is spelt out, for numbers that a run measures."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from holdall import ops
from holdall.base.errors import InputError
from holdall.control.branches import branched
from holdall.control.loops import looped
from holdall.formats.onnx.folding import folder, is_known
from holdall.formats.onnx.operators.repeats import repeated, spelt_out, stacked
from holdall.formats.onnx.operators.table import Ints, Subgraph, dims, numbers, operator, require
from holdall.ir.sizes import Dim, larger, must_equal
from holdall.ir.types import BOOL, INT64
from holdall.ops.tensor import Tensor

# From what runs the body, the iteration, the carried values and the operands: whether to go on, and the results.
Step: TypeAlias = Callable[[Callable[..., list[Any]], Tensor, Sequence[Any], Sequence[Tensor]], list[Any]]

MAX_UNROLLED_ITERATIONS = 10_000


@operator("If")
def branch(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Any]:
    if not is_known(condition):
        tracers = [each.tracer(lambda run, *_: run()) for each in (then_branch, else_branch)]
        with contextlib.suppress(InputError):  # The branches differ in rank, or one of them does not fit these shapes.
            return branched(condition, tracers, folder().measurer.site)
    (holds,) = numbers(condition)
    return (then_branch if holds else else_branch).inlined("")


def _is_true(condition: Tensor) -> bool:
    return is_known(condition) and condition.array.dtype == BOOL and bool(condition.array.all())


class _Repeat(NamedTuple):
    """A loop with one limit or none, and `outputs` results. If it `is_steady`, its condition never changes."""

    body: Subgraph
    step: Step
    limits: Sequence[Tensor]
    operands: Sequence[Tensor]
    outputs: int
    is_steady: bool

    def results(self, start: Tensor, initial: Sequence[Any]) -> list[Any]:
        if all(isinstance(each, Tensor) for each in initial):
            with contextlib.suppress(InputError):
                return self._as_node(start, initial)
        return self._unrolled(start, initial)

    def _as_node(self, start: Tensor, initial: Sequence[Tensor]) -> list[Tensor]:
        limits, stops_early = self.limits, [not _is_true(start)]

        def allowed(going: Tensor, iteration: Tensor, limits: Sequence[Tensor]) -> Tensor:
            return going & (iteration < limits[0]) if limits else going

        def trace(run: Callable[..., list[Any]], carried: list[Tensor], inside: list[Tensor]) -> list[Any]:
            going, *results = self.step(run, carried[0], carried[1:], inside[len(limits) :])
            stops_early[0] |= not _is_true(going)
            following = carried[0] + 1
            return [allowed(going, following, inside[: len(limits)]), following, *results]

        def iterations() -> Dim | None:
            return larger(dims(limits[0])[0], 0) if limits and is_known(limits[0]) and not stops_early[0] else None

        zero, tracer = ops.scalar(0, INT64), self.body.tracer(trace, [*limits, *self.operands])
        return looped(allowed(start, zero, limits), tracer, [zero, *initial], folder().measurer.site, iterations)[1:]

    def _unrolled(self, going: Tensor, carried: Sequence[Any]) -> list[Any]:
        count, rows = len(carried), list[Sequence[Tensor]]()
        (limit,) = numbers(self.limits[0]) if self.limits else [MAX_UNROLLED_ITERATIONS + 1]

        def take(iteration: int) -> Sequence[Tensor]:
            nonlocal going, carried
            run = partial(self.body.inlined, f"{iteration}/")
            going, *results = self.step(run, ops.scalar(iteration, INT64), carried, self.operands)
            carried = results[:count]
            return results[count:]

        while len(rows) < limit and numbers(going)[0]:
            certain = math.ceil(limit) if rows and self.is_steady and _is_true(going) else len(rows) + 1
            if certain > MAX_UNROLLED_ITERATIONS:
                raise InputError(f"has to be unrolled, and takes more than {MAX_UNROLLED_ITERATIONS} iterations")
            rows += repeated(take, range(len(rows), certain))
        stacks = map(stacked, zip(*rows, strict=True)) if rows else self.body.empty_stacks(self.outputs - count)
        return [*carried, *stacks]


@operator("Loop")
def loop(limit: Tensor | None, start: Tensor | None = None, *initial: Any, body: Subgraph, outputs: int) -> list[Any]:
    """Imports a Loop. As in ONNX Runtime, the body's condition counts even where the node has none."""

    def step(
        run: Callable[..., list[Any]], iteration: Tensor, carried: Sequence[Any], _: Sequence[Tensor]
    ) -> list[Any]:
        iteration_shape, going_shape = ((1,) * body.input_rank(index) for index in range(2))
        return run(ops.reshape(iteration, iteration_shape), ops.ones(going_shape, BOOL), *carried)

    start = ops.scalar(True, BOOL) if start is None else start
    limits = [] if limit is None else [ops.reshape(limit, ())]
    return _Repeat(body, step, limits, [], outputs, is_steady=body.inputs_behind(0) <= {1}).results(start, initial)


@operator("Scan")
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    opset: int,
    outputs: int,
) -> list[Tensor]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise InputError(f"cannot scan {num_scan_inputs} of its {len(inputs)} inputs")
    if opset < 9:
        require(inputs[0] is None, "Scan with sequence_lens")
        (batch,) = numbers(inputs[1].shape[:1])
        one = partial(scan, num_scan_inputs=num_scan_inputs, scan_input_directions=directions, opset=9, outputs=outputs)
        iterations = spelt_out(batch, "examples in a Scan of opset 8")
        examples = repeated(
            lambda index: one(*(x[index] for x in inputs[1:]), body=body.again(f"{index}/")), iterations
        )
        return [*map(stacked, zip(*examples, strict=True))]
    initial, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    axes, backward = (each or (0,) * num_scan_inputs for each in (scan_input_axes, scan_input_directions))
    lengths = [x.shape[axis] for x, axis in zip(scanned, axes, strict=True)]
    if not all(must_equal(length, lengths[0]) for length in lengths):
        raise InputError(f"needs inputs of one length, but got {', '.join(map(str, lengths))}")

    def step(
        run: Callable[..., list[Any]], iteration: Tensor, carried: Sequence[Any], xs: Sequence[Tensor]
    ) -> list[Any]:
        rows = (
            ops.take(x, -1 - iteration if back else iteration, axis)
            for x, axis, back in zip(xs, axes, backward, strict=True)
        )
        return [ops.scalar(True, BOOL), *run(*carried, *rows)]

    results = _Repeat(body, step, [ops.scalar(lengths[0], INT64)], scanned, outputs, is_steady=True).results(
        ops.scalar(True, BOOL), initial
    )
    stacks = results[len(initial) :]
    settings = (each or (0,) * len(stacks) for each in (scan_output_axes, scan_output_directions))
    placed = (ops.moveaxis(y[::-1] if back else y, 0, axis) for y, axis, back in zip(stacks, *settings, strict=True))
    return [*results[: len(initial)], *placed]
