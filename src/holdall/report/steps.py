"""A plan's kernel calls in the model's terms, worked out when they are asked for."""

from __future__ import annotations

from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from holdall.compiler.lowered import Signature
from holdall.compiler.summary import Origin
from holdall.ir.types import Array, show_shape
from holdall.plan.problem import live_bytes
from holdall.report.attribution import Phase, attribute


class PlannedCall(NamedTuple):
    """One kernel call of a plan. The figures are for all its `iterations`, and the shapes are of whole operands."""

    name: str
    op: str
    shapes: str
    layer: str
    phase: Phase
    iterations: int
    flops: int
    touched_bytes: int


class PlanSteps:
    """The kernel calls of a plan in their order, each with its layer, phase and cost."""

    def __init__(self, origin: Origin) -> None:
        compiler, bindings, _, sized = origin
        self.bound, self.sized = compiler.bind(bindings), sized
        self.lowered, self.outline = compiler.lowered, sized.outline
        self.attribution = attribute(self.lowered)

    @cached_property
    def calls(self) -> list[PlannedCall]:
        operands = [self._operands(signature) for signature in self.lowered.signatures]
        outline, (layers, phases, _) = self.outline, self.attribution
        steps = []
        for index, iterations, recomputed in zip(outline.calls, outline.iterations, outline.recomputed, strict=True):
            call, flops = self.lowered.calls[index], int(self.bound.flops[index])
            op, (shapes, touched) = self.lowered.signatures[call.signature].kernel, operands[call.signature]
            phase = Phase.RECOMPUTED if recomputed else phases[index]
            steps.append(PlannedCall(call.name, op, shapes, layers[index], phase, iterations, flops, touched))
        return steps

    def _operands(self, signature: Signature) -> tuple[str, int]:
        """The shapes of a call's operands as text, and the bytes that it reads and writes."""
        shapes, sizes = [], []
        for layout in signature.layouts:
            shape = tuple(map(self.bound.number, layout.shape))
            shapes.append(show_shape(shape))
            distinct = [size for size, stride in zip(shape, layout.strides, strict=True) if stride != 0]
            sizes.append(int(np.prod(distinct)) * layout.dtype.itemsize)
        if signature.kernel == "take":  # It reads only the rows that it writes.
            sizes = [min(size, sizes[-1]) for size in sizes]
        reads = signature.input_count
        return f"{_listed(shapes[:reads])} -> {_listed(shapes[reads:])}".lstrip(), sum(sizes)

    def held_bytes(self) -> Array:
        """The bytes held at each position: what lives in the arena, and all that is outside it."""
        sized = self.sized
        spans = np.vstack([sized.lifetimes, sized.rows[sized.arena_rows, 2]]).T.tolist()
        return live_bytes(spans, len(self.outline.calls))[:-1] + sized.fixed_bytes


def _listed(shapes: list[str]) -> str:
    runs = ((shape, len(list(same))) for shape, same in groupby(shapes))
    return " ".join(shape if count == 1 else f"{count}x{shape}" for shape, count in runs)
