"""Matrix products, and the epilogue that they share with convolutions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from holdall.base.errors import InputError
from holdall.ir.graph import Origin
from holdall.ir.layout import Layout
from holdall.ir.panels import Panels, split_in_panels
from holdall.ir.primitive import (
    WHOLE,
    Backward,
    Gradients,
    KernelCall,
    Labels,
    Primitive,
    broadcast_shapes,
    same_shape,
    sum_period,
)
from holdall.ir.sizes import product
from holdall.ir.types import ValueType
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import where
from holdall.ops.tensor import Tensor, TensorLike, as_tensor, promoted_pair
from holdall.ops.views import broadcast_to, squeeze, transpose, unbroadcast


@dataclass(frozen=True)
class Bilinear(Primitive):
    """A product of the first two inputs. Further inputs are added to it in order, and then `relu` is applied."""

    max_addends: ClassVar[int] = 2
    relu: bool = field(default=False, kw_only=True)
    origins: tuple[Origin, ...] = field(default=(), kw_only=True, compare=False, repr=False)

    def factor_gradient(self, index: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        raise NotImplementedError

    def gradient(self, back: Backward) -> Gradients:
        grad = where(back.outputs[0] > 0, back.grad, 0) if self.relu else back.grad

        def of_input(index: int) -> Tensor:
            if index < 2:
                return self.factor_gradient(index, grad, *back.inputs[:2])
            return unbroadcast(grad, back.inputs[index].shape)

        return [of_input(index) if wanted else None for index, wanted in enumerate(back.wanted)]


@dataclass(frozen=True)
class Matmul(Bilinear):
    """[batch, rows, terms] times [batch, terms, columns]. The fields count the axes in each group.

    The groups stay apart until the kernel is called, so that a sum over batch and sequence knows its examples.
    """

    batch: int
    rows: int
    terms: int
    is_low_rank: bool = field(default=False, kw_only=True, repr=False)  # It sums at most one block, along one axis.

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require_floats(inputs)
        a, b = inputs[0].shape, inputs[1].shape
        kept, shared = self.batch + self.rows, self.batch + self.terms
        self.require(same_shape(a[: self.batch] + a[kept:], b[:shared]), "the inner sizes must agree", inputs)
        return [ValueType(inputs[0].dtype, a[:kept] + b[shared:])]

    def swapped(self, x: Tensor, leading: int) -> Tensor:
        """The tensor with the first `leading` axes after the batch moved behind the rest."""
        cut = self.batch + leading
        return transpose(x, [*range(self.batch), *range(cut, x.ndim), *range(self.batch, cut)])

    def factor_gradient(self, index: int, grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if index == 0:
            columns = b.ndim - self.batch - self.terms
            return apply(Matmul(self.batch, self.rows, columns), grad, self.swapped(b, self.terms))
        return apply(Matmul(self.batch, self.terms, self.rows), self.swapped(a, self.rows), grad)

    def _matrices(self, index: int, layout: Layout) -> Layout | None:
        leading = self.terms if index == 1 else self.rows
        return layout.merge(*[1] * self.batch, leading, layout.rank - self.batch - leading)

    def accepts(self, index: int, layout: Layout) -> bool:
        return self._matrices(index, layout) is not None

    def overwrites(self, output: int, index: int) -> bool:
        return self.is_low_rank and index >= 2  # A longer sum would keep its running total in the addend's place.

    def matrix(self, index: int, layout: Layout) -> Layout:
        """An operand in a layout that the product accepts, with one axis for its rows and one for its columns."""
        merged = self._matrices(index, layout)
        assert merged
        return merged

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        *operands, result = (self.matrix(index, layout) for index, layout in enumerate((*inputs, *outputs)))
        period = sum_period(inputs[1].shape[self.batch : self.batch + self.terms])
        axes = [[*range(self.batch), *labels] for labels in ("mk", "kn", *["mn"] * (len(inputs) - 1))]
        flops = 2 * product(result.shape) * operands[0].shape[-1]
        return KernelCall("matmul", operands, [result], [period, int(self.relu)], axes, period, flops)


@dataclass(frozen=True)
class PanelMatmul(Matmul):
    """A product whose right factor is a weight stored in `panels`. Lowering makes it, and no graph holds one."""

    panels: Panels

    @classmethod
    def of(cls, product: Primitive, right: Layout, panels: Panels) -> PanelMatmul | None:
        """The product on panels, or None unless its right factor is the whole weight, either way round."""
        if not isinstance(product, Matmul) or product.batch:
            return None
        matrix, plain = product._matrices(1, right), panels.plain_factor
        is_whole = matrix == plain or matrix == plain.transpose((1, 0))
        return cls(0, product.rows, product.terms, panels, relu=product.relu) if is_whole else None

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        call = super().call(inputs, outputs)
        (a, b, *addends), [result] = call.inputs, call.outputs
        # Two dimensions with one label are cut at the outer, unless that has size 1. No cut may fall inside a panel.
        across = ["p" if self.panels.panel_count > 1 else WHOLE] * 2
        labels: list[Labels]
        if b == self.panels.plain_factor:
            *addends, result = map(split_in_panels, (*addends, result))
            b, labels = self.panels.factor, [["m", "k"], ["k", *across], *[["m", *across]] * (len(addends) + 1)]
        else:
            a, b = split_in_panels(a), self.panels.factor.transpose((1, 2, 0))
            labels = [["m", *across], [*across, "n"], *[["m", "n"]] * (len(addends) + 1)]
        return call._replace(inputs=[a, b, *addends], outputs=[result], axes=labels)


@functools.cache
def _by_matrix(rows: int) -> Matmul:
    return Matmul(0, rows, 1)


def matmul(x1: TensorLike, x2: TensorLike) -> Tensor:
    """NumPy's matrix product, on floats."""
    a, b = promoted_pair(x1, x2)
    if not (a.type.shape and b.type.shape):
        raise InputError(f"matmul takes no scalars, but got {a.type}, {b.type}")
    if b.ndim <= 2:
        return apply(_by_matrix(a.ndim - 1), a, b)
    if a.ndim == 1:
        return squeeze(matmul(a[None], b), -2)
    batch = broadcast_shapes("matmul", [a.shape[:-2], b.shape[:-2]])
    return apply(Matmul(len(batch), 1, 1), broadcast_to(a, batch + a.shape[-2:]), broadcast_to(b, batch + b.shape[-2:]))


def linear(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """x @ weight.T + bias."""
    result = matmul(x, as_tensor(weight).T)
    return result if bias is None else result + bias
