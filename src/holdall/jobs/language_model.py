"""A causal language model as the jobs that write text open it: its tokenizer, its limits and its decoder."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from holdall.base.errors import InputError, ModelError
from holdall.base.uses import Use
from holdall.data.text.chats import Chat, read_messages
from holdall.data.text.tokenizer import Tokenizer
from holdall.description import describe
from holdall.formats.transformers.companions import GENERATION_CONFIG
from holdall.generate.continuation import Continuation
from holdall.generate.decoding import CACHE_DTYPES, open_batch, open_decoder, vocabulary_size
from holdall.generate.sampling import MOST_BYTES, Sampling, not_applied
from holdall.jobs.data import open_model
from holdall.jobs.memory import Fit, Inputs, fit_budget
from holdall.jobs.sessions import reserve_disk
from holdall.jobs.settings import ModelName, Path, Resources, require_choice
from holdall.report.terminal import counted, say
from holdall.runtime.session import PLANNING_BYTES, PLANNING_BYTES_PER_CALL

if TYPE_CHECKING:
    from holdall.data.text.answers import ChatWriter
    from holdall.generate.batch import Batch

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

RECORD_BYTES = 200  # For each token: its number, its time and its text, as Python objects and then as JSON.
TEMPLATE_SECONDS = 600  # A template may write today's date, which its process reads once.


class ContextFullError(InputError):
    """Raised when a prompt leaves no room for a new token."""


def as_chat(prompt: Prompt, system: str | None) -> list[dict[str, Any]]:
    """A text as the user's message, or messages as they are, after a system prompt unless they have their own."""
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = read_messages(list(given) if isinstance(given, tuple) else given, "prompt")
    has_own = system is None or messages[0]["role"] == "system"
    return messages if has_own else [{"role": "system", "content": system}, *messages]


class LanguageModel:
    """An open model. Any thread may ask it for a prompt's tokens.

    Attributes:
        longest: The most tokens in a text, its prompt included, if the model has such a limit.
    """

    def __init__(
        self,
        model: ModelName,
        resources: Resources,
        *,
        adapter: Path | None = None,
        tokenizer: Path | None = None,
        cache_dtype: str | None = None,
    ) -> None:
        require_choice("cache_dtype", cache_dtype, CACHE_DTYPES)
        self.resources, opened = resources, open_model(model, tokenizer, resources, adapter)
        self.opened = opened
        self.vocabulary, self.tokenizer, described = vocabulary_size(opened), Tokenizer(opened), describe(opened)
        # The last token is written but never read, so a text may be one longer than an input.
        by_graph = described.longest_input and described.longest_input + 1
        self.longest = min(filter(None, (described.declared_length, by_graph)), default=None)
        self._config = opened.metadata.settings(GENERATION_CONFIG)
        if names := not_applied(self._config):
            say(f"warning: {GENERATION_CONFIG} sets {', '.join(names)}, which Holdall does not apply")
        self.decoder = open_decoder(opened, resources.options, cache_dtype)
        self._lock, self._templates, self._opened_at = threading.Lock(), contextlib.ExitStack(), 0.0
        self._writer: ChatWriter | None = None

    def sampling(self, asked: Sampling) -> Sampling:
        """The settings, with the model's own for those that are None."""
        try:
            return asked.with_defaults(self._config)
        except InputError as error:
            raise ModelError(f"in the model's {GENERATION_CONFIG}, {error}; correct it, or give your own") from None

    def prompt_tokens(
        self, prompt: Prompt, check: Callable[[str], object] | None = None, /, **variables: Any
    ) -> list[int]:
        """The tokens of a text, or of messages in the chat template, whose `variables` are such as `tools`.

        A text may spell control tokens. What a message or a variable spells is always plain text.
        `check` sees the whole text before the tokenizer does, and may refuse it.
        """
        with self._lock:
            text, literals = (prompt, None) if isinstance(prompt, str) else self._written(prompt, variables)
            try:
                text.encode()
            except UnicodeError:
                raise InputError("the prompt holds bytes that are not UTF-8 text; convert it first") from None
            if check:
                check(text)
            tokenizer = self.tokenizer
            tokens = tokenizer.encode(text) if literals is None else tokenizer.encode_written(text, literals)
        if not tokens and tokenizer.begin_id is None:
            raise InputError("the prompt is empty, and the tokenizer has no token that begins a text; give some words")
        if max(tokens, default=0) >= self.vocabulary:
            raise InputError(
                f"{tokenizer.where} gives token {max(tokens)}, but the model has {self.vocabulary}; check --tokenizer"
            )
        return tokens or [tokenizer.begin_id or 0]

    def _written(self, given: Prompt, variables: dict[str, Any]) -> tuple[str, Sequence[int]]:
        from holdall.data.text.answers import ChatWriter

        chat = Chat(as_chat(given, None), [], variables)
        if self._writer is None or time.monotonic() - self._opened_at > TEMPLATE_SECONDS:
            self.rest()
            templates = self._templates.enter_context(self.tokenizer.chat_templates())
            self._writer, self._opened_at = ChatWriter(templates, *self.tokenizer.control_spellings), time.monotonic()
        try:
            return self._writer.prompt(chat)
        except InputError:
            raise
        except BaseException:  # Its process has ended, or owes an answer.
            self.rest()
            raise

    def require_room(self, prompt: Sequence[int], longest: int | None) -> None:
        if longest is not None and len(prompt) >= longest:
            raise ContextFullError(f"the prompt has {len(prompt)} tokens, and a text at most {longest}; shorten it")

    def continuation(
        self, prompt: list[int], most: int | None, sampling: Sampling, longest: int | None, shown: Sequence[str] = ()
    ) -> Continuation:
        """A text of `most` new tokens, or of as many as make it `longest`. One of the two must be given."""
        self.require_room(prompt, longest)
        most = min(filter(None, (most, longest and longest - len(prompt))))
        return Continuation(self.tokenizer, prompt, most, self.sampling(sampling), shown)

    def batch(self, texts: int, longest: int, remedy: str, uses: Sequence[Use] = ()) -> tuple[Batch, Fit]:
        """Makes the plans for so many texts at once, and settles the budget for all of them at their longest."""
        batch = open_batch(self.decoder, texts, longest - 1)
        inputs = Inputs(f"{counted(texts, 'text')} of {longest:,} tokens", remedy, are_held=True)
        uses = [Use(texts * longest * RECORD_BYTES, *inputs[:2]), *uses]
        other_bytes = self.vocabulary * MOST_BYTES + self.tokenizer.cache_bytes
        other_bytes += (PLANNING_BYTES + PLANNING_BYTES_PER_CALL * batch.session.call_count) * batch.plans_later
        fit = fit_budget(self.resources, batch.session, batch.feeds, other_bytes, uses=uses, inputs=inputs)
        reserve_disk(fit, None)
        return batch, fit

    def rest(self) -> None:
        """Ends the process of the chat template, until the next chat."""
        self._writer = None
        self._templates.close()

    def close(self) -> None:
        self.rest()
        self.decoder.close()
