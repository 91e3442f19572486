"""Train and run real models inside a stated number of bytes."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from holdall import eager as eager  # It sets the interpreter that runs ops at once.
from holdall import ops
from holdall.api.compiled import compile
from holdall.api.model import Model, capture, load
from holdall.base.errors import BudgetError, DivergedError, HoldallError, InputError, ModelError, SpillError
from holdall.eager.memory import memory_stats
from holdall.ir.types import TensorType
from holdall.ops import *  # noqa: F403
from holdall.system.threads import choose_isa as _choose_isa

_choose_isa()

__all__ = [
    "BudgetError",
    "DivergedError",
    "GradientTape",
    "HoldallError",
    "InputError",
    "Model",
    "ModelError",
    "SpillError",
    "TensorType",
    "Trainer",
    "capture",
    "compile",
    "cond",
    "custom_gradient",
    "from_torch",
    "function",
    "load",
    "memory_stats",
    "nn",
    "optim",
    "recompute_grad",
    "while_loop",
]
__all__ += ops.__all__

if _TYPE_CHECKING:
    from holdall.api.deferred import (
        GradientTape,
        Trainer,
        cond,
        custom_gradient,
        from_torch,
        function,
        nn,
        optim,
        recompute_grad,
        while_loop,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'holdall' has no attribute {name!r}")
        from holdall.api import deferred

        globals()[name] = getattr(deferred, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*{*globals(), *__all__}]
