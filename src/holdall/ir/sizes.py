"""Symbolic sizes: integer polynomials over named dimensions and floor quotients.

A name stands for a size of at least 1. A question that the algebra cannot settle is answered for a typical size,
and the answer is recorded as an `Assumption`. Shapes that break one are compiled apart, with their sizes bound.
A name that starts with `MEASURED` stands for a number that a run works out from its data, and may be any integer.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeAlias

from holdall.base.errors import InputError

TYPICAL_SIZE = 64
MEASURED = "#"
# A few nodes that each square or double a size would otherwise take all memory.
MOST_SYMBOLS, MOST_DEPTH, MOST_BITS = 20_000, 64, 4096


@dataclass(frozen=True)
class Quotient:
    """A floor division that does not come out exactly."""

    numerator: Dim
    denominator: Dim

    def __str__(self) -> str:
        return f"(({self.numerator})//({self.denominator}))"


Atom: TypeAlias = str | Quotient
Monomial: TypeAlias = tuple[Atom, ...]


class Size:
    """A polynomial that is not a plain number. `==` compares the expressions and assumes nothing.

    Written out, it has so many `symbols`: names, quotients and coefficients. Its quotients nest to some `depth`.
    """

    __slots__ = ("_hash", "_text", "depth", "symbols", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms
        quotients = (atom for monomial in terms for atom in monomial if not isinstance(atom, str))
        inner = [x for each in quotients for x in (each.numerator, each.denominator) if isinstance(x, Size)]
        self.symbols: int = len(terms) + sum(map(len, terms)) + sum(each.symbols for each in inner)
        self.depth: int = max((each.depth + 1 for each in inner), default=0)
        _require_short(self.symbols, self.depth)
        self._hash = hash(frozenset(terms.items()))
        self._text = ""  # Kept, as writing a quotient asks for that of its parts twice.

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Size) and self.terms == other.terms)

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, Dim):
            return NotImplemented
        return _polynomial([*self.terms.items(), *_terms(other).items()]) if other else self

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return self if other == 1 else _multiply(self, other)
        return _multiply(self, other) if isinstance(other, Size) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)

    def __repr__(self) -> str:
        self._text = self._text or self._written()
        return self._text

    def _written(self) -> str:
        products = (
            "*".join(map(str, monomial if factor == 1 and monomial else (factor, *monomial)))
            for monomial, factor in sorted(self.terms.items(), key=lambda term: (-len(term[0]), str(term)))
        )
        return "+".join(products).replace("+-", "-")


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def _require_short(symbols: int, depth: int = 0) -> None:
    if symbols > MOST_SYMBOLS or depth > MOST_DEPTH:
        raise InputError(
            f"symbolic sizes grow without bound: the limit is {MOST_SYMBOLS:,} symbols, or quotients {MOST_DEPTH} deep"
        )


def symbol(name: str) -> Size:
    return Size({(name,): 1})


def symbol_name(size: Dim) -> str | None:
    """The name of a size that is one named dimension and nothing more, or else None."""
    match list(_terms(size).items()):
        case [((str(name),), 1)]:
            return name
    return None


def product(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        total = total * size
        if isinstance(total, int) and total.bit_length() > MOST_BITS:
            raise InputError(f"sizes multiply to a number of more than {MOST_BITS:,} bits, which is too large")
    return total


def evaluate(size: Dim, bindings: Mapping[str, int]) -> int:
    """The number that `size` stands for. A name that is not bound takes the typical size."""
    if isinstance(size, int):
        return size
    total = 0
    for monomial, factor in size.terms.items():
        for atom in monomial:
            if isinstance(atom, str):
                factor *= bindings.get(atom, TYPICAL_SIZE)
            else:
                factor *= evaluate(atom.numerator, bindings) // (evaluate(atom.denominator, bindings) or 1)
        total += factor
    return total


def substituted(size: Dim, bindings: Mapping[str, Dim]) -> Dim:
    """The size with some of its names replaced, by numbers or by other sizes."""

    def of_atom(atom: Atom) -> Dim:
        if isinstance(atom, str):
            return bindings[atom] if atom in bindings else symbol(atom)
        return substituted(atom.numerator, bindings) // (substituted(atom.denominator, bindings) or 1)

    if isinstance(size, int):
        return size
    return sum(product(map(of_atom, monomial)) * factor for monomial, factor in size.terms.items())


def names_in(*sizes: Dim) -> set[str]:
    atoms = {atom for size in sizes for monomial in _terms(size) for atom in monomial}
    return {name for x in atoms for name in ([x] if isinstance(x, str) else names_in(x.numerator, x.denominator))}


def is_measured(size: Dim) -> bool:
    """Whether a size depends on data."""
    return isinstance(size, Size) and any(name.startswith(MEASURED) for name in names_in(size))


def typical(size: Dim) -> int:
    return evaluate(size, {})


def _terms(size: Dim) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): size}


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    summed: dict[Monomial, int] = {}
    for monomial, factor in terms:
        summed[monomial] = summed.get(monomial, 0) + factor
    summed = {monomial: factor for monomial, factor in summed.items() if factor}
    return Size(summed) if any(summed) else summed.get((), 0)


@lru_cache(maxsize=4096)
def _multiply(left: Dim, right: Dim) -> Dim:
    _require_short(len(_terms(left)) * len(_terms(right)))
    return _polynomial(
        (tuple(sorted(first + second, key=str)), a * b)
        for first, a in _terms(left).items()
        for second, b in _terms(right).items()
    )


def _divide(numerator: Dim, denominator: Dim) -> Dim:
    """Long division, keeping what does not divide exactly as one quotient."""

    def rank(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
        return len(term[0]), list(map(str, term[0]))

    lead, lead_factor = min(_terms(denominator).items(), key=lambda term: (-len(term[0]), rank(term)[1]))
    whole: Dim = 0
    rest, written = numerator, 0
    while divisible := [
        (monomial, factor)
        for monomial, factor in _terms(rest).items()
        if factor and factor % lead_factor == 0 and Counter(lead) <= Counter(monomial)
    ]:
        monomial, factor = max(divisible, key=rank)
        step = _polynomial([(tuple((Counter(monomial) - Counter(lead)).elements()), factor // lead_factor)])
        whole, rest = whole + step, rest - step * denominator
        written += rest.symbols if isinstance(rest, Size) else 1
        _require_short(written)
    if isinstance(rest, int) and (rest == 0 or isinstance(denominator, int)):
        return whole + (rest and rest // lead_factor)
    return whole + Size({(Quotient(rest, denominator),): 1})


@lru_cache(maxsize=1024)
def _lower_bound(size: Dim) -> float:
    def of_atom(atom: Atom) -> float:
        if isinstance(atom, str):
            return -math.inf if atom.startswith(MEASURED) else 1
        return 0 if _lower_bound(atom.numerator) >= 0 and _lower_bound(atom.denominator) > 0 else -math.inf

    total = 0.0
    for monomial, factor in _terms(size).items():
        bounds = [of_atom(atom) for atom in monomial]
        if monomial and (factor < 0 or min(bounds) < 0):
            return -math.inf
        total += factor * math.prod(bounds)
    return total


@dataclass(frozen=True)
class Assumption:
    """A condition on sizes that a graph was built for: `difference` compares with zero as `relation` says."""

    difference: Dim
    relation: Literal["==", "!=", ">="]

    def holds(self, bindings: Mapping[str, int]) -> bool:
        number = evaluate(self.difference, bindings)
        return {"==": number == 0, "!=": number != 0, ">=": number >= 0}[self.relation]

    def __str__(self) -> str:
        terms = _terms(self.difference).items()
        left, right = (_polynomial((x, sign * n) for x, n in terms if sign * n > 0) for sign in (1, -1))
        return f"{left} {self.relation} {right}"


_assumed: ContextVar[dict[Assumption, None]] = ContextVar("assumed")


@contextmanager
def recording(assumptions: dict[Assumption, None]) -> Iterator[None]:
    """Collects what is assumed meanwhile, as an ordered set."""
    token = _assumed.set(assumptions)
    try:
        yield
    finally:
        _assumed.reset(token)


def assume(assumptions: Iterable[Assumption]) -> None:
    """Takes on what was assumed when a piece of graph was first built."""
    for assumption in assumptions:
        _assumed.get()[assumption] = None


def at_least(left: Dim, right: Dim) -> bool:
    """Whether left >= right. If the algebra cannot tell, it answers for typical sizes and records an assumption."""
    difference = left - right
    if isinstance(difference, int):
        return difference >= 0
    if _lower_bound(difference) >= 0:
        return True
    answer = typical(difference) >= 0
    claim = difference if answer else -difference - 1
    if _lower_bound(claim) < 0:
        _assumed.get()[Assumption(claim, ">=")] = None
    return answer


def smaller(left: Dim, right: Dim) -> Dim:
    return _in_order(left, right)[0]


def larger(left: Dim, right: Dim) -> Dim:
    return _in_order(right, left)[1]


def _in_order(first: Dim, second: Dim) -> tuple[Dim, Dim]:
    """The smaller and the larger size. If they are equal either order is right, so they are never assumed to differ."""
    low, high = (first, second) if typical(second - first) >= 0 else (second, first)
    at_least(high, low)
    return low, high


def must_equal(left: Dim, right: Dim) -> bool:
    """Assumes that two sizes agree, unless they never can."""
    if left == right:
        return True
    if _never_zero(left - right):
        return False
    _assumed.get()[Assumption(left - right, "==")] = None
    return True


def is_equal(left: Dim, right: Dim) -> bool:
    if typical(left) == typical(right):
        return must_equal(left, right)
    if not _never_zero(left - right):
        _assumed.get()[Assumption(left - right, "!=")] = None
    return False


def _never_zero(difference: Dim) -> bool:
    return _lower_bound(difference) > 0 or _lower_bound(-difference) > 0
