"""`TensorBatchCollector`: a batch that is filled one example at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from holdall.base.errors import InputError
from holdall.ir.types import Array
from holdall.lite.pylite.enums import LiteDataType, LiteDeviceType
from holdall.lite.pylite.tensor import LiteLayout, LiteTensor
from holdall.system.forks import Lock


class TensorBatchCollector:
    """Copies examples, from any thread, into the free rows of a batch: a new tensor, or the given one."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: LiteDataType | DTypeLike = LiteDataType.LITE_INT8,
        device_type: LiteDeviceType = LiteDeviceType.LITE_CPU,
        device_id: int = 0,
        is_pinned_host: bool = False,
        tensor: LiteTensor | None = None,
    ) -> None:
        self._tensor = tensor or LiteTensor(LiteLayout(shape, dtype), device_type, device_id, is_pinned_host)
        if not len(shape) or self._tensor.get_data_by_share().shape != tuple(shape):
            raise InputError(f"a batch of the shape {list(shape)} cannot be collected in {self._tensor.layout}")
        self._free, self._lock = list(range(shape[0])), Lock()

    def collect(self, array: Array | LiteTensor) -> int:
        """Copies an example into the next free row, and returns its index, or -1 if the batch is full."""
        example = self._checked(array)
        with self._lock:
            if not self._free:
                return -1
            index = self._free.pop(0)
        self._tensor.get_data_by_share()[index] = example
        return index

    def collect_id(self, array: Array | LiteTensor, batch_id: int) -> None:
        """Copies an example into this row, which is then not free."""
        self.get_tensor_at(batch_id).get_data_by_share()[0] = self._checked(array)
        with self._lock:
            self._free = [index for index in self._free if index != batch_id]

    def collect_by_ctypes(self, data: Any, length: int) -> int:
        """Does as `collect` does, with the bytes at an address."""
        batch = self._tensor.layout
        example = LiteTensor(shapes=batch.shapes[1:], dtype=batch.dtype)
        example.set_data_by_share(data, length)
        return self.collect(example)

    def free(self, indexes: Iterable[int]) -> None:
        """Lets these rows be filled again, after those that are free already."""
        rows, count = list(indexes), self._tensor.layout.shapes[0]
        if not all(row in range(count) for row in rows):
            raise InputError(f"the batch has {count} rows, from 0 on, and cannot free {rows}")
        with self._lock:
            self._free = list(dict.fromkeys([*self._free, *rows]))

    def get_tensor_at(self, idx: int) -> LiteTensor:
        """A view of one row, as a batch of one."""
        return self._tensor.slice([idx], [idx + 1])

    def get(self) -> LiteTensor:
        """The batch itself."""
        return self._tensor

    def to_numpy(self) -> Array:
        """A copy of the batch."""
        return self._tensor.to_numpy()

    def _checked(self, given: Array | LiteTensor) -> Array:
        example = given.get_data_by_share() if isinstance(given, LiteTensor) else np.asarray(given)
        batch, layout = self._tensor.layout, LiteLayout(example.shape, example.dtype)
        if layout != LiteLayout(batch.shapes[1:], batch.dtype):
            raise InputError(f"an example of {layout} is no row of the batch, which is {batch}")
        return example
