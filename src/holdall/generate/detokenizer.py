"""Text from tokens that come one at a time."""

from __future__ import annotations

from collections.abc import Sequence

from holdall.data.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"  # What the first bytes of a character are decoded as.
_LEAST_CONTEXT = 4


class Detokenizer:
    """Gives text as soon as no later token can change it. The pieces add up to the decoding of all tokens together.

    How a token is spelt may depend on those before it, as a word's leading space does. So new tokens are decoded
    after a context, which begins where a character does.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer, self._pending = tokenizer, list[int]()
        self._context = self._tail(prompt)

    def add(self, token: int) -> str:
        self._pending.append(token)
        if self._tokenizer.may_join_bytes(token) or not (piece := self.rest()) or piece.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._tail(self._context + self._pending), []
        return piece

    def rest(self) -> str:
        """The text that `add` has held back."""
        before, after = (self._tokenizer.decode(each) for each in (self._context, self._context + self._pending))
        return after.removeprefix(before) if after.startswith(before) else self._tokenizer.decode(self._pending)

    def _tail(self, tokens: Sequence[int]) -> list[int]:
        for start in range(len(tokens) - _LEAST_CONTEXT, 0, -1):
            if not self._tokenizer.may_join_bytes(tokens[start]):
                return list(tokens[start:])
        return list(tokens)
