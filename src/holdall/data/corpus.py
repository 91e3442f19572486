"""Running text for a language model, cut into blocks of equal length."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from holdall.data.examples import BatchType, Examples, digest
from holdall.data.records import NOT_UTF8
from holdall.data.request import Request
from holdall.data.tokens import TokenInputs
from holdall.errors import InputError
from holdall.formats.spool import Spool
from holdall.ir.types import Array

END_OF_DOCUMENT = NOT_UTF8
TOKENIZED_BYTES = 16 << 20  # A longer text would keep step 1 waiting for minutes, perhaps to use little of it.
_PIECE_BYTES = 4096
_SAMPLED_PIECES = 64
_TOKEN_BYTES = array("I").itemsize

# Tokens begin at a space or a line break that stands between two other characters. Failing that, a character does.
_WORD_START = rb"(?<=\S)[ \n](?=[!-\xfe])"
_FIRST_WORD = re.compile(_WORD_START)
_CUTS = (re.compile(rb"(?s).+(?=" + _WORD_START + rb")"), re.compile(rb"(?s).+(?=[^\x80-\xbf])"))


class Corpus(Examples):
    """A short text is tokenized once, and its blocks follow one another exactly.

    A block of a long one is tokenized when it is read, from a word near its share of the bytes. Such blocks overlap
    or leave gaps as the length of tokens varies, and on average hold as many tokens as the text.

    Args:
        text: UTF-8 in any pieces, with END_OF_DOCUMENT where the model's end-of-text token belongs.
    """

    loss = "causal_lm"

    def __init__(self, request: Request, inputs: TokenInputs, text: Iterable[bytes]) -> None:
        self.inputs, self._length = inputs, inputs.max_length
        self.reading_bytes = inputs.reading_bytes(_PIECE_BYTES)
        self._text, self._tokens = Spool(repr(request.path), request.scratch_dir), None
        for piece in text:
            self._text.append(piece)
        if self._text.nbytes <= TOKENIZED_BYTES:
            self._tokens = Spool(repr(request.path), request.scratch_dir)
            for tokens in self._encoded(0):
                self._tokens.append(array("I", tokens).tobytes())
            total = self._tokens.nbytes // _TOKEN_BYTES
        else:
            starts = range(0, self._text.nbytes, self._text.nbytes // _SAMPLED_PIECES)
            sample = [next(self._pieces(start), b"") for start in starts]
            total = self._text.nbytes * sum(len(self._encode(each)) for each in sample) // sum(map(len, sample))
        if total < 2:
            raise InputError(f"{request.path!r} has {total} token(s), which leaves nothing to predict")
        self._length = min(self._length, total)
        self.count = (total + self._length - 2) // self._length  # A last block of one token would predict nothing.
        self.notes = [f"{'' if self._tokens else 'about '}{total:,} tokens, in blocks of {self._length} (--max-length)"]

    def _pieces(self, start: int) -> Iterator[bytes]:
        """The text from the first word after `start`, cut between words."""
        if start and (word := _FIRST_WORD.search(self._text.read(start, 64))):
            start += word.start()
        while piece := self._text.read(start, _PIECE_BYTES):
            if len(piece) == _PIECE_BYTES:
                piece = next((found[0] for cut in _CUTS if (found := cut.match(piece))), piece)
            yield piece
            start += len(piece)

    def _encode(self, piece: bytes) -> list[int]:
        tokenizer, tokens = self.inputs.tokenizer, list[int]()
        between = tokenizer.end_ids[:1] or tokenizer.encode("\n", special=False)
        for number, document in enumerate(piece.split(END_OF_DOCUMENT)):
            tokens += between if number else ()
            tokens += tokenizer.encode(document.decode(errors="ignore"), special=False)
        return tokens

    def _encoded(self, start: int) -> Iterator[list[int]]:
        return map(self._encode, self._pieces(start))

    def _block(self, row: int) -> list[int]:
        if self._tokens:
            nbytes = self._length * _TOKEN_BYTES
            return array("I", self._tokens.read(row * nbytes, nbytes)).tolist()
        return list(islice(chain.from_iterable(self._encoded(row * self._text.nbytes // self.count)), self._length))

    def types(self, size: int) -> list[BatchType]:
        return [self.inputs.type(size, self._length, continued=True)]

    def read(self, rows: Sequence[int]) -> dict[str, Array]:
        return self.inputs.batch([(self._block(row), []) for row in rows], self._length, continued=True)

    def fingerprint(self) -> str:
        return digest(self._text.checksum, self._text.nbytes, self.inputs.tokenizer.checksums, self._length)
