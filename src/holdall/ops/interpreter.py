"""The current interpreter, to which every op hands its primitive, and the current name scope and hints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from holdall import _native
from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.graph import NO_HINTS, RECOMPUTE, SWAP, Hints
from holdall.ir.types import ValueType

if TYPE_CHECKING:
    from holdall.ir.primitive import Primitive
    from holdall.ops.tensor import Tensor, Variable


class Interpreter(Protocol):
    """What ops are handed to: it runs them at once, records them in a graph, or adds something to another."""

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]: ...

    def read(self, variable: Variable) -> Tensor: ...

    def assign(self, variable: Variable, value: Tensor) -> None: ...


class Layer:
    """An interpreter that adds something to another."""

    def __init__(self, inner: Interpreter) -> None:
        self.inner = inner

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.inner.apply(primitive, inputs)

    def read(self, variable: Variable) -> Tensor:
        return self.inner.read(variable)

    def assign(self, variable: Variable, value: Tensor) -> None:
        self.inner.assign(variable, value)


_default: Interpreter
_current: ContextVar[Interpreter | None] = ContextVar("interpreter", default=None)
_scope: ContextVar[str] = ContextVar("scope", default="")
_hints: ContextVar[Hints] = ContextVar("hints", default=NO_HINTS)


def set_default(interpreter: Interpreter) -> None:
    global _default
    _default = interpreter


def current() -> Interpreter:
    return _current.get() or _default


def switch_to(interpreter: Interpreter) -> None:
    """Sets the interpreter with no block to end, for tapes, which need not end in the order that they began."""
    _current.set(interpreter)


@contextmanager
def using(interpreter: Interpreter) -> Iterator[None]:
    token = _current.set(interpreter)
    try:
        yield
    finally:
        _current.reset(token)


def at_once() -> AbstractContextManager[None]:
    """Runs ops on numbers, even while a graph is being built."""
    return using(_default)


def apply_all(primitive: Primitive, *inputs: Tensor) -> list[Tensor]:
    return current().apply(primitive, inputs)


def apply(primitive: Primitive, *inputs: Tensor) -> Tensor:
    return current().apply(primitive, inputs)[0]


def result_types(primitive: Primitive, inputs: Sequence[ValueType]) -> list[ValueType]:
    """The primitive's type rule, within the limits that all kernels share."""
    types = primitive.infer(inputs)
    for result in types:
        if result.rank > _native.MAX_RANK:
            raise InputError(f"{primitive.name}: {result} has more than {_native.MAX_RANK} dimensions")
    return types


def scope() -> str:
    return _scope.get()


@contextmanager
@plain_settings
def name_scope(name: str) -> Iterator[None]:
    """Prefixes the names of the nodes made inside with `name/`."""
    token = _scope.set(f"{_scope.get()}{name.strip('/')}/" if name else _scope.get())
    try:
        yield
    finally:
        _scope.reset(token)


def hints() -> Hints:
    return _hints.get()


@contextmanager
def _hinting(hint: str) -> Iterator[None]:
    token = _hints.set(_hints.get() | {hint})
    try:
        yield
    finally:
        _hints.reset(token)


def recompute() -> AbstractContextManager[None]:
    """Hints that the nodes made inside are to run again for the backward pass. See `holdall.rewrite`."""
    return _hinting(RECOMPUTE)


def swap() -> AbstractContextManager[None]:
    """Hints that the results of the nodes made inside are to wait in the spill file. See `holdall.rewrite`."""
    return _hinting(SWAP)
