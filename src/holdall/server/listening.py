"""The socket, and uvicorn's loop from the first request to a signal."""

from __future__ import annotations

import contextlib
import logging
import math
import socket
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from holdall.base.errors import InputError
from holdall.jobs.interrupts import ECHO_SECONDS, noting_signals
from holdall.server import limits
from holdall.server.connections import BoundedConnection
from holdall.server.guard import is_loopback

KEY_VARIABLE = "HOLDALL_API_KEY"
_BACKLOG = 128


def bound_socket(host: str, port: int, has_key: bool) -> socket.socket:
    """A socket that has its address and does not listen yet. Any but a loopback address needs a key."""
    try:
        found = socket.getaddrinfo(host, port, proto=socket.IPPROTO_TCP)
    except (OSError, UnicodeError):
        raise InputError(f"--host {host!r} is no address; give one of this machine's, such as 127.0.0.1") from None
    family, kind, protocol, _, address = min(found, key=lambda each: each[0])
    if not has_key and not is_loopback(str(address[0])):
        raise InputError(
            f"other machines could reach --host {host}, so it needs a key; set {KEY_VARIABLE} or --api-key"
        )
    listener = socket.socket(family, kind, protocol)  # Without the protocol, asyncio would leave small writes delayed.
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}; change --host or --port") from None
    return listener


class Listener(uvicorn.Server):
    """Serves until a signal, or until `has_failed`. The requests in hand then get a few seconds, or a second signal."""

    def __init__(
        self, app: ASGIApp, connections: int, on_ready: Callable[[], object], has_failed: Callable[[], bool]
    ) -> None:
        # uvicorn's messages may quote a request, so none is shown.
        logging.getLogger("uvicorn.error").disabled = True
        config = uvicorn.Config(
            app,
            http=partial(BoundedConnection, connections),  # type: ignore[arg-type]
            loop="asyncio",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=limits.IDLE_SECONDS,
            timeout_graceful_shutdown=limits.STOP_SECONDS,
            h11_max_incomplete_event_size=limits.HEAD_BYTES,
        )
        super().__init__(config)
        self._on_ready, self._has_failed, self._signalled_at = on_ready, has_failed, math.inf

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's own, it does not raise the signal again: that is how a server is meant to end."""
        with noting_signals(self._note):
            yield

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.should_exit, self.force_exit = True, time.monotonic() - self._signalled_at > ECHO_SECONDS
        self._signalled_at = min(self._signalled_at, time.monotonic())

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._has_failed()
