"""Attention that never holds its scores whole. Shapes are [batch, heads, positions, features]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.layout import Layout
from holdall.ir.primitive import WHOLE, Backward, Gradients, KernelCall, Primitive, broadcast_shapes, real, same_shape
from holdall.ir.sizes import Dim, product
from holdall.ir.types import ValueType
from holdall.ops import functional, reductions
from holdall.ops.creation import arange, grads_or_zeros, scalar
from holdall.ops.interpreter import apply, apply_all
from holdall.ops.normalization import softmax, softmax_gradient
from holdall.ops.pointwise import isnan, where
from holdall.ops.tensor import Tensor, TensorLike, as_tensor, checked_number, promoted
from holdall.ops.views import broadcast_to, reshape, transposed

HEADS_INSIDE = (0, 2, 1, 3)  # So that joining the heads afterwards moves no data.


@dataclass(frozen=True)
class _AttentionBase(Primitive):
    """Attention's attributes. With `zero_empty_rows`, a query whose mask is all -inf gives zeros, not NaN."""

    scale: float
    zero_empty_rows: bool

    def weights(self, query: Tensor, key: Tensor, *mask: Tensor) -> Tensor:
        """The attention weights, whole, in plain ops."""
        scores = query @ transposed(key) * self.scale
        weights = softmax(scores + mask[0] if mask else scores)
        return where(isnan(weights), 0, weights) if self.zero_empty_rows else weights

    def _call(self, inputs: Sequence[Layout], outputs: Sequence[Layout], flops: Dim) -> KernelCall:
        axes = [["batch", "heads", WHOLE, WHOLE]] * (len(inputs) + len(outputs))
        flops = flops * product(inputs[0].shape[:3]) * inputs[1].shape[2]
        return KernelCall(self.name, inputs, outputs, [real(self.scale), int(self.zero_empty_rows)], axes, flops=flops)


class Attention(_AttentionBase):
    """Attends with a query, key, value and perhaps an additive mask. It also gives each row's softmax statistics."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require_floats(inputs)
        query, key, value = (x.shape for x in inputs[:3])
        fits = same_shape(query[3:], key[3:]) and same_shape(key[:3], value[:3])
        self.require(fits, "query and key need equal features, and key and value equal positions", inputs)
        return [ValueType(inputs[0].dtype, (*query[:3], last)) for last in (value[3], 2)]

    def gradient(self, back: Backward) -> Gradients:
        if back.grads[0] is None:
            return []
        query, key, value, *mask = back.inputs
        fused = AttentionGrad(self.scale, self.zero_empty_rows)
        grads = apply_all(fused, query, key, value, *back.outputs, back.grad, *mask)
        if mask and back.wanted[3]:
            grads.append(softmax_gradient(back.grad @ transposed(value), self.weights(query, key, *mask)))
        return grads

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        return [Layout.dense(outputs[0], HEADS_INSIDE), Layout.dense(outputs[1])]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return self._call(inputs, outputs, 2 * (inputs[0].shape[3] + inputs[2].shape[3]))


class AttentionGrad(_AttentionBase):
    """The gradients of query, key and value, from those, the result, its statistics and gradient, and any mask."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return list(inputs[:3])

    def gradient(self, back: Backward) -> Gradients:
        """Computes the weights anew and whole, so nothing is owed to the result or the statistics."""
        query, key, value, _, _, grad, *mask = back.inputs
        to_query, to_key, to_value = grads_or_zeros(back)
        weights, weights_grad = self.weights(query, key, *mask), grad @ transposed(value)
        scores_grad = softmax_gradient(weights_grad, weights)
        to_scores_grad = (to_query @ transposed(key) + query @ transposed(to_key)) * self.scale
        to_weights_grad = softmax_gradient(to_scores_grad, weights)
        first, second = (reductions.sum(x * weights, -1, keepdims=True) for x in (weights_grad, to_scores_grad))
        to_weights = grad @ transposed(to_value) + to_scores_grad * (weights_grad - first) - weights_grad * second
        to_scores = softmax_gradient(to_weights, weights)
        return back.each(
            lambda: (scores_grad @ to_key + to_scores @ key) * self.scale,
            lambda: (transposed(scores_grad) @ to_query + transposed(to_scores) @ query) * self.scale,
            lambda: transposed(to_weights_grad) @ grad,
            None,
            None,
            lambda: to_weights_grad @ value + weights @ to_value,
            lambda: to_scores,
        )

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        return [Layout.dense(output, HEADS_INSIDE) for output in outputs]

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        return self._call(inputs, outputs, 6 * inputs[0].shape[3] + 4 * inputs[2].shape[3])


def attend(primitive: Attention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Attention over any leading axes, which broadcast."""
    operands = [query, key, value] if mask is None else [query, key, value, mask]
    leading = broadcast_shapes("attention", [x.shape[:-2] for x in operands])
    batch = (product(leading[:-1]), product(leading[-1:])) if len(leading) != 1 else (leading[0], 1)
    matrices = [query.shape[-2:], key.shape[-2:], value.shape[-2:], (query.shape[-2], key.shape[-2])]
    stacked = [
        reshape(broadcast_to(x, leading + last), batch + last) for x, last in zip(operands, matrices, strict=False)
    ]
    return reshape(apply(primitive, *stacked), (*leading, query.shape[-2], value.shape[-1]))


@plain_settings
def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """softmax(query @ key.T * scale + mask) @ value. A boolean mask is true where a query may look."""
    query, key, value = promoted(query, key, value)
    features = query.shape[-1] if min(query.ndim, key.ndim, value.ndim) >= 2 else None
    if not isinstance(features, int):
        raise InputError(f"attention needs [..., positions, features], but got {query.type}, {key.type}, {value.type}")
    zero, hidden = scalar(0, query.dtype), scalar(-math.inf, query.dtype)
    mask = None if attn_mask is None else as_tensor(attn_mask)
    if mask is not None:
        mask = where(mask, zero, hidden) if mask.dtype.kind == "b" else mask.astype(query.dtype)
    if is_causal:
        mask = where(arange(key.shape[-2]) <= arange(query.shape[-2])[:, None], zero if mask is None else mask, hidden)
    scale = 1 / math.sqrt(features or 1) if scale is None else checked_number("scale", scale)
    return attend(Attention(scale, zero_empty_rows=True), query, key, value, mask)


def attend_positions(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    causal: bool,
    window: int | None = None,
    real_keys: Tensor | None = None,
    dropout: float = 0,
) -> Tensor:
    """Attention of queries that are the last positions of the keys. Neighbouring query heads may share a key head.

    A query sees the keys that are less than `window` positions from it, and that are true in `real_keys`
    [batch, keys]. One that sees none gives zeros.
    """
    (batch, heads, queries, _), (_, shared, keys, _) = query.shape, key.shape
    distance = arange(keys - queries, keys)[:, None] - arange(keys)
    visible = distance >= 0 if causal else None
    if window is not None:
        visible = (distance < window) & (distance > -window if visible is None else visible)
    if real_keys is not None:
        visible = real_keys[:, None, None] if visible is None else visible & real_keys[:, None, None]
    mask = [] if visible is None else [where(visible, scalar(0, query.dtype), scalar(-math.inf, query.dtype))]
    if shared != heads:
        grouped = (broadcast_to(x[:, :, None], (batch, shared, heads // shared, *x.shape[2:])) for x in (key, value))
        key, value = (reshape(x, (batch, heads, *x.shape[3:])) for x in grouped)
    primitive = Attention(scale, zero_empty_rows=True)
    if dropout:
        return functional.dropout(primitive.weights(query, key, *mask), dropout) @ value
    return attend(primitive, query, key, value, mask[0] if mask else None)
