"""`frozen` beside the standard library's frozen dataclass."""

import copy
import itertools
from dataclasses import FrozenInstanceError, asdict, dataclass, field, replace

import pytest

from holdall.records import frozen, frozen_by_identity


def family(decorator):
    @decorator
    class Base:
        flag: bool = field(default=False, kw_only=True)
        note: str = field(default="", kw_only=True, compare=False, repr=False)

    @decorator
    class Child(Base):
        size: int
        step: int = 1

        def __post_init__(self):
            if self.step == 0:
                raise ValueError

    return Child


def made(cls, args, named):
    try:
        return cls(*args, **named)
    except (TypeError, ValueError) as error:
        return type(error)


@pytest.mark.parametrize(("ours", "eq"), [(frozen, True), (frozen_by_identity, False)])
def test_every_call_does_what_a_dataclass_does(ours, eq):
    classes = family(ours), family(dataclass(frozen=True, eq=eq))
    keywords = [{}, {"size": 2}, {"step": 1}, {"size": 2, "step": 0}, {"flag": True}, {"note": "a"}, {"other": 1}]
    pairs = []
    for args, named in itertools.product([(), (2,), (2, 1), (2, 0), (2, 3), (2, 3, 4)], keywords):
        mine, theirs = (made(cls, args, named) for cls in classes)
        assert repr(mine) == repr(theirs)
        if not isinstance(mine, type):
            assert asdict(replace(copy.copy(mine), size=7)) == asdict(replace(theirs, size=7))
            pairs.append((mine, theirs))
    for (a, their_a), (b, their_b) in itertools.product(pairs, repeat=2):
        assert (a == b, len({a, b})) == (their_a == their_b, len({their_a, their_b}))
    assert classes[0].__match_args__ == classes[1].__match_args__
    assert classes[0](2) != family(ours)(2)


def test_a_field_cannot_change():
    record = family(frozen)(2)
    with pytest.raises(FrozenInstanceError):
        record.size = 3
    with pytest.raises(FrozenInstanceError):
        del record.size
