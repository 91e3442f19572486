"""`cond` and `while_loop`: Python's own on numbers at hand, and nodes of the graph in a capture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from holdall.base.errors import InputError
from holdall.control.branches import branched
from holdall.control.loops import looped
from holdall.control.tracing import Inner, as_condition
from holdall.eager import nests
from holdall.ir.graph import Value
from holdall.ops.builder import capturing
from holdall.ops.tensor import Tensor, TensorLike, as_tensor


def cond(pred: TensorLike, true_fn: Callable[[], Any], false_fn: Callable[[], Any] | None = None) -> Any:
    """Returns `true_fn()` if the one number in `pred` is not zero, and else `false_fn()`.

    A capture records both, and a run takes one. They must then give tensors that are nested alike and agree in element
    type and rank. Their sizes may differ. They may read any tensor, and read and assign variables.
    """
    functions = [true_fn, (lambda: None) if false_fn is None else false_fn]
    _require_functions("cond", functions)
    if isinstance(pred, bool):
        return _tensors(functions[not pred]())
    pred = as_condition(as_tensor(pred))
    if not isinstance(pred.source, Value):
        return _tensors(functions[not pred]())
    results: list[Any] = []

    def trace(function: Callable[[], Any], inner: Inner, _: list[Tensor]) -> list[Tensor]:
        results.append(_tensors(function()))
        return nests.present_leaves(nests.ordered_like(results[-1], results[0], "one branch of cond", "the other"))

    leaves = branched(pred, [partial(trace, function) for function in functions])
    return nests.refilled(results[0], leaves)


def while_loop(cond: Callable[..., TensorLike], body: Callable[..., Any], loop_vars: Sequence[Any]) -> Any:
    """Does `loop_vars = body(*loop_vars)` for as long as `cond(*loop_vars)` holds, and returns the last ones.

    In a capture, each tensor must keep its element type and rank. If its sizes change, the loop has no gradient.
    """
    _require_functions("while_loop", [cond, body])
    if not isinstance(loop_vars, list | tuple) or not loop_vars:
        raise InputError(f"loop_vars is a list or tuple of one or more tensors, but got {loop_vars!r}")
    first = _tensors(loop_vars)

    def following(values: Sequence[Any]) -> list[Tensor]:
        result = _tensors(nests.as_many(body(*values), len(first)))
        return nests.present_leaves(nests.ordered_like(result, first, "the body of while_loop", "loop_vars"))

    if not capturing():
        values = first
        while as_condition(as_tensor(cond(*values))):
            values = nests.refilled(first, following(values))
        return values

    def trace(inner: Inner, carried: list[Tensor]) -> list[Tensor]:
        leaves = following(nests.refilled(first, carried))
        return [as_tensor(cond(*nests.refilled(first, leaves))), *leaves]

    return nests.refilled(first, looped(as_tensor(cond(*first)), trace, nests.present_leaves(first)))


def _require_functions(name: str, functions: Sequence[object]) -> None:
    if wrong := [each for each in functions if not callable(each)]:
        raise InputError(f"{name} takes functions, such as lambda: x + 1, but got a {type(wrong[0]).__name__}")


def _tensors(nest: Any) -> Any:
    return nests.mapped(lambda leaf: None if leaf is None else as_tensor(leaf), nest)
