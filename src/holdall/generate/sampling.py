"""Choosing the next token from a language model's logits, in the order and with the meanings of Transformers."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from holdall.base.errors import DivergedError, InputError
from holdall.ir.types import FLOAT32, Array

PLAIN_BYTES, MOST_BYTES = 8, 28  # What choosing takes for each token of the vocabulary.
_BLOCK = 256
_USUAL_TOP_K = 50  # Transformers leaves this out of the files that it writes.
# The settings of Transformers that change a text and that are not applied, each with the value that changes nothing.
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"), None),
}


@dataclass(frozen=True)
class Sampling:
    """How a text's tokens are chosen, and the texts that end it. A setting that is None is left to the model."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int = 0
    stop: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        self._require("temperature", Real, math.inf, "a finite number of at least 0")
        self._require("top_k", Integral, math.inf, "a whole number from 0 on")
        self._require("top_p", Real, 1, "a number from 0 to 1")
        self._require("min_p", Real, 1, "a number from 0 to 1")
        self._require("repetition_penalty", Real, 1e6, "a number above 0, such as 1.1", least=1e-6)
        self._require("seed", Integral, math.inf, "a whole number from 0 on")
        if not isinstance(self.stop, str | list | tuple | None) or not all(
            isinstance(x, str) and x for x in self.stops
        ):
            raise InputError(f"stop must be a text that is not empty, or a list of them, but got {self.stop!r:.60}")

    def _require(self, name: str, kind: type, most: float, meaning: str, least: float = 0) -> None:
        value = getattr(self, name)
        is_number = isinstance(value, kind) and not isinstance(value, bool)
        if value is not None and not (is_number and least <= value <= min(most, 1e300)):
            raise InputError(f"{name} must be {meaning}, but got {value!r:.60}")

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()

    @property
    def cuts(self) -> bool:
        """Whether it rules out unlikely tokens."""
        return bool(self.top_k or self.min_p or self.top_p not in (None, 1))

    @property
    def bytes_per_token(self) -> int:
        return (
            MOST_BYTES if (self.cuts and self.temperature) or self.repetition_penalty not in (None, 1) else PLAIN_BYTES
        )

    def with_defaults(self, config: Mapping[str, Any]) -> Sampling:
        """Fills what is None from a generation_config.json. A top-k, top-p or min-p of its own asks for sampling."""
        declared: dict[str, Any] = {each.name: config.get(each.name) for each in fields(self)}
        if config.get("do_sample") and "top_k" not in config:
            declared["top_k"] = _USUAL_TOP_K
        if not (config.get("do_sample") or self.cuts):
            declared["temperature"] = 0
        elif declared["temperature"] is None:
            declared["temperature"] = 1
        declared |= {"seed": 0, "stop": config.get("stop_strings") or None}
        return replace(self, **{name: value for name, value in declared.items() if getattr(self, name) is None})


def not_applied(config: Mapping[str, Any]) -> list[str]:
    """The settings in a generation_config.json that would make Transformers write another text."""
    return [name for name, neutral in _NOT_APPLIED.items() if config.get(name) and config[name] != neutral]


class Sampler:
    """Chooses one text's tokens. The repetition penalty comes first, then the temperature, top-k, top-p and min-p."""

    def __init__(self, settings: Sampling, prompt: Iterable[int] = ()) -> None:
        self._settings, self._generator, limits = settings, random.Random(int(settings.seed)), np.finfo(FLOAT32)
        self._coldness = np.float32(min(max(1 / (settings.temperature or 1), float(limits.tiny)), float(limits.max)))
        self._seen = None if settings.repetition_penalty in (None, 1) else set(prompt)

    def choose(self, logits: Array) -> int:
        logits = self.penalized(logits)
        token = int(logits.argmax())
        if not math.isfinite(logits[token]):
            raise DivergedError(f"the model gives a logit of {logits[token]}; its weights may be damaged")
        if self._settings.temperature:
            weights = self.weights(logits)
            # A running total of the whole vocabulary would take longer than all the rest, so a block is drawn first.
            start = _BLOCK * self._draw(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
            token = start + self._draw(weights[start : start + _BLOCK])
        if self._seen is not None:
            self._seen.add(token)
        return token

    def penalized(self, logits: Array) -> Array:
        """The logits, with those of the tokens in the prompt and the text so far made less likely."""
        if not self._seen:
            return logits
        seen, logits = np.fromiter(self._seen, np.int64, len(self._seen)), logits.copy()
        own, penalty = logits[seen], np.float32(self._settings.repetition_penalty or 1)
        logits[seen] = np.where(own < 0, own * penalty, own / penalty)
        return logits

    def weights(self, logits: Array) -> Array:
        """Each token's probability over the highest, or 0 if it is ruled out. Tokens that tie stay or go together."""
        top_k, top_p, min_p = self._settings.top_k, self._settings.top_p, self._settings.min_p
        with np.errstate(over="ignore"):
            weights: Array = np.subtract(logits, logits.max(), dtype=FLOAT32)
            np.exp(np.multiply(weights, self._coldness, out=weights), out=weights)
        if top_k and top_k < len(logits):
            weights *= logits >= np.partition(logits, -top_k)[-top_k]
        if top_p is not None and top_p < 1:
            rising = np.sort(weights[weights > 0])
            totals = rising.astype(np.float64)
            totals.cumsum(out=totals)
            weights *= weights >= rising[min(totals.searchsorted((1 - top_p) * totals[-1], "right"), len(rising) - 1)]
        if min_p:
            weights *= weights >= min_p
        return weights

    def _draw(self, weights: Array) -> int:
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted(self._generator.random() * totals[-1], "right"))
