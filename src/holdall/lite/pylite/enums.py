"""Lite's enumerations, with the numbers of its Python package."""

from enum import IntEnum

from holdall.base.errors import InputError


class LiteDeviceType(IntEnum):
    """Where a tensor lives or a network runs. All but the CPU and the default are refused."""

    LITE_CPU = 0
    LITE_CUDA = 1
    LITE_ATLAS = 3
    LITE_NPU = 4
    LITE_CAMBRICON = 5
    LITE_DEVICE_DEFAULT = 7


class LiteDataType(IntEnum):
    """An element type. `LITE_INT64` is that of Lite's C++ interface, since token ids need it."""

    LITE_FLOAT = 0
    LITE_HALF = 1
    LITE_INT = 2
    LITE_INT16 = 3
    LITE_INT8 = 4
    LITE_UINT8 = 5
    LITE_UINT16 = 6
    LITE_INT64 = 8


class LiteBackend(IntEnum):
    """What runs a network. There is one."""

    LITE_DEFAULT = 0


class LiteAlgoSelectStrategy(IntEnum):
    """How MegEngine chooses among its kernels. Holdall's choice is always reproducible."""

    LITE_ALGO_HEURISTIC = 1
    LITE_ALGO_PROFILE = 2
    LITE_ALGO_REPRODUCIBLE = 4
    LITE_ALGO_OPTIMIZED = 8


class LiteLogLevel(IntEnum):
    """The levels that `set_log_level` takes."""

    DEBUG = 0
    INFO = 1
    WARN = 2
    ERROR = 3


def is_cpu(device_type: int) -> bool:
    return device_type in (LiteDeviceType.LITE_CPU, LiteDeviceType.LITE_DEVICE_DEFAULT)


def require_cpu(device_type: int) -> None:
    if not is_cpu(device_type):
        name = next((each.name for each in LiteDeviceType if each == device_type), repr(device_type))
        raise InputError(f"Holdall has no device {name}; use LiteDeviceType.LITE_CPU")
