"""A call traced by `torch.export`, with the sizes for which the trace holds."""

from __future__ import annotations

import bisect
import functools
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any, NamedTuple

import torch

from holdall.base.errors import InputError, first_line
from holdall.torch.calls import Axes, Call, named_outputs

SMALLEST_TRACED = 2  # PyTorch traces for sizes from 2 on, and such a trace serves 0 and 1 too.
_LARGEST_BOUND = 2**31  # A bound above this is only that of PyTorch's own indices.
_PROBED_SIZES = 64


class Extent(NamedTuple):
    """What one axis of an input may be. Axes with the same `symbol` are equal."""

    symbol: str
    least: int
    most: int | None


class Trace(NamedTuple):
    """A traced program, which returns the `outputs` and then each of the module's buffers as the call leaves it."""

    program: Any
    outputs: list[str]
    extents: dict[tuple[str, int], Extent]


@contextmanager
def quietly() -> Iterator[None]:
    """Silences the exporter, which warns of much that has no bearing, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for each, mode in modes.items():
            each.training = mode


def traced(call: Call, axes: Axes) -> Trace:
    outputs: list[str] = []

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = call.module

        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            results = named_outputs(call.run(dict(zip(call.inputs, tensors, strict=True))))
            outputs[:] = results
            return (*results.values(), *(buffer.clone() for buffer in self.module.buffers()))

    shapes = tuple(dict.fromkeys(axes.get(name, ()), torch.export.Dim.AUTO) or None for name in call.inputs)
    # Copies, since one tensor given twice would become one input.
    examples = tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in call.inputs.values())
    with torch.enable_grad():
        program = torch.export.export(Flat(), examples, dynamic_shapes=(shapes,), strict=False)
    return Trace(program, outputs, _extents(program, list(call.inputs)))


def _extents(program: Any, names: Sequence[str]) -> dict[tuple[str, int], Extent]:
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    extents, extent_of = {}, functools.cache(_extent)
    for name, given in zip(names, program.graph_signature.user_inputs, strict=True):
        for axis, size in enumerate(placeholders[given].meta["val"].shape):
            if isinstance(size, torch.SymInt) and (extent := extent_of(size.node.expr, size.node.shape_env)):
                extents[name, axis] = extent
    return extents


def _extent(size: Any, sizes: Any) -> Extent | None:
    """The range of sizes for which a trace holds, or None if it is no range, as when the length must be even."""
    if not size.free_symbols or any(size.coeff(symbol) != 1 for symbol in size.free_symbols):
        return None
    if not size.is_symbol:
        return Extent(str(size), 0, None)
    bounds = sizes.var_to_range[size]
    least, most = int(bounds.lower), int(bounds.upper) if bounds.upper < _LARGEST_BOUND else None
    conditions = [each for each in {sizes.replace(x.expr) for x in sizes.guards} if each.free_symbols == {size}]

    def holds(number: int) -> bool:
        return all(each.subs(size, number) for each in conditions)

    def is_beyond(number: int) -> bool:
        """Whether the trace ends before this size. At a lone failing one, only a tensor's layout would differ."""
        return not holds(number) and not holds(number + 1)

    if least <= SMALLEST_TRACED or holds(least - 1):  # The second is so for a sum of two sizes.
        least = 0
    traced = range(max(int(bounds.lower), SMALLEST_TRACED), (most or _LARGEST_BOUND) + 1)
    if not all(map(holds, traced[:_PROBED_SIZES])):
        return None
    # A module that works in chunks or windows keeps its course up to some number that its conditions name.
    marks = {abs(int(x)) for each in conditions for x in each.atoms() if x.is_Integer} | {2**k for k in range(21)}
    suspects = sorted(near for mark in marks for near in (mark - 1, mark, mark + 1) if near in traced)
    if (failing := next(filter(is_beyond, suspects), None)) is not None:
        most = traced[bisect.bisect(range(traced.start, failing), False, key=is_beyond) - 1]
    return Extent(str(size), least, most)


def refusal(error: BaseException) -> InputError:
    """Makes one line of the reason why an export failed, which the exporter wraps in pages of advice."""
    while error.__cause__ and type(error).__module__.startswith("torch.onnx"):
        error = error.__cause__
    return InputError(f"PyTorch cannot export the module with these inputs: {summary(error)}")


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error, 300)}"
