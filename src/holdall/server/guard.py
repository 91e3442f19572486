"""Who may ask: the key, and on loopback the names that a request comes by and from."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from holdall.server.errors import ApiError

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([0-9a-z.-]+))(?::[0-9]{1,5})?")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _is_local(authority: str) -> bool:
    """Whether a host, with any port, is this machine by a name that nobody else can point elsewhere."""
    found = _AUTHORITY.fullmatch(authority.lower())
    return found is not None and (found[2] == "localhost" or is_loopback(found[1] or found[2]))


def _digest(key: str) -> bytes:
    """Keys are compared by this, so that the time does not tell even their length."""
    return hashlib.sha256(key.encode()).digest()


class Guard:
    """Refuses a request by its headers, before any of its body is read.

    A page in a browser can reach loopback, from its own origin or under a name that it has pointed there.
    """

    def __init__(self, app: ASGIApp, key: str | None, is_on_loopback: bool) -> None:
        self._app, self._key, self._is_on_loopback = app, key and _digest(key), is_on_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        if self._is_on_loopback:
            if not _is_local(headers.get("host", "")):
                message = "the Host header names another machine; ask for localhost or 127.0.0.1"
                return ApiError(message, code="foreign_host", status=403)
            if not all(_is_local(re.sub("^https?://", "", each)) for each in headers.getlist("origin")):
                return ApiError("pages of other sites may not use this server", code="foreign_origin", status=403)
        if self._key and path != "/health":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not hmac.compare_digest(_digest(given.strip()), self._key) or scheme.lower() != "bearer":
                message = "the key is missing or wrong; send it as 'Authorization: Bearer KEY'"
                return ApiError(message, code="invalid_api_key", status=401)
        return None
