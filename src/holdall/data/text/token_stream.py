"""The tokens of a text that is too long to tokenize at once."""

from __future__ import annotations

from holdall.data.text.tokenizer import Tokenizer

_HELD_TOKENS = 128  # More text may change the last few. A word of 100 letters can become one unknown token.
_AGREEING_TOKENS = 8
_CONTEXT_TOKENS = 24
_TRIED_STARTS = 16
_MOST_CHARACTERS = 1 << 15


class TokenStream:
    """Gives the tokens that the whole text would have, from a window that moves along it.

    A tokenizer treats the start of what it is given specially, as by putting a space there. So the window starts a
    little before the tokens that it gives, and moves on only to a place from which those come out the same.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._window, self._given = tokenizer, "", 0

    def add(self, text: str) -> list[int]:
        """The further tokens that no later text can change."""
        self._window += text
        tokens, start = self._tokenizer.locate(self._window, _HELD_TOKENS + _CONTEXT_TOKENS)
        settled = tokens[self._given : max(len(tokens) - _HELD_TOKENS, 0)]
        self._given += len(settled)
        compared = _HELD_TOKENS + _AGREEING_TOKENS
        for tried in range(start, max(start - _TRIED_STARTS, 0), -1):
            tail = self._tokenizer.encode(self._window[tried:], special=False)
            if tail[-compared:] == tokens[-compared:]:
                self._window, self._given = self._window[tried:], len(tail) - (len(tokens) - self._given)
                return settled
        # Only a stretch with next to no tokens, or one letter without end, gets so long. Memory has to stay bounded.
        return settled + self.finish("") if len(self._window) > _MOST_CHARACTERS else settled

    def finish(self, text: str) -> list[int]:
        """The remaining tokens of a text that ends with this. Another can then begin."""
        tokens = self._tokenizer.encode(self._window + text, special=False)[self._given :]
        self._window, self._given = "", 0
        return tokens
