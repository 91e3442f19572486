"""What a budget goes on, for a refusal that names what would help."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from holdall.base.units import format_size

NOTABLE_SHARE = 1 / 20
MOST_NAMED = 3


class Use(NamedTuple):
    """One use of memory: its bytes, what they are for, and how to need fewer, such as "lower --batch-size"."""

    nbytes: int
    what: str
    remedy: str = ""


def largest_uses(uses: Iterable[Use], total_bytes: int) -> str:
    """A clause with the largest uses, each with its remedy. Those that are a trifle of the total are left out."""
    notable = [each for each in sorted(uses, reverse=True) if each.nbytes >= NOTABLE_SHARE * total_bytes]
    fixed = [each for each in notable if not each.remedy]
    named = sorted([*[each for each in notable if each.remedy][:MOST_NAMED], *fixed[:1]], reverse=True)
    return ", ".join(
        f"{format_size(each.nbytes)} for {each.what}" + f" ({each.remedy})" * bool(each.remedy) for each in named
    )
