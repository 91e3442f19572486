"""`TypeHelper`, by which Optimum reads the types of a session's inputs and outputs."""

from typing import Any

import numpy as np

from holdall.base.errors import InputError
from holdall.base.extras import require
from holdall.ort.values import DTYPES, type_name

_BY_NAME = {type_name(dtype): dtype for dtype in DTYPES.values()}


class TypeHelper:
    """Turns a type's name, such as `tensor(float)`, into NumPy's or PyTorch's element type."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type[np.generic]:
        if ort_type not in _BY_NAME:
            raise InputError(f"there is no type {ort_type!r}, only {', '.join(_BY_NAME)}")
        return _BY_NAME[ort_type].type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        name = np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type)).name
        return getattr(require("torch", "torch", "naming a type of PyTorch"), name)
