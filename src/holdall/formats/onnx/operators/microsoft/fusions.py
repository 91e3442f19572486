"""Products, activations and norms that an optimiser joined."""

from __future__ import annotations

from typing import Any

from holdall import ops
from holdall.formats.onnx.operators.arithmetic import swish
from holdall.formats.onnx.operators.convolution import conv
from holdall.formats.onnx.operators.layers import gemm, layer_norm
from holdall.formats.onnx.operators.table import OPERATORS, Floats, operator, plain, require_among
from holdall.ir.types import INT32
from holdall.ops.normalization import normalize
from holdall.ops.tensor import Tensor, checked_axis

_ACTIVATIONS = {  # With the names of their settings.
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}

plain(
    {
        "com.microsoft.BiasGelu": lambda x, bias: ops.gelu(x + bias),
        "com.microsoft.FastGelu": lambda x, bias=None: ops.gelu(x if bias is None else x + bias, "tanh"),
        "com.microsoft.Gelu": lambda x: ops.gelu(x),
    }
)


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


def _activated(x: Tensor, activation: str, settings: dict[str, float]) -> Tensor:
    if not activation:
        return x
    require_among(activation, _ACTIVATIONS, "a fused activation")
    activated: Tensor = OPERATORS[activation]([x], settings)[0]
    return activated


@operator("com.microsoft.FusedConv", passing_to=conv)
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    **window: Any,
) -> Tensor:
    y = conv(x, weight, bias, **window)
    settings = zip(_ACTIVATIONS.get(activation, ()), activation_params, strict=False)
    return _activated(y if addend is None else y + addend, activation, dict(settings))


@operator("com.microsoft.FusedGemm", passing_to=gemm)
def fused_gemm(
    *operands: Tensor,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **product: Any,
) -> Tensor:
    settings = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(gemm(*operands, **product), activation, {key: x for key, x in settings.items() if x is not None})


@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = (ops.moveaxis(x, 0, -2) if moved else x for x, moved in ((a, transBatchA), (b, transBatchB)))
    return gemm(a, b, alpha=alpha, transA=transA and a.ndim > 1, transB=transB and b.ndim > 1)


@operator("SimplifiedLayerNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> list[Tensor]:
    """ONNX Runtime's RMS norm, which it puts in the standard's domain."""
    y, factor = normalize(x, x.ndim - checked_axis(axis, x.ndim), epsilon, centered=False)
    return [y * scale, factor]


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = (x if bias is None else x + bias) + skip
    return [*layer_norm(total, scale, shift, epsilon=epsilon), total]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = (x if bias is None else x + bias) + skip
    y, factor = rms_norm(total, scale, epsilon=epsilon)
    return [y, ops.zeros_like(factor), factor, total]


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    tokens: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    require_among(mask_index_type, (0, 1), "EmbedLayerNormalization with mask_index_type")
    total = tokens[ids] + positions[ops.arange(ids.shape[1]) if position_ids is None else position_ids]
    total = total if segments is None or segment_ids is None else total + segments[segment_ids]
    return normalized_embeddings(total, scale, shift, mask, epsilon)


def normalized_embeddings(
    total: Tensor, scale: Tensor, shift: Tensor, mask: Tensor | None, epsilon: float
) -> list[Tensor]:
    """Returns the normalized embeddings, the length of each sequence, and the embeddings as they were."""
    lengths = ops.zeros(total.shape[:1], INT32) if mask is None else ops.sum(ops.equal(mask, 1), -1).astype(INT32)
    return [layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths, total]
