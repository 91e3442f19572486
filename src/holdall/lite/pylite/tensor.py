"""`LiteLayout` and `LiteTensor`."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from holdall.api.serving import array_at
from holdall.base.errors import InputError
from holdall.ir.types import FLOAT32, Array, DType
from holdall.lite.pylite.enums import LiteDataType, LiteDeviceType, require_cpu
from holdall.lite.tensor import Layout, Tensor

_DTYPES: dict[LiteDataType, DType] = {
    LiteDataType.LITE_FLOAT: np.dtype("float32"),
    LiteDataType.LITE_HALF: np.dtype("float16"),
    LiteDataType.LITE_INT: np.dtype("int32"),
    LiteDataType.LITE_INT16: np.dtype("int16"),
    LiteDataType.LITE_INT8: np.dtype("int8"),
    LiteDataType.LITE_UINT8: np.dtype("uint8"),
    LiteDataType.LITE_UINT16: np.dtype("uint16"),
    LiteDataType.LITE_INT64: np.dtype("int64"),
}
_ADDRESSES = (int, ctypes.c_void_p, ctypes._Pointer)


class _GapsError(InputError, AssertionError):
    """Raised for an array that is not contiguous, which Lite's callers catch as a failed assertion."""


def lite_dtype_2_numpy(dtype: LiteDataType) -> type[np.generic]:
    """NumPy's type for one of Lite's."""
    if dtype not in _DTYPES:
        raise InputError(f"expected a LiteDataType, such as LiteDataType.LITE_FLOAT, but got {dtype!r}")
    return _DTYPES[dtype].type


class LiteLayout(Layout):
    """A shape and an element type, which is Lite's or NumPy's, and by default float32. Both can be set."""

    __slots__ = ()

    def __init__(self, shape: Sequence[int] | None = None, dtype: LiteDataType | DTypeLike | None = None) -> None:
        given = lite_dtype_2_numpy(dtype) if isinstance(dtype, int) else dtype
        super().__init__(shape, FLOAT32 if given is None else given)

    @property  # type: ignore[override]
    def shapes(self) -> list[int]:
        """The size of each axis, as a list."""
        return list(self._shape or ())

    @shapes.setter
    def shapes(self, shape: Sequence[int]) -> None:
        self._shape = Layout(shape)._shape

    @property
    def data_type(self) -> LiteDataType:
        """The element type, under Lite's name."""
        for name, dtype in _DTYPES.items():
            if dtype == self.dtype:
                return name
        raise InputError(f"Lite has no name for {self.dtype}; read the layout's dtype")

    @data_type.setter
    def data_type(self, data_type: LiteDataType) -> None:
        self._dtype = np.dtype(lite_dtype_2_numpy(data_type))


class LiteTensor(Tensor):
    """A tensor with a layout, or with `shapes` and a `dtype`. On the CPU, its id and pinning are only labels.

    Memory that is given by its address is the caller's, who keeps it alive for as long as it is shared.
    """

    def __init__(
        self,
        layout: Layout | None = None,
        device_type: LiteDeviceType = LiteDeviceType.LITE_CPU,
        device_id: int = 0,
        is_pinned_host: bool = False,
        shapes: Sequence[int] | None = None,
        dtype: LiteDataType | DTypeLike | None = None,
    ) -> None:
        require_cpu(device_type)
        super().__init__(LiteLayout(shapes, dtype) if layout is None else layout)
        self.device_type, self.device_id, self.is_pinned_host = LiteDeviceType.LITE_CPU, device_id, is_pinned_host

    def get_layout(self) -> LiteLayout:
        """A copy of the layout. To change the tensor, assign it back."""
        layout = super().get_layout()
        return LiteLayout(layout._shape, layout.dtype)

    def set_layout(self, layout: Layout | Sequence[int]) -> None:
        """Sets a layout, or a shape alone. The data stays, and stays shared, if its type and count do."""
        self._settle()
        array, is_borrowed = self._array, self._is_borrowed
        new = self._completed(Layout(layout._shape, layout._dtype) if isinstance(layout, Layout) else Layout(layout))
        if new != self._layout and not self.is_continue:
            raise InputError(f"{self._label} is a slice with gaps, of {self._layout}, and cannot become {new}")
        super().set_layout(new)
        if array is not None and self._array is None and self._fits(array):
            self._array, self._is_borrowed = array.reshape(self._layout.shapes), is_borrowed

    layout = property(get_layout, set_layout)

    @property
    def is_continue(self) -> bool:
        """Whether the elements lie contiguously, which those of a slice may not."""
        self._settle()
        return self._array is None or self._array.flags.c_contiguous

    def update(self) -> None:
        """Does nothing, since a tensor is always up to date."""

    def get_ctypes_memory(self) -> ctypes.c_void_p:
        """The address of the first element."""
        return ctypes.c_void_p(self.get_data_by_share().ctypes.data)

    def to_numpy(self) -> Array:
        """A copy of the data, which is empty while the tensor has no shape."""
        return np.empty(0, self._layout.dtype) if self.get_layout()._shape is None else super().to_numpy()

    def set_data_by_copy(self, data: Any, data_length: int = 0, layout: Layout | None = None) -> None:
        """Copies in a contiguous array, which imposes its layout; or a list, a buffer or the bytes at an address."""
        if isinstance(data, _ADDRESSES) and not data_length and layout is None:
            raise InputError(f"to copy from the address {data!r}, give its length in bytes or its layout")
        self._copy_in(self._source(data, data_length, layout), layout)

    def set_data_by_share(self, data: Any, length: int = 0, layout: Layout | None = None) -> None:
        """Uses the memory of a contiguous array, a buffer or an address, so that later edits reach the next run.

        An array imposes its layout, unless it has the tensor's type and count in another number of axes.
        """
        data = self._source(data, length, layout)
        if layout is None and isinstance(data, np.ndarray) and data.ndim != self._layout.ndim and self._fits(data):
            layout = self._layout
        super().set_data_by_share(data, layout=layout)

    def copy_from(self, source: Tensor) -> None:
        """Copies another tensor's data and takes its layout. A slice with gaps must have that layout already."""
        if not isinstance(source, Tensor):
            raise InputError(f"copy_from takes a tensor, but got a {type(source).__name__}; use set_data_by_copy")
        if self.is_continue:
            self._copy_in(source.get_data_by_share())
        else:
            super().copy_from(source)

    def _fits(self, array: Array) -> bool:
        return self._layout._shape is not None and (array.dtype, array.nbytes) == (self._layout.dtype, self.nbytes)

    def _source(self, data: Any, length: int, layout: Layout | None) -> Any:
        """The data as `Tensor` takes it. `length` is its bytes, or 0 for as many as the layout has."""
        self._settle()
        if isinstance(data, np.ndarray) and not data.flags.c_contiguous:
            raise _GapsError(f"{self._label} takes only a C-contiguous array; use np.ascontiguousarray")
        if isinstance(data, ctypes.Array):
            return memoryview(data)
        if not isinstance(data, _ADDRESSES):
            return data
        wanted = Tensor(self._completed(layout or self._layout))
        if wanted._layout._shape is None or length not in (0, wanted.nbytes):
            raise InputError(f"{self._label} is {wanted._layout}, and {length} bytes do not fit it; give their layout")
        address = ctypes.cast(data, ctypes.c_void_p).value if not isinstance(data, int) else data
        return array_at(address or 0, wanted._layout._shape, wanted._layout.dtype)


def LiteTensorConcat(
    tensors: Sequence[LiteTensor],
    dim: int,
    device_type: LiteDeviceType = LiteDeviceType.LITE_DEVICE_DEFAULT,
    device_id: int = -1,
) -> LiteTensor:
    """A new tensor that holds the others, joined along an axis."""
    arrays, joined = [tensor.get_data_by_share() for tensor in tensors], LiteTensor(device_type=device_type)
    try:
        joined.set_data_by_share(np.ascontiguousarray(np.concatenate(arrays, dim, casting="no")))
    except (ValueError, TypeError):
        raise InputError(f"tensors of {[x.layout for x in tensors]} cannot be joined along axis {dim!r}") from None
    return joined
