"""Primitives that rank entries, and that write rows of a table in other ways than by adding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from holdall.ir.layout import Layout
from holdall.ir.primitive import Backward, Gradients, KernelCall, Primitive
from holdall.ir.sizes import Dim, at_least, product
from holdall.ir.types import BOOL, INT64, ValueType
from holdall.ops.creation import arange, zeros, zeros_like
from holdall.ops.indexing import ScatterAdd, row_numbers, scatter_add, take_rows
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import equal, where
from holdall.ops.reductions import along_rows
from holdall.ops.tensor import Tensor
from holdall.ops.views import expand_dims, reshape

Update: TypeAlias = Literal["replace", "multiply", "maximum", "minimum"]
UPDATES: tuple[Update, ...] = get_args(Update)


@dataclass(frozen=True)
class TopK(Primitive):
    """The positions of the most extreme entries along the last axis, in order. Ties go to the earlier."""

    count: Dim
    smallest: bool

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        dtype, shape = inputs[0]
        fits = dtype != BOOL and at_least(self.count, 0) and at_least(shape[-1], self.count)
        self.require(fits, f"needs {self.count} numbers to choose from", inputs)
        return [ValueType(INT64, (*shape[:-1], self.count))]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return along_rows("top_k", inputs, outputs, self.smallest, work=8)


@dataclass(frozen=True)
class Scatter(Primitive):
    """Combines updates with a table's rows. They come in row-major order, so of two replacements the later stays."""

    update: Update

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require(self.update == "replace" or inputs[0].dtype != BOOL, f"needs numbers to {self.update}", inputs)
        return [inputs[0]]

    def gradient(self, back: Backward) -> Gradients:
        rule = {"replace": _of_replacing, "multiply": _of_multiplying}.get(self.update, _of_choosing)
        return rule(back, *back.inputs[:3])

    def overwrites(self, output: int, index: int) -> bool:
        return index == 0

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        adding = ScatterAdd().call(inputs, outputs)
        return adding._replace(kernel="scatter", attrs=[*adding.attrs, UPDATES.index(self.update)])


def _of_replacing(back: Backward, table: Tensor, rows: Tensor, updates: Tensor) -> Gradients:
    def of_updates() -> Tensor:
        order = reshape(arange(product(rows.shape)), rows.shape)
        last = take_rows(scatter("replace", zeros(table.shape[:1], INT64), rows, order), rows)
        stays = expand_dims(equal(last, order), range(rows.ndim, updates.ndim))
        return where(stays, take_rows(back.grad, rows), 0)

    return back.each(lambda: scatter("replace", back.grad, rows, zeros_like(updates)), None, of_updates)


def _of_multiplying(back: Backward, table: Tensor, rows: Tensor, updates: Tensor) -> Gradients:
    def of_updates() -> Tensor:
        """Each gets the product of the others. Zeros are counted apart, so that nothing is divided by one."""
        zero = equal(updates, 0).astype(table.dtype)
        other_zeros = take_rows(scatter_add(zeros_like(table), rows, zero), rows) - zero
        products = take_rows(back.grad * scatter("multiply", table, rows, updates + zero), rows)
        return where(other_zeros > 0, 0, products / (updates + zero))

    return back.each(lambda: scatter("multiply", back.grad, rows, updates), None, of_updates)


def _of_choosing(back: Backward, table: Tensor, rows: Tensor, updates: Tensor) -> Gradients:
    """The gradients of a maximum or minimum. Ties split evenly."""
    (result,) = back.outputs
    kept, taken = (equal(*pair).astype(table.dtype) for pair in ((table, result), (updates, take_rows(result, rows))))
    share = back.grad / scatter_add(kept, rows, taken)
    return back.each(lambda: share * kept, None, lambda: take_rows(share, rows) * taken)


def scatter(update: Update, table: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    return apply(Scatter(update), table, rows, updates, row_numbers(table))
