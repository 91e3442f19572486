"""Products by a stack of matrices, of which the data chooses one for each row. No size depends on the choices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from holdall import _native
from holdall.ir.blocks import BLOCKS
from holdall.ir.encodings import ENCODINGS, HALF_BITS
from holdall.ir.layout import Layout
from holdall.ir.primitive import WHOLE, Backward, Gradients, KernelCall, Labels, Primitive, same_shape, sum_period
from holdall.ir.sizes import Dim, product
from holdall.ir.types import FLOAT32, INT64, ValueType
from holdall.ops.blocks import GROUP_TERMS, ROUNDED_GROUP_BYTES
from holdall.ops.creation import arange
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import equal, where
from holdall.ops.tensor import Tensor, TensorLike, as_tensor
from holdall.ops.views import transposed

_CHOSEN = ("tokens", WHOLE)


def _by_token(layout: Layout, last_axes: int) -> Layout | None:
    """The layout with all axes before the last ones as one."""
    return layout.merge(layout.rank - last_axes, *[1] * last_axes)


def _merged(layout: Layout, last_axes: int) -> Layout:
    merged = _by_token(layout, last_axes)
    assert merged
    return merged


class _OnChoices(Primitive):
    """A primitive whose third input has the choices, int64 [..., choices], with a row of its first for each."""

    def require_rows(self, rows: Sequence[ValueType], inputs: Sequence[ValueType]) -> None:
        chosen = inputs[2]
        fits = chosen.dtype == INT64 and chosen.rank > 0 and inputs[0].dtype == inputs[1].dtype == FLOAT32
        fits = fits and all(same_shape(x.shape[:-1], chosen.shape) for x in rows)
        self.require(fits, "needs float32 factors, int64 choices, and a row for each choice", inputs)

    def accepts(self, index: int, layout: Layout) -> bool:
        if index == 2:
            return layout == Layout.dense(layout.type)
        return layout.has_dense_rows and _by_token(layout, 2) is not None


@dataclass(frozen=True)
class ExpertMatmul(_OnChoices):
    """Takes x, a stack [experts, outputs, inputs] and the choices, and applies to each row its expert's linear layer.

    With `backwards` it multiplies by the matrix and not its transpose. A choice that names no expert gives zeros.
    """

    backwards: bool = False

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        x, stack, chosen = inputs
        self.require_rows([x], inputs)
        self.require(stack.rank == 3, "needs a stack of matrices", inputs)
        columns, terms = stack.shape[:0:-1] if self.backwards else stack.shape[1:]
        self.require(same_shape(x.shape[-1:], (terms,)), "the inner sizes must agree", inputs)
        return [ValueType(FLOAT32, (*chosen.shape, columns))]

    def gradient(self, back: Backward) -> Gradients:
        x, stack, chosen = back.inputs
        factors = (x, back.grad) if self.backwards else (back.grad, x)
        return back.each(
            lambda: expert_linear(back.grad, stack, chosen, backwards=not self.backwards),
            lambda: apply(ExpertMatmulGrad(stack.shape[0]), *factors, chosen),
        )

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        (x, stack, chosen), [y] = inputs, outputs
        # A stack that is read on demand is only bytes, and then only the tokens can be cut.
        terms, columns = ("terms", "columns") if stack.rank == 3 else (WHOLE, WHOLE)
        matrix = (terms, columns) if self.backwards else (columns, terms)
        axes: list[Labels] = [(*_CHOSEN, terms), (WHOLE, *matrix)[: stack.rank], _CHOSEN, (*_CHOSEN, columns)]
        operands, flops = [_merged(x, 2), stack, _merged(chosen, 1)], 2 * product(y.shape) * x.shape[-1]
        attrs = [int(self.backwards), *_band(None)]
        return KernelCall("expert_matmul", operands, [_merged(y, 2)], attrs, axes, _native.SUM_BLOCK, flops)

    def spelt_out(self, x: Tensor, stack: Tensor, chosen: Tensor) -> Tensor:
        """The product in plain ops, which apply every expert to every row."""
        matrices = stack if self.backwards else transposed(stack)
        every = (x.reshape(1, -1, x.shape[-1]) @ matrices).reshape(stack.shape[0], *chosen.shape, matrices.shape[2])
        numbers = arange(stack.shape[0]).reshape(-1, *[1] * x.ndim)
        return where(equal(numbers, chosen[..., None]), every, 0).sum(0)


@dataclass(frozen=True)
class EncodedExpertMatmul(ExpertMatmul):
    """A product by experts on their stored bytes, with one of `encodings` for each band. Lowering makes it."""

    encodings: tuple[str | None, ...] = ()

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        attrs = [int(self.backwards), *(word for each in self.encodings for word in _band(each))]
        return super().call(inputs, outputs)._replace(attrs=attrs)


def _band(encoding: str | None) -> tuple[int, int, int, int]:
    """An encoding as native/runtime/experts.h takes it."""
    if encoding not in BLOCKS:
        return (ENCODINGS.index(encoding), 1, HALF_BITS.itemsize, 0) if encoding else (0, 1, FLOAT32.itemsize, 0)
    weights, nbytes = BLOCKS[encoding]
    return [*BLOCKS].index(encoding), weights, nbytes, weights // GROUP_TERMS * ROUNDED_GROUP_BYTES


@dataclass(frozen=True)
class ExpertMatmulGrad(_OnChoices):
    """Takes a, b and the choices, and sums for each of `count` experts the outer products of the rows that chose it."""

    count: Dim

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require_rows(inputs[:2], inputs)
        return [ValueType(FLOAT32, (self.count, inputs[0].shape[-1], inputs[1].shape[-1]))]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        a, b, chosen = inputs
        axes = [(*_CHOSEN, "rows"), (*_CHOSEN, "columns"), _CHOSEN, (WHOLE, "rows", "columns")]
        operands, period = [_merged(a, 2), _merged(b, 2), _merged(chosen, 1)], sum_period(chosen.shape[:-1])
        return KernelCall(self.name, operands, outputs, [period], axes, period, 2 * product(a.shape) * b.shape[-1])


def expert_linear(x: TensorLike, stack: TensorLike, chosen: TensorLike, *, backwards: bool = False) -> Tensor:
    """`stack[chosen] @ x`, for each row of x [..., choices, inputs]. Only the chosen matrices are read."""
    return apply(ExpertMatmul(backwards), *map(as_tensor, (x, stack, chosen)))
