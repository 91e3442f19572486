"""What optimizers share: a pure update rule for graphs, and `apply_gradients` on top of it."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from numbers import Integral, Real

from holdall import ops
from holdall.base.errors import InputError
from holdall.ir.types import FLOAT64, DType, ValueType
from holdall.ops.interpreter import at_once
from holdall.ops.tensor import Tensor, TensorLike, Variable, as_tensor


class Coefficients:
    """One step's scalars. They are worked out in float64, and rounded once for all the weights of a type."""

    def __init__(self, **exact: Tensor) -> None:
        self._exact = exact
        self._rounded: dict[tuple[str, DType], Tensor] = {}

    def get(self, name: str, dtype: DType) -> Tensor:
        if (name, dtype) not in self._rounded:
            self._rounded[name, dtype] = self._exact[name].astype(dtype)
        return self._rounded[name, dtype]


def checked_setting(name: str, value: float, below: float = math.inf) -> float:
    if not isinstance(value, Real) or not 0 <= value < below:
        bounds = "a finite number of at least 0" if below == math.inf else f"at least 0 and below {below}"
        raise InputError(f"{name} must be {bounds}, but got {value!r}")
    return float(value)


def checked_count(name: str, value: object) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise InputError(f"{name} must be a whole number from 1 on, but got {value!r}")
    return int(value)


class Optimizer(ABC):
    """The base of optimizers, each of which serves eager steps and a `Trainer` alike.

    A subclass gives `_slots`, `_coefficients` and `_updated`.
    """

    _slots: tuple[str, ...]  # The tensors kept for each weight. All start at zero.

    def __init__(self, lr: float, weight_decay: float, maximize: bool) -> None:
        self._lr = checked_setting("lr", lr)
        self._rate = Variable(self._lr, FLOAT64, name="lr", trainable=False)  # A captured step reads it at each call.
        self._weight_decay = checked_setting("weight_decay", weight_decay)
        self._maximize = maximize
        self._state: dict[Variable, list[Variable]] = {}

    @property
    def lr(self) -> float:
        """The learning rate, which may be changed between steps."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = checked_setting("lr", value)
        self._rate.assign(self._lr)

    def _with_weight_decay(self, weight_decay: float) -> Optimizer:
        changed = copy.copy(self)
        changed._weight_decay = checked_setting("weight_decay", weight_decay)
        return changed

    def _slot_types(self, weight: ValueType) -> dict[str, ValueType]:
        """The name and type of each tensor that is kept for a weight, in the order of `_updated`."""
        return dict.fromkeys(self._slots, weight)

    @abstractmethod
    def _coefficients(self, step: Tensor, lr: Tensor) -> Coefficients:
        """One step's scalars, from an int64 count that is 1 on the first step, and a float64 rate."""

    @abstractmethod
    def _updated(
        self, weight: Tensor, grad: Tensor, slots: Sequence[Tensor], coefficients: Coefficients
    ) -> tuple[Tensor, list[Tensor]]:
        """The new weight and slots. It keeps the weight's rows apart, so that a large one can be streamed."""

    def apply_gradients(self, grads_and_vars: Iterable[tuple[TensorLike | None, Variable]]) -> None:
        """Takes one step for each pair of gradient and variable. A gradient of None leaves its variable alone."""
        pairs = [(_checked_gradient(grad, weight), weight) for grad, weight in grads_and_vars if grad is not None]
        by_step: dict[object, Coefficients] = {}
        for grad, weight in pairs:
            counter, *slots = self._state_of(weight)
            step = as_tensor(counter.assign_add(1))
            key = int(step) if step.form else step  # Captured counts may differ when the graph runs.
            coefficients = by_step[key] = by_step.get(key) or self._coefficients(step, as_tensor(self._rate))
            new_weight, new_slots = self._updated(as_tensor(weight), grad, [*map(as_tensor, slots)], coefficients)
            for variable, value in zip([weight, *slots], [new_weight, *new_slots], strict=True):
                variable.assign(value)

    def _state_of(self, weight: Variable) -> list[Variable]:
        """The weight's own count of steps, then its slots."""
        if weight not in self._state:
            with at_once():
                types = self._slot_types(weight.type)
                zeros = {slot: ops.zeros(each.shape, each.dtype) for slot, each in types.items()}
            prefix = weight.name or "variable"
            self._state[weight] = [
                Variable(0, name=f"{prefix}/step"),
                *(Variable(each, name=f"{prefix}/{slot}", trainable=False) for slot, each in zeros.items()),
            ]
        return self._state[weight]


def _checked_gradient(grad: TensorLike, weight: Variable) -> Tensor:
    if not isinstance(weight, Variable) or weight.dtype.kind != "f":
        raise InputError("apply_gradients takes pairs of a gradient and a float Variable, in that order")
    tensor = as_tensor(grad, weight.dtype)
    if tensor.shape != weight.shape:
        raise InputError(f"variable {weight.name or ''!r} is {weight.type}, but its gradient is {tensor.type}")
    return tensor.astype(weight.dtype)
