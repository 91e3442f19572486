"""Adam, with weight decay in the gradient or apart from it."""

from collections.abc import Sequence
from typing import ClassVar

from holdall import ops
from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ops.tensor import Tensor
from holdall.optim.base import Coefficients, Optimizer, checked_setting


class Adam(Optimizer):
    """The Adam optimizer, whose steps are scaled by running means of the gradient and of its square."""

    _decoupled: ClassVar[bool] = False

    @plain_settings
    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(lr, weight_decay, maximize)
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise InputError(f"betas is a pair of numbers, but got {betas!r}")
        self._betas = [checked_setting(f"betas[{index}]", beta, below=1) for index, beta in enumerate(betas)]
        self._eps = checked_setting("eps", eps)
        self._amsgrad = amsgrad
        self._slots = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if amsgrad else ("exp_avg", "exp_avg_sq")

    def _coefficients(self, step: Tensor, lr: Tensor) -> Coefficients:
        count = step.astype(lr.dtype)
        first, second = (1 - beta**count for beta in self._betas)
        return Coefficients(step_size=lr / first, correction=ops.sqrt(second), kept=1 - lr * self._weight_decay)

    def _updated(
        self, weight: Tensor, grad: Tensor, slots: Sequence[Tensor], coefficients: Coefficients
    ) -> tuple[Tensor, list[Tensor]]:
        dtype, (beta1, beta2) = weight.dtype, self._betas
        grad = -grad if self._maximize else grad
        if self._weight_decay and self._decoupled:
            weight = weight * coefficients.get("kept", dtype)
        elif self._weight_decay:
            grad = grad + weight * self._weight_decay
        new_slots = [slots[0] + (grad - slots[0]) * (1 - beta1), slots[1] * beta2 + grad * (1 - beta2) * grad]
        if self._amsgrad:
            new_slots.append(ops.maximum(slots[2], new_slots[1]))
        spread = ops.sqrt(new_slots[-1]) / coefficients.get("correction", dtype) + self._eps
        return weight - new_slots[0] * coefficients.get("step_size", dtype) / spread, new_slots


class AdamW(Adam):
    """Adam whose weight decay shrinks the weight itself, and stays out of the running means."""

    _decoupled = True

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad, maximize=maximize)
