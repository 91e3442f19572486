"""Adapters on single experts' layers, as the two factors of the stack that those layers make."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from holdall.io.payloads import Payload
from holdall.ir.sizes import typical
from holdall.ir.stacks import Pieced, joined
from holdall.ir.types import Array, ValueType
from holdall.ir.weights import Weight


class _Padded(Pieced):
    """A thin matrix as one of `count` equal groups of columns, of which the others are zeros."""

    def __init__(self, matrix: Weight, place: int, count: int) -> None:
        rows, columns = map(typical, matrix.type.shape)
        self.type, self._matrix, self._place = ValueType(matrix.type.dtype, (rows, count * columns)), matrix, place

    def read_into(self, target: Array, start: int = 0) -> None:
        rows, columns = map(typical, self._matrix.type.shape)
        own, padded = np.empty((rows, columns), self.type.dtype), np.zeros(self.nbytes, np.uint8)
        self._matrix.read_into(own.reshape(-1).view(np.uint8))
        padded.view(own.dtype).reshape(rows, -1, columns)[:, self._place] = own
        target[:] = padded[start : start + len(target)]


def stacked_factors(pairs: Sequence[tuple[Weight, Weight]], experts: int) -> tuple[Weight, Weight]:
    """The stacks A and B, from the A and B of each band of each expert, which all have the same shapes.

    Bands that have their own A get their own part of the rank.
    """
    bands, (rank, _), (height, _) = len(pairs) // experts, pairs[0][0].type.shape, pairs[0][1].type.shape
    downs, ups = [a for a, _ in pairs], [b for _, b in pairs]
    if all(Payload(a).matches(downs[index - index % bands]) for index, a in enumerate(downs) if index % bands):
        return joined(downs[::bands], (experts, rank)), joined(ups, (experts, bands * height))
    padded = [_Padded(b, index % bands, bands) for index, b in enumerate(ups)]
    return joined(downs, (experts, bands * rank)), joined(padded, (experts, bands * height))
