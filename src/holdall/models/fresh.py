"""The first values of a new head or adapter."""

from __future__ import annotations

import math

from holdall.ir.types import DType
from holdall.ir.weights import HeldWeight, Weight
from holdall.ops.functional import keyed_uniform
from holdall.ops.interpreter import at_once
from holdall.ops.tensor import constant


def fresh_weight(shape: tuple[int, int], dtype: DType, inputs: int, key: int) -> Weight:
    """A random weight, drawn as PyTorch starts a linear layer with so many inputs."""
    with at_once():
        draws = keyed_uniform(shape, constant(key, "int64"))
        return HeldWeight(((draws * 2 - 1) / math.sqrt(inputs)).astype(dtype).numpy())
