"""Sequences of one level of detail (LoD): making them, and how their lengths reach a program.

A program takes the lengths as one more input, beside the rows, so nothing that reads or copies programs knows of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from holdall.base.errors import InputError
from holdall.fluid.scope import CPUPlace, LoDTensor
from holdall.fluid.variable import Variable
from holdall.ir.types import INT64, Array

LENGTHS_SUFFIX = "@LENGTHS"


def lengths_name(variable: Variable) -> str:
    """The name of the input that has a variable's lengths. An op passes on those of its first input with any."""
    name, block = variable.name, variable.block
    while not block.var(name).is_data:
        for op in reversed(block.ops):
            if name in op.output_arg_names:
                name = next((each for each in op.input_arg_names if block.var(each).lod_level), name)
        if block.parent_idx < 0:
            break
        block = block.program.block(block.parent_idx)
    return name + LENGTHS_SUFFIX


def as_rows(variable: Variable, array: Array) -> Array:
    """Gives ids or numbers the last axis of size 1 that the variable declares, or takes away one that it does not."""
    trailing = variable._shape[1:]
    return array.reshape(-1, *trailing) if {array.shape[1:], trailing} == {(), (1,)} else array


def fed_lengths(name: str, given: Any) -> Array:
    """The lengths of the sequences in a feed."""
    if not isinstance(given, LoDTensor) or not given.lod():
        raise InputError(f"the feed for {name!r} has no lengths; make it with create_lod_tensor or a DataFeeder")
    _require_valid(given, f"the feed for {name!r}")
    return np.array(given.recursive_sequence_lengths()[0], INT64)


def _require_valid(tensor: LoDTensor, label: str) -> None:
    if not tensor.has_valid_recursive_sequence_lengths():
        raise InputError(f"{label} has the shape {tensor.shape()}, but its lengths add up to {tensor.lod()[0][-1]}")


def create_lod_tensor(data: Any, recursive_seq_lens: Any, place: CPUPlace | None = None) -> LoDTensor:
    """Makes a batch of sequences from their rows, end to end, and one list of their lengths, as in `[[2, 3]]`.

    `data` may also be a list of the sequences themselves. Ids or numbers in those get a last axis of size 1.
    """
    tensor = LoDTensor()
    tensor.set_recursive_sequence_lengths(recursive_seq_lens)
    if isinstance(data, list | tuple) and tensor.lod():
        rows, lengths = end_to_end(data)
        if [lengths] != tensor.recursive_sequence_lengths():
            raise InputError(f"the sequences have the lengths {[lengths]}, not {tensor.recursive_sequence_lengths()}")
        data = rows[:, None] if rows.ndim == 1 else rows
    tensor.set(np.asarray(data) if isinstance(data, LoDTensor) else data)
    _require_valid(tensor, "the data")
    return tensor


def create_random_int_lodtensor(
    recursive_seq_lens: Any, base_shape: Sequence[int], place: CPUPlace | None, low: int, high: int
) -> LoDTensor:
    """Makes sequences whose rows of `base_shape` are int64 from `low` to `high` inclusive, by NumPy's generator."""
    rows = np.random.randint(low, high + 1, [sum(recursive_seq_lens[-1]), *base_shape], INT64)
    return create_lod_tensor(rows, recursive_seq_lens)


def end_to_end(sequences: Sequence[Any]) -> tuple[Array, list[int]]:
    """The rows of all the sequences, and the length of each."""
    try:
        lengths = [len(each) for each in sequences]
        return np.concatenate([each for each in sequences if len(each)] or [np.zeros(0, INT64)]), lengths
    except (TypeError, ValueError) as error:
        raise InputError(f"each sequence is a list or array of rows of one shape: {error}") from None
