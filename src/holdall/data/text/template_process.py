"""The program that renders a chat template, in a process of its own with limits on its time and memory.

A template comes with a model and is a program. Jinja's sandbox keeps it from files, but not from looping or from
filling the memory. This file is run by its path and imports nothing of Holdall, so the process stays small.

Each line of input is JSON: first the template's text, and then a request for each chat. Each gets a line in answer.
"""

from __future__ import annotations

import json
import re
import resource
import signal
import sys
import time
from functools import partial
from typing import Any, NoReturn

MOST_SECONDS = 2  # Of processor time, for each chat.
MOST_BYTES = 48 << 20  # On top of what the process starts with.

# These tags only mark the assistant's words.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def _as_json(value: object, ensure_ascii: bool = False, **style: Any) -> str:
    """A value as JSON, without the escapes for HTML that Jinja's own filter adds."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _formatted_time(seconds: float, form: str) -> str:
    return time.strftime(form, time.localtime(seconds))


def _compiled(text: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _as_json
    environment.globals["raise_exception"] = _refuse
    with open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + MOST_BYTES
    if not 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] <= limit:
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    return environment.from_string(
        _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", text)
    )


def _rendered(template: Any, request: dict[str, Any]) -> dict[str, str]:
    pieces, room = [], request["most_characters"]
    for piece in template.generate({"strftime_now": partial(_formatted_time, request["now"]), **request["variables"]}):
        if (room := room - len(piece)) < 0:
            return {"limit": f"writes over {request['most_characters']:,} characters"}
        pieces.append(piece)
    return {"text": "".join(pieces)}


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    template = None
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)  # Its signal ends the process, even inside a loop of C.
        try:
            if template is None:
                template, answer = _compiled(json.loads(line)), {"text": ""}
            else:
                answer = _rendered(template, json.loads(line))
        except MemoryError:
            answer = {"limit": f"takes over {MOST_BYTES >> 20} MiB"}
        except Exception as error:  # A template can raise anything.
            answer = {"error": str(error)[:300]}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    _serve()
