"""AdamW with a byte for each moment.

The second moment is a float of 8 bits, relative to the largest in its block. Its smallest code is above zero.
The first moment is kept as its quotient by the root of the second, which is the direction of the last step. That has a
bound, so it needs no scale, and no rounding of the second moment can make a step larger than Adam could take.

A step moves a moment by far less than one code, so both are rounded at random, which is right on average.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from holdall import ops
from holdall.base.errors import InputError
from holdall.ir.sizes import Shape, product, typical
from holdall.ir.types import FLOAT32, INT32, ValueType
from holdall.ops.functional import keyed_uniform
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import Bitcast
from holdall.ops.tensor import Tensor
from holdall.optim.adam import AdamW
from holdall.optim.base import Coefficients

_FEWEST_ELEMENTS = 4096
_BLOCK_WIDTHS = range(256, 31, -1)
_INT8, _UINT8 = np.dtype("int8"), np.dtype("uint8")
_LARGEST_DIRECTION_CODE = 127
# A code is the upper bits of a float32, with 3 of the fraction. 255 is 1, and so 0 is a little over 2**-32.
_CODE_STEP = 1 << 20
_CODE_ZERO = int(np.float32(1).view(INT32)) - 255 * _CODE_STEP
_NOISE_KEY = -(1 << 40)  # Far from the keys of dropout, which count up from a seed.


class _Step(Coefficients):
    """One step's scalars, and the random numbers with which it rounds."""

    def __init__(self, step: Tensor, **exact: Tensor) -> None:
        super().__init__(**exact)
        self._step = step
        self._noises: dict[int, tuple[Tensor, Tensor]] = {}

    def noise(self, width: int) -> tuple[Tensor, Tensor]:
        """Numbers in [0, 1) for each moment. All blocks share them, since a hash for each weight would be slow."""
        if width not in self._noises:
            both = keyed_uniform((2, width), self._step + _NOISE_KEY)
            self._noises[width] = both[0], both[1]
        return self._noises[width]


def _blocks(weight: ValueType) -> Shape | None:
    """The weight's shape with its rows cut into blocks, or None for one whose moments stay floats.

    No block spans two rows. So a loop can cut the rows anywhere, and a rare token's embedding has scales of its own.
    """
    if weight.dtype != FLOAT32 or typical(product(weight.shape)) < _FEWEST_ELEMENTS:
        return None
    rows = weight.shape[: weight.rank > 1]
    length = typical(product(weight.shape[len(rows) :]))
    width = next((each for each in _BLOCK_WIDTHS if length % each == 0), length)
    return (*rows, length // width, width)


class AdamW8bit(AdamW):
    """AdamW that keeps 2 bytes for each weight, in place of 8.

    Each moment is a byte, rounded at random but repeatably, and up to 256 weights of a row share a scale. A tensor of
    under 4,096 numbers, or of float64, keeps the moments of `AdamW`.
    """

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, maximize=maximize)
        beta1, beta2 = self._betas
        if beta1**2 >= beta2:
            raise InputError(
                f"AdamW8bit needs betas[1] above the square of betas[0], but got {beta1} and {beta2}; use AdamW"
            )
        # By the Cauchy-Schwarz inequality, no gradients make the first moment a larger multiple of the second's root.
        bound = (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))
        self._direction_unit = bound / _LARGEST_DIRECTION_CODE**2  # Codes are squared, to be finer near zero.

    def _slot_types(self, weight: ValueType) -> dict[str, ValueType]:
        if (blocks := _blocks(weight)) is None:
            return super()._slot_types(weight)
        return {
            "direction_codes": ValueType(_INT8, blocks),
            "exp_avg_sq_codes": ValueType(_UINT8, blocks),
            "exp_avg_sq_scales": ValueType(FLOAT32, (*blocks[:-1], 1)),
        }

    def _coefficients(self, step: Tensor, lr: Tensor) -> Coefficients:
        exact, count = super()._coefficients(step, lr)._exact, step.astype(lr.dtype)
        return _Step(
            step,
            **exact,
            stride=exact["step_size"] * exact["correction"] * self._direction_unit,
            eps=exact["correction"] * self._eps,
            last_eps=ops.sqrt(1 - self._betas[1] ** (count - 1)) * self._eps,
        )

    def _updated(
        self, weight: Tensor, grad: Tensor, slots: Sequence[Tensor], coefficients: Coefficients
    ) -> tuple[Tensor, list[Tensor]]:
        if _blocks(weight.type) is None:
            return super()._updated(weight, grad, slots, coefficients)
        assert isinstance(coefficients, _Step)
        (beta1, beta2), (direction_codes, square_codes, scales) = self._betas, slots
        grad = ops.reshape(-grad if self._maximize else grad, square_codes.shape)

        # The first moment and the direction are in units of `_direction_unit`.
        square = apply(Bitcast(FLOAT32), square_codes.astype(INT32) * _CODE_STEP + _CODE_ZERO) * scales
        root = direction_codes.astype(FLOAT32)
        mean = root * abs(root) * (ops.sqrt(square) + coefficients.get("last_eps", FLOAT32))
        mean = mean * beta1 + grad * ((1 - beta1) / self._direction_unit)
        square = square * beta2 + grad * (1 - beta2) * grad
        direction = mean / (ops.sqrt(square) + coefficients.get("eps", FLOAT32))

        # A cast to an integer truncates, and stops at the type's limits. Under a scale of 0, any code is right.
        direction_noise, square_noise = coefficients.noise(typical(square.shape[-1]))
        scales = ops.max(square, -1, keepdims=True)
        level = (apply(Bitcast(INT32), square / scales) - _CODE_ZERO).astype(FLOAT32)
        square_codes = (level * (1 / _CODE_STEP) + square_noise).astype(_UINT8)
        direction_codes = ((ops.sqrt(abs(direction)) + direction_noise) * ops.sign(direction)).astype(_INT8)

        if self._weight_decay:
            weight = weight * coefficients.get("kept", FLOAT32)
        weight = weight - ops.reshape(direction, weight.shape) * coefficients.get("stride", FLOAT32)
        return weight, [direction_codes, square_codes, scales]
