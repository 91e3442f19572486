"""Decoding several texts, which join and leave between tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from holdall.generate.continuation import Continuation
from holdall.generate.decoder import Feeds, TextDecoder
from holdall.ir.types import Array
from holdall.runtime import Session


class Batch(ABC):
    """The texts that a decoder is writing. No text's logits depend on the others.

    Attributes:
        feeds: All that need plans, or for a batch that `plans_later` the largest.
    """

    feeds: Feeds
    session: Session
    plans_later = False

    @property
    @abstractmethod
    def has_room(self) -> bool:
        """Whether another text may join now."""

    @abstractmethod
    def join(self, text: Continuation) -> int:
        """Begins a text, and returns how many tokens of its prompt the cache has already."""

    @abstractmethod
    def leave(self, text: Continuation) -> None:
        """Frees a text's room, whether or not it has ended."""

    @abstractmethod
    def step(self) -> Iterator[tuple[Continuation, Array]]:
        """Runs the model, and gives the logits of any texts' next tokens. Each must then advance or leave."""


class Turns(Batch):
    """One text at a time, each read from its beginning, of which the model reads no more than `room` tokens."""

    plans_later = True

    def __init__(self, decoder: TextDecoder, room: int) -> None:
        self._decoder = decoder
        self._text: Continuation | None = None
        self.feeds = [*decoder.start([0] * room, 1), *decoder.start([0], room)][::-1]
        self.session = decoder.session

    @property
    def has_room(self) -> bool:
        return self._text is None

    def join(self, text: Continuation) -> int:
        self._decoder.start(text.prompt, text.most)
        self._text = text
        return 0

    def leave(self, text: Continuation) -> None:
        self._text = None

    def step(self) -> Iterator[tuple[Continuation, Array]]:
        if text := self._text:
            if text.tokens:
                self._decoder.append(text.tokens[-1])
            yield text, self._decoder.logits()
