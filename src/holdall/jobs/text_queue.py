"""`TextQueue`: a language model that writes for many callers at once, on a thread of its own."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from holdall.base.errors import HoldallError, InputError, StateError
from holdall.base.uses import Use
from holdall.generate.continuation import CANCELLED, Continuation
from holdall.generate.sampling import Sampling
from holdall.jobs.language_model import RECORD_BYTES, LanguageModel
from holdall.optim.base import checked_count

USUAL_LENGTH = 2048


class QueueFullError(HoldallError):
    """Raised when as many texts are waiting as may."""


class Reply:
    """A text that is waiting or being written. Iterating over it waits for each piece, and raises any `error`.

    Attributes:
        reason: None until it has ended, and then "stop", "length", "cancelled" or "error".
        cached_tokens: How many of the prompt's tokens did not have to be read.
    """

    def __init__(self, text: Continuation, notify: Callable[[], object] | None) -> None:
        self.prompt_tokens, self.tokens, self.cached_tokens = text.prompt, text.tokens, 0
        self.reason: str | None = None
        self.error: BaseException | None = None
        self._text, self._notify, self._unread = text, notify, ""
        self._changed = threading.Condition()

    def take(self) -> tuple[str, bool]:
        """The text that has come since the last call, and whether that is all. It never waits."""
        with self._changed:
            piece, self._unread = self._unread, ""
            if self.error and not piece:
                raise self.error
            return piece, self.reason is not None and not self.error

    def cancel(self) -> None:
        """Ends the text, unless it has ended. Its room is free before the next token."""
        self._add("", CANCELLED)

    def __iter__(self) -> Iterator[str]:
        is_all = False
        while not is_all:
            with self._changed:
                self._changed.wait_for(lambda: self._unread or self.reason)
            piece, is_all = self.take()
            if piece:
                yield piece

    def _add(self, piece: str, reason: str | None, error: BaseException | None = None) -> None:
        with self._changed:
            if self.reason or not (piece or reason):
                return
            self._unread, self.reason, self.error = self._unread + piece, reason, error
            self._changed.notify_all()
        if self._notify:
            self._notify()


class TextQueue:
    """Writes the texts that any thread submits, in their order and several at once. It closes the model with itself.

    The plans are made and the budget is settled here, for the worst load.

    Args:
        texts: The most that are written at once.
        length: The most tokens in a text, its prompt included. By default the model's own, up to `USUAL_LENGTH`.
        waiting: The most that may wait beside those.
        remedy: How a user lowers these, for a refusal of the budget.
        uses: What else the process will hold later.

    Attributes:
        failure: What has stopped all writing, if anything has.
    """

    def __init__(
        self,
        model: LanguageModel,
        *,
        texts: int = 1,
        length: int | None = None,
        waiting: int = 0,
        remedy: str = "lower --max-length",
        uses: Sequence[Use] = (),
    ) -> None:
        most = model.longest
        self.model, self.length = model, min(USUAL_LENGTH, most or USUAL_LENGTH) if length is None else length
        if not 2 <= checked_count("length", self.length) <= (most or self.length):
            raise InputError(f"--max-length must be at least 2{f' and at most {most}' * bool(most)}, but got {length}")
        self._capacity = checked_count("texts", texts) + waiting
        queued = Use(waiting * self.length * RECORD_BYTES // 2, f"{waiting:,} waiting texts", remedy)
        self._batch, self.fit = model.batch(texts, self.length, remedy, [queued, *uses])
        self.failure: BaseException | None = None
        self._waiting, self._writing = deque[Reply](), dict[Continuation, Reply]()
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="holdall-decoder", daemon=True)
        self._thread.start()

    def submit(
        self,
        tokens: Sequence[int],
        sampling: Sampling = Sampling(),  # noqa: B008
        max_new_tokens: int | None = None,
        notify: Callable[[], object] | None = None,
        shown: Sequence[str] = (),
    ) -> Reply:
        """Queues a prompt. Its text also ends when it has `length` tokens.

        Args:
            notify: Is called, on any thread, whenever `Reply.take` has something new. It must not wait or raise.
            shown: The control tokens that the text spells out.

        Raises:
            QueueFullError: At once.
            ContextFullError: If the prompt leaves no room for a token.
        """
        if not tokens or not all(type(each) is int and 0 <= each < self.model.vocabulary for each in tokens):
            raise InputError(f"a prompt has at least one token, each from 0 to {self.model.vocabulary - 1}")
        most = None if max_new_tokens is None else checked_count("max_new_tokens", max_new_tokens)
        reply = Reply(self.model.continuation(list(tokens), most, sampling, self.length, shown), notify)
        with self._changed:
            if self._is_closed:
                raise StateError(f"writing has stopped: {self.failure or 'the model is closed'}")
            self._waiting = deque(each for each in self._waiting if not each.reason)
            if len(self._waiting) + sum(not each.reason for each in self._writing.values()) >= self._capacity:
                raise QueueFullError(f"{self._capacity} texts are being written or waiting; try again later")
            self._waiting.append(reply)
            self._changed.notify()
        return reply

    def close(self) -> None:
        """Cancels all texts, and frees the model's memory."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()
        self.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _work(self) -> None:
        try:
            while self._admit():
                self._step()
        except BaseException as error:  # The cache may be half written, so no text can go on.
            self.failure = error
        with self._changed:
            self._is_closed, left = True, [*self._writing.values(), *self._waiting]
        for reply in left:
            reply._add("", "error" if self.failure else CANCELLED, self.failure)

    def _admit(self) -> bool:
        """Lets texts leave and join, and waits while there are none. False once it is closed."""
        with self._changed:
            for text in [text for text, reply in self._writing.items() if reply.reason]:
                self._batch.leave(text)
                del self._writing[text]
            self._changed.wait_for(lambda: self._writing or self._waiting or self._is_closed)
            while self._waiting and self._batch.has_room:
                if not (reply := self._waiting.popleft()).reason:
                    self._writing[reply._text] = reply
                    reply.cached_tokens = self._batch.join(reply._text)
            return not self._is_closed

    def _step(self) -> None:
        for text, logits in self._batch.step():
            reply = self._writing[text]
            try:
                if not reply.reason:
                    reply._add(text.advance(logits), text.reason)
            except HoldallError as error:
                reply._add("", "error", error)
