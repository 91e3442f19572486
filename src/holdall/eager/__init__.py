"""Running ops at once, and recording them for gradients."""

from holdall.eager.control import cond, while_loop
from holdall.eager.custom import custom_gradient, recompute_grad
from holdall.eager.interpreter import EagerInterpreter
from holdall.eager.memory import memory_stats
from holdall.eager.tape import GradientTape
from holdall.ops.interpreter import set_default

set_default(EagerInterpreter())

__all__ = ["GradientTape", "cond", "custom_gradient", "memory_stats", "recompute_grad", "while_loop"]
