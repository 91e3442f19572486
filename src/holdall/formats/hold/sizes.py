"""Symbolic sizes as JSON: a number, a name, or a sum, product or floor quotient of others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from holdall.ir.sizes import Atom, Dim, Size, product, typical

_LARGEST = 2**62
_MOST_TERMS = 256  # A product of sums could otherwise expand without bound.


def encoded_size(size: Dim) -> Any:
    if isinstance(size, int):
        return size
    terms = [
        _joined("product", [*([] if factor == 1 and atoms else [factor]), *map(_encoded_atom, atoms)])
        for atoms, factor in size.terms.items()
    ]
    return _joined("sum", terms)


def _encoded_atom(atom: Atom) -> Any:
    return atom if isinstance(atom, str) else {"floor": [encoded_size(atom.numerator), encoded_size(atom.denominator)]}


def _joined(operation: str, operands: list[Any]) -> Any:
    return operands[0] if len(operands) == 1 else {operation: operands}


def decoded_size(stored: Any, names: Mapping[str, Dim]) -> Dim:
    """Reads a size from its JSON. `names` says what each named dimension stands for."""
    size: Dim
    match stored:
        case int() if not isinstance(stored, bool):
            size = stored
        case str() if stored in names:
            size = names[stored]
        case {"sum": [*terms]}:
            size = sum(decoded_size(each, names) for each in terms)
        case {"product": [*factors]}:
            sizes = [decoded_size(each, names) for each in factors]
            if typical(product(len(each.terms) for each in sizes if isinstance(each, Size))) > _MOST_TERMS:
                raise ValueError("a size has too many terms")
            size = product(sizes)
        case {"floor": [numerator, denominator]}:
            size = decoded_size(numerator, names) // decoded_size(denominator, names)
        case _:
            raise ValueError(f"{stored!r} is neither a size nor the name of an input's dimension")
    if abs(typical(size)) > _LARGEST:
        raise ValueError(f"the size {size} is too large")
    return size
