"""The entries of a tensor that only a run can tell, as named sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from holdall.base.errors import InputError
from holdall.control.primitives import Measure
from holdall.control.tracing import Site
from holdall.ir.graph import Value
from holdall.ir.sizes import MEASURED, Dim, Size, is_measured, names_in, substituted
from holdall.ir.types import FLOAT64, INT64
from holdall.ops.creation import Constant, Scalar
from holdall.ops.interpreter import apply
from holdall.ops.slicing import Concatenate
from holdall.ops.tensor import Tensor
from holdall.ops.views import Reshape

MOST_ENTRIES = 4096
_DEEPEST_PART = 64  # Below so many reshapes and joins, a shape is measured as a whole.


def needs_run(value: Value) -> bool:
    """Whether a value would be unknown even if the inputs' sizes were numbers."""
    pending, seen, sizes = [value], set(), set[Dim]()
    while pending:
        value = pending.pop()
        node = value.node
        if node is None or node.primitive.ends_stage:
            return True
        if node not in seen:
            seen.add(node)
            pending += node.inputs
            sizes.update(value.type.shape, [node.primitive.word] if isinstance(node.primitive, Scalar) else ())
    return not names_in(*sizes) or any(map(is_measured, sizes))


class Measurer:
    """Names a size after the node that first needs it and the input that holds it, so that every import agrees.

    Attributes:
        numbers: For the sizes that an earlier try at the run has measured.
    """

    def __init__(self, numbers: Mapping[str, int]) -> None:
        self.numbers = numbers
        self._entries: dict[Value, list[Any]] = {}
        self.visit("", ())

    def visit(self, path: str, operands: Sequence[object]) -> None:
        """Moves on to the node at `path`."""
        self._path, self._operands = path, [*operands]

    @contextmanager
    def elsewhere(self) -> Iterator[None]:
        """Comes back to this node after those of its branch or body."""
        here = self._path, self._operands
        try:
            yield
        finally:
            self._path, self._operands = here

    @property
    def site(self) -> Site:
        return Site(MEASURED + self._path, self.numbers)

    def role_of(self, tensor: Tensor) -> str:
        """Numbers a tensor by its place among the node's inputs and all else that the operator has asked about."""
        if not any(each is tensor for each in self._operands):
            self._operands.append(tensor)
        return str(next(index for index, each in enumerate(self._operands) if each is tensor))

    def entries(self, tensor: Tensor, role: str) -> list[Any]:
        if math.prod(size for size in tensor.shape if isinstance(size, int)) > MOST_ENTRIES:
            raise _too_many(tensor.value)
        return self._of(tensor.value, role, 0)

    def _of(self, value: Value, operand: str, first: int, depth: int = 0) -> list[Any]:
        """Lists a value's entries. It looks into a shape that was put together, so that known parts stay so."""
        if value not in self._entries:
            primitive, inputs = (value.node.primitive, value.node.inputs) if value.node else (None, ())
            entries: list[Any] = []
            if isinstance(primitive, Scalar | Constant):
                entries = [primitive.number] if isinstance(primitive, Scalar) else primitive.array.reshape(-1).tolist()
            elif (isinstance(primitive, Reshape) or primitive == Concatenate(0)) and depth < _DEEPEST_PART:
                for part in inputs:
                    entries += self._of(part, operand, first + len(entries), depth + 1)
            else:
                entries = self._measured(value, operand, first)
            self._entries[value] = entries
        return [*self._entries[value]]

    def _measured(self, value: Value, operand: str, first: int) -> list[Any]:
        shape = [size for size in value.type.shape if isinstance(size, int)]
        if len(shape) < value.type.rank or math.prod(shape) > MOST_ENTRIES:
            raise _too_many(value)
        names = tuple(Site(self.site.name).size(f"{operand}.{first + index}") for index in range(math.prod(shape)))
        sizes = [substituted(name, self.numbers) for name in names]
        if any(isinstance(size, Size) for size in sizes):
            apply(Measure((value.type,), names), Tensor(value))
        if value.type.dtype.kind != "f":
            return [*sizes]
        return [size if isinstance(size, Size) else np.array(size, INT64).view(FLOAT64).item() for size in sizes]


def _too_many(value: Value) -> InputError:
    return InputError(f"needs a fixed count of settings, up to {MOST_ENTRIES}, but got {value.type}")
