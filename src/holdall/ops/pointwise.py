"""Primitives that work element by element. Each is one instruction of the map kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from numpy.typing import DTypeLike

from holdall import _native
from holdall.base.errors import InputError
from holdall.ir.layout import Layout
from holdall.ir.primitive import Backward, Gradients, KernelCall, Primitive, broadcast_shapes, like_widest
from holdall.ir.sizes import Dim, product
from holdall.ir.types import BOOL, FLOAT32, DType, ValueType
from holdall.ops.interpreter import apply, current
from holdall.ops.tensor import Tensor, TensorLike, as_tensor, checked_dtype, promoted, promoted_pair
from holdall.ops.views import unbroadcast

Unary: TypeAlias = Callable[[TensorLike], Tensor]
Binary: TypeAlias = Callable[[TensorLike, TensorLike], Tensor]


class Mapped(Primitive):
    """A primitive that the map kernel runs. Its inputs broadcast to its outputs' shape."""

    def program(self, inputs: int, outputs: Sequence[DType]) -> list[Dim]:
        """The kernel's attributes: a count, that many instructions, and the value of each output."""
        raise NotImplementedError

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        return [like_widest(inputs, output) for output in outputs]

    def place_results(
        self, inputs: Sequence[Layout], outputs: Sequence[ValueType], delivered: Sequence[bool]
    ) -> list[Layout]:
        return [*map(Layout.dense, outputs)] if any(delivered) else self.place(inputs, outputs)

    def overwrites(self, output: int, index: int) -> bool:
        return True

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        shape = outputs[0].shape
        attrs = self.program(len(inputs), [output.dtype for output in outputs])
        axes = [range(len(shape))] * (len(inputs) + len(outputs))
        operands = [layout.broadcast_to(shape) for layout in inputs]
        return KernelCall("map", operands, outputs, attrs, axes, flops=product(shape) * attrs[0])


@dataclass(frozen=True)
class Copy(Mapped):
    """Gives a value a storage of its own."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return list(inputs)

    def program(self, inputs: int, outputs: Sequence[DType]) -> list[Dim]:
        return [0, 0]

    def gradient(self, back: Backward) -> Gradients:
        return back.grads


class SwapOut(Copy):
    """A copy whose result waits in the spill file."""


class SwapIn(Copy):
    """Brings the result of a `SwapOut` back, no earlier than where it stands."""


class Pointwise(Mapped):
    def instruction(self, dtype: DType, arguments: Sequence[int]) -> list[Dim]:
        return [_native.MAP_OPS.index(self.name), _native.DTYPES.index(dtype.name), *[*arguments, 0, 0][:3]]

    def program(self, inputs: int, outputs: Sequence[DType]) -> list[Dim]:
        return [1, *self.instruction(outputs[0], range(inputs)), inputs]


@dataclass(frozen=True, eq=False)
class Function(Pointwise):
    """An elementwise function. Each has one instance, below, so they compare by identity.

    `kinds` are the NumPy kinds that it takes. Each of `rules` maps (gradient, *inputs, output) to one input's gradient.
    """

    op: str = field(repr=False)
    kinds: str = field(repr=False)
    rules: tuple[Callable[..., Tensor] | None, ...] = field(repr=False, default=())
    result: DType | None = field(repr=False, default=None)

    @property
    def name(self) -> str:
        return self.op

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        dtype = inputs[-1].dtype
        if dtype.kind not in self.kinds:  # Naming a dtype is slow, so the message waits until it is needed.
            self.refuse(f"takes no {dtype}", inputs)
        shape = broadcast_shapes(self.op, [x.shape for x in inputs])
        return [ValueType(dtype if self.result is None else self.result, shape)]

    def gradient(self, back: Backward) -> Gradients:
        return [
            unbroadcast(rule(back.grad, *back.inputs, *back.outputs), x.shape) if rule and wanted else None
            for rule, x, wanted in zip(self.rules, back.inputs, back.wanted, strict=False)
        ]

    def __call__(self, *operands: TensorLike) -> Tensor:
        tensors = promoted(*operands)
        if self.kinds == FLOATS and tensors[0].dtype.kind != "f":
            tensors = [astype(tensor, FLOAT32) for tensor in tensors]
        return current().apply(self, tensors)[0]


@dataclass(frozen=True)
class Cast(Pointwise):
    dtype: DType

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return [ValueType(self.dtype, inputs[0].shape)]

    def gradient(self, back: Backward) -> Gradients:
        return [astype(back.grad, back.inputs[0].dtype)]


@dataclass(frozen=True)
class Bitcast(Pointwise):
    """The same bits as another type."""

    dtype: DType

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        self.require(inputs[0].dtype.itemsize == self.dtype.itemsize, f"needs a type as wide as {self.dtype}", inputs)
        return [ValueType(self.dtype, inputs[0].shape)]

    def gradient(self, back: Backward) -> Gradients:
        return []


@dataclass(frozen=True)
class AddN(Mapped):
    """The sum of inputs of one type, added in order."""

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        return ADD.infer(inputs)

    def gradient(self, back: Backward) -> Gradients:
        return [back.grad if wanted else None for wanted in back.wanted]

    def program(self, inputs: int, outputs: Sequence[DType]) -> list[Dim]:
        totals = [0, *range(inputs, 2 * inputs - 1)]
        steps = (ADD.instruction(outputs[0], (total, term)) for term, total in enumerate(totals[:-1], 1))
        return [inputs - 1, *(word for step in steps for word in step), totals[-1]]


def _share(grad: Tensor, x: Tensor, other: Tensor, chosen: Tensor) -> Tensor:
    """An operand's part in a maximum or minimum. Ties split evenly."""
    return where(equal(x, chosen), where(equal(x, other), grad * 0.5, grad), 0)


FLOATS, NUMBERS, ANY = "f", "fiu", "fiub"

NEGATIVE = Function("negative", NUMBERS, (lambda g, x, y: -g,))
ABS = Function("abs", NUMBERS, (lambda g, x, y: g * sign(x),))
SIGN = Function("sign", NUMBERS)
FLOOR = Function("floor", FLOATS)
CEIL = Function("ceil", FLOATS)
ROUND = Function("round", FLOATS)
RELU = Function("relu", NUMBERS, (lambda g, x, y: where(y > 0, g, 0),))
SQRT = Function("sqrt", FLOATS, (lambda g, x, y: g / (y + y),))
EXP = Function("exp", FLOATS, (lambda g, x, y: g * y,))
LOG = Function("log", FLOATS, (lambda g, x, y: g / x,))
SIN = Function("sin", FLOATS, (lambda g, x, y: g * cos(x),))
COS = Function("cos", FLOATS, (lambda g, x, y: -g * sin(x),))
ARCTAN = Function("arctan", FLOATS, (lambda g, x, y: g / (1 + x * x),))
TANH = Function("tanh", FLOATS, (lambda g, x, y: g * (1 - y * y),))
SIGMOID = Function("sigmoid", FLOATS, (lambda g, x, y: g * y * (1 - y),))
ERF = Function("erf", FLOATS, (lambda g, x, y: g * (2 / math.sqrt(math.pi)) * exp(-x * x),))
ISNAN = Function("isnan", FLOATS, result=BOOL)
ISINF = Function("isinf", FLOATS, result=BOOL)
LOGICAL_NOT = Function("logical_not", "b")
LOGICAL_AND = Function("logical_and", "b")
LOGICAL_OR = Function("logical_or", "b")
BITWISE_AND = Function("bitwise_and", "iu")
ADD = Function("add", NUMBERS, (lambda g, a, b, y: g, lambda g, a, b, y: g))
SUBTRACT = Function("subtract", NUMBERS, (lambda g, a, b, y: g, lambda g, a, b, y: -g))
MULTIPLY = Function("multiply", NUMBERS, (lambda g, a, b, y: g * b, lambda g, a, b, y: g * a))
DIVIDE = Function("divide", NUMBERS, (lambda g, a, b, y: g / b, lambda g, a, b, y: -g * y / b))  # Integers truncate.
FMOD = Function("fmod", NUMBERS, (lambda g, a, b, y: g, lambda g, a, b, y: g * round((y - a) / b)))
POWER = Function(
    "power",
    NUMBERS,
    (
        lambda g, a, b, y: g * b * power(a, where(equal(b, 0), 1, b - 1)),
        lambda g, a, b, y: g * y * log(where(equal(a, 0), 1, a)),
    ),
)
MAXIMUM = Function("maximum", ANY, (_share, lambda g, a, b, y: _share(g, b, a, y)))
MINIMUM = Function("minimum", ANY, MAXIMUM.rules)
EQUAL = Function("equal", ANY, result=BOOL)
LESS = Function("less", NUMBERS, result=BOOL)
LESS_EQUAL = Function("less_equal", NUMBERS, result=BOOL)
WHERE = Function("where", ANY, (None, lambda g, c, a, b, y: where(c, g, 0), lambda g, c, a, b, y: where(c, 0, g)))
UNIFORM = Function("uniform", "i", result=FLOAT32)  # A hash of a counter and a key, in [0, 1).


def _unary(function: Function, summary: str) -> Unary:
    def op(x: TensorLike) -> Tensor:
        if type(x) is Tensor and x.type.dtype.kind in function.kinds:
            return current().apply(function, (x,))[0]
        return function(x)

    op.__name__, op.__qualname__, op.__doc__ = function.op, function.op, summary
    return op


def _binary(function: Function, summary: str) -> Binary:
    def op(x1: TensorLike, x2: TensorLike) -> Tensor:
        return current().apply(function, promoted_pair(x1, x2))[0]

    op.__name__, op.__qualname__, op.__doc__ = function.op, function.op, summary
    return op


negative = _unary(NEGATIVE, "The negation, -x.")
abs = _unary(ABS, "The absolute value.")
sign: Unary = _unary(SIGN, "The sign of each element: -1, 0 or 1.")
floor = _unary(FLOOR, "The largest whole number that is not above x.")
ceil = _unary(CEIL, "The smallest whole number that is not below x.")
round: Unary = _unary(ROUND, "The nearest whole number; halves go to the even one.")
relu = _unary(RELU, "The rectified linear unit: max(x, 0).")
sqrt = _unary(SQRT, "The square root.")
exp: Unary = _unary(EXP, "e to the power x.")
log: Unary = _unary(LOG, "The natural logarithm.")
sin: Unary = _unary(SIN, "The sine.")
cos: Unary = _unary(COS, "The cosine.")
tanh = _unary(TANH, "The hyperbolic tangent.")
sigmoid = _unary(SIGMOID, "The logistic function: 1 / (1 + exp(-x)).")
erf = _unary(ERF, "The error function.")
isnan = _unary(ISNAN, "True where x is not a number.")
isinf = _unary(ISINF, "True where x is infinite.")
logical_not = _unary(LOGICAL_NOT, "True where x is false.")
logical_and = _binary(LOGICAL_AND, "True where both are true.")
logical_or = _binary(LOGICAL_OR, "True where either is true.")
add = _binary(ADD, "The sum x1 + x2.")
subtract = _binary(SUBTRACT, "The difference x1 - x2.")
multiply = _binary(MULTIPLY, "The elementwise product x1 * x2.")
maximum = _binary(MAXIMUM, "The larger of each pair.")
minimum = _binary(MINIMUM, "The smaller of each pair.")
equal: Binary = _binary(EQUAL, "True where x1 == x2.")
less = _binary(LESS, "True where x1 < x2.")
less_equal = _binary(LESS_EQUAL, "True where x1 <= x2.")


def not_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """True where x1 != x2."""
    return logical_not(equal(x1, x2))


def greater(x1: TensorLike, x2: TensorLike) -> Tensor:
    """True where x1 > x2."""
    return less(x2, x1)


def greater_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """True where x1 >= x2."""
    return less_equal(x2, x1)


def divide(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The quotient x1 / x2. Integers are divided as float32."""
    return apply(DIVIDE, *map(as_float, promoted(x1, x2)))


def power(x1: TensorLike, x2: TensorLike) -> Tensor:
    """x1 to the power x2."""
    if isinstance(x2, int | float) and x2 in (1, 2, 3):
        return functools.reduce(multiply, [promoted(x1, x2)[0]] * int(x2))
    return sqrt(x1) if isinstance(x2, float) and x2 == 0.5 else POWER(x1, x2)


def square(x: TensorLike) -> Tensor:
    """The square, x * x."""
    return power(x, 2)


def where(condition: TensorLike, x: TensorLike, y: TensorLike) -> Tensor:
    """x where the condition is true, else y."""
    return apply(WHERE, astype(condition, BOOL), *promoted(x, y))


def clip(x: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """x held between two bounds, either of which may be left out."""
    x = as_tensor(x)
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


def astype(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """x with another element type."""
    x, dtype = as_tensor(x), checked_dtype(dtype)
    return x if x.dtype == dtype else apply(Cast(dtype), x)


def as_float(x: TensorLike) -> Tensor:
    x = as_tensor(x)
    return x if x.dtype.kind == "f" else astype(x, FLOAT32)


def add_n(inputs: Sequence[TensorLike]) -> Tensor:
    """The sum of the tensors, added in order."""
    if not (tensors := [*map(as_tensor, inputs)]):
        raise InputError("add_n needs at least one tensor")
    total, *terms = tensors
    if any(term.type != total.type for term in terms):
        return functools.reduce(add, terms, total)
    most = _native.MAX_MAP_OPERANDS - 2
    for start in range(0, len(terms), most):
        some = terms[start : start + most]
        total = apply(AddN() if len(some) > 1 else ADD, total, *some)
    return total
