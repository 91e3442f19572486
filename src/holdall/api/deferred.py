"""The public names that running a model does not need. `holdall` imports them when one is first asked for.

They come all together, through this one module, so that threads which ask at once cannot deadlock on their imports.
"""

import holdall.nn as nn
import holdall.optim as optim
from holdall.api.functions import function
from holdall.eager.control import cond, while_loop
from holdall.eager.custom import custom_gradient, recompute_grad
from holdall.eager.tape import GradientTape
from holdall.torch.exporting import from_torch
from holdall.train.trainer import Trainer

__all__ = [
    "GradientTape",
    "Trainer",
    "cond",
    "custom_gradient",
    "from_torch",
    "function",
    "nn",
    "optim",
    "recompute_grad",
    "while_loop",
]
