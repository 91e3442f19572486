"""Refusals, in the form that OpenAI's clients read."""

from __future__ import annotations

import traceback
from typing import Any

from starlette.responses import JSONResponse

from holdall.base.errors import SpillError, printable
from holdall.report.terminal import say

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An error for the client alone. Its message may quote the request, so it is never logged.

    Args:
        param: The field of the request that is at fault.
        code: A word that programs may look for, such as "context_length_exceeded".
    """

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__()
        self.status = status
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        error = {"message": printable(message), "type": kind, "param": param and printable(param), "code": code}
        self.body: dict[str, Any] = {"error": error}

    def response(self) -> JSONResponse:
        headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(self.status)
        return JSONResponse(self.body, self.status, headers)


def too_long(param: str, found: str, most: str) -> ApiError:
    message = f"'{param}' has {found}, and this server takes at most {most}; shorten it"
    return ApiError(message, param, "context_length_exceeded")


def busy(count: int) -> ApiError:
    return ApiError(f"the server has {count} requests in hand already; try again", code="queue_full", status=429)


def stopping() -> ApiError:
    return ApiError("the server is stopping", status=503)


def reported(error: Exception) -> ApiError:
    """What the client hears of an error. Of a fault, the log gets the kind and the place, and no words of a prompt."""
    if isinstance(error, ApiError):
        # Its frames hold the request, and are in a cycle with it that only a late collection would free.
        return error.with_traceback(None)
    places = traceback.extract_tb(error.__traceback__)
    place = f" at {places[-1].filename}:{places[-1].lineno}" if places else ""
    say(f"a request failed: {error if isinstance(error, SpillError) else type(error).__name__ + place}")
    return ApiError("the server failed on this request; its log says where", status=500)
