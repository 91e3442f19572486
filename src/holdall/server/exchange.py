"""One request and its reply: the body as it arrives, the client's leaving, and what is sent back."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from holdall.server import limits
from holdall.server.errors import ApiError

T = TypeVar("T")

JSON, EVENTS = "application/json", "text/event-stream; charset=utf-8"


class LeftError(Exception):
    """Raised when the client has gone, so that nobody waits for the reply."""


class Exchange:
    """A request in hand.

    Args:
        work: Runs a function on the one thread that parses, tokenizes and embeds.

    Attributes:
        changed: Is set when the client leaves, and by whatever else the reply waits for.
    """

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, work: Callable[[Callable[[], Any]], asyncio.Future[Any]]
    ) -> None:
        self._scope, self._receive, self._send, self._work = scope, receive, send, work
        self.changed = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None
        self._has_left, self._begun_as = False, ""

    async def body(self, most: int) -> bytearray:
        """Reads the body, and from then on watches for the client's leaving."""
        if int(Headers(scope=self._scope).get("content-length", 0)) > most:
            raise _too_large(most)
        body, is_more = bytearray(), True
        try:
            async with asyncio.timeout(limits.WAIT_SECONDS):
                while is_more:
                    if (message := await self._receive())["type"] != "http.request":
                        raise LeftError
                    if len(body) + len(message["body"]) > most:
                        raise _too_large(most)
                    body += message["body"]
                    is_more = message["more_body"]
        except TimeoutError:
            raise ApiError(f"the body took over {limits.WAIT_SECONDS} seconds to arrive", status=408) from None
        self._watcher = asyncio.create_task(self._watch())
        return body

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._has_left = True
        self.changed.set()

    def _require_client(self) -> None:
        if self._has_left:
            raise LeftError

    async def computed(self, function: Callable[[], T]) -> T:
        """A function's result, from the working thread. It is not begun for a client that has left."""

        def unless_left() -> T | ApiError | None:
            if self._has_left:
                return None
            try:
                return function()
            except ApiError as error:  # Its frames hold the parsed body, which must go before the next is parsed.
                error.__context__ = None
                return error.with_traceback(None)

        result: T | ApiError = await self._work(unless_left)
        self._require_client()
        if isinstance(result, ApiError):
            raise result
        return result

    async def wait(self) -> None:
        await self.changed.wait()
        self.changed.clear()
        self._require_client()

    async def reply(self, body: object) -> None:
        await JSONResponse(body)(self._scope, self._receive, self._send)

    async def begin(self, media_type: str) -> None:
        """Starts a reply that is sent in parts."""
        self._begun_as, headers = media_type, [(b"content-type", media_type.encode()), (b"cache-control", b"no-cache")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, text: str, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

    async def event(self, body: object, is_last: bool = False) -> None:
        await self.write(f"data: {json.dumps(body, separators=(',', ':'))}\n\n", is_last)

    async def refuse(self, error: ApiError) -> None:
        """Sends an error. JSON that has begun is left unfinished, which closes the connection."""
        if not self._begun_as:
            await error.response()(self._scope, self._receive, self._send)
        elif self._begun_as == EVENTS:
            await self.event(error.body, is_last=True)

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()


def _too_large(most: int) -> ApiError:
    return ApiError(f"the body has over {most:,} bytes; send less", code="request_too_large", status=413)
