"""`Module`: an object whose attributes are variables and other modules."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.ir.types import show_shape
from holdall.ops.builder import capturing
from holdall.ops.interpreter import name_scope
from holdall.ops.tensor import Tensor, Variable, as_tensor, constant


class Module:
    """The base of layers and networks: a subclass defines `forward`, and is called like a function.

    Variables and other modules are found in its attributes, also inside lists and dictionaries.
    """

    training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What a call computes. Each subclass defines it."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        builder = capturing()
        if builder is None:
            return self.forward(*args, **kwargs)
        if id(self) not in builder.paths:
            for path, member in _members(self):
                builder.paths.setdefault(id(member), path)
        builder.depend_on(self, "training")
        with name_scope(_own_name(builder.paths[id(self)])):
            return self.forward(*args, **kwargs)

    @plain_settings
    def train(self, mode: bool = True) -> Self:
        """Switches dropout and the updating of batch statistics on, here and in every module inside."""
        for _, member in _members(self):
            if isinstance(member, Module):
                if builder := capturing():
                    builder.depend_on(member, "training")
                member.training = mode
        return self

    def eval(self) -> Self:
        """Switches to inference, as `train(False)` does."""
        return self.train(False)

    def named_parameters(self) -> list[tuple[str, Variable]]:
        """The trainable variables, each once, with names such as `blocks.0.weight`."""
        names: dict[Variable, str] = {}
        for name, variable in self._variables().items():
            if variable.trainable:
                names.setdefault(variable, name)
        return [(name, variable) for variable, name in names.items()]

    def parameters(self) -> list[Variable]:
        """The trainable variables, each once."""
        return [variable for _, variable in self.named_parameters()]

    def state_dict(self) -> dict[str, Tensor]:
        """The present value of every variable, trainable or not. A shared one appears under each of its names."""
        return {name: as_tensor(variable) for name, variable in self._variables().items()}

    @plain_settings
    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Assigns the variables by name, or none of them if something does not fit."""
        matched = self._matched(state, strict, "the state")
        for variable, value in [(each, constant(state[name], each.dtype)) for each, name in matched.items()]:
            variable.assign(value)

    def save_weights(self, path: str | os.PathLike[str]) -> None:
        """Writes `state_dict()` to a .safetensors file."""
        from holdall.io.arrays import save_arrays
        from holdall.io.finite import require_no_nan

        if not os.fspath(path).lower().endswith(".safetensors"):
            raise InputError(f"save_weights writes safetensors, so {os.fspath(path)!r} must end in .safetensors")
        arrays = {name: tensor.array for name, tensor in self.state_dict().items()}
        require_no_nan(arrays)
        save_arrays(path, arrays)

    @plain_settings
    def load_weights(self, path: str | os.PathLike[str], strict: bool = True) -> None:
        """Reads a .safetensors file, one weight at a time. With `strict` off, either side may have more names."""
        from holdall.io.arrays import open_arrays

        sources = open_arrays(path)
        for variable, name in self._matched(sources, strict, repr(os.fspath(path))).items():
            variable.assign(constant(sources[name].read(), variable.dtype))

    def _variables(self) -> dict[str, Variable]:
        return {path: member for path, member in _members(self) if isinstance(member, Variable)}

    def _matched(self, state: Mapping[str, Any], strict: bool, where: str) -> dict[Variable, str]:
        variables = self._variables()
        matched = {variable: name for name, variable in variables.items() if name in state}
        missing = [name for name, variable in variables.items() if variable not in matched]
        spare = [name for name in state if name not in variables]
        if strict and (missing or spare):
            problems = [f"{what} {_some(names)}" for what, names in (("lacks", missing), ("also has", spare)) if names]
            raise InputError(f"{where} {' and '.join(problems)}; pass strict=False to load the names that match")
        for variable, name in matched.items():
            if (shape := tuple(np.shape(state[name]))) != variable.shape:
                raise InputError(f"{name!r} is {variable.type}, but has the shape {show_shape(shape)} in {where}")
        return matched


def _members(item: object, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Module | Variable]]:
    if id(item) in above:  # A reference back to a parent.
        return
    if isinstance(item, Module | Variable):
        yield path, item
    for key, child in _children(item):
        yield from _members(child, f"{path}.{key}" if path else str(key), (*above, id(item)))


def _children(item: object) -> Iterable[tuple[object, object]]:
    if isinstance(item, Module):
        return vars(item).items()
    if isinstance(item, dict):
        return item.items()
    return enumerate(item) if isinstance(item, list | tuple) else ()


def _own_name(path: str) -> str:
    """The last attribute of a path, with its indices."""
    head, _, last = path.rpartition(".")
    return f"{_own_name(head)}.{last}" if head and last.isdecimal() else last


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
