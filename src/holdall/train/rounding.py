"""Keeping trained weights in bfloat16. Most steps are under half its spacing, so each is rounded at random."""

from __future__ import annotations

from collections.abc import Iterable

from holdall import ops
from holdall.ir.encodings import BFLOAT16
from holdall.ir.sizes import Dim, Shape, product
from holdall.ir.types import INT32
from holdall.ops.functional import KEY_STRIDE, key_of_seed
from holdall.ops.pointwise import UNIFORM
from holdall.ops.tensor import Tensor
from holdall.ops.widening import DROPPED, rounded_at_random

DTYPES = DEFAULT_DTYPE, _ = "float32", BFLOAT16  # How trained weights may be kept.
_WEIGHTS, _ROWS, _COLUMNS = (part << 40 for part in (1, 2, 3))  # Where the counters of each kind of noise start.


class Rounding:
    """One step's rounding of the weights in `names`. It depends on the seed, the step, the weight and the index alone.

    An element's noise is the sum of its weight's, its row's and its column's, since a hash for each element would take
    longer than the update. It is still uniform, and that of any two elements is independent.
    """

    def __init__(self, seed: int, step: Tensor, names: Iterable[str]) -> None:
        self._key = step * KEY_STRIDE + key_of_seed(seed)
        self._numbers = {name: number for number, name in enumerate(sorted(names))}
        self._made: dict[tuple[int, Dim], Tensor] = {}

    def bits(self, name: str, weight: Tensor) -> Tensor:
        """The bfloat16 bits to keep of a weight's new value."""
        shape = weight.shape
        noise = self._noise(_WEIGHTS, (len(self._numbers),))[self._numbers[name]]
        if weight.ndim > 0:
            noise = noise + self._noise(_ROWS, (shape[0], *[1] * (weight.ndim - 1)))
        if weight.ndim > 1:
            noise = noise + self._noise(_COLUMNS, shape[1:])
        return rounded_at_random(weight, noise)

    def _noise(self, first: int, shape: Shape) -> Tensor:
        key = first, product(shape)
        if key not in self._made:
            draws = UNIFORM(ops.arange(first, first + product(shape)), self._key)
            self._made[key] = (draws * DROPPED).astype(INT32)
        return ops.reshape(self._made[key], shape)
