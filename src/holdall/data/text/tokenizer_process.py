"""A tokenizer in a short process of its own, so that the steps of a training do not pay for its memory.

Each line to the child is JSON: first the tokenizer's files, and then the name and the arguments of a method of
`Tokenizer`. Each gets a line in answer.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from holdall.base.errors import HoldallError, InputError, ModelError
from holdall.data.text.tokenizer import Encoded, Frame, HasFiles, Piece, ScoredText, Tokenizer
from holdall.formats.metadata import Metadata
from holdall.formats.transformers import companions
from holdall.system.limits import count_children
from holdall.system.short_process import serving_command

LEAST_BYTES = 256 << 10  # The tokenizer of a smaller file takes less memory than a second Python does.
_FACTS = ("is_preset", "cuts_left", "size", "end_ids", "pad_id")
_FILES = (*companions.TOKENIZER_NAMES, companions.CONFIG, companions.GENERATION_CONFIG)
_ERRORS = {each.__name__: each for each in (HoldallError, InputError, ModelError)}


def for_reading(model: HasFiles) -> Tokenizer:
    """The model's tokenizer, in a process of its own if that saves memory."""
    files = model.metadata
    key = next((each for each in companions.TOKENIZER_NAMES if each in files), None)
    is_large = key is not None and len(files.binary(key) if files.path(key) else files[key]) >= LEAST_BYTES
    return TokenizerProcess(model) if is_large else Tokenizer(model)


class TokenizerProcess(Tokenizer):
    """Encodes texts in a child, which starts when it is needed and lasts until `close`."""

    def _build(self, key: str) -> None:
        self._process: subprocess.Popen[str] | None = None
        vars(self).update(self._start())

    def _start(self) -> dict[str, Any]:
        command = serving_command(__name__)
        environment = {**os.environ, "TOKENIZERS_PARALLELISM": "false"}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
        files = self._files
        paths = {key: str(path) for key in _FILES if key in files and (path := files.path(key))}
        return dict(self._ask(paths, {key: files[key] for key in _FILES if key in files and key not in paths}))

    def _ask(self, *request: object) -> Any:
        if self._process is None:
            self._start()
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(request), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()).endswith("\n"):
                raise HoldallError(
                    f"the process that ran {self.where} ended with status {process.wait()}; memory may have run out"
                )
            error, answer = json.loads(line)
            if error:
                raise _ERRORS.get(error, HoldallError)(answer)
        except BaseException:
            self.close()
            raise
        return answer

    @property
    def process_ids(self) -> list[int]:
        return [self._process.pid] if self._process else []

    def close(self) -> None:
        count_children(self.process_ids)
        process, self._process = self._process, None
        if process:
            process.kill()
            with contextlib.suppress(BrokenPipeError), process:
                pass

    @property
    def cache_bytes(self) -> int:
        return 0

    @property
    def frame(self) -> Frame:
        return Frame(*self._ask("frame"))

    def pieces(self, text: str) -> list[Piece]:
        return [*map(Piece._make, self._ask("pieces", text))]

    def as_json(self, max_length: int | None, padded_length: int | None, pads_left: bool) -> str:
        return str(self._ask("as_json", max_length, padded_length, pads_left))

    def encode_example(self, texts: Sequence[str], max_length: int | None, *, special: bool = True) -> Encoded:
        return self.encode_examples([texts], max_length, special)[0]

    def encode_examples(self, examples: Sequence[Sequence[str]], length: int | None, special: bool) -> list[Encoded]:
        return [Encoded(*each) for each in self._ask("encode_examples", examples, length, special)]

    def encode_scored(self, texts: Sequence[ScoredText], length: int) -> list[tuple[list[int], list[int], int]]:
        return list(self._ask("encode_scored", texts, length))

    @property
    def control_spellings(self) -> tuple[list[str], list[str]]:
        controls, ends = self._ask("control_spellings")
        return controls, ends

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self._ask("decode", tokens, special))

    def locate(self, text: str, from_end: int) -> tuple[list[int], int]:
        tokens, start = self._ask("locate", text, from_end)
        return tokens, start


def serve() -> None:
    """The child's work. It ends with its input, so also with a parent that was killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    tokenizer = None
    for first, *others in map(json.loads, sys.stdin):
        try:
            if tokenizer is None:
                files = Metadata({key: Path(path) for key, path in first.items()} | others[0])
                tokenizer = Tokenizer(SimpleNamespace(metadata=files))
                answer: Any = {name: getattr(tokenizer, name) for name in _FACTS}
            else:
                answer = getattr(tokenizer, first)(*others) if others else getattr(tokenizer, first)
            print(json.dumps([None, answer]), flush=True)
        except HoldallError as error:
            print(json.dumps([type(error).__name__, str(error)]), flush=True)
