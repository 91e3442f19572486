"""How an eager tensor's numbers are held: a counted buffer, seen through a form."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol

from holdall import _native
from holdall.ir.layout import Layout
from holdall.ir.sizes import Dim, typical
from holdall.ir.types import Array, DType


class Guard(Protocol):
    """Keeps a budget. While one is set, everything that takes memory for a tensor goes through it."""

    def make_room(self, nbytes: int) -> None: ...

    def run(self, launch: _native.Launch, cost: int, inputs: list[_native.Buffer]) -> list[_native.Buffer]: ...


guard: ContextVar[Guard | None] = ContextVar("guard", default=None)


def numbers(sizes: Sequence[Dim]) -> list[int]:
    return [*map(typical, sizes)]


def strided(layout: Layout) -> _native.Strided:
    dtype = _native.DTYPES.index(layout.dtype.name)
    return _native.Strided(dtype, numbers(layout.shape), numbers(layout.strides), typical(layout.offset))


class Form:
    """A layout with no offset. Equal layouts share one form, so that dispatch can hash and compare them by identity."""

    __slots__ = ("__weakref__", "layout", "strided", "type")

    def __init__(self, layout: Layout) -> None:
        self.layout, self.type, self.strided = layout, layout.type, strided(layout)


_forms: weakref.WeakValueDictionary[Layout, Form] = weakref.WeakValueDictionary()


def form_of(layout: Layout) -> Form:
    layout = layout._replace(offset=0)
    return _forms.get(layout) or _forms.setdefault(layout, Form(layout))


@functools.lru_cache(maxsize=256)
def _array_form(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Form:
    steps = (0 if size == 1 else stride // dtype.itemsize for size, stride in zip(shape, strides, strict=True))
    return form_of(Layout(dtype, shape, tuple(steps)))


def borrowed(array: Array) -> tuple[_native.Buffer, Form]:
    """The memory of an array that nobody will change."""
    if keeper := guard.get():
        keeper.make_room(array.nbytes)
    return _native.borrow(array), _array_form(array.dtype, array.shape, array.strides)
