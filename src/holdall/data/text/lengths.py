"""The few lengths that batches of texts are padded to. Each costs a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate

LENGTH_STEP = 8
_MOST_LENGTHS = 4
_LEAST_SAVING = 0.1  # Of all tokens, padding included, for which a further plan is made.
_CANDIDATES_IN_AN_OCTAVE = 16


def padded(length: int, limit: int) -> int:
    return min(max(length + -length % LENGTH_STEP, LENGTH_STEP), limit)


def halved_lengths(sample: Sequence[int], longest: int, limit: int) -> list[int]:
    """Lengths from the longest text's down to the median's, each half of the last. A sample is enough for these."""
    chosen, median = [longest], sorted(sample)[len(sample) // 2]
    while len(chosen) < _MOST_LENGTHS and chosen[-1] > max(1.5 * median, 4 * LENGTH_STEP):
        chosen.append(min(chosen[-1] // 2, 4 * max(sample)))
    return sorted({padded(each, limit) for each in chosen})


def longest_of_sorted(counts: Mapping[int, int], batch_size: int) -> Counter[int]:
    """How many batches have each length as their longest, if the texts fill them from the longest down."""
    longest, before = Counter[int](), 0
    for length in sorted(counts, reverse=True):
        longest[length] = -before // batch_size - -(before + counts[length]) // batch_size
        before += counts[length]
    return +longest


def cheapest_lengths(counts: Mapping[int, int], batch_size: int, limit: int) -> list[int]:
    """The lengths that pad shuffled batches least, given how many texts have each length."""
    longest, rounded = padded(max(counts), limit), Counter[int]()
    for length, count in counts.items():
        step = max((1 << length.bit_length()) // (2 * _CANDIDATES_IN_AN_OCTAVE), 1)
        rounded[padded(length + -length % step, longest)] += count
    lengths, total = sorted(rounded), rounded.total()
    # The chance that a length holds a whole batch.
    holds = [(count / total) ** min(batch_size, total) for count in accumulate(map(rounded.__getitem__, lengths))]
    # For each length, the best choice that ends with it: its mean width over the batches that it holds, and itself.
    best = [(length * chance, [length]) for length, chance in zip(lengths, holds, strict=True)]
    for _ in range(_MOST_LENGTHS - 1):
        more = [best[0]] + [
            min((best[at][0] + length * (holds[end] - holds[at]), [*best[at][1], length]) for at in range(end))
            for end, length in enumerate(lengths[1:], 1)
        ]
        if more[-1][0] > (1 - _LEAST_SAVING) * best[-1][0]:
            break
        best = more
    return best[-1][1]
