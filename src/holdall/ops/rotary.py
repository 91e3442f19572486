"""Rotary position embedding."""

from __future__ import annotations

from holdall.base.errors import InputError
from holdall.ir.sizes import Dim, at_least, must_equal
from holdall.ops.slicing import concatenate, split, stack
from holdall.ops.tensor import Tensor


def rotated(heads: Tensor, cos: Tensor, sin: Tensor, width: Dim, interleaved: int = False) -> Tensor:
    """Rotates the first `width` features of each head in pairs, by angles of [batch, positions, pairs]."""
    if not (at_least(heads.shape[-1], width) and must_equal(width // 2 * 2, width)):
        raise InputError(f"cannot rotate {width} features of {heads.type} in pairs")
    cos, sin, leading = cos[:, None, :, : width // 2], sin[:, None, :, : width // 2], heads[..., :width]
    a, b = (leading[..., ::2], leading[..., 1::2]) if interleaved else split(leading, 2, -1)
    pairs = stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).reshape(leading.shape)
    return pairs if leading is heads else concatenate([pairs, heads[..., width:]], -1)
