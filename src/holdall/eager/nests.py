"""Lists, tuples and dictionaries, nested in any way, taken apart and put together again."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any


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


def refilled(nest: Any, new_leaves: Iterable[Any]) -> Any:
    remaining = iter(new_leaves)
    return mapped(lambda _: next(remaining), nest)
