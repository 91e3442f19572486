"""Lists, tuples and dictionaries, nested in any way, taken apart and put together again."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from holdall.base.errors import InputError


def leaves(nest: Any) -> list[Any]:
    if isinstance(nest, list | tuple):
        return [leaf for each in nest for leaf in leaves(each)]
    return leaves(list(nest.values())) if isinstance(nest, Mapping) else [nest]


def like(sequence: list[Any] | tuple[Any, ...], items: list[Any]) -> Any:
    return items if isinstance(sequence, list) else getattr(sequence, "_make", tuple)(items)


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, list | tuple):
        return like(nest, [mapped(function, each) for each in nest])
    if isinstance(nest, Mapping):
        return {key: mapped(function, each) for key, each in nest.items()}
    return function(nest)


def present_leaves(nest: Any) -> list[Any]:
    return [leaf for leaf in leaves(nest) if leaf is not None]


def refilled(nest: Any, new_leaves: Iterable[Any], kind: Any = object) -> Any:
    """The nest with new leaves in place of those of this kind. None stays."""
    remaining = iter(new_leaves)
    return mapped(lambda leaf: next(remaining) if leaf is not None and isinstance(leaf, kind) else leaf, nest)


def as_many(result: Any, count: int) -> Any:
    """A function's result as a sequence of `count` values. It may have left out the brackets around one."""
    return [result] if count == 1 and not (isinstance(result, list | tuple) and len(result) == 1) else result


def ordered_like(nest: Any, model: Any, giver: str, other: str) -> Any:
    """The nest with its keys in the order of `model`, which must be nested alike. Lists count as tuples."""
    if _form(nest) != _form(model):
        raise InputError(f"{giver} gives {_form(nest)}, but {other} has {_form(model)}; nest them alike")
    if isinstance(model, Mapping):
        return {key: ordered_like(nest[key], each, giver, other) for key, each in model.items()}
    if isinstance(model, list | tuple):
        return like(model, [ordered_like(x, each, giver, other) for x, each in zip(nest, model, strict=True)])
    return nest


def _form(nest: Any) -> Any:
    if isinstance(nest, list | tuple):
        return [*map(_form, nest)]
    if isinstance(nest, Mapping):
        return {key: _form(each) for key, each in nest.items()}
    return None if nest is None else "tensor"
