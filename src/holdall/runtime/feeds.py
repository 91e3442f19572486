"""Checking what the caller feeds against a graph's inputs."""

import operator
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from holdall.base.errors import InputError
from holdall.ir.sizes import symbol_name
from holdall.ir.types import Array, ValueType, show_shape, show_types

Shapes = Mapping[str, tuple[int, ...]]


def _require_names(given: object, types: Mapping[str, ValueType]) -> None:
    if not isinstance(given, Mapping):
        problems = [f"inputs are given by name, in a dictionary, but got a {type(given).__name__}"]
    else:
        problems = [f"{name!r} is not an input" for name in given if name not in types]
        problems += [f"{name!r} is missing" for name in types if name not in given]
    if problems:
        wanted = show_types(types)
        raise InputError(f"{' and '.join(problems)}; the model takes {wanted or 'no inputs'}")


def converted(feed: Mapping[str, Any], types: Mapping[str, ValueType]) -> dict[str, Array]:
    """Dense arrays of the inputs' element types. Floats may be rounded, but nothing else may change."""
    if type(feed) is not dict or feed.keys() != types.keys():
        _require_names(feed, types)
    return {name: _convert(name, feed[name], each) for name, each in types.items()}


def _convert(name: str, value: Any, wanted: ValueType) -> Array:
    if type(value) is np.ndarray and value.dtype == wanted.dtype and (flags := value.flags).c_contiguous:
        return value if flags.aligned else value.copy()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
    if array.dtype.kind not in ("biuf" if wanted.dtype.kind == "f" or not array.size else "biu"):
        raise InputError(f"input {name!r} must be {wanted.dtype}, and {array.dtype} cannot be converted to that")
    with np.errstate(over="ignore"):
        result = np.asarray(array, wanted.dtype, order="C")
    if wanted.dtype.kind != "f" and array.dtype != wanted.dtype and (result != array).any():
        raise InputError(
            f"input {name!r} must be {wanted.dtype}, which cannot hold its value {array[result != array][0]}"
        )
    return result if result.flags.aligned else result.copy()


def checked_shapes(shapes: Mapping[str, Any], types: Mapping[str, ValueType]) -> dict[str, tuple[int, ...]]:
    _require_names(shapes, types)
    return {name: checked_shape(name, shapes[name]) for name in types}


def checked_shape(name: str, shape: Any) -> tuple[int, ...]:
    if not _is_shape(shape):
        is_array = getattr(shape, "ndim", 0) > 0 and hasattr(shape, "shape")
        got = f"an array of the shape {show_shape(shape.shape)}; give its .shape" if is_array else repr(shape)
        raise InputError(f"the shape of {name!r} must be whole numbers from 0 on, such as (1, 128), but got {got}")
    return tuple(map(int, shape))


def _is_shape(shape: Any) -> bool:
    try:
        return isinstance(shape, Collection) and all(operator.index(size) >= 0 for size in shape)
    except TypeError:
        return False


def bindings_of(shapes: Shapes, types: Mapping[str, ValueType]) -> dict[str, int]:
    """The number that each named dimension stands for."""
    bindings: dict[str, int] = {}
    first_in: dict[str | None, str] = {}
    for name, wanted in types.items():
        shape = shapes[name]
        pairs = list(zip(wanted.shape, shape, strict=False))
        if len(shape) != wanted.rank or any(isinstance(size, int) and size != given for size, given in pairs):
            raise InputError(
                f"input {name!r} must have the shape {show_shape(wanted.shape)}, but got {show_shape(shape)}"
            )
        for size, given in pairs:
            if (symbol := symbol_name(size)) and bindings.setdefault(symbol, given) != given:
                raise InputError(
                    f"input {name!r} has the shape {show_shape(shape)}, which makes {symbol!r} {given}, "
                    f"but {first_in[symbol]!r} makes it {bindings[symbol]}; they must agree"
                )
            first_in.setdefault(symbol, name)
    return bindings
