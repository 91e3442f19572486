"""`holdall chat`: a conversation with a language model, a line for each message."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import sys
from argparse import Namespace
from typing import Any

from holdall.base.errors import InputError
from holdall.base.units import MIB
from holdall.base.uses import Use
from holdall.cli.arguments import keywords
from holdall.cli.model_text import print_piece
from holdall.cli.result import Result
from holdall.generate.continuation import LENGTH, STOP
from holdall.generate.sampling import Sampling
from holdall.jobs.language_model import ContextFullError, LanguageModel, as_chat
from holdall.jobs.settings import CHAT_LENGTH, Resources
from holdall.jobs.text_queue import TextQueue
from holdall.report.terminal import say

_PROMPT = "> "
_ENCODING_BYTES = 1000  # What the tokenizer takes for each token of a text.
_TEMPLATE_BYTES = 24 * MIB


def main(arguments: Namespace) -> Result:
    settings = keywords(arguments)
    asked = Sampling(**{name: settings[name] for name in vars(Sampling())})
    opening = {name: settings[name] for name in ("adapter", "tokenizer", "cache_dtype")}
    with contextlib.closing(LanguageModel(arguments.model, Resources.among(settings), **opening)) as model:
        model.prompt_tokens(as_chat("Hello", arguments.system))  # A template's fault is told before anything is typed.
        sampling, length = model.sampling(asked), arguments.max_length or min(CHAT_LENGTH, model.longest or CHAT_LENGTH)
        if sys.stdin and sys.stdin.isatty():
            _enable_editing()
        uses = [Use(length * _ENCODING_BYTES, "the tokenizer"), Use(_TEMPLATE_BYTES, "the chat template's process")]
        with TextQueue(model, length=length, uses=uses) as queue:
            chat = _Conversation(queue, sampling, arguments)
            failure = chat.run()
            figures = {"messages": chat.messages, "turns": chat.turns, **queue.fit.figures_after_run([])}
    return Result(figures | ({"error": failure} if failure else {}), [], failure=failure)


def _enable_editing() -> None:
    with contextlib.suppress(ImportError):
        import readline  # Importing it is what gives `input` editing and a history.

        if "libedit" not in (readline.__doc__ or "") and os.environ.get("TERM", "dumb") != "dumb":
            readline.parse_and_bind("set enable-bracketed-paste on")  # Lines that are pasted together are one message.


class _Conversation:
    """Reads messages from standard input, and prints their answers. At a terminal, Ctrl-C never ends it."""

    def __init__(self, queue: TextQueue, sampling: Sampling, arguments: Namespace) -> None:
        self._queue, self._sampling, self._most = queue, sampling, arguments.max_new_tokens
        self._is_typed, self._prints = bool(sys.stdin and sys.stdin.isatty()), not arguments.json
        self.messages = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        self.turns: list[dict[str, Any]] = []

    def run(self) -> str:
        """Talks until the input ends, or returns why it cannot go on."""
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="surrogateescape")  # Bytes that are no text are refused with their message.
        if self._is_typed:
            say(f"Ctrl-C ends an answer, and Ctrl-D the conversation, which has room for {self._queue.length:,} tokens")
        while True:
            try:
                if (message := self._read()) is None:
                    return ""
                if message:
                    self._answer(message)
            except ContextFullError:
                can_grow = self._queue.length != self._queue.model.longest
                way_out = "begin a new one" + ", with a larger --max-length if it is to be longer" * can_grow
                return f"the context is full: the conversation has room for {self._queue.length:,} tokens; {way_out}"
            except InputError as error:
                if not self._is_typed:
                    raise
                say(f"that message is left out: {error}")
            except KeyboardInterrupt as stop:
                if not self._is_typed or getattr(stop, "number", signal.SIGINT) != signal.SIGINT:
                    raise

    def _read(self) -> str | None:
        """The next message, or None at the end of the input."""
        if not self._is_typed:
            line = sys.stdin.readline() if sys.stdin else ""
            return line.removeprefix("\ufeff").strip() if line else None
        if not sys.stdout.isatty():
            print(_PROMPT, end="", file=sys.stderr, flush=True)
        try:
            return input(_PROMPT * sys.stdout.isatty()).strip()
        except (EOFError, KeyboardInterrupt) as end:
            print(file=sys.stderr)
            if isinstance(end, EOFError):
                return None
            raise

    def _answer(self, message: str) -> None:
        question, text = {"role": "user", "content": message}, ""
        tokens = self._queue.model.prompt_tokens([*self.messages, question])
        reply = self._queue.submit(tokens, self._sampling, self._most)
        try:
            for piece in reply:
                text += piece
                if self._prints:
                    print_piece(piece, escapes=True)
        finally:
            reply.cancel()
            if self._prints:
                print("\n" * self._is_typed, flush=True)
            if text or reply.reason in (STOP, LENGTH):  # What was shown of an answer stays in the history.
                self.messages += [question, {"role": "assistant", "content": text}]
                counts = {"prompt_tokens": len(tokens), "cached_tokens": reply.cached_tokens}
                self.turns.append({**counts, "new_tokens": len(reply.tokens), "reason": reply.reason})
        if reply.reason == LENGTH:
            self._queue.model.require_room([*tokens, *reply.tokens], self._queue.length)
            say(f"the answer was cut at --max-new-tokens {self._most}")
