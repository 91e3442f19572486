"""A shuffled order that takes no memory, and can be entered at any place."""

import random

_ROUNDS = 8
_WORD = (1 << 64) - 1


class Permutation:
    """Of `range(count)`: a Feistel network on the next even number of bits, repeated until it lands in range."""

    def __init__(self, count: int, seed: str) -> None:
        generator = random.Random(seed)  # NumPy's generators would take several MiB to import.
        self._keys = [generator.getrandbits(64) for _ in range(_ROUNDS)]
        self._count, self._half_bits = count, max(((count - 1).bit_length() + 1) // 2, 3)

    def __getitem__(self, place: int) -> int:
        if not 0 <= place < self._count:
            raise IndexError(place)
        while True:
            left, right = divmod(place, 1 << self._half_bits)
            for key in self._keys:
                left, right = right, left ^ _mixed(right ^ key) >> 64 - self._half_bits
            place = left << self._half_bits | right
            if place < self._count:
                return place


def _mixed(word: int) -> int:
    """The multiplications of SplitMix64, whose upper bits depend on every bit of the word."""
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    return (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
