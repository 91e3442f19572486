"""`holdall generate`: a language model continues a text, which is printed as it comes."""

from __future__ import annotations

import contextlib
import sys
from argparse import Namespace
from collections.abc import Sequence

from holdall.api.model import Model
from holdall.base.errors import InputError, printable
from holdall.base.units import format_size
from holdall.base.uses import Use
from holdall.cli import Result
from holdall.data.text.tokenizer import Tokenizer
from holdall.description import describe
from holdall.generate.continuation import SAMPLING_BYTES, continuation, sampler, vocabulary_size
from holdall.generate.detokenizer import Detokenizer
from holdall.jobs.data import open_model
from holdall.jobs.memory import Inputs, fit_budget, peak_resident_bytes
from holdall.jobs.sessions import Stopwatch, reserve_disk, session_options
from holdall.report.terminal import counted, discard_output, format_seconds, say
from holdall.runtime import Options

RECORD_BYTES = 200  # For each token: its number, its time and its text, as Python objects and then as JSON.


def main(arguments: Namespace) -> Result:
    model = open_model(arguments)
    words, tokenizer = vocabulary_size(model), Tokenizer(model)
    prompt = _prompt_tokens(arguments.prompt, arguments.chat, tokenizer, words)
    most = _new_token_count(arguments.max_new_tokens, len(prompt), _longest_text(model))
    text = continuation(model, prompt, most, Options(**session_options(arguments)))
    with contextlib.closing(text.session) as session:
        remedy = "lower --max-new-tokens" if most >= len(prompt) else "shorten the prompt"
        inputs = Inputs(f"keeping {len(prompt) + most:,} tokens", remedy)
        uses = [Use(most * RECORD_BYTES, *inputs)]
        fit = fit_budget(arguments.budget, session, text.feeds, words * SAMPLING_BYTES, uses=uses, inputs=inputs)
        reserve_disk(fit, "reading of the prompt")
        stream, stopwatch = _Stream(tokenizer, prompt, prints=not arguments.json), Stopwatch(session)
        tokens: list[int] = []
        choose = sampler(arguments.temperature, arguments.seed)
        with contextlib.closing(stream):
            while len(tokens) < most and not stream.is_cut and not (tokens and tokens[-1] in tokenizer.end_ids):
                with stopwatch.lap():
                    tokens.append(choose(text.scores()))
                text.append(tokens[-1])
                stream.add(tokens[-1])
    seconds, peak_bytes = stopwatch.seconds, peak_resident_bytes()
    rate = f", then {(len(seconds) - 1) / sum(seconds[1:]):.3g} a second" if len(seconds) > 1 else ""
    memory = f"{format_size(peak_bytes)} of a budget of {format_size(fit.budget_bytes)}"
    say(f"{counted(len(tokens), 'token')}: the first after {format_seconds(seconds[0])}{rate}; {memory}")
    figures = {"text": stream.text, "tokens": tokens, "prompt_tokens": prompt, **fit.figures}
    return Result(figures | {"step_seconds": seconds, "measured_process_bytes": peak_bytes}, [])


def _prompt_tokens(prompt: str, is_chat: bool, tokenizer: Tokenizer, words: int) -> list[int]:
    try:
        prompt.encode()
    except UnicodeError:
        raise InputError("--prompt holds bytes that are not UTF-8 text; convert it first") from None
    if is_chat:
        prompt = tokenizer.render_chat([{"role": "user", "content": prompt}], add_generation_prompt=True)
    tokens = tokenizer.encode(prompt, special=not is_chat)
    if not tokens and tokenizer.begin_id is None:
        raise InputError("--prompt is empty, and the tokenizer has no token that begins a text; give some words")
    if max(tokens, default=0) >= words:
        raise InputError(f"{tokenizer.where} gives token {max(tokens)}, but the model has {words}; check --tokenizer")
    return tokens or [tokenizer.begin_id or 0]


def _longest_text(model: Model) -> int | None:
    described = describe(model)
    # The last token is written but never read, so a text may be one longer than an input.
    by_graph = described.longest_input and described.longest_input + 1
    return min(filter(None, (described.declared_length, by_graph)), default=None)


def _new_token_count(wanted: int, prompt_length: int, limit: int | None) -> int:
    if limit is None or prompt_length + wanted <= limit:
        return wanted
    if prompt_length >= limit:
        raise InputError(f"the prompt has {prompt_length} tokens, and the model's texts at most {limit}; shorten it")
    say(f"the model's texts have at most {limit} tokens, which leaves room for {limit - prompt_length} new ones")
    return limit - prompt_length


class _Stream:
    """Turns tokens into text as soon as its characters are whole. `is_cut` once nobody reads it."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], prints: bool) -> None:
        self.text, self.is_cut = "", False
        self._tokenizer, self._prints = tokenizer, prints
        self._detokenizer = Detokenizer(tokenizer, prompt)

    def add(self, token: int) -> None:
        if token not in self._tokenizer.end_ids:
            self._emit(self._detokenizer.add(token))

    def close(self) -> None:
        self._emit(self._detokenizer.rest())
        self._print("\n")

    def _emit(self, piece: str) -> None:
        self.text += piece
        if sys.stdout.isatty():  # A model's words must not drive the terminal.
            piece = "".join(printable(x) if (x < " " and x not in "\n\t") or "\x7f" <= x < "\xa0" else x for x in piece)
        self._print(piece)

    def _print(self, piece: str) -> None:
        if self._prints:
            encoding = sys.stdout.encoding
            try:
                print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)
            except BrokenPipeError:
                discard_output()
                self.is_cut = True
