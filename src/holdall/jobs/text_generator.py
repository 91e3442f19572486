"""`TextGenerator`: a language model that continues prompts and answers chats."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from holdall.base.errors import InputError, StateError
from holdall.base.uses import Use
from holdall.data.text.chats import checked_messages
from holdall.data.text.tokenizer import Tokenizer
from holdall.description import describe
from holdall.generate.decoding import CACHE_DTYPES, open_decoder, vocabulary_size
from holdall.generate.detokenizer import Detokenizer
from holdall.generate.sampling import SAMPLING_BYTES, sampler
from holdall.jobs.data import open_model
from holdall.jobs.memory import Fit, Inputs, fit_budget
from holdall.jobs.sessions import Stopwatch, reserve_disk
from holdall.jobs.settings import NEW_TOKENS, ModelName, Path, Resources, checked_seed, job, require_choice
from holdall.optim.base import checked_count, checked_setting
from holdall.report.terminal import say

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

RECORD_BYTES = 200  # For each token: its number, its time and its text, as Python objects and then as JSON.


@dataclass
class Generation:
    """A generated text. One from `stream` is an iterator over its pieces, and grows as they are read.

    Attributes:
        text: The new text, without the prompt.
        tokens: Its tokens, with any that ended it.
        prompt_tokens: The tokens of the prompt, after any chat template.
    """

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    prompt_tokens: list[int] = field(default_factory=list)
    _pieces: Iterator[str] = field(init=False, repr=False, compare=False)
    _fit: Fit = field(init=False, repr=False, compare=False)
    _seconds: list[float] = field(init=False, repr=False, compare=False)

    @property
    def figures(self) -> dict[str, Any]:
        """The text, the memory and each token's time, as `holdall generate --json` prints them."""
        own = {"text": self.text, "tokens": self.tokens, "prompt_tokens": self.prompt_tokens}
        return own | self._fit.figures_after_run(self._seconds)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        piece = next(self._pieces)
        self.text += piece
        return piece


class TextGenerator:
    """Generates text with a causal language model, as `holdall generate` does. It writes one text at a time.

    Args:
        model: A `Model`, or whatever `load` takes.
        adapter: The folder or hub name of a PEFT adapter for it.
        tokenizer: A tokenizer's file, folder or hub name, in place of the model's own.
        cache_dtype: "float32" or "float16", for the keys and values. By default a quantised GGUF file has float16.
        budget: The most that Holdall holds for the model, its key-value cache included.
        process_budget: The most that the whole process holds, which is the command's `--budget`.

    The other keywords are those of `compile`. Close it, or use it in a `with` block, to free its memory.
    """

    @job
    def __init__(
        self,
        model: ModelName,
        *,
        adapter: Path | None = None,
        tokenizer: Path | None = None,
        cache_dtype: str | None = None,
        budget: int | str | None = None,
        process_budget: int | str | None = None,
        threads: int | None = None,
        spill: bool = True,
        spill_dir: Path | None = None,
    ) -> None:
        self._resources = Resources.among(locals())
        require_choice("cache_dtype", cache_dtype, CACHE_DTYPES)
        opened = open_model(model, tokenizer, self._resources, adapter)
        self._vocabulary, self._tokenizer, described = vocabulary_size(opened), Tokenizer(opened), describe(opened)
        # The last token is written but never read, so a text may be one longer than an input.
        by_graph = described.longest_input and described.longest_input + 1
        self._longest = min(filter(None, (described.declared_length, by_graph)), default=None)
        self._decoder = open_decoder(opened, self._resources.options, cache_dtype)
        self._current: list[int] | None = []  # The tokens of the text that may go on. None once it is closed.

    @job
    def generate(
        self,
        prompt: Prompt,
        *,
        chat: bool = False,
        max_new_tokens: int = NEW_TOKENS,
        temperature: float = 0,
        seed: int = 0,
    ) -> Generation:
        """Continues a prompt to its end, and returns the whole text. It takes what `stream` does."""
        generation = self.stream(prompt, chat=chat, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed)
        for _ in generation:
            pass
        return generation

    @job
    def stream(
        self,
        prompt: Prompt,
        *,
        chat: bool = False,
        max_new_tokens: int = NEW_TOKENS,
        temperature: float = 0,
        seed: int = 0,
    ) -> Generation:
        """Continues a prompt, and gives the text in pieces as it comes. A budget that is too small is refused at once.

        Args:
            prompt: A text to continue, or messages such as [{"role": "user", "content": "Hello"}] to answer.
            chat: Puts a text in the model's chat template, as the user's message.
            max_new_tokens: The text also stops at an end token, and at the length that the model was made for.
            temperature: Samples from the softmax of the logits over this. At 0, it takes the likeliest token.
            seed: Decides the samples.
        """
        if self._current is None:
            raise StateError("this generator is closed; make another")
        choose = sampler(checked_setting("temperature", temperature), checked_seed(seed))
        result = Generation(prompt_tokens=self._prompt_tokens(prompt, chat))
        length = len(result.prompt_tokens)
        most = self._new_token_count(checked_count("max_new_tokens", max_new_tokens), length)
        self._current = result.tokens
        feeds = self._decoder.start(result.prompt_tokens, most)
        remedy = "lower --max-new-tokens" if most >= length else "shorten the prompt"
        inputs = Inputs(f"keeping {length + most:,} tokens", remedy, are_held=True)
        uses, session = [Use(most * RECORD_BYTES, *inputs[:2])], self._decoder.session
        result._fit = fit_budget(
            self._resources, session, feeds, self._vocabulary * SAMPLING_BYTES, uses=uses, inputs=inputs
        )
        reserve_disk(result._fit, None)  # No plan counts what is written to a cache's mapped pages.
        stopwatch, tokens, end_ids = Stopwatch(session), result.tokens, self._tokenizer.end_ids
        detokenizer = Detokenizer(self._tokenizer, result.prompt_tokens)

        def pieces() -> Iterator[str]:
            while len(tokens) < most and not (tokens and tokens[-1] in end_ids):
                if self._current is not tokens:
                    raise StateError("the generator has been closed or has begun another text; finish one at a time")
                with stopwatch.lap():
                    tokens.append(choose(self._decoder.logits()))
                self._decoder.append(tokens[-1])
                yield "" if tokens[-1] in end_ids else detokenizer.add(tokens[-1])
            yield detokenizer.rest()

        result._pieces, result._seconds = filter(None, pieces()), stopwatch.seconds
        return result

    def close(self) -> None:
        """Frees the generator's memory and its spill file."""
        self._current = None
        self._decoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _prompt_tokens(self, prompt: Prompt, is_chat: bool) -> list[int]:
        tokenizer = self._tokenizer
        if is_chat := is_chat or not isinstance(prompt, str):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            prompt = tokenizer.render_chat(checked_messages(messages, "prompt"), add_generation_prompt=True)
        try:
            str(prompt).encode()
        except UnicodeError:
            raise InputError("--prompt holds bytes that are not UTF-8 text; convert it first") from None
        tokens = tokenizer.encode(str(prompt), special=not is_chat)
        if not tokens and tokenizer.begin_id is None:
            raise InputError("--prompt is empty, and the tokenizer has no token that begins a text; give some words")
        if max(tokens, default=0) >= self._vocabulary:
            raise InputError(
                f"{tokenizer.where} gives token {max(tokens)}, but the model has {self._vocabulary}; check --tokenizer"
            )
        return tokens or [tokenizer.begin_id or 0]

    def _new_token_count(self, wanted: int, prompt_length: int) -> int:
        limit = self._longest
        if limit is None or prompt_length + wanted <= limit:
            return wanted
        if prompt_length >= limit:
            raise InputError(
                f"the prompt has {prompt_length} tokens, and the model's texts at most {limit}; shorten it"
            )
        say(f"the model's texts have at most {limit} tokens, which leaves room for {limit - prompt_length} new ones")
        return limit - prompt_length
