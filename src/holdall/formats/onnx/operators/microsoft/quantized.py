"""Operators on 8-bit codes, most of which dequantise, compute in float32 and quantise again."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from holdall import ops
from holdall.formats.onnx.operators.arithmetic import leaky_relu
from holdall.formats.onnx.operators.layers import softmax
from holdall.formats.onnx.operators.microsoft.attention import self_attention
from holdall.formats.onnx.operators.microsoft.fusions import normalized_embeddings
from holdall.formats.onnx.operators.pooling import average_pool
from holdall.formats.onnx.operators.quantized import dequantize, integer_product, quantize, scaled_product
from holdall.formats.onnx.operators.recurrent import lstm
from holdall.formats.onnx.operators.table import operator, require
from holdall.ops.compressed import dequantized, nibbles
from holdall.ops.tensor import Tensor, checked_axis


def _requantized(y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return quantize(y, scale, ops.scalar(0, like.dtype) if zero is None else zero)


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def build(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
        *,
        channels_last: int = 0,
        **settings: Any,
    ) -> Tensor:
        real = dequantize(x, x_scale, x_zero)
        y = function(ops.moveaxis(real, -1, 1) if channels_last else real, **settings)
        return _requantized(ops.moveaxis(y, 1, -1) if channels_last else y, scale, zero, x)

    return build


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def build(*inputs: Any) -> Tensor:
        y = function(dequantize(*inputs[:3]), dequantize(*inputs[3:6]))
        return _requantized(y, inputs[6], inputs[7] if len(inputs) > 7 else None, inputs[0])

    return build


operator("com.microsoft.QLinearAdd")(_binary(ops.add))
operator("com.microsoft.QLinearMul")(_binary(ops.multiply))
operator("com.microsoft.QLinearSigmoid")(_unary(ops.sigmoid))
operator("com.microsoft.QLinearSoftmax", passing_to=softmax)(_unary(softmax))
operator("com.microsoft.QLinearLeakyRelu", passing_to=leaky_relu)(_unary(leaky_relu))
operator("com.microsoft.QLinearAveragePool", passing_to=average_pool)(_unary(average_pool))
operator("com.microsoft.QLinearGlobalAveragePool")(_unary(lambda x: ops.mean(x, range(2, x.ndim), keepdims=True)))


@operator("com.microsoft.QLinearConcat")
def concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    parts = [dequantize(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return quantize(ops.concatenate(parts, axis), scale, zero)


@operator("com.microsoft.QLinearWhere")
def where(condition: Tensor, *inputs: Tensor) -> Tensor:
    return _binary(partial(ops.where, condition))(*inputs)


@operator("com.microsoft.DynamicQuantizeLSTM", passing_to=lstm)
def coded_lstm(x: Tensor, inward: Tensor, recurrent: Tensor, *inputs: Any, **settings: Any) -> list[Tensor]:
    """An LSTM whose inputs end in the scale and zero point of each weight. `x` and the states stay floats."""

    def decoded(codes: Tensor, *steps: Tensor) -> Tensor:
        scale, zero = (each.reshape(codes.shape[0], 1, -1) for each in steps)
        return ops.swapaxes(dequantized(codes, scale, zero), 1, 2)

    return lstm(x, decoded(inward, *inputs[5:7]), decoded(recurrent, *inputs[7:]), *inputs[:5], **settings)


@operator("com.microsoft.QGemm")
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    addend: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    total = integer_product(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    y = dequantize(total if addend is None else total + addend, a_scale * b_scale * alpha)
    return y if scale is None else _requantized(y, scale, zero, a)


@operator("com.microsoft.QAttention", passing_to=self_attention)
def attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **settings: Any,
) -> list[Tensor]:
    projected = scaled_product(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return self_attention(projected, mask, past, None, **settings)


@operator("com.microsoft.QEmbedLayerNormalization")
def embed(ids: Tensor, segment_ids: Tensor | None, *inputs: Any, epsilon: float = 1e-12) -> list[Tensor]:
    """Embeds and normalizes, from five tensors of codes, the mask, five scales and five zero points."""
    (tokens, positions, segments, scale, shift), scales, zeros = inputs[:5], inputs[6:11], inputs[11:]
    picks = (tokens, ids), (positions, ops.arange(ids.shape[1])), (segments, segment_ids)
    parts = [dequantize(table[rows], scales[i], zeros[i]) for i, (table, rows) in enumerate(picks) if rows is not None]
    scale, shift = dequantize(scale, scales[3], zeros[3]), dequantize(shift, scales[4], zeros[4])
    return normalized_embeddings(ops.add_n(parts), scale, shift, inputs[5], epsilon)


@operator("com.microsoft.GatherBlockQuantized")
def gather_blocks(
    codes: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Gathers rows of a quantised table, and decodes only those."""
    axes = checked_axis(gather_axis, codes.ndim), checked_axis(quantize_axis, codes.ndim)
    usual = codes.dtype == "uint8" and bits in (4, 8) and axes == (0, codes.ndim - 1) and codes.ndim > 1
    require(usual, "GatherBlockQuantized on other than rows of uint8 with 4 or 8 bits")

    def picked(packed: Tensor) -> Tensor:
        return nibbles(packed[indices]) if bits == 4 else packed[indices]

    zeros = ops.full((), 2.0 ** (bits - 1)) if zeros is None else picked(zeros)[..., : scales.shape[-1]]
    return dequantize(picked(codes), scales[indices], zeros, axis=-1, block_size=block_size)
