"""Answers many prompts in batches, and gives the answers in the prompts' order."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from holdall.base.errors import InputError
from holdall.data.lines import TextFile
from holdall.data.request import Request
from holdall.data.text.chats import Chat
from holdall.data.text.prompts import read_prompts
from holdall.data.text.records import TokenRecords
from holdall.data.text.tokenizer import Encoded
from holdall.generate.batch import Batch
from holdall.generate.continuation import Continuation
from holdall.jobs.data import scratch_folder
from holdall.jobs.language_model import LanguageModel, Prompt, as_chat
from holdall.jobs.settings import Path, Reading
from holdall.report.terminal import say

LEAD = 4  # So many batches of texts may have begun since the first that has not ended.


def tokenized(
    model: LanguageModel, given: Path | Iterable[Prompt], reading: Reading, is_chat: bool, system: str | None
) -> TokenRecords:
    """Checks all the prompts, and keeps their tokens on disk."""
    folder = scratch_folder(model.resources)
    records = TokenRecords("the prompts", folder)

    def add(prompt: Prompt | Chat) -> None:
        prompt, variables = (prompt.messages, prompt.variables) if isinstance(prompt, Chat) else (prompt, {})
        tokens = model.prompt_tokens(as_chat(prompt, system) if is_chat else prompt, **variables)
        model.require_room(tokens, model.longest)
        records.append(Encoded(tokens))

    if isinstance(given, str | os.PathLike):
        file = TextFile(os.fspath(given), reading.encoding, reading.skip_bad_rows, folder)
        request = Request(file.path, model.opened, False, text_columns=reading.text_columns, header=reading.header)
        if is_chat:
            model.tokenizer.chat_templates()  # To have none is no fault of a row.
        for line, prompt in read_prompts(request, file):
            with file.bad_rows:
                try:
                    add(prompt)
                except InputError as error:
                    raise file.error(line, str(error)) from None
        for note in (*file.notes, *file.bad_rows.notes()):
            say(note)
    else:
        for number, each in enumerate(given, 1):
            try:
                add(each)
            except InputError as error:
                raise InputError(f"prompt {number}: {error}") from None
    if not records.lengths:
        raise InputError("--input has no prompt; give one on each line")
    return records


def in_order(
    batch: Batch, size: int, texts: Iterator[Continuation], check: Callable[[], None]
) -> Iterator[tuple[Continuation, str]]:
    """Yields each text with what it came to. `check` raises if the batch may no longer be used."""
    begun, written = deque[Continuation](), dict[Continuation, str]()
    while True:
        check()
        while batch.has_room and len(begun) < LEAD * size and (text := next(texts, None)):
            batch.join(text)
            begun.append(text)
            written[text] = ""
        if not begun:
            return
        _advance(batch, written)
        while begun and begun[0].reason:
            yield begun[0], written.pop(begun.popleft())


def _advance(batch: Batch, written: dict[Continuation, str]) -> None:
    for text, logits in batch.step():
        written[text] += text.advance(logits)
        if text.reason:
            batch.leave(text)
