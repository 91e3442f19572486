"""The lasting arrays through which a network takes its inputs and gives its outputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from holdall.base.errors import InputError, StateError
from holdall.ir.types import FLOAT32, Array, DType, show_shape


class Layout:
    """A shape and an element type. Without a shape it is unset; without a type, a tensor given it keeps its own."""

    __slots__ = ("_dtype", "_shape")

    def __init__(self, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None) -> None:
        try:
            self._shape = None if shape is None else tuple(map(operator.index, shape))
            self._dtype = None if dtype is None else np.dtype(dtype)
        except TypeError:
            raise InputError(f"a layout is whole sizes and a NumPy type, but got {shape!r} and {dtype!r}") from None
        if min(self.shapes, default=0) < 0 or self.dtype.kind not in "biuf":
            raise InputError(f"a layout has sizes from 0 on and a type of numbers, but got {self}")

    @property
    def shapes(self) -> tuple[int, ...]:
        """The size of each axis. It is empty if the layout is unset."""
        return self._shape or ()

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shapes)

    @property
    def dtype(self) -> DType:
        """The element type; float32 if none was given."""
        return FLOAT32 if self._dtype is None else self._dtype

    def get_elem_size(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (self._shape, self.dtype) == (other._shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self._shape, self.dtype))

    def __repr__(self) -> str:
        return f"{self.dtype}{'[unset]' if self._shape is None else show_shape(self._shape)}"


class Tensor:
    """An input or output array, whose memory lasts from first use until its layout changes and no view is left.

    While a run is under way, the methods of its network's tensors wait for it.
    """

    def __init__(self, layout: Layout | None = None) -> None:
        self._layout = Layout()
        self._array: Array | None = None
        self._is_borrowed = False
        self._label = "the tensor"
        self._settle: Callable[[], object] = lambda: None
        if layout is not None:
            self.set_layout(layout)

    def get_layout(self) -> Layout:
        """The shape and element type."""
        self._settle()
        return self._layout

    def set_layout(self, layout: Layout) -> None:
        """Sets the shape and element type. If they change, the tensor starts from new zeros."""
        if not isinstance(layout, Layout):
            raise InputError(f"set_layout takes a Layout, such as Layout((1, 128)), but got {layout!r}")
        self._settle()
        self._lay_out(self._completed(layout))

    layout = property(get_layout, set_layout)

    def get_tensor_total_size_in_byte(self) -> int:
        """The bytes of all elements; 0 while it has no shape."""
        layout = self.get_layout()
        return 0 if layout._shape is None else math.prod(layout.shapes) * layout.get_elem_size()

    nbytes = property(get_tensor_total_size_in_byte)

    def is_continue_memory(self) -> bool:
        """Whether the elements lie contiguously in row-major order, which those of a slice may not."""
        return self.get_data_by_share().flags.c_contiguous

    def get_memory_ptr(self, index: Sequence[int] = ()) -> memoryview:
        """The bytes, writable: all of them, or those from a position on the leading axes on."""
        array = self._dense()
        if len(index) > array.ndim or not all(0 <= at < size for at, size in zip(index, array.shape, strict=False)):
            raise InputError(f"{show_shape(index)} is no position in {self._label}, which is {self._layout}")
        return array.reshape(-1).view(np.uint8)[sum(map(operator.mul, index, array.strides)) :].data

    def get_data_by_share(self) -> Array:
        """A NumPy view of the data, which the next run changes if this is an output."""
        self._settle()
        return self._memory().view()

    def to_numpy(self) -> Array:
        """A copy of the data, as a NumPy array."""
        return self.get_data_by_share().copy()

    def set_data_by_copy(self, data: Any, *, layout: Layout | None = None) -> None:
        """Copies data in. An array imposes its shape and type; bytes or a list must fill the layout exactly."""
        self._copy_in(data, layout)

    def set_data_by_share(self, data: Any, *, layout: Layout | None = None) -> None:
        """Uses the memory of an array and keeps it alive, so that later edits reach the next run.

        An array imposes its shape and type. With `layout`, or for another buffer, the bytes are read as the layout.
        """
        self._settle()
        if not isinstance(data, np.ndarray) or layout is not None:
            data = _viewed_as(data, self._completed(layout or self._layout), self._label)
        elif not data.flags.c_contiguous:
            raise InputError(f"{self._label} can share only a C-contiguous array; use set_data_by_copy")
        self._borrow(data.view())

    def copy_from(self, source: Tensor) -> None:
        """Copies another tensor's data. An unset tensor takes its layout, and any other must have it."""
        if self.get_layout()._shape is not None and self._layout != source.get_layout():
            raise InputError(f"{self._label} is {self._layout}, and cannot copy {source._layout}; call set_layout")
        self._copy_in(source.get_data_by_share())

    def share_memory_with(self, source: Tensor) -> None:
        """Takes the layout and the memory of `source`."""
        self._settle()
        self._borrow(source.get_data_by_share())

    def fill_zero(self) -> None:
        """Sets every element to zero."""
        self._copy_in(np.broadcast_to(np.zeros((), self.get_layout().dtype), self._memory().shape))

    def reshape(self, shape: Sequence[int]) -> None:
        """Changes the shape in place. One size may be -1."""
        array = self._dense()
        try:
            self._array = array.reshape(shape)
        except (TypeError, ValueError):
            raise InputError(f"{self._label} is {self._layout}, and cannot be reshaped to {shape!r}") from None
        self._layout = Layout(self._array.shape, array.dtype)

    def slice(self, start: Sequence[int], end: Sequence[int], step: Sequence[int] = ()) -> Self:
        """A tensor that views a range of each leading axis."""
        array, steps = self.get_data_by_share(), step or [1] * len(start)
        cuts = list(zip(start, end, steps, array.shape, strict=False))
        if {len(start), len(end), len(steps)} != {len(cuts)} or not all(
            0 <= low <= high <= size and stride > 0 for low, high, stride, size in cuts
        ):
            bounds = f"from {show_shape(start)} to {show_shape(end)} by {show_shape(steps)}"
            raise InputError(f"{self._label} is {self._layout}, and has no slice {bounds}")
        view = type(self)()
        view._borrow(array[tuple(slice(*cut[:3]) for cut in cuts)] if cuts else array)
        return view

    def __repr__(self) -> str:
        return f"<lite.Tensor {self._layout}>"

    def _completed(self, layout: Layout) -> Layout:
        return Layout(layout._shape, self._layout.dtype) if layout._dtype is None else layout

    def _lay_out(self, layout: Layout) -> None:
        if layout != self._layout:
            self._layout, self._array, self._is_borrowed = layout, None, False

    def _copy_in(self, data: Any, layout: Layout | None = None) -> None:
        if layout is not None:
            self.set_layout(layout)
        if isinstance(data, np.ndarray | np.generic) and layout is None:
            self.set_layout(Layout(data.shape, data.dtype))
        if not self._is_writable():
            self._array, self._is_borrowed = None, False
        target = self.get_data_by_share()
        target[...] = self._as_laid_out(data)

    def _borrow(self, array: Array) -> None:
        self._layout, self._array, self._is_borrowed = Layout(array.shape, array.dtype), array, True

    def _is_writable(self) -> bool:
        return self._array is None or self._array.flags.writeable

    def _memory(self) -> Array:
        if self._array is None:
            if self._layout._shape is None:
                raise StateError(f"{self._label} has no shape yet; give an input data or a layout, and then forward")
            try:
                self._array = np.zeros(self._layout.shapes, self._layout.dtype)
            except (MemoryError, ValueError):
                raise InputError(f"{self._label} is {self._layout}, which is too large; use smaller sizes") from None
        return self._array

    def _dense(self) -> Array:
        if not self.is_continue_memory():
            raise InputError(f"{self._label} is a slice with gaps; copy it to a new Tensor first, with copy_from")
        return self._memory()

    def _as_laid_out(self, data: Any) -> Array:
        if isinstance(data, bytes | bytearray | memoryview):
            return _viewed_as(data, self._layout, self._label)
        try:
            return np.asarray(data, self._layout.dtype).reshape(self._layout.shapes)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"the data does not fit {self._label}, which is {self._layout}: {error}") from None


def _viewed_as(buffer: Any, layout: Layout, label: str) -> Array:
    if layout._shape is None:
        raise StateError(f"{label} has no shape yet; call set_layout first, or give it an array")
    try:
        return np.frombuffer(buffer, layout.dtype).reshape(layout.shapes)
    except (TypeError, ValueError, BufferError):
        size = math.prod(layout.shapes) * layout.get_elem_size()
        raise InputError(f"{label} is {layout}, so its data is an array or a buffer of exactly {size} bytes") from None
