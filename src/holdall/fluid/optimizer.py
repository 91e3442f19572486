"""Optimizers, which append update ops. Their state is persistable, so run the startup program after `minimize`."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NoReturn, TypeAlias

from holdall.base.errors import InputError
from holdall.fluid.backward import append_backward
from holdall.fluid.clip import GradientClip, checked_clip
from holdall.fluid.framework import Program, default_main_program, program_guard
from holdall.fluid.layer_helper import filled_variable
from holdall.fluid.operator import Operator
from holdall.fluid.variable import Parameter, Variable
from holdall.optim.base import checked_setting

__all__ = [
    "SGD",
    "Adagrad",
    "AdagradOptimizer",
    "Adam",
    "AdamOptimizer",
    "Momentum",
    "MomentumOptimizer",
    "RMSProp",
    "RMSPropOptimizer",
    "RecomputeOptimizer",
    "SGDOptimizer",
]
Pairs: TypeAlias = Sequence[tuple[Variable, Variable]]
Rate: TypeAlias = float | Variable


class _Minimizer:
    _parameter_list: Any

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
        callbacks: Any = None,
    ) -> Pairs:
        """Appends the backward pass, and returns each parameter with its gradient."""
        parameter_list = self._parameter_list if parameter_list is None else parameter_list
        return append_backward(loss, parameter_list, no_grad_set, callbacks, self._checkpoint_list())

    def _checkpoint_list(self) -> Sequence[Variable | str]:
        return ()

    def apply_gradients(self, params_grads: Pairs) -> list[Operator]:
        """Appends the updates for what `backward` returned."""
        raise NotImplementedError

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
    ) -> tuple[list[Operator], Pairs]:
        """Appends the backward pass and the updates. Returns the update ops, and what `backward` does."""
        params_grads = self.backward(loss, startup_program, parameter_list, no_grad_set)
        with program_guard(loss.block.program, startup_program):
            return self.apply_gradients(params_grads), params_grads


class Optimizer(_Minimizer):
    """The base of optimizers. A parameter's regularizer beats `regularization`; `grad_clip` beats its clip."""

    type: ClassVar[str]

    def __init__(
        self,
        learning_rate: Rate,
        parameter_list: Any = None,
        regularization: Any = None,
        grad_clip: GradientClip | None = None,
        name: str | None = None,
    ) -> None:
        self._rate = (
            learning_rate if isinstance(learning_rate, Variable) else checked_setting("learning_rate", learning_rate)
        )
        self._parameter_list, self.regularization, self._name = parameter_list, regularization, name
        self._grad_clip = grad_clip and checked_clip(grad_clip)
        self._attrs: dict[str, Any] = {}
        # For each slot of the op: the name of its state, and the number that is, or None for zeros like the parameter.
        self._slots: dict[str, tuple[str, float | None]] = {}
        self._rate_names: weakref.WeakKeyDictionary[Program, str] = weakref.WeakKeyDictionary()

    def apply_gradients(self, params_grads: Pairs) -> list[Operator]:
        """Appends the ops that clip, regularize and update, in the order of the parameters' names."""
        pairs = sorted(_trained(params_grads), key=lambda pair: pair[0].name)
        program = pairs[0][0].block.program if pairs else default_main_program()
        with program_guard(program), program._appending("optimize"):
            grads = self._clipped(pairs)
            return [self._update(param, self._regularized(param, grads[param])) for param, _ in pairs]

    def _clipped(self, pairs: Sequence[tuple[Parameter, Variable]]) -> dict[Parameter, Variable]:
        grads = dict(pairs)
        groups: dict[GradientClip, list[Parameter]] = defaultdict(list)
        for param in grads:
            if clip := self._grad_clip or param.gradient_clip_attr:
                groups[checked_clip(clip)].append(param)
        for clip, params in groups.items():
            grads.update(zip(params, clip._clipped([grads[param] for param in params]), strict=True))
        return grads

    def _regularized(self, param: Parameter, grad: Variable) -> Variable:
        regularizer = param.regularizer or self.regularization
        return grad + regularizer._decay(param) if regularizer else grad

    def _global_learning_rate(self, program: Program | None = None) -> Variable:
        """The variable that holds the rate. Set it in the scope to change the rate between steps."""
        program = program or default_main_program()
        if isinstance(self._rate, Variable):
            return program.global_block().var(self._rate.name)
        if program not in self._rate_names:
            with program_guard(program):
                self._rate_names[program] = filled_variable(
                    program.global_block()._free_name("learning_rate"), [1], "float32", self._rate
                ).name
        return program.global_block().var(self._rate_names[program])

    def _update(self, param: Parameter, grad: Variable) -> Operator:
        rate, factor = self._global_learning_rate(), param.optimize_attr.get("learning_rate", 1.0)
        prefix = f"{self._name}_{param.name}" if self._name else param.name
        state = {
            slot: filled_variable(
                param.block._free_name(f"{prefix}_{name}"),
                param._shape if start is None else [1],
                param.dtype,
                start or 0.0,
            )
            for slot, (name, start) in self._slots.items()
        }
        inputs = {"Param": param, "Grad": grad, "LearningRate": rate if factor == 1 else rate * factor, **state}
        outputs = {"ParamOut": param, **{f"{slot}Out": variable for slot, variable in state.items()}}
        return param.block.append_op(self.type, inputs, outputs, self._attrs)


def _trained(params_grads: Pairs) -> Iterable[tuple[Parameter, Variable]]:
    for param, grad in params_grads:
        if not isinstance(param, Parameter):
            raise TypeError(f"an optimizer takes pairs of a parameter and its gradient, but got {param!r} first")
        if grad is not None and param.trainable:
            if grad.shape != param.shape:
                raise InputError(f"{param} cannot be updated by {grad}, which has another shape")
            yield param, grad


class SGD(Optimizer):
    """Gradient descent: p -= lr * g."""

    type = "sgd"


class Momentum(Optimizer):
    """Descent with v = momentum * v + g: p -= lr * v, or with `use_nesterov` p -= lr * (g + momentum * v)."""

    type = "momentum"

    def __init__(self, learning_rate: Rate, momentum: float, use_nesterov: bool = False, **common: Any) -> None:
        super().__init__(learning_rate, **common)
        self._attrs = {"mu": checked_setting("momentum", momentum), "use_nesterov": bool(use_nesterov)}
        self._slots = {"Velocity": ("velocity", None)}


class Adagrad(Optimizer):
    """Steps scaled by the summed squared gradient: m += g^2, and then p -= lr * g / (sqrt(m) + epsilon)."""

    type = "adagrad"

    def __init__(self, learning_rate: Rate, epsilon: float = 1e-6, **common: Any) -> None:
        super().__init__(learning_rate, **common)
        self._attrs = {"epsilon": checked_setting("epsilon", epsilon)}
        self._slots = {"Moment": ("moment", None)}


class RMSProp(Optimizer):
    """Steps scaled by a running mean of the squared gradient, with epsilon under the root."""

    type = "rmsprop"

    def __init__(
        self,
        learning_rate: Rate,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **common)
        self._attrs = {
            "decay": checked_setting("rho", rho, below=1),
            "epsilon": checked_setting("epsilon", epsilon),
            "momentum": checked_setting("momentum", momentum),
            "centered": bool(centered),
        }
        self._slots = {
            "Moment": ("momentum", None),
            "MeanSquare": ("mean_square", None),
            "MeanGrad": ("mean_grad", None),
        }


class Adam(Optimizer):
    """Adam, not quite as PyTorch's: p -= lr * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + epsilon)."""

    type = "adam"

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **common)
        self._attrs = {
            "beta1": checked_setting("beta1", beta1, below=1),
            "beta2": checked_setting("beta2", beta2, below=1),
            "epsilon": checked_setting("epsilon", epsilon),
        }
        self._slots = {
            "Moment1": ("moment1", None),
            "Moment2": ("moment2", None),
            "Beta1Pow": ("beta1_pow_acc", beta1),
            "Beta2Pow": ("beta2_pow_acc", beta2),
        }


class RecomputeOptimizer(_Minimizer):
    """Keeps only the checkpoints for the backward pass, and computes what lies between them again."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._parameter_list = optimizer, optimizer._parameter_list
        self._checkpoints: Sequence[Variable | str] | None = None

    def _set_checkpoints(self, checkpoints: Sequence[Variable | str]) -> None:
        self._checkpoints = list(checkpoints)

    def _checkpoint_list(self) -> Sequence[Variable | str]:
        if self._checkpoints is None:
            raise AssertionError("call _set_checkpoints before minimize")
        return self._checkpoints

    def apply_gradients(self, params_grads: Pairs) -> list[Operator]:
        return self._optimizer.apply_gradients(params_grads)

    def load(self, state_dict: object) -> NoReturn:
        """Always refuses: the state is that of the optimizer inside."""
        raise NotImplementedError("RecomputeOptimizer has no state of its own; use fluid.io.load_persistables")


SGDOptimizer, MomentumOptimizer, AdagradOptimizer = SGD, Momentum, Adagrad
RMSPropOptimizer, AdamOptimizer = RMSProp, Adam
