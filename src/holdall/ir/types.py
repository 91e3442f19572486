"""The types of values, inside a graph and as users see them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from holdall.ir.sizes import Dim, Shape, product, symbol

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
BOOL: DType = np.dtype("bool")

MOST_ELEMENTS = 2**56  # A file may claim no tensor so large. Sizes in bytes then fit in 64 bits.


def show_shape(shape: Iterable[object]) -> str:
    return f"[{','.join(map(str, shape))}]"


def show_shapes(shapes: Mapping[str, Iterable[object]]) -> str:
    return ", ".join(f"{name} {show_shape(shape)}" for name, shape in shapes.items())


def show_types(types: Mapping[str, object]) -> str:
    return ", ".join(f"{name!r} {each}" for name, each in types.items())


class TensorType(NamedTuple):
    """The element type and shape of a model's input or output. A symbolic dimension is a string."""

    dtype: DType
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{show_shape(self.shape)}"


class ValueType(NamedTuple):
    """The element type and shape of a value in a graph. Sizes may be symbolic."""

    dtype: DType
    shape: Shape

    @classmethod
    def of(cls, public: TensorType) -> "ValueType":
        shape = tuple(symbol(size) if isinstance(size, str) else int(size) for size in public.shape)
        return cls(np.dtype(public.dtype), shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> Dim:
        return product(self.shape) * self.dtype.itemsize

    def public(self) -> TensorType:
        return TensorType(self.dtype, tuple(size if isinstance(size, int) else str(size) for size in self.shape))

    def __str__(self) -> str:
        return f"{self.dtype}{show_shape(self.shape)}"
