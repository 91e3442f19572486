"""`OrtValue`, and ONNX Runtime's ways to name an element type, a shape and a device."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from holdall.base.errors import InputError
from holdall.ir.types import Array, DType, show_shape

# The types that an input or output can have, by their numbers in ONNX's `TensorProto`.
DTYPES = {
    code: np.dtype(name)
    for code, name in {
        1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
        9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
    }.items()
}  # fmt: skip
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_TYPE_NAMES = {"float32": "float", "float64": "double"}


def type_name(dtype: DType) -> str:
    """ONNX Runtime's name for a tensor of this element type, such as `tensor(float)`."""
    return f"tensor({_TYPE_NAMES.get(dtype.name, dtype.name)})"


def checked_layout(shape: Any, element_type: Any) -> tuple[tuple[int, ...], DType]:
    """A shape and a NumPy type, from any sequence of sizes and a NumPy type or its number in ONNX."""
    try:
        sizes = tuple(map(operator.index, shape))
        dtype = DTYPES[element_type] if isinstance(element_type, int | None) else np.dtype(element_type)  # type: ignore[index]
        if min(sizes, default=0) >= 0 and dtype in _CODES:
            return sizes, dtype
    except (TypeError, KeyError):
        pass
    raise InputError(
        "a tensor needs sizes from 0 on, and a NumPy type of numbers or its number in ONNX, "
        f"but got {shape!r} and {element_type!r}"
    )


def require_cpu(device_type: str) -> None:
    if str(device_type).lower() != "cpu":
        raise InputError(f"Holdall keeps tensors on the device 'cpu', not {device_type!r}")


class OrtValue:
    """A tensor in the CPU's memory, to feed or to bind. Make one with the class methods."""

    def __init__(self, array: Array, /) -> None:
        if not isinstance(array, np.ndarray) or array.dtype not in _CODES:
            got = f"an array of {array.dtype}" if isinstance(array, np.ndarray) else f"a {type(array).__name__}"
            raise InputError(f"an OrtValue is made from a NumPy array of numbers, but got {got}")
        self._array = np.asarray(array, order="C")

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """A value that shares the array's memory, or copies it if that is not C-contiguous."""
        require_cpu(device_type)
        return cls(numpy_obj)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: DTypeLike | int, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """A value of zeros. The element type is NumPy's, or its number in ONNX."""
        require_cpu(device_type)
        return cls(np.zeros(*checked_layout(shape, element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """A value that shares the memory of another library's tensor, such as PyTorch's."""
        return cls(np.from_dlpack(data))

    def numpy(self) -> Array:
        """An array that shares the value's memory."""
        return self._array.view()

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Copies in as many numbers as the value has, of its type. What it is bound to sees them."""
        given, own = np.asarray(data), self._array
        if (given.dtype, given.size) != (own.dtype, own.size):
            raise InputError(f"the value is {shown(own)}, and cannot take the numbers of {shown(given)}")
        own[...] = given.reshape(own.shape)

    def shape(self) -> list[int]:
        """The size of each axis."""
        return list(self._array.shape)

    def data_type(self) -> str:
        """The type's name, such as `tensor(float)`."""
        return type_name(self._array.dtype)

    def element_type(self) -> int:
        """The element type's number in ONNX."""
        return _CODES[self._array.dtype]

    def tensor_size_in_bytes(self) -> int:
        """The bytes of all elements."""
        return self._array.nbytes

    def data_ptr(self) -> int:
        """The address of the first element."""
        return self._array.ctypes.data

    def device_name(self) -> str:
        """Where the value is, which is always "cpu"."""
        return "cpu"

    def is_tensor(self) -> bool:
        """Whether the value is a dense tensor, which it always is."""
        return True

    def has_value(self) -> bool:
        """Whether the value is present, which it always is."""
        return True

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


def shown(array: Array) -> str:
    return f"{array.dtype}{show_shape(array.shape)}"
