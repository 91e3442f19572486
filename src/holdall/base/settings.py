"""Settings, such as an axis or a seed, that arrive as NumPy arrays."""

import functools
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from holdall.base.errors import InputError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_ONE = re.compile(r"(int|float|bool|str|None|Dim|LossFunction|os\.PathLike\[str\]| \| )+")
_SEVERAL = re.compile(r"\bPair\b|\bAxes\b|Sequence\[(int|str)\]")


def single(name: str, value: Any) -> Any:
    """A setting that is one number, flag or word. An array of no dimensions holds one, and any other is refused."""
    if not isinstance(value, np.ndarray):
        return value
    if value.ndim:
        shape = ",".join(map(str, value.shape))
        raise InputError(f"{name} is a single value, but got an array of {value.dtype}[{shape}]; give one entry")
    return value.item()


def plain_settings(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Gives a function Python's own values for the parameters that are annotated as a scalar or a list of them."""
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    hints = {name: getattr(hint, "__name__", str(hint)) for name, hint in function.__annotations__.items()}
    is_list = {name: not _ONE.fullmatch(x) for name, x in hints.items() if _ONE.fullmatch(x) or _SEVERAL.search(x)}
    places = [(place, name) for place, name in enumerate(positional) if name in is_list]

    def plain(name: str, array: Any) -> Any:
        return array.tolist() if is_list[name] else single(name, array)

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Result:
        for place, name in places:
            if place < len(args) and isinstance(args[place], np.ndarray):
                args = (*args[:place], plain(name, args[place]), *args[place + 1 :])
        for name in named:
            if isinstance(named[name], np.ndarray) and name in is_list:
                named[name] = plain(name, named[name])
        return function(*args, **named)

    return call
