"""Most GGUF files keep the experts' gates apart from their other first layers, where Transformers has one stack."""

from __future__ import annotations

from holdall.base.errors import ModelError
from holdall.ir.sizes import typical
from holdall.ir.stacks import joined, split, stack_size
from holdall.ir.weights import Weight, Weights

_BOTH, _BANDS = ".ffn_gate_up_exps.", (".ffn_gate_exps.", ".ffn_up_exps.")


def band_names(tensor: str) -> list[str]:
    """The tensors that llama.cpp usually has for this one."""
    return [tensor.replace(_BOTH, band) for band in _BANDS] if _BOTH in tensor else [tensor]


def with_joined_bands(tensors: Weights, where: str) -> dict[str, Weight]:
    """The tensors, with one stack in the place of each two that make it. No number is read."""
    left = dict(tensors)
    for both in (name.replace(_BANDS[0], _BOTH) for name in tensors if _BANDS[0] in name):
        gate, up = (left.pop(name, None) for name in band_names(both))
        if both in left or not gate or not up or gate.type != up.type or not stack_size(gate):
            raise ModelError(f"the experts of {where} do not agree in {band_names(both)[0]!r}; fetch or copy it again")
        count, height, _ = map(typical, gate.type.shape)
        parts = [part for pair in zip(split(gate, count), split(up, count), strict=True) for part in pair]
        left[both] = joined(parts, (count, 2 * height))
    return left


def in_bands(weight: Weight, bands: int) -> list[Weight]:
    """A weight as it is, or a stack as so many that each have a band of the rows of every matrix."""
    if bands == 1:
        return [weight]
    count, height, _ = map(typical, weight.type.shape)
    parts = split(weight, bands * count)
    return [joined(parts[band::bands], (count, height // bands)) for band in range(bands)]
