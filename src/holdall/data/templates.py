"""Chat templates, in the dialect of Jinja that Transformers defines. They come with models, so they run sandboxed."""

from __future__ import annotations

import json
import re
import time
from typing import Any, NoReturn

from holdall.errors import InputError, ModelError
from holdall.extras import require

# These tags only mark the assistant's words.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, text: str) -> None:
        sandbox = require("jinja2.sandbox", "text", "a chat template")
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _as_json
        environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
        try:
            self._template = environment.from_string(
                _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", text)
            )
        except Exception as error:
            raise ModelError(f"the model's chat template cannot be read: {error}") from None

    def render(self, **variables: Any) -> str:
        try:
            return str(self._template.render(**variables))
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"the model's chat template refuses these messages: {error}") from None


def _as_json(value: object, ensure_ascii: bool = False, **style: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
