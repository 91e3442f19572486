"""One text as it is written: from logits to tokens, to pieces of text, and to its end."""

from __future__ import annotations

from collections.abc import Sequence

from holdall.data.text.tokenizer import Tokenizer
from holdall.generate.detokenizer import Detokenizer
from holdall.generate.sampling import Sampler, Sampling
from holdall.ir.types import Array

STOP, LENGTH, CANCELLED = "stop", "length", "cancelled"


class Continuation:
    """What follows a prompt. Text that may be the beginning of a stop text is held back until that is known.

    Args:
        shown: The control tokens that the text spells out, such as one that begins the call of a tool.

    Attributes:
        tokens: The new tokens, with any that ended the text.
        reason: None until it ends: then `STOP` for an end token or a stop text, or `LENGTH`.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], most: int, sampling: Sampling, shown: Sequence[str] = ()
    ) -> None:
        self.prompt, self.most, self.tokens = prompt, most, list[int]()
        self.reason: str | None = None
        self._sampler, self._detokenizer = Sampler(sampling, prompt), Detokenizer(tokenizer, prompt)
        self._stops, self._held = sampling.stops, ""
        # A control token is never part of the text, so one that is a stop text is known by its number.
        self._ends = {*tokenizer.end_ids, *tokenizer.control_ids(self._stops)}
        self._tokenizer, self._shown = tokenizer, {x: each for each in shown for x in tokenizer.control_ids([each])}

    def advance(self, logits: Array) -> str:
        """Chooses the next token, and returns the text that is now certain."""
        self.tokens.append(token := self._sampler.choose(logits))
        reason = STOP if token in self._ends else LENGTH if len(self.tokens) == self.most else None
        text = self._held + ("" if token in self._ends else self._detokenizer.add(token))
        if token in self._shown and token not in self._ends:
            text += self._detokenizer.rest() + self._shown[token]
            self._detokenizer = Detokenizer(self._tokenizer, self.prompt + self.tokens)
        text += self._detokenizer.rest() if reason else ""
        if found := [at for each in self._stops if (at := text.find(each)) >= 0]:
            reason, end = STOP, min(found)
        else:
            end = len(text) if reason else self._certain_length(text)
        self.reason, self._held = reason, text[end:]
        return text[:end]

    def _certain_length(self, text: str) -> int:
        return next((at for at in range(len(text)) if any(x.startswith(text[at:]) for x in self._stops)), len(text))
