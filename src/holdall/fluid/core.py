"""The names that Fluid scripts take from `fluid.core`."""

from types import SimpleNamespace

import numpy as np

from holdall.fluid.scope import CPUPlace, LoDTensor, Scope
from holdall.fluid.variable import LOD_TENSOR

__all__ = ["CPUPlace", "LoDTensor", "Scope", "VarDesc", "is_compiled_with_cuda"]

_TYPES = {
    "FP32": "f4",
    "FP64": "f8",
    "INT8": "i1",
    "UINT8": "u1",
    "INT16": "i2",
    "INT32": "i4",
    "INT64": "i8",
    "BOOL": "?",
}
VarDesc = SimpleNamespace(
    VarType=SimpleNamespace(LOD_TENSOR=LOD_TENSOR, **{name: np.dtype(code) for name, code in _TYPES.items()})
)


def is_compiled_with_cuda() -> bool:
    """Returns False, since programs run on the CPU."""
    return False
