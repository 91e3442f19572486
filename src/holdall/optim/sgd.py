"""Stochastic gradient descent."""

from collections.abc import Sequence

from holdall import ops
from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ops.tensor import Tensor
from holdall.optim.base import Coefficients, Optimizer, checked_setting


class SGD(Optimizer):
    """Gradient descent, with optional momentum."""

    @plain_settings
    def __init__(
        self,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(lr, weight_decay, maximize)
        self._momentum = checked_setting("momentum", momentum)
        self._dampening = checked_setting("dampening", dampening)
        if nesterov and (not momentum or dampening):
            raise InputError(f"nesterov needs a momentum above 0 and no dampening, but got {momentum} and {dampening}")
        self._nesterov = nesterov
        self._slots = ("momentum_buffer",) if momentum else ()

    def _coefficients(self, step: Tensor, lr: Tensor) -> Coefficients:
        # The first gradient enters the buffer undamped.
        return Coefficients(lr=lr, gain=ops.where(step > 1, ops.scalar(1 - self._dampening, lr.dtype), 1))

    def _updated(
        self, weight: Tensor, grad: Tensor, slots: Sequence[Tensor], coefficients: Coefficients
    ) -> tuple[Tensor, list[Tensor]]:
        grad = -grad if self._maximize else grad
        if self._weight_decay:
            grad = grad + weight * self._weight_decay
        new_slots = []
        if self._momentum:
            damped = grad * coefficients.get("gain", weight.dtype) if self._dampening else grad
            new_slots = [slots[0] * self._momentum + damped]
            grad = grad + new_slots[0] * self._momentum if self._nesterov else new_slots[0]
        return weight - grad * coefficients.get("lr", weight.dtype), new_slots
