"""`/v1/chat/completions` and `/v1/completions`: from a request to tokens, and from the model's text to a reply."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import string
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from holdall.base.errors import InputError, ModelError
from holdall.base.uses import Use
from holdall.generate.continuation import CANCELLED, STOP
from holdall.generate.sampling import Sampling
from holdall.jobs.language_model import LanguageModel
from holdall.jobs.text_queue import USUAL_LENGTH, QueueFullError, Reply, TextQueue
from holdall.server import limits
from holdall.server.call_forms import Form, Tools, offered
from holdall.server.chat_fields import messages_of, switches_of, tools_of
from holdall.server.errors import ApiError, busy, stopping, too_long
from holdall.server.exchange import EVENTS, Exchange
from holdall.server.fields import Fields, parsed, require_plain
from holdall.server.limits import Limits
from holdall.server.tool_calls import CallReader, form_of
from holdall.system.cgroups import read_table

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions. A chat's answer has no limit of its own.
# These tell OpenAI whom to bill, what to keep or how to go faster, and change no reply.
_IGNORED = (
    *("user", "safety_identifier", "metadata", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_NEUTRAL = {"n": 1, "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}
_NEUTRAL_FOR_CHATS = _NEUTRAL | {
    **{"logprobs": False, "top_logprobs": 0, "store": False, "verbosity": "medium"},
    **{"response_format": {"type": "text"}, "modalities": ["text"]},
}
_NEUTRAL_FOR_TEXTS = _NEUTRAL | {"best_of": 1, "echo": False, "suffix": ""}


@dataclass
class _Asked:
    """All that is kept of a request while it waits."""

    is_chat: bool
    sampling: Sampling
    most: int | None
    streams: bool
    streams_usage: bool
    tokens: list[int] = field(default_factory=list)
    tools: Tools = field(default_factory=dict)
    most_calls: int | None = None


class Completions:
    """Serves a language model. The budget is settled here, for the worst load."""

    def __init__(
        self, model: LanguageModel, names: Sequence[str], parallel: int, queue: int, max_length: int | None
    ) -> None:
        self._model, self._names, requests = model, names, parallel + queue
        self._form, template_bytes = _tried_template(model)
        longest = max_length or min(USUAL_LENGTH, model.longest or USUAL_LENGTH)
        uses = [*Limits.for_replies(requests, longest).uses(), Use(template_bytes, "the chat template")]
        remedy = "lower --parallel or --max-length"
        self.queue = TextQueue(model, texts=parallel, length=max_length, waiting=queue, remedy=remedy, uses=uses)
        self.limits = Limits.for_replies(requests, self.queue.length)

    async def chat(self, exchange: Exchange) -> None:
        await self._answer(exchange, await self._read(exchange, is_chat=True))

    async def text(self, exchange: Exchange) -> None:
        await self._answer(exchange, await self._read(exchange, is_chat=False))

    async def _read(self, exchange: Exchange, is_chat: bool) -> _Asked:
        return await exchange.computed(partial(self._asked, await exchange.body(self.limits.body_bytes), is_chat))

    def _asked(self, body: bytearray, is_chat: bool) -> _Asked:
        fields, param = parsed(body, self.limits.values, self._names), "messages" if is_chat else "prompt"
        names = ("max_tokens", "max_completion_tokens")[: 1 + is_chat]
        most = min(
            filter(None, [fields.whole(name, 1) for name in names]), default=None if is_chat else COMPLETION_TOKENS
        )
        options = fields.inner("stream_options")
        streams, streams_usage = bool(fields.typed("stream", bool)), bool(options.typed("include_usage", bool))
        options.finish(["include_obfuscation"])
        asked = _Asked(is_chat, _sampling(fields), most, streams, streams_usage)
        try:
            asked.tokens = self._chat_tokens(fields, asked) if is_chat else self._text_tokens(fields)
        except (InputError, ModelError) as error:
            raise ApiError(str(error), param) from None
        if len(asked.tokens) >= self.limits.tokens:
            raise too_long(param, f"{len(asked.tokens):,} tokens", f"{self.limits.tokens:,} with the reply")
        return asked

    def _chat_tokens(self, fields: Fields, asked: _Asked) -> list[int]:
        messages, tools, switches = messages_of(fields), tools_of(fields), switches_of(fields)
        asked.most_calls = 1 if fields.typed("parallel_tool_calls", bool) is False else None
        fields.finish(_IGNORED, _NEUTRAL_FOR_CHATS)
        if not self._model.tokenizer.has_chat_template:
            raise ApiError("the model has no chat template; use /v1/completions", "messages")
        if not self._form and (tools or any("tool_calls" in each for each in messages)):
            problem = "holds tools, but the model's chat template has none, or none in a form that Holdall reads"
            raise fields.error("tools" if tools else "messages", problem, "unsupported_parameter")
        require_plain(messages, self.limits.values)  # The arguments of calls came as texts.
        asked.tools = offered(tools)
        check = partial(self.limits.require_short, self._model.tokenizer, "messages")
        return self._model.prompt_tokens(messages, check, tools=tools or None, **switches)

    def _text_tokens(self, fields: Fields) -> list[int]:
        prompt, vocabulary = fields.required("prompt"), self._model.vocabulary
        fields.finish(_IGNORED, _NEUTRAL_FOR_TEXTS)
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            (prompt,) = prompt
        if isinstance(prompt, str):
            return self._model.prompt_tokens(
                prompt, partial(self.limits.require_short, self._model.tokenizer, "prompt")
            )
        if not (isinstance(prompt, list) and prompt and all(type(x) is int and 0 <= x < vocabulary for x in prompt)):
            raise fields.error("prompt", f"must be one text, or one array of tokens from 0 to {vocabulary - 1}")
        return prompt

    async def _answer(self, exchange: Exchange, asked: _Asked) -> None:
        loop, form = asyncio.get_running_loop(), self._form if asked.tools else None

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(exchange.changed.set)

        try:
            reply = self.queue.submit(asked.tokens, asked.sampling, asked.most, notify, form.controls if form else ())
        except QueueFullError:
            raise busy(self.limits.requests) from None
        try:
            answer = _Answer(exchange, asked, reply, form, self._names[0])
            await (answer.stream() if asked.streams else answer.send())
        finally:
            reply.cancel()


class _Answer:
    """One reply, whole or in chunks. Both are made of the same pieces."""

    def __init__(self, exchange: Exchange, asked: _Asked, reply: Reply, form: Form | None, name: str) -> None:
        self._exchange, self._asked, self._reply = exchange, asked, reply
        self._reader = CallReader(form, asked.tools) if form else None
        self._calls: list[dict[str, Any]] = []
        kind = f"chat.completion{'.chunk' * asked.streams}" if asked.is_chat else "text_completion"
        number = f"{'chat' * asked.is_chat}cmpl-{secrets.token_hex(12)}"
        self._head = {"id": number, "object": kind, "created": int(time.time()), "model": name}

    async def _words(self) -> AsyncIterator[str]:
        """The reply's text as it comes. By its end the calls are known."""
        while True:
            piece, is_all = self._reply.take()
            if words := self._reader.add(piece) if self._reader else piece:
                yield words
            if is_all:
                break
            if not piece:
                await self._exchange.wait()
        if self._reply.reason == CANCELLED:
            raise stopping()
        if self._reader:
            words, calls = self._reader.finish()
            for call in calls[: self._asked.most_calls]:
                number = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
                self._calls.append({"id": number, "type": "function", "function": call._asdict()})
            if words:
                yield words

    def _body(self, said: dict[str, Any], is_last: bool = False) -> dict[str, Any]:
        if not self._asked.is_chat:
            said = {"text": said.get("content", "")}
        else:
            said = {"delta" if self._asked.streams else "message": said}
        reason = "tool_calls" if self._calls and self._reply.reason == STOP else self._reply.reason
        choice = {"index": 0, **said, "logprobs": None, "finish_reason": reason if is_last else None}
        return self._head | {"choices": [choice]} | ({"usage": None} if self._asked.streams_usage else {})

    def _usage(self) -> dict[str, Any]:
        read, written = len(self._reply.prompt_tokens), len(self._reply.tokens)
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": self._reply.cached_tokens}}}

    async def send(self) -> None:
        text = "".join([each async for each in self._words()])
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if self._calls:
            message |= {"content": text or None, "tool_calls": self._calls}
        await self._exchange.reply(self._body(message, is_last=True) | self._usage())

    async def stream(self) -> None:
        exchange = self._exchange
        await exchange.begin(EVENTS)
        if self._asked.is_chat:
            await exchange.event(self._body({"role": "assistant", "content": ""}))
        async for words in self._words():
            await exchange.event(self._body({"content": words}))
        for index, call in enumerate(self._calls):
            await exchange.event(self._body({"tool_calls": [{"index": index, **call}]}))
        await exchange.event(self._body({}, is_last=True))
        if self._asked.streams_usage:
            await exchange.event(self._head | {"choices": []} | self._usage())
        await exchange.write("data: [DONE]\n\n", is_last=True)


def _sampling(fields: Fields) -> Sampling:
    """What a request leaves out is the model's own, as in `generate`, but for the seed, which is then drawn."""
    stop = fields.take("stop")
    stops = [stop] if isinstance(stop, str) else stop
    if stops is not None and not (
        isinstance(stops, list)
        and len(stops) <= limits.MOST_STOPS
        and all(isinstance(each, str) and 0 < len(each) <= limits.MOST_STOP_CHARACTERS for each in stops)
    ):
        problem = f"must be up to {limits.MOST_STOPS} texts of 1 to {limits.MOST_STOP_CHARACTERS} characters"
        raise fields.error("stop", problem)
    seed = fields.whole("seed", -(1 << 63))
    return Sampling(
        temperature=fields.number("temperature", 0, 2),
        top_k=fields.whole("top_k", 0),
        top_p=fields.number("top_p", 0, 1),
        min_p=fields.number("min_p", 0, 1),
        repetition_penalty=fields.number("repetition_penalty", 0.01, 100),
        seed=secrets.randbits(64) if seed is None else seed % (1 << 64),
        stop=stops,
    )


def _tried_template(model: LanguageModel) -> tuple[Form | None, int]:
    """The form in which the model calls tools, if any, and the memory of the processes that run its templates."""
    if not model.tokenizer.has_chat_template:
        return None, 0
    with model.tokenizer.chat_templates() as templates:
        with contextlib.suppress(InputError):
            templates.render([{"role": "user", "content": "Hello"}])
        form = form_of(templates.render)
        return form, sum(read_table(Path(f"/proc/{x}/status")).get("VmHWM", 0) << 10 for x in templates.process_ids)
