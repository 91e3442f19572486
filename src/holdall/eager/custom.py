"""Functions with a gradient of their own: one that the user wrote, or the usual one, recomputed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from holdall import autodiff, ops
from holdall.base.errors import InputError
from holdall.eager import nests
from holdall.eager.recording import record, recording, with_tapes
from holdall.eager.tape import GradientTape
from holdall.ir.primitive import Gradients, Primitive
from holdall.ir.sizes import must_equal
from holdall.ir.types import ValueType
from holdall.ops.builder import capturing
from holdall.ops.interpreter import Interpreter, Layer, apply, using
from holdall.ops.tensor import FIELDS, Operators, Tensor, Variable, as_tensor
from holdall.ops.views import Reshape


class _Rule(NamedTuple):
    gradient: autodiff.GradientRule
    kept: Sequence[int] = ()

    def apply(self, saved: Mapping[int, Tensor], grads: Gradients, wanted: tuple[bool, ...]) -> Gradients:
        return self.gradient(grads, wanted)


class _ReadLogger(Layer):
    """Notes the first value read from each variable."""

    def __init__(self, inner: Interpreter) -> None:
        super().__init__(inner)
        self.values: dict[Variable, Tensor] = {}

    def read(self, variable: Variable) -> Tensor:
        tensor = self.inner.read(variable)
        self.values.setdefault(variable, tensor)
        return tensor


class _FirstPass(_ReadLogger):
    """Notes the variables and tracked tensors that ops read. No tape is recording, so all come from outside."""

    def __init__(self, inner: Interpreter) -> None:
        super().__init__(inner)
        self.tracked: dict[object, Tensor] = {}

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.note(inputs)
        return self.inner.apply(primitive, inputs)

    def note(self, tensors: Sequence[Tensor]) -> None:
        self.tracked.update({x.mark: x for x in tensors if x.mark})


class _SecondPass(Layer):
    """Gives variables, the random key among them, the values of the first pass, and keeps assignments to itself."""

    def __init__(self, inner: Interpreter, values: Mapping[Variable, Tensor]) -> None:
        super().__init__(inner)
        self._values = dict(values)

    def read(self, variable: Variable) -> Tensor:
        return self._values[variable] if variable in self._values else self.inner.read(variable)

    def assign(self, variable: Variable, value: Tensor) -> None:
        self._values[variable] = value


def _attached(result: Any, inputs: Sequence[Tensor], rule: autodiff.GradientRule) -> Any:
    """A copy of `result` with new tensors, whose gradients go straight to `inputs` by `rule`."""
    outputs = [y.untracked() for y in _tensors(result)]
    if builder := capturing():
        outputs = [apply(Reshape(y.shape), y) for y in outputs]
        autodiff.override(builder, [*map(builder.value_of, inputs)], [y.value for y in outputs], rule)
    for log in recording()[1]:
        if outputs and any(log in x.mark for x in inputs):
            record(log, _Rule(rule), FIELDS.on_tape(inputs, log), inputs, outputs)
    return nests.refilled(result, outputs, Operators)


def _tensors(nest: Any) -> list[Tensor]:
    return [as_tensor(leaf) for leaf in nests.leaves(nest) if isinstance(leaf, Operators)]


def custom_gradient(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function that returns `(result, grad_fn)`, so that `grad_fn` gives its gradient.

    `grad_fn` takes a gradient for each tensor of the result and returns one for each positional argument. If `fn`
    reads other trainable variables, `grad_fn` takes `variables=` too and returns `(input_grads, variable_grads)`.
    """
    name = getattr(fn, "__name__", "the function")

    @functools.wraps(fn)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        args = nests.mapped(lambda leaf: as_tensor(leaf) if isinstance(leaf, Variable) else leaf, args)
        inner, logs = recording()
        logger = _ReadLogger(inner)
        with using(with_tapes(logger, logs)):
            returned = fn(*args, **kwargs)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise InputError(f"under custom_gradient, {name} must return (result, grad_fn)")
        result, grad_fn = returned
        variables = [variable for variable in logger.values if variable.trainable]
        if variables and not _takes_variables(grad_fn):
            raise TypeError(f"{name} reads {len(variables)} trainable variable(s), so its grad_fn must take variables=")
        arguments = nests.leaves(args)
        inputs = _tensors([arguments, variables])
        # Only types are kept, so that the rule holds no tensor but those that grad_fn does.
        slots = [x.type if isinstance(x, Operators) else None for x in (*arguments, *variables)]
        types, argument_count = [y.type for y in _tensors(result)], len(arguments)

        def rule(grads: Gradients, wanted: tuple[bool, ...]) -> Gradients:
            upstream = [ops.zeros(y.shape, y.dtype) if g is None else g for g, y in zip(grads, types, strict=True)]
            given, others = grad_fn(*upstream, variables=variables) if variables else (grad_fn(*upstream), [])
            given, others = nests.leaves(given), nests.leaves(others)
            if (len(given), len(others)) != (argument_count, len(variables)):
                raise InputError(
                    f"the grad_fn of {name} must return gradients for {argument_count} argument(s) and "
                    f"{len(variables)} variable(s), but returned {len(given)} and {len(others)}"
                )
            return [_fitted(part, each, name) for part, each in zip(given + others, slots, strict=True) if each]

        return _attached(result, inputs, rule)

    return decorated


def _takes_variables(grad_fn: Callable[..., Any]) -> bool:
    parameters = inspect.signature(grad_fn).parameters.values()
    return any(each.name == "variables" or each.kind is each.VAR_KEYWORD for each in parameters)


def _fitted(part: Any, expected: ValueType, name: str) -> Tensor | None:
    """A gradient in its argument's type. One of a broadcast shape is summed back."""
    if part is None or expected.dtype.kind != "f":
        return None
    grad = as_tensor(part, expected.dtype).astype(expected.dtype)
    pairs = zip(reversed(expected.shape), reversed(grad.shape), strict=False)
    if grad.ndim < expected.rank or not all(size == 1 or must_equal(size, given) for size, given in pairs):
        raise InputError(f"the grad_fn of {name} returned {grad.type} for an argument of type {expected}")
    return ops.unbroadcast(grad, expected.shape)


def recompute_grad(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function so that a tape keeps only what goes into it, and runs it again for its gradient.

    The second run sees the variables and the random key as the first did, and its assignments are dropped. In a
    capture, it gives the function's nodes the hint of `recompute`.
    """

    @functools.wraps(fn)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        inner, logs = recording()
        if capturing():
            with ops.recompute():
                return fn(*args, **kwargs)
        if not logs:
            return fn(*args, **kwargs)
        args, kwargs = nests.mapped(lambda leaf: leaf, (args, kwargs))  # The caller may reuse its lists.
        first = _FirstPass(inner)
        with using(first):
            result = nests.mapped(lambda y: as_tensor(y) if isinstance(y, Variable) else y, fn(*args, **kwargs))
        first.note(_tensors(result))
        values = first.values
        inputs = [*{x.mark: x for x in (*first.tracked.values(), *map(as_tensor, values)) if x.mark}.values()]

        def rule(grads: Gradients, wanted: tuple[bool, ...]) -> Gradients:
            inner, logs = recording()
            sources = [x for x, want in zip(inputs, wanted, strict=True) if want]
            second = with_tapes(_SecondPass(inner, values), logs)
            with using(second), GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                pairs = [(y, g) for y, g in zip(_tensors(fn(*args, **kwargs)), grads, strict=True) if g is not None]
            parts = iter(tape.gradient([y for y, _ in pairs], sources, [g for _, g in pairs]))
            return [next(parts) if want else None for want in wanted]

        return _attached(result, inputs, rule)

    return decorated
