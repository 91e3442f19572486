"""The routes, and the count of the requests in hand."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TypeAlias

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from holdall.server.errors import ApiError, busy, reported, stopping
from holdall.server.exchange import Exchange, LeftError
from holdall.server.fields import require_model

Handler: TypeAlias = Callable[[Exchange], Awaitable[None]]

CHAT, TEXT, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"


class Requests:
    """Runs the requests that need the model. One counts from before its body is read until its reply is sent."""

    def __init__(self, handlers: Mapping[str, Handler], most: int, worker: Executor) -> None:
        self._handlers, self._most, self._worker = handlers, most, worker
        self.in_hand = self.answered = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, partial(asyncio.get_running_loop().run_in_executor, self._worker))
        if refusal := await self._refusal_after(scope["path"], exchange):
            await exchange.refuse(refusal)

    async def _refusal_after(self, path: str, exchange: Exchange) -> ApiError | None:
        if path not in self._handlers:
            return ApiError(f"the model is not for this; it serves {' and '.join(self._handlers)}", "model")
        if self.in_hand >= self._most:
            return busy(self._most)
        self.in_hand += 1
        try:
            await self._handlers[path](exchange)
            self.answered += 1
        except LeftError:
            pass
        except asyncio.CancelledError:
            return stopping()
        except Exception as error:
            return reported(error)
        finally:
            self.in_hand -= 1
            exchange.close()
        return None


def application(requests: Requests, names: Sequence[str]) -> Starlette:
    """The routes of a server for the model that has these names, of which the first is shown."""
    model = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "holdall"}

    async def health(request: Request) -> JSONResponse:
        return JSONResponse({"status": "ok", "requests": requests.in_hand})

    async def models(request: Request) -> JSONResponse:
        return JSONResponse({"object": "list", "data": [model]})

    async def one_model(request: Request) -> JSONResponse:
        require_model(request.path_params["name"], names)
        return JSONResponse(model)

    async def refuse(request: Request, error: Exception) -> JSONResponse:
        if not isinstance(error, HTTPException):
            return reported(error).response()
        message = f"there is no such route; there are POST {CHAT}, {TEXT} and {EMBEDDINGS}, GET /v1/models and /health"
        response = ApiError(message, code="unknown_url", status=error.status_code).response()
        response.headers.update(error.headers or {})
        return response

    routes = [
        *(Route(path, requests, methods=["POST"]) for path in (CHAT, TEXT, EMBEDDINGS)),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: refuse, ApiError: refuse})
    app.router.redirect_slashes = False
    return app
