"""Sequences and optionals exist only during import: as lists of tensors, and as a value or `ABSENT`."""

from __future__ import annotations

from functools import partial
from operator import itemgetter
from typing import Any

from holdall import ops
from holdall.base.errors import InputError
from holdall.formats.onnx.folding import known
from holdall.formats.onnx.operators.repeats import iterations, repeated, spelt_out, stacked
from holdall.formats.onnx.operators.table import ABSENT, Subgraph, TensorList, dims, numbers, operator
from holdall.ir.types import BOOL, INT64
from holdall.ops.slicing import split_sizes
from holdall.ops.tensor import Tensor


def _position(sequence: TensorList, position: Tensor | None, last: int) -> int:
    (index,) = [last] if position is None else numbers(position)
    if not -len(sequence.tensors) <= index <= last or last < 0:
        raise InputError(f"position {index} is outside a sequence of {len(sequence.tensors)} tensors")
    return int(index if index >= 0 else index + len(sequence.tensors))


@operator("SequenceEmpty")
def empty(*, dtype: int = 1) -> TensorList:
    return TensorList(())


@operator("SequenceConstruct")
def construct(*tensors: Tensor) -> TensorList:
    return TensorList(tensors)


@operator("SequenceLength")
def length(sequence: TensorList) -> Tensor:
    return ops.scalar(len(sequence.tensors), INT64)


@operator("SequenceAt")
def at(sequence: TensorList, position: Tensor) -> Tensor:
    return sequence.tensors[_position(sequence, position, len(sequence.tensors) - 1)]


@operator("SequenceInsert")
def insert(sequence: TensorList, tensor: Tensor, position: Tensor | None = None) -> TensorList:
    index = _position(sequence, position, len(sequence.tensors))
    return TensorList((*sequence.tensors[:index], tensor, *sequence.tensors[index:]))


@operator("SequenceErase")
def erase(sequence: TensorList, position: Tensor | None = None) -> TensorList:
    index = _position(sequence, position, len(sequence.tensors) - 1)
    return TensorList(sequence.tensors[:index] + sequence.tensors[index + 1 :])


@operator("SplitToSequence")
def split(x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> TensorList:
    if sizes is not None and sizes.ndim:
        return TensorList(tuple(split_sizes(x, dims(sizes), axis)))
    (whole,), (size,) = numbers([x.shape[axis]]), [1] if sizes is None else numbers(sizes)
    if size < 1:
        raise InputError(f"cannot split into parts of {size}")
    indices = spelt_out(-(-whole // size), "tensors in a sequence")
    counts = [min(size, whole - index * size) for index in iterations(indices)]
    parts = split_sizes(x, counts, axis) if whole else []
    return TensorList(
        tuple(parts if keepdims or sizes is not None else repeated(partial(ops.squeeze, axis=axis), parts))
    )


@operator("ConcatFromSequence")
def concatenate(sequence: TensorList, *, axis: int, new_axis: int = 0) -> Tensor:
    return (stacked if new_axis else ops.concatenate)(sequence.tensors, axis)


@operator("SequenceMap")
def mapped(first: TensorList, *others: Any, body: Subgraph, outputs: int) -> list[TensorList]:
    columns = [x.tensors if isinstance(x, TensorList) else [x] * len(first.tensors) for x in (first, *others)]
    if any(len(column) != len(first.tensors) for column in columns):
        raise InputError("needs sequences of one length")
    rows = repeated(lambda index: body.inlined(f"{index}/", *(x[index] for x in columns)), range(len(first.tensors)))
    return [TensorList(tuple(repeated(itemgetter(index), rows))) for index in range(outputs)]


@operator("Optional")
def optional(value: Any = None, *, type: Any = None) -> Any:
    return ABSENT if value is None else value


@operator("OptionalHasElement")
def has_element(value: Any = None) -> Tensor:
    return ops.reshape(known([value is not None and value is not ABSENT], BOOL), ())


@operator("OptionalGetElement")
def get_element(value: Any) -> Any:
    if value is ABSENT:
        raise InputError("its optional input holds nothing")
    return value
