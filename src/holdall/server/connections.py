"""Bounds the connections: how many there are, what each may hold, and how long each may stall."""

from __future__ import annotations

import asyncio
import json
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from holdall.server import limits
from holdall.server.errors import ApiError

_FULL = json.dumps(ApiError("the server has all the connections that it takes; try again", status=503).body)
_FULL_RESPONSE = (
    "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nretry-after: 1\r\nconnection: close\r\n"
    f"content-length: {len(_FULL)}\r\n\r\n{_FULL}"
).encode()


class BoundedConnection(H11Protocol, asyncio.BufferedProtocol):
    """uvicorn's connection, which of itself would wait for ever for a head, or for a client to read."""

    def __init__(self, most: int, **settings: Any) -> None:
        super().__init__(**settings)
        self._most, self._buffer = most, bytearray()
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        is_full = len(self.connections) >= self._most and not self._displace_one()
        super().connection_made(transport)
        if is_full:
            self.connections.discard(self)
            transport.write(_FULL_RESPONSE)
            transport.close()
        else:
            transport.set_write_buffer_limits(limits.HEAD_BYTES)
            self._start_timer("head")

    def _displace_one(self) -> bool:
        """Drops the connection that has been without a request for longest, so that silent ones keep nobody out."""
        idle = [each for each in self.connections if isinstance(each, BoundedConnection) and each._is_idle()]
        if idle:
            oldest = min(idle, key=lambda each: each._timers["head"].when())
            self.connections.discard(oldest)
            oldest.transport.abort()
        return bool(idle)

    def _is_idle(self) -> bool:
        return "head" in self._timers and not self.transport.get_write_buffer_size()

    def get_buffer(self, sizehint: int) -> bytearray:
        self._buffer = self._buffer or bytearray(limits.HEAD_BYTES)
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._buffer[:nbytes]))
        self._note_any_request()
        if len(self.conn.trailing_data[0]) > 2 * limits.HEAD_BYTES:  # Requests that were sent ahead of their turn.
            self.transport.abort()

    def on_response_complete(self) -> None:
        self._start_timer("head")  # It also bounds the time for the rest of a body that was refused.
        super().on_response_complete()
        self._note_any_request()

    def _note_any_request(self) -> None:
        if self.conn.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            self._stop_timer("head")

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer("reply")

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer("reply")

    def connection_lost(self, exc: Exception | None) -> None:
        for name in list(self._timers):
            self._stop_timer(name)
        super().connection_lost(exc)

    def _start_timer(self, name: str) -> None:
        self._stop_timer(name)
        self._timers[name] = self.loop.call_later(limits.WAIT_SECONDS, self.transport.abort)

    def _stop_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
