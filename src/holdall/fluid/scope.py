"""`Scope`: the values of persistable variables, by name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from holdall.base.errors import InputError
from holdall.fluid.variable import lod_error
from holdall.ir.types import Array, ValueType
from holdall.ops.storage import borrowed
from holdall.ops.tensor import Tensor, Variable


class CPUPlace:
    """The CPU, which is the only place where programs run."""

    def __repr__(self) -> str:
        return "CPUPlace"


class LoDTensor:
    """An array, with no levels of detail. Read it with `np.array(tensor)`."""

    def __init__(self) -> None:
        self._variable: Variable | None = None

    def set(self, array: Any, place: CPUPlace | None = None) -> None:
        """Sets the value to a copy of an array."""
        self._variable = Variable(array)

    def _adopt(self, array: Array) -> LoDTensor:
        """Takes an array that nobody will change."""
        self._variable = Variable(Tensor(*borrowed(array)))
        return self

    def _is_initialized(self) -> bool:
        return self._variable is not None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self._variable is None:
            raise InputError("this tensor has no value yet; run the startup program, or call its set method")
        return np.array(self._variable.held.untracked().array, dtype, order="C")

    def shape(self) -> list[Any]:
        """The value's shape, which is empty until there is one."""
        return [] if self._variable is None else list(self._variable.shape)

    def lod(self) -> list[list[int]]:
        """The levels of detail, which are always empty."""
        return []

    def set_lod(self, lod: Any) -> None:
        """Refuses any levels but none."""
        if lod:
            raise lod_error(f"cannot set the levels {lod}")

    recursive_sequence_lengths, set_recursive_sequence_lengths = lod, set_lod


def create_lod_tensor(data: Any, recursive_seq_lens: Any, place: CPUPlace | None = None) -> LoDTensor:
    """Makes a tensor from an array. Levels of detail are refused."""
    tensor = LoDTensor()
    tensor.set_lod(recursive_seq_lens)
    tensor.set(data)
    return tensor


class ScopeVariable:
    """A name's place in a scope."""

    def __init__(self) -> None:
        self._tensor = LoDTensor()

    def get_tensor(self) -> LoDTensor:
        """The tensor itself, so setting it changes the scope."""
        return self._tensor


class Scope:
    """The values of persistable variables. Programs that run in one scope share those of the same name."""

    def __init__(self) -> None:
        self._vars: dict[str, ScopeVariable] = {}
        self._parent: Scope | None = None
        self._kids: list[Scope] = []

    def var(self, name: str) -> ScopeVariable:
        """Finds a name in this very scope, or adds it."""
        return self._vars.get(name) or self._vars.setdefault(name, ScopeVariable())

    def find_var(self, name: str) -> ScopeVariable | None:
        """Finds a name in this scope or an enclosing one, or returns None."""
        return self._vars.get(name) or (self._parent.find_var(name) if self._parent else None)

    def new_scope(self) -> Scope:
        """A scope inside this one, which finds this one's variables too."""
        kid = Scope()
        kid._parent = self
        self._kids.append(kid)
        return kid

    def drop_kids(self) -> None:
        """Lets go of the scopes that `new_scope` made."""
        self._kids.clear()

    def _store(self, name: str, array: Array) -> None:
        (self.find_var(name) or self.var(name)).get_tensor()._adopt(array)

    def _value(self, name: str, declared: ValueType | None = None) -> Variable:
        found = self.find_var(name)
        variable = found._tensor._variable if found else None
        if variable is None:
            raise InputError(
                f"variable {name!r} is not initialized in this scope; run the startup program, after any minimize"
            )
        if declared is not None and variable.type != declared:
            raise InputError(f"the program declares {name!r} as {declared}, but the scope holds {variable.type}")
        return variable


_scope = Scope()


def global_scope() -> Scope:
    """The scope that runs, saves and loads use unless they are given one."""
    return _scope


@contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    """Makes this the global scope until the block ends, however it ends."""
    global _scope
    if not isinstance(scope, Scope):
        raise TypeError(f"scope_guard takes a Scope, but got a {type(scope).__name__}")
    before, _scope = _scope, scope
    try:
        yield
    finally:
        _scope = before
