"""Dataclasses that are quick to define.

`dataclass(frozen=True)` compiles six methods for each class, and there is a class for each primitive, so that would be
half of the time that `import holdall` takes. These share their code. `fields`, `replace` and `match` work as usual.
"""

from collections.abc import Callable
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, cast, dataclass_transform

_Class = TypeVar("_Class", bound=type[Any])


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def frozen_by_identity(cls: _Class) -> _Class:
    """As `dataclass(frozen=True, eq=False)`. A field may have a default, but no factory."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # Or `dataclass` would work out a signature to put there.
    dataclass(init=False, repr=False, eq=False)(cls)
    initialize = _initializer(fields(cls), getattr(cls, "__post_init__", None))
    return _with_methods(cls, __init__=initialize, __setattr__=_refuse, __delattr__=_refuse, __repr__=_shown)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: _Class) -> _Class:
    """As `dataclass(frozen=True)`. A field may have a default, but no factory."""
    key = attrgetter("__class__", *(each.name for each in fields(frozen_by_identity(cls)) if each.compare))
    return _with_methods(
        cls,
        __eq__=lambda self, other: key(self) == key(other) if type(other) is type(self) else NotImplemented,
        __hash__=lambda self: hash(key(self)),
    )


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def slotted(cls: _Class) -> _Class:
    """As `dataclass(eq=False, slots=True)`."""
    cls.__doc__ = cls.__doc__ or cls.__name__
    return _with_methods(cast(_Class, dataclass(repr=False, eq=False, slots=True)(cls)), __repr__=_shown)


def _with_methods(cls: _Class, **methods: Callable[..., Any]) -> _Class:
    """Those that the class defines itself stay."""
    for name in methods.keys() - vars(cls).keys():
        setattr(cls, name, methods[name])
    return cls


def _initializer(every: tuple[Field[Any], ...], check: Callable[[Any], None] | None) -> Callable[..., None]:
    """A field that is left out is read from the class, where `dataclass` puts its default."""
    names, positional = {each.name for each in every}, [each.name for each in every if not each.kw_only]
    required = {each.name for each in every if each.default is MISSING}
    enough = {count for count in range(len(positional) + 1) if required.issubset(positional[:count])}

    def initialize(self: Any, /, *args: Any, **named: Any) -> None:
        given, count = self.__dict__, len(args)
        if named or count not in enough:
            given.update(zip(positional, args, strict=False), **named)
            if len(given) != count + len(named) or not required <= given.keys() <= names:
                raise TypeError(f"{type(self).__name__} takes {sorted(names)}, but got {count} and {[*named]}")
        else:
            while count:  # Many eager ops make a primitive, and an iterator would cost as much as all the rest.
                count -= 1
                given[positional[count]] = args[count]
        if check:
            check(self)

    return initialize


def _refuse(self: Any, name: str, value: Any = None) -> NoReturn:
    raise FrozenInstanceError(f"cannot change {name!r} of a {type(self).__name__}")


def _shown(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"
