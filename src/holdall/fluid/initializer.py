"""The first values of parameters. Each initializer appends one op, usually to the startup program."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from holdall.base.errors import InputError
from holdall.fluid.framework import Block
from holdall.fluid.operator import Operator
from holdall.fluid.variable import Setting, Variable
from holdall.ir.types import FLOAT32, Array, show_shape
from holdall.nn.initial import shared_generator

__all__ = [
    "MSRA",
    "Constant",
    "ConstantInitializer",
    "Initializer",
    "MSRAInitializer",
    "Normal",
    "NormalInitializer",
    "NumpyArrayInitializer",
    "TruncatedNormal",
    "TruncatedNormalInitializer",
    "Uniform",
    "UniformInitializer",
    "Xavier",
    "XavierInitializer",
]


class Initializer(Setting):
    """The base of initializers. Called with a variable and a block, one appends the op that fills it."""

    def __call__(self, var: Variable, block: Block | None = None) -> Operator:
        block = block or var.block
        op_type, attrs = self._op(var)
        if attrs.get("seed") == 0 and block.program.random_seed:
            # With the program's seed alone, layers of one shape would start out equal.
            attrs["seed"] = [block.program.random_seed, len(block.ops)]
        with block.program._appending("initialize"):
            attrs = {"shape": list(var._shape), "dtype": var.dtype.name, **attrs}
            return block._append(block._new_op(op_type, {}, {"Out": var}, attrs))

    def _op(self, var: Variable) -> tuple[str, dict[str, Any]]:
        raise NotImplementedError


@dataclass(frozen=True)
class Constant(Initializer):
    """Starts every entry as `value`. `force_cpu` has no effect."""

    value: float = 0.0
    force_cpu: bool = False

    def _op(self, var: Variable) -> tuple[str, dict[str, Any]]:
        return "fill_constant", {"value": self.value}


@dataclass(frozen=True)
class Uniform(Initializer):
    """Draws evenly from between `low` and `high`."""

    low: float = -1.0
    high: float = 1.0
    seed: int = 0

    def _op(self, var: Variable) -> tuple[str, dict[str, Any]]:
        return "uniform_random", {"min": self.low, "max": self.high, "seed": self.seed}


@dataclass(frozen=True)
class Normal(Initializer):
    """Draws from a normal distribution with mean `loc` and standard deviation `scale`."""

    loc: float = 0.0
    scale: float = 1.0
    seed: int = 0

    def _op(self, var: Variable) -> tuple[str, dict[str, Any]]:
        return "gaussian_random", {"mean": self.loc, "std": self.scale, "seed": self.seed}


class TruncatedNormal(Normal):
    """Draws from a normal distribution, and again whatever falls over two deviations from the mean."""

    def _op(self, var: Variable) -> tuple[str, dict[str, Any]]:
        return "truncated_gaussian_random", super()._op(var)[1]


def _fans(var: Variable) -> tuple[int, int]:
    shape = var._shape
    if len(shape) <= 2:
        return (shape[0], shape[-1]) if shape else (1, 1)
    return shape[1] * math.prod(shape[2:]), shape[0] * math.prod(shape[2:])


def _scaled_by(fan: int, uniform: bool, seed: int) -> Initializer:
    """An initializer with a variance of 2 / fan."""
    bound = math.sqrt(6 / max(fan, 1))
    return Uniform(-bound, bound, seed) if uniform else Normal(0.0, math.sqrt(2 / max(fan, 1)), seed)


@dataclass(frozen=True)
class Xavier(Initializer):
    """Draws with a variance of 2 / (fan_in + fan_out). A fan that is not given follows from the shape."""

    uniform: bool = True
    fan_in: int | None = None
    fan_out: int | None = None
    seed: int = 0

    def _op(self, var: Variable) -> tuple[str, dict[str, Any]]:
        fan_in, fan_out = _fans(var)
        return _scaled_by((self.fan_in or fan_in) + (self.fan_out or fan_out), self.uniform, self.seed)._op(var)


@dataclass(frozen=True)
class MSRA(Initializer):
    """Draws with a variance of 2 / fan_in, which suits a layer before a ReLU."""

    uniform: bool = True
    fan_in: int | None = None
    seed: int = 0

    def _op(self, var: Variable) -> tuple[str, dict[str, Any]]:
        return _scaled_by(self.fan_in or _fans(var)[0], self.uniform, self.seed)._op(var)


@dataclass(frozen=True, eq=False)
class NumpyArrayInitializer(Initializer):
    """Starts as a copy of an array."""

    value: Array

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", np.array(self.value))
        self.value.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NumpyArrayInitializer) and np.array_equal(self.value, other.value, equal_nan=True)

    def _op(self, var: Variable) -> tuple[str, dict[str, Any]]:
        if [n for n in self.value.shape if n != 1] not in ([n for n in var._shape if n != 1], [math.prod(var._shape)]):
            raise InputError(f"{var} cannot start as an array of shape {show_shape(self.value.shape)}")
        return "assign_value", {"values": self.value}


ConstantInitializer, UniformInitializer, NormalInitializer = Constant, Uniform, Normal
TruncatedNormalInitializer, XavierInitializer, MSRAInitializer = TruncatedNormal, Xavier, MSRA


def initial_value(op: Operator) -> Array:
    """What an initializer's op gives. An unseeded one draws anew each time."""
    attrs = op.attrs
    shape, dtype = tuple(attrs["shape"]), np.dtype(attrs["dtype"])
    if op.type == "fill_constant":
        return np.broadcast_to(np.array(attrs["value"], dtype), shape)  # Optimizer state takes no memory until it runs.
    if op.type == "assign_value":
        return np.array(attrs["values"], dtype, order="C").reshape(shape)
    seed = attrs["seed"]
    generator = np.random.default_rng(np.array(seed, object) % 2**64) if seed else shared_generator()
    drawn_as = dtype if dtype.kind == "f" else FLOAT32
    if op.type == "uniform_random":
        numbers, scale, shift = generator.random(shape, drawn_as), attrs["max"] - attrs["min"], attrs["min"]
    else:
        numbers, scale, shift = generator.standard_normal(shape, drawn_as), attrs["std"], attrs["mean"]
    while op.type == "truncated_gaussian_random" and (far := abs(numbers) > 2).any():
        numbers[far] = generator.standard_normal(far.sum(), drawn_as)
    numbers *= scale
    numbers += shift
    return numbers.astype(dtype, copy=False)
