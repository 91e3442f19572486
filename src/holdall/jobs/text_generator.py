"""`TextGenerator`: a language model that continues prompts and answers chats."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from holdall.base.errors import StateError
from holdall.base.uses import Use
from holdall.generate.sampling import Sampling
from holdall.jobs.language_model import RECORD_BYTES, LanguageModel, Prompt, as_chat
from holdall.jobs.memory import Fit, Inputs, fit_budget
from holdall.jobs.sessions import Stopwatch, reserve_disk
from holdall.jobs.settings import NEW_TOKENS, TEXTS_AT_ONCE, ModelName, Path, Reading, Resources, job
from holdall.optim.base import checked_count
from holdall.report.terminal import say


@dataclass
class Generation:
    """A generated text. One from `stream` is an iterator over its pieces, and grows as they are read.

    Attributes:
        text: The new text, without the prompt.
        tokens: Its tokens, with any that ended it.
        prompt_tokens: The tokens of the prompt, after any chat template.
        reason: Why it has ended: "stop" for an end token or a stop text, or "length". None until then.
        warnings: What there was to say while it was written, which is not printed so as not to break into the text.
    """

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    prompt_tokens: list[int] = field(default_factory=list)
    reason: str | None = None
    warnings: list[str] = field(default_factory=list, repr=False, compare=False)
    _pieces: Iterator[str] = field(init=False, repr=False, compare=False)
    _fit: Fit = field(init=False, repr=False, compare=False)
    _seconds: list[float] = field(init=False, repr=False, compare=False)

    @property
    def figures(self) -> dict[str, Any]:
        """The text, the memory and each token's time, as `holdall generate --json` prints them."""
        own = {"text": self.text, "reason": self.reason, "tokens": self.tokens, "prompt_tokens": self.prompt_tokens}
        return own | self._fit.figures_after_run(self._seconds)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        piece = next(self._pieces)
        self.text += piece
        return piece


class TextGenerator:
    """Generates text with a causal language model, as `holdall generate` does. Each call ends the one before.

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
        resources = Resources.among(locals())
        self._model = LanguageModel(model, resources, adapter=adapter, tokenizer=tokenizer, cache_dtype=cache_dtype)
        self._current: object = self  # Stands for the work that may go on. None once it is closed.

    def generate(self, prompt: Prompt, **settings: Any) -> Generation:
        """Continues a prompt to its end, and returns the whole text. It takes what `stream` does."""
        generation = self.stream(prompt, **settings)
        for _ in generation:
            pass
        for warning in generation.warnings:
            say(warning)
        return generation

    @job
    def stream(
        self,
        prompt: Prompt,
        *,
        chat: bool = False,
        system: str | None = None,
        max_new_tokens: int = NEW_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int = 0,
    ) -> Generation:
        """Continues a prompt, and gives the text in pieces as it comes. A budget that is too small is refused at once.

        The model's generation_config.json gives the settings from `temperature` to `stop` that are None.

        Args:
            prompt: A text to continue, or messages such as [{"role": "user", "content": "Hello"}] to answer.
            chat: Puts a text in the model's chat template, as the user's message.
            system: The system prompt of a chat that has none. It implies `chat`.
            max_new_tokens: The text also stops at an end token, and at the length that the model was made for.
            temperature: Samples from the softmax of the logits over this. At 0, it takes the likeliest token.
            top_k: Samples among so many of the likeliest tokens. 0 is all.
            top_p: Samples among the fewest likeliest tokens whose probabilities add up to this.
            min_p: Samples among the tokens that have at least this share of the highest probability.
            repetition_penalty: Above 1, it makes the tokens of the prompt and the text so far less likely.
            stop: One or more texts that end it, and are left out of it.
            seed: Decides the samples.
        """
        model, self._current = self._open_model(), (own := object())
        sampling = model.sampling(Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed, stop))
        wanted = checked_count("max_new_tokens", max_new_tokens)
        try:
            tokens = model.prompt_tokens(as_chat(prompt, system) if chat or system is not None else prompt)
        finally:
            model.rest()
        text, decoder = model.continuation(tokens, wanted, sampling, model.longest), model.decoder
        if text.most < wanted:
            say(f"the model's texts have at most {model.longest} tokens, which leaves room for {text.most} new ones")
        result, feeds = Generation(tokens=text.tokens, prompt_tokens=tokens), decoder.start(tokens, text.most)
        remedy = "lower --max-new-tokens" if text.most >= len(tokens) else "shorten the prompt"
        inputs = Inputs(f"keeping {len(tokens) + text.most:,} tokens", remedy, are_held=True)
        uses, other_bytes = [Use(text.most * RECORD_BYTES, *inputs[:2])], model.vocabulary * sampling.bytes_per_token
        result._fit = fit_budget(model.resources, decoder.session, feeds, other_bytes, uses=uses, inputs=inputs)
        reserve_disk(result._fit, None)  # No plan counts what is written to a cache's mapped pages.
        stopwatch = Stopwatch(decoder.session, result.warnings.append)

        def pieces() -> Iterator[str]:
            while not text.reason:
                self._require_current(own)
                with stopwatch.lap():
                    piece = text.advance(decoder.logits())
                decoder.append(text.tokens[-1])
                result.reason = text.reason
                yield piece

        result._pieces, result._seconds = filter(None, pieces()), stopwatch.seconds
        return result

    @job
    def generate_many(
        self,
        input: Path | Iterable[Prompt],
        *,
        batch_size: int | None = None,
        chat: bool = False,
        system: str | None = None,
        max_new_tokens: int = NEW_TOKENS,
        text_column: str | None = None,
        encoding: str | None = None,
        header: bool = True,
        skip_bad_rows: bool = False,
        keeps_all: bool = False,
        **sampling: Any,
    ) -> Iterator[Generation]:
        """Continues many prompts, several at once, and yields in their order what `generate` would return for each.

        All the prompts are checked, and the budget too, before it returns. It also takes the keywords of `stream`.

        Args:
            input: A file of prompts or chats, or the prompts themselves.
            batch_size: The most texts that are written at once, by default 8. It changes no token.
            keeps_all: The budget has room for all the results at once.
        """
        from holdall.jobs.many_texts import LEAD, in_order, tokenized

        reading, model, self._current = Reading.among(locals()), self._open_model(), (own := object())
        settings, wanted = model.sampling(Sampling(**sampling)), checked_count("max_new_tokens", max_new_tokens)
        try:
            prompts = tokenized(model, input, reading, chat or system is not None, system)
        finally:
            model.rest()
        count, longest = prompts.lengths.total(), max(prompts.lengths) + wanted
        size, longest = min(reading.batch_size or TEXTS_AT_ONCE, count), min(longest, model.longest or longest)
        remedy, kept = "lower --batch-size or --max-new-tokens", count if keeps_all else min(LEAD * size, count)
        batch, fit = model.batch(size, longest, remedy, [Use(kept * longest * RECORD_BYTES, "the answers", remedy)])
        texts = (model.continuation(prompts[row].tokens, wanted, settings, longest) for row in range(count))

        def results() -> Iterator[Generation]:
            for text, written in in_order(batch, size, texts, lambda: self._require_current(own)):
                result = Generation(written, text.tokens, text.prompt, text.reason)
                result._pieces, result._fit, result._seconds = iter(()), fit, []
                yield result

        return results()

    def close(self) -> None:
        """Frees the generator's memory and its spill file."""
        self._current = None
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open_model(self) -> LanguageModel:
        if self._current is None:
            raise StateError("this generator is closed; make another")
        return self._model

    def _require_current(self, work: object) -> None:
        if self._current is not work:
            raise StateError("the generator has been closed or has begun another text; finish one at a time")
