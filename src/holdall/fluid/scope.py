"""`Scope`: the values of persistable variables, by name."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from holdall.base.errors import InputError
from holdall.ir.types import Array, ValueType
from holdall.ops.storage import borrowed
from holdall.ops.tensor import Tensor, Variable


class CPUPlace:
    """The CPU, which is the only place where programs run."""

    def __repr__(self) -> str:
        return "CPUPlace"


class LoDTensor:
    """An array, whose rows may be a batch of sequences, end to end. Read it with `np.array(tensor)`."""

    def __init__(self) -> None:
        self._variable: Variable | None = None
        self._lengths: list[list[int]] = []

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

    def recursive_sequence_lengths(self) -> list[list[int]]:
        """The length of each sequence, as in `[[2, 3]]`, or `[]` for a plain array."""
        return [*map(list, self._lengths)]

    def set_recursive_sequence_lengths(self, recursive_sequence_lengths: Any) -> None:
        """Sets the length of each sequence. There is one level at most."""
        self._lengths = _checked_levels(recursive_sequence_lengths)

    def lod(self) -> list[list[int]]:
        """The row at which each sequence starts, and the end, as in `[[0, 2, 5]]`, or `[]` for a plain array."""
        return [[0, *itertools.accumulate(level)] for level in self._lengths]

    def set_lod(self, lod: Any) -> None:
        """Sets the sequences by their offsets, as `lod` gives them."""
        levels = _checked_levels(lod)
        if any(level[:1] != [0] or level != sorted(level) for level in levels):
            raise InputError(f"the offsets of sequences start at 0 and never fall, but got {str(levels)[:80]}")
        self._lengths = [np.diff(level).tolist() for level in levels]

    def has_valid_recursive_sequence_lengths(self) -> bool:
        """Whether the lengths add up to the number of rows."""
        return all([sum(level)] == self.shape()[:1] for level in self._lengths)


def _checked_levels(given: Any) -> list[list[int]]:
    try:
        levels = [[*map(operator.index, level)] for level in (() if given is None else given)]
        if len(levels) <= 1 and all(number >= 0 for level in levels for number in level):
            return levels
    except TypeError:
        pass
    raise InputError(f"a LoD is one level of whole numbers from 0 on, such as [[2, 3]], but got {str(given)[:80]}")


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
