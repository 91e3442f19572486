"""What the server takes from its clients at most, and the memory that this may need."""

from __future__ import annotations

from typing import NamedTuple

from holdall.base.uses import Use
from holdall.data.text.tokenizer import Tokenizer
from holdall.server.errors import too_long

HEAD_BYTES = 16 << 10  # Of a request's line and headers. A connection is also read and written so much at a time.
WAIT_SECONDS = 10  # For a request's head, for its body, and for a client to take more of its reply.
IDLE_SECONDS = 8  # Between requests. OpenAI's client drops a connection after 5, and should be the first to.
STOP_SECONDS = 5  # For the requests in hand, once the server is told to stop.
MOST_DEPTH = 32  # Of a body's JSON.
MOST_INPUTS = 2048  # To embed, in one request.
MOST_STOPS, MOST_STOP_CHARACTERS = 16, 256
TEXT_BYTES_FOR_EACH_TOKEN = 16  # Far more than any tokenizer averages.

_PIECE_CHARACTERS = 1024  # A long text's tokens are first counted in pieces,
_TOKENS_FOR_EACH_CUT = 16  # which may have so many more than the whole.
_SPARE_CONNECTIONS = 40
_CONNECTION_BYTES = 192 << 10  # Its head as objects, the 64 KiB of a body that uvicorn reads ahead, and unsent bytes.
_PARSED_GROWTH = 48  # Python's objects for JSON such as [[[]]], over its bytes.
_VALUE_BYTES = 600  # For a value of a chat: its copies here, and one in the template's process.
_ENCODING_BYTES, _ENCODED_TOKEN_BYTES = 100, 600  # The tokenizer's, for each byte of a text and for each token.
_HELD_TOKEN_BYTES = 100  # For a token of a request in hand: its number, or its text and that as JSON.
_LOOP_BYTES = 3 << 20  # What the event loop and the HTTP code take once they run.


class Limits(NamedTuple):
    """The limits of one server.

    Attributes:
        requests: How many may be in hand: at work, waiting, or still being sent.
        tokens: In one text, with its reply.
    """

    requests: int
    tokens: int
    body_bytes: int

    @classmethod
    def for_replies(cls, requests: int, tokens: int) -> Limits:
        return cls(requests, tokens, (64 << 10) + 32 * tokens)

    @classmethod
    def for_embeddings(cls, requests: int, tokens: int) -> Limits:
        return cls(requests, tokens, 512 << 10)

    @property
    def connections(self) -> int:
        return self.requests + _SPARE_CONNECTIONS

    @property
    def values(self) -> int:
        """In a body's JSON."""
        return 2 * MOST_INPUTS + self.tokens

    @property
    def text_bytes(self) -> int:
        """Of one text, as the tokenizer gets it."""
        return TEXT_BYTES_FOR_EACH_TOKEN * self.tokens

    def require_short(self, tokenizer: Tokenizer, param: str, text: str) -> None:
        """Refuses a text that is far too long, before the tokenizer takes memory for all of it."""
        if (nbytes := len(text.encode())) > self.text_bytes:
            raise too_long(param, f"{nbytes:,} bytes", f"{self.text_bytes:,}")
        if nbytes > self.tokens:
            starts = range(0, len(text), _PIECE_CHARACTERS)
            count = sum(len(tokenizer.encode(text[at : at + _PIECE_CHARACTERS], special=False)) for at in starts)
            if count > self.tokens + _TOKENS_FOR_EACH_CUT * len(starts):
                raise too_long(param, f"about {count:,} tokens", f"{self.tokens:,}")

    def uses(self) -> list[Use]:
        """The most that requests hold, beside the model. One at a time is parsed and tokenized."""
        encoding = _ENCODING_BYTES * self.text_bytes + _ENCODED_TOKEN_BYTES * (self.tokens + 4 * _PIECE_CHARACTERS)
        reading = max(_PARSED_GROWTH * self.body_bytes, _VALUE_BYTES * self.values + encoding)
        held = self.requests * (self.body_bytes + _HELD_TOKEN_BYTES * self.tokens)
        return [
            Use(_LOOP_BYTES + self.connections * _CONNECTION_BYTES, f"{self.connections} connections"),
            Use(reading + held, f"{self.requests} requests", "lower --queue or --max-length"),
        ]
