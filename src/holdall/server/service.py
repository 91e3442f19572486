"""`serve`: opens a model inside a budget, and answers requests until it is stopped."""

from __future__ import annotations

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from holdall.base.errors import InputError
from holdall.base.units import format_size
from holdall.description import describe
from holdall.jobs.data import open_model
from holdall.jobs.settings import Path, Resources, job
from holdall.optim.base import checked_count
from holdall.report.terminal import say
from holdall.server.app import CHAT, EMBEDDINGS, TEXT, Handler, Requests, application
from holdall.server.guard import Guard, is_loopback
from holdall.server.listening import KEY_VARIABLE, Listener, bound_socket


@job
def serve(
    model: Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    parallel: int = 8,
    queue: int = 16,
    max_length: int | None = None,
    adapter: Path | None = None,
    tokenizer: Path | None = None,
    cache_dtype: str | None = None,
    process_budget: int | str | None = None,
    threads: int | None = None,
    spill: bool = True,
    spill_dir: Path | None = None,
) -> dict[str, Any]:
    """Serves a language model or an encoder until a signal comes, as `holdall serve` does, and returns its figures."""
    resources, key, names = Resources.among(locals()), _checked_key(api_key), _names(os.fspath(model))
    if not 0 <= port < 1 << 16 or queue < 0:
        raise InputError(f"--port is from 0 to 65535 and --queue from 0 on, but got {port} and {queue}")
    handlers: dict[str, Handler]
    with ExitStack() as stack:
        listener = stack.enter_context(bound_socket(host, port, key is not None))
        opened, texts = open_model(model, tokenizer, resources, adapter), None
        if describe(opened).gives_embeddings:
            from holdall.server.embeddings import Embeddings

            if cache_dtype:
                raise InputError("--cache-dtype does not apply to an encoder, which has no cache; leave it out")
            encoder = Embeddings(opened, resources, names, checked_count("parallel", parallel) + queue, max_length)
            stack.callback(encoder.embedder.close)
            handlers, limits, fit = {EMBEDDINGS: encoder.embed}, encoder.limits, encoder.embedder.fit
        elif describe(opened).is_language_model:
            from holdall.jobs.language_model import LanguageModel
            from holdall.server.completions import Completions

            language = LanguageModel(opened, resources, cache_dtype=cache_dtype)
            del opened
            writer = Completions(language, names, checked_count("parallel", parallel), queue, max_length)
            texts = stack.enter_context(writer.queue)
            handlers, limits, fit = {CHAT: writer.chat, TEXT: writer.text}, writer.limits, texts.fit
        else:
            raise InputError(
                f"serve takes a language model or one that gives embeddings, and {names[0]!r} gives "
                f"{describe(opened).kind}; use `holdall run` or ha.predict"
            )
        requests = Requests(handlers, limits.requests, stack.enter_context(ThreadPoolExecutor(1, "holdall-requests")))
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        ready = (
            f"serving {names[0]} at {url}: up to {limits.requests} requests of {limits.tokens:,} tokens, "
            f"in at most {format_size(fit.needed_bytes)}"
        )
        app = Guard(application(requests, names), key, is_loopback(address))
        Listener(app, limits.connections, lambda: say(ready), lambda: bool(texts and texts.failure)).run([listener])
        if texts and texts.failure:
            raise texts.failure
        figures = fit.figures_after_run([])
    del figures["step_seconds"]
    return {"requests": requests.answered} | figures


def _checked_key(given: str | None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    if key is not None and not re.fullmatch("[!-~]+", key):
        where = KEY_VARIABLE if given is None else "--api-key"
        raise InputError(
            f"{where} is empty, or has a space or a character beyond ASCII; give a key that a header can hold"
        )
    return key


def _names(given: str) -> list[str]:
    """What requests may call the model. The first is shown to them, and tells nothing of this machine's folders."""
    names = [os.path.basename(os.path.abspath(given)) if os.path.exists(given) else given, given]
    return [each.encode(errors="replace").decode() for each in names]
