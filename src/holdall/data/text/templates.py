"""A model's chat templates, which write a chat out as Transformers' `apply_chat_template` does."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from holdall.base.errors import InputError, ModelError
from holdall.base.extras import require
from holdall.data.text import template_process
from holdall.formats.metadata import Metadata
from holdall.formats.transformers import companions
from holdall.formats.transformers.tokenizer_settings import chat_templates

# A rendered chat may be so many times as long as its JSON, and longer by the template's own words.
_GROWTH, _OWN_CHARACTERS = 4, 32_768
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplates:
    """Renders chats in processes that last until it is closed.

    Args:
        settings: The tokenizer's, which may hold the templates.
        special_tokens: Each is a variable of the template.
    """

    def __init__(self, files: Metadata, settings: Mapping[str, Any], special_tokens: Mapping[str, str]) -> None:
        self._texts, self._special_tokens = _template_texts(files, settings), special_tokens
        self._processes: dict[str, subprocess.Popen[str]] = {}
        self._now = time.time()  # One moment for all chats, even across midnight.
        if importlib.util.find_spec("jinja2") is None:
            require("jinja2", "text", "a chat template")

    @property
    def reads_the_clock(self) -> bool:
        return any("strftime_now" in text for text in self._texts.values())

    @property
    def process_ids(self) -> list[int]:
        return [each.pid for each in self._processes.values()]

    def render(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
        """The chat as text that holds its own special tokens. `variables` are such as `tools`."""
        usual = {"tools": None, "documents": None, "add_generation_prompt": False}
        variables = {**self._special_tokens, **usual, **variables, "messages": [*map(_normalized, messages)]}
        name = "tool_use" if variables["tools"] is not None and "tool_use" in self._texts else "default"
        if name not in self._processes:
            self._start(name)
        most = _GROWTH * len(json.dumps(variables, ensure_ascii=False)) + _OWN_CHARACTERS
        answer = self._ask(name, {"variables": variables, "now": self._now, "most_characters": most})
        if "error" in answer:
            raise InputError(f"the model's chat template refuses these messages: {answer['error']}")
        return answer["text"]

    def _start(self, name: str) -> None:
        command = [sys.executable, "-I", "-S", template_process.__file__, *sys.path]
        # In a group of its own it outlives a Ctrl-C that this process outlives. It ends with its input.
        self._processes[name] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0
        )
        if problem := self._ask(name, self._texts[name]).get("error"):
            raise ModelError(f"the model's chat template cannot be read: {problem}")

    def _ask(self, name: str, request: object) -> dict[str, str]:
        process = self._processes[name]
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=process.stdin, flush=True)
        answer: dict[str, str] = json.loads(process.stdout.readline() or "{}")
        if not answer:
            is_late = process.wait() == -signal.SIGPROF
            late = f"takes over {template_process.MOST_SECONDS} seconds"
            answer = {"limit": late if is_late else f"ends with status {process.returncode}"}
        if "limit" in answer:
            raise ModelError(
                f"the model's chat template {answer['limit']} for one chat; correct the template, or use plain text"
            )
        return answer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._processes.values():
            process.kill()
            with contextlib.suppress(BrokenPipeError), process:
                pass
        self._processes.clear()


def reasoning_of(message: Mapping[str, Any]) -> Any:
    return next((message[key] for key in _REASONING_KEYS if key in message), None)


def _normalized(message: Mapping[str, Any]) -> dict[str, Any]:
    """A message without nulls, which would be written as None, and with any reasoning under its usual names."""
    kept = {key: value for key, value in message.items() if value is not None}
    reasoning = reasoning_of(kept)
    return kept if reasoning is None else {"thinking": reasoning, **kept, "reasoning_content": reasoning}


def _template_texts(files: Metadata, settings: Mapping[str, Any]) -> dict[str, str]:
    texts = chat_templates(files, settings)
    if "default" not in texts:
        raise InputError(
            "the model's tokenizer has no chat template; use plain text, or a model that was made for chat, "
            f"or put a {companions.CHAT_TEMPLATE} beside the tokenizer"
        )
    return texts
