"""Element types that a graph does not have. Their tensors are stored as bits, and decoded where they are read."""

from __future__ import annotations

import math

import numpy as np

from holdall import ops
from holdall.formats.onnx.schema import HALVES, dtype_of, pb
from holdall.ir.encodings import HALF_BITS, EncodedWeight, encoded
from holdall.ir.types import ValueType
from holdall.ir.weights import Weight
from holdall.ops.compressed import nibbles
from holdall.ops.tensor import Tensor
from holdall.ops.widening import widened

NIBBLES = (pb.TensorProto.UINT4, pb.TensorProto.INT4)


def stored_type(tensor: pb.TensorProto) -> ValueType:
    shape = tuple(tensor.dims)
    if tensor.data_type in NIBBLES:
        return ValueType(np.dtype("uint8"), ((math.prod(shape) + 1) // 2,))
    return ValueType(HALF_BITS if tensor.data_type in HALVES else dtype_of(tensor.data_type), shape)


def as_parameter(stored: Weight, tensor: pb.TensorProto) -> Weight:
    """The weight of an initializer, which for halves is float32."""
    return EncodedWeight(stored, HALVES[tensor.data_type]) if tensor.data_type in HALVES else stored


def as_initializer(weight: Weight, tensor: pb.TensorProto) -> Weight:
    """The inverse of `as_parameter`."""
    return encoded(weight, HALVES[tensor.data_type]).stored if tensor.data_type in HALVES else weight


def decoded(stored: Tensor, tensor: pb.TensorProto) -> Tensor:
    """Decodes stored halves or 4-bit integers to float32. Only DequantizeLinear may read the latter."""
    if tensor.data_type in HALVES and stored.dtype == HALF_BITS:
        return widened(stored, HALVES[tensor.data_type])
    if tensor.data_type not in NIBBLES:
        return stored
    whole = nibbles(stored)[: math.prod(tensor.dims)]
    if tensor.data_type == pb.TensorProto.INT4:
        whole = ops.where(whole < 8, whole, whole - 16)
    return ops.reshape(whole, tuple(tensor.dims))
