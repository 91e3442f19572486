"""Train and run real models inside a stated number of bytes."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from holdall import eager as eager  # It sets the interpreter that runs ops at once.
from holdall import ops
from holdall.api.capture import capture
from holdall.api.compiled import compile
from holdall.api.model import Model, load
from holdall.base.errors import BudgetError, DivergedError, HoldallError, InputError, ModelError, SpillError
from holdall.eager.memory import memory_stats
from holdall.ir.types import TensorType
from holdall.ops import *  # noqa: F403
from holdall.system.forks import Lock as _Lock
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
    "TextGenerator",
    "Trainer",
    "capture",
    "compile",
    "cond",
    "custom_gradient",
    "evaluate",
    "export",
    "finetune",
    "from_torch",
    "function",
    "load",
    "memory_stats",
    "nn",
    "optim",
    "predict",
    "recompute_grad",
    "while_loop",
]
__all__ += ops.__all__

if _TYPE_CHECKING:
    from holdall import nn, optim
    from holdall.api.functions import function
    from holdall.eager.control import cond, while_loop
    from holdall.eager.custom import custom_gradient, recompute_grad
    from holdall.eager.tape import GradientTape
    from holdall.jobs.evaluate import evaluate
    from holdall.jobs.export import export
    from holdall.jobs.finetune import finetune
    from holdall.jobs.predict import predict
    from holdall.jobs.text_generator import TextGenerator
    from holdall.torch.exporting import from_torch
    from holdall.train.trainer import Trainer
else:
    # The modules of the names that running a model does not need. Each is imported when it is first asked for.
    _DEFERRED = {
        "nn": "nn",
        "optim": "optim",
        "function": "api.functions",
        "cond": "eager.control",
        "while_loop": "eager.control",
        "custom_gradient": "eager.custom",
        "recompute_grad": "eager.custom",
        "GradientTape": "eager.tape",
        "evaluate": "jobs.evaluate",
        "export": "jobs.export",
        "finetune": "jobs.finetune",
        "predict": "jobs.predict",
        "TextGenerator": "jobs.text_generator",
        "from_torch": "torch.exporting",
        "Trainer": "train.trainer",
    }
    _importing = _Lock()  # Threads that import a package and its modules at once can see them half run.

    def __getattr__(name: str) -> object:
        if name not in _DEFERRED:
            raise AttributeError(f"module 'holdall' has no attribute {name!r}")
        with _importing:
            module = _import_module(f"holdall.{_DEFERRED[name]}")
        globals()[name] = module if _DEFERRED[name] == name else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*{*globals(), *__all__}]
