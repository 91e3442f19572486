"""What every way of decoding offers: a text that grows by a token at a time, on plans made before the first."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import TypeAlias

from holdall.description.decoder import Decoder
from holdall.ir.sizes import must_equal, symbol
from holdall.ir.types import Array, TensorType
from holdall.ops.tensor import Tensor
from holdall.runtime import Options, Session

TOKENS, LOGITS = "tokens", "logits"
LENGTH = symbol("length")

Feeds: TypeAlias = list[dict[str, TensorType]]


class TextDecoder(ABC):
    """Runs a language model on a text that grows by a token at a time. One session serves all its texts."""

    def __init__(self, decoder: Decoder, options: Options) -> None:
        self._decoder, self._options = decoder, options
        self._tokens: list[int] = []
        self._session: Session | None = None

    @property
    def session(self) -> Session:
        assert self._session, "no text has been started"
        return self._session

    def start(self, prompt: Sequence[int], new_tokens: int) -> Feeds:
        """Begins a text, and returns all the feeds that it needs plans for."""
        if self._session:
            self._session.release_budget()  # What the last text left in memory would be counted twice.
        self._tokens = list(prompt)
        return self._prepare(len(prompt) + new_tokens - 1)

    @abstractmethod
    def _prepare(self, room: int) -> Feeds:
        """Makes ready for a text of which the model reads no more than `room` tokens."""

    @abstractmethod
    def logits(self) -> Array:
        """The logits of the next token. Call `append` before asking again."""

    def append(self, token: int) -> None:
        self._tokens.append(token)

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None


def logits_name(outputs: Collection[str]) -> str:
    return "logits" if "logits" in outputs else next(iter(outputs))


def assuming(tokens: Tensor, length: int | None) -> Tensor:
    """The tokens, assumed to have this length. Another breaks the assumption, and so gets a graph of its own."""
    return tokens.reshape(1, length) if length and must_equal(tokens.shape[1], length) else tokens
