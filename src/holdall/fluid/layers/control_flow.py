"""Branches and loops, whose ops go to sub-blocks, and the comparisons that steer them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.eager import nests
from holdall.fluid.framework import Block, default_main_program
from holdall.fluid.layer_helper import LayerHelper
from holdall.fluid.layers.tensor import assign
from holdall.fluid.variable import Variable
from holdall.ir.types import BOOL

__all__ = [
    "While",
    "cond",
    "equal",
    "greater_equal",
    "greater_than",
    "increment",
    "less_equal",
    "less_than",
    "logical_and",
    "logical_not",
    "logical_or",
    "not_equal",
    "while_loop",
]


def _compared(op_type: str, x: Variable, y: Variable, out: Variable | None) -> Variable:
    return LayerHelper(op_type).op_into(out, op_type, {"X": x, "Y": y})


@plain_settings
def less_than(x: Variable, y: Variable, force_cpu: bool | None = None, cond: Variable | None = None) -> Variable:
    """x < y, in a new variable or in `cond`."""
    return _compared("less_than", x, y, cond)


def less_equal(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """x <= y, in a new variable or in `cond`."""
    return _compared("less_equal", x, y, cond)


def greater_than(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """x > y, in a new variable or in `cond`."""
    return _compared("less_than", y, x, cond)


def greater_equal(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """x >= y, in a new variable or in `cond`."""
    return _compared("less_equal", y, x, cond)


def equal(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """x == y, in a new variable or in `cond`."""
    return _compared("equal", x, y, cond)


def not_equal(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
    """x != y, in a new variable or in `cond`."""
    return _compared("not_equal", x, y, cond)


@plain_settings
def logical_and(x: Variable, y: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    """True where both x and y are."""
    return LayerHelper("logical_and", name).op_into(out, "logical_and", {"X": x, "Y": y})


@plain_settings
def logical_or(x: Variable, y: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    """True where x or y is."""
    return LayerHelper("logical_or", name).op_into(out, "logical_or", {"X": x, "Y": y})


@plain_settings
def logical_not(x: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    """True where x is false."""
    return LayerHelper("logical_not", name).op_into(out, "logical_not", {"X": x})


@plain_settings
def increment(x: Variable, value: float = 1.0, in_place: bool = True) -> Variable:
    """x + value, in x's own element type."""
    return LayerHelper("increment").op_into(x if in_place else None, "increment", {"X": x}, step=float(value))


def _checked_condition(condition: Any, user: str) -> Variable:
    if not isinstance(condition, Variable) or condition.dtype != BOOL or set(condition._shape) - {1}:
        raise TypeError(f"the condition of {user} is a Variable that holds one bool, but got {condition!r}")
    return condition


def _outer_names(blocks: Sequence[Block], results: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """The variables from outside that the blocks use in any way, and those that they write."""
    ops, own = [op for block in blocks for op in block.ops], {name for block in blocks for name in block.vars}
    written = [name for op in ops for name in op.output_arg_names if name not in own]
    read = [name for name in (*(name for op in ops for name in op.input_arg_names), *results) if name not in own]
    return [*dict.fromkeys(read + written)], [*dict.fromkeys(written)]


@plain_settings
def cond(
    pred: Variable,
    true_fn: Callable[[], Any] | None = None,
    false_fn: Callable[[], Any] | None = None,
    name: str | None = None,
) -> Any:
    """Runs one of two functions, by `pred`. They nest their results alike; only ops they make are conditional."""
    pred, helper = _checked_condition(pred, "cond"), LayerHelper("cond", name)
    blocks, results = [], []
    for function in (true_fn, false_fn):
        if function is not None and not callable(function):
            raise TypeError(f"cond takes functions, but got a {type(function).__name__}")
        with helper.block.program._sub_block() as block:
            blocks.append(block)
            results.append(function() if function else None)
    ordered = [nests.ordered_like(each, results[0], "a branch of cond", "the other") for each in results]
    names = [[_name(leaf, "cond") for leaf in nests.present_leaves(each)] for each in ordered]
    used, written = _outer_names(blocks, names[0] + names[1])
    outputs = [helper.new_name() for _ in names[0]]
    attrs = {"sub_blocks": [block.idx for block in blocks], "results": names}
    made = helper.block._append_new("cond", {"Cond": pred, "X": used}, attrs, {"Out": outputs, "Written": written})
    return nests.refilled(results[0], made)


def _name(variable: Any, user: str) -> str:
    if not isinstance(variable, Variable):
        raise TypeError(f"{user} works on Variables, but got a {type(variable).__name__}; use fill_constant")
    return variable.name


class While:
    """Runs the ops made under `with loop.block():` while `cond` holds. They pass state on by writing variables."""

    def __init__(self, cond: Variable, is_test: bool = False, name: str | None = None) -> None:
        self.cond_var = _checked_condition(cond, "While")

    @contextmanager
    def block(self) -> Iterator[None]:
        """The ops made inside are the loop's body. One of them must write the condition."""
        program, condition = default_main_program(), self.cond_var.name
        with program._sub_block() as body:
            yield
        used, written = _outer_names([body])
        if condition not in written:
            raise InputError(f"the loop would never end: its block must write {condition!r}, as less_than(cond=) does")
        inputs = {"Cond": condition, "X": [name for name in used if name != condition]}
        program.current_block().append_op("while", inputs, {"Written": written}, {"sub_blocks": [body.idx]})


@plain_settings
def while_loop(
    cond: Callable[..., Variable],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    is_test: bool = False,
    name: str | None = None,
) -> Any:
    """Does `loop_vars = body(*loop_vars)` for as long as `cond(*loop_vars)` holds, and returns the last ones."""
    if not (callable(cond) and callable(body) and isinstance(loop_vars, list | tuple)):
        raise TypeError("while_loop takes two functions, and a list or tuple of Variables")
    if not [_name(leaf, "while_loop") for leaf in nests.leaves(loop_vars)]:
        raise InputError("while_loop needs at least one variable in loop_vars")
    state = nests.mapped(assign, loop_vars)
    going = assign(_checked_condition(cond(*state), "while_loop"))
    with While(going).block():
        following = nests.ordered_like(nests.as_many(body(*state), len(state)), state, "the body", "loop_vars")
        copies = [assign(leaf) for leaf in nests.leaves(following) if _name(leaf, "while_loop")]  # They may swap.
        for new, old in zip(copies, nests.leaves(state), strict=True):
            assign(new, old)
        assign(_checked_condition(cond(*state), "while_loop"), going)
    return state
