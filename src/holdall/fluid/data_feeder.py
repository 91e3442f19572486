"""`DataFeeder`: from samples to a feed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from holdall.base.errors import InputError
from holdall.fluid.framework import Program, checked_program
from holdall.fluid.lod import create_lod_tensor, end_to_end
from holdall.fluid.scope import CPUPlace, LoDTensor
from holdall.fluid.variable import Variable, listed
from holdall.ir.types import Array


class DataFeeder:
    """Makes a feed from samples. `feed_list` has the variables or names, in the order of a sample's entries."""

    def __init__(self, feed_list: Any, place: CPUPlace | None = None, program: Program | None = None) -> None:
        block = checked_program(program).global_block()
        self._variables = [each if isinstance(each, Variable) else block.var(each) for each in listed(feed_list)]

    def feed(self, iterable: Iterable[Sequence[Any]]) -> dict[str, Array | LoDTensor]:
        """Returns a feed with each column of the samples, in its variable's element type and shape.

        For a variable of `lod_level` 1, each sample has a sequence, and the feed a `LoDTensor`.
        """
        samples = list(iterable)
        for sample in samples:
            if len(sample) != len(self._variables):
                names = [variable.name for variable in self._variables]
                raise InputError(f"a sample needs an entry for each of {names}, but one has {len(sample)}")
        return {x.name: _column(x, [sample[index] for sample in samples]) for index, x in enumerate(self._variables)}


def _column(variable: Variable, entries: list[Any]) -> Array | LoDTensor:
    if not variable.lod_level:
        return _as_declared(variable, entries)
    rows, lengths = end_to_end(entries)
    return create_lod_tensor(_as_declared(variable, rows), [lengths])


def _as_declared(variable: Variable, entries: list[Any] | Array) -> Array:
    try:
        array, shape = np.array(entries, variable.dtype), variable._shape
        shape = (len(entries), *shape[1:]) if shape[:1] == (-1,) else shape
        return array if shape.count(-1) > 1 else array.reshape(shape)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"the samples do not fit {variable}: {error}") from None
