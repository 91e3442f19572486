"""Train and run real models inside a stated number of bytes."""

from holdall import nn, ops, optim
from holdall.compiled import compile
from holdall.eager import GradientTape, cond, custom_gradient, memory_stats, recompute_grad, while_loop
from holdall.errors import BudgetError, DivergedError, HoldallError, InputError, ModelError, SpillError
from holdall.function import function
from holdall.ir.types import TensorType
from holdall.model import Model, capture, load
from holdall.ops import *  # noqa: F403
from holdall.threads import choose_isa as _choose_isa
from holdall.torch.exporting import from_torch
from holdall.train.trainer import Trainer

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
