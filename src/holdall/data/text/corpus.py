"""Running text for a language model, cut into blocks of equal length."""

from __future__ import annotations

import codecs
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.data.examples import BatchType, Examples, Origin, digest
from holdall.data.request import Request
from holdall.data.text.records import NOT_UTF8, Records
from holdall.data.text.token_stream import TokenStream
from holdall.data.text.tokenizer import Encoded
from holdall.data.text.tokens import TokenInputs
from holdall.io.spool import Spool
from holdall.ir.types import Array

END_OF_DOCUMENT = NOT_UTF8
TOKENIZED_BYTES = 64 << 20  # A longer text keeps step 1 waiting for minutes, so it is sampled if little of it is used.
SAMPLED_SHARE = 0.1
_PIECE_BYTES = 4096
_SAMPLED_PIECES = 64
_CAPTION_TOKENS, _CAPTION_BYTES = 100, 400
_TOKEN_BYTES = array("I").itemsize

# Tokens begin at a space or a line break that stands between two other characters. Failing that, a character does.
_WORD_START = rb"(?<=\S)[ \n](?=[!-\xfe])"
_FIRST_WORD = re.compile(_WORD_START)
_CUTS = (re.compile(rb"(?s).+(?=" + _WORD_START + rb")"), re.compile(rb"(?s).+(?=[^\x80-\xbf])"))


class Corpus(Examples):
    """Blocks that follow one another exactly, and so hold each token of the text once.

    A run that reads only a small part of a long text gets samples instead: each block is tokenized when it is read,
    from its own share of the bytes.

    Args:
        text: UTF-8 in any pieces, with END_OF_DOCUMENT where the model's end-of-text token belongs.
    """

    loss = "causal_lm"

    def __init__(self, request: Request, inputs: TokenInputs, text: Iterable[bytes]) -> None:
        self.inputs, self._length = inputs, inputs.max_length
        self._text, self._tokens = Spool(repr(request.path), request.scratch_dir), None
        for piece in text:
            self._text.append(piece)
        total = self._estimated_tokens() if self._text.nbytes > TOKENIZED_BYTES else 0
        if request.most_examples is None or request.most_examples * self._length >= SAMPLED_SHARE * total:
            self._tokens = Spool(repr(request.path), request.scratch_dir)
            for tokens in self._encoded(0, self._text.nbytes):
                self._tokens.append(array("I", tokens).tobytes())
            total = self._tokens.nbytes // _TOKEN_BYTES
        else:
            inputs.keep_tokenizer()
        if total < 2:
            raise InputError(f"{request.path!r} has {total} token(s), which leaves nothing to predict")
        self._length = min(self._length, total)
        self.count = (total + self._length - 2) // self._length  # A last block of one token would predict nothing.
        self.reading_bytes = 0 if self._tokens else inputs.reading_bytes(2 * _PIECE_BYTES)
        self.row_bytes = inputs.row_bytes(self._length)
        blocks = f"in blocks of {self._length} (--max-length)"
        self.notes = [f"{total:,} tokens, {blocks}" if self._tokens else f"about {total:,} tokens, sampled {blocks}"]
        self._captions = Records(repr(request.path), request.scratch_dir) if request.keeps_captions else None
        if self._tokens and self._captions:
            for row in range(self.count):
                self._captions.append([inputs.tokenizer.decode(self._block(row)[:_CAPTION_TOKENS])])

    def _estimated_tokens(self) -> int:
        tokenizer, nbytes = self.inputs.tokenizer, self._text.nbytes
        sample = [self._first_piece(start) for start in range(0, nbytes, nbytes // _SAMPLED_PIECES)]
        documents = [each.decode(errors="ignore") for piece in sample for each in piece.split(END_OF_DOCUMENT)]
        between = len(documents) - len(sample)
        tokens = sum(len(tokenizer.encode(each, special=False)) for each in documents) + between * len(self._between)
        return nbytes * tokens // sum(map(len, sample))

    def _word_after(self, start: int) -> int:
        word = _FIRST_WORD.search(self._text.read(start, 64)) if start else None
        return start + word.start() if word else start

    def _first_piece(self, start: int) -> bytes:
        piece = self._text.read(self._word_after(start), _PIECE_BYTES)
        cuts = _CUTS if len(piece) == _PIECE_BYTES else ()
        return next((found[0] for cut in cuts if (found := cut.match(piece))), piece)

    @property
    def _between(self) -> list[int]:
        """The tokens that end one document and begin the next."""
        tokenizer = self.inputs.tokenizer
        return [*(tokenizer.end_ids[:1] or tokenizer.encode("\n", special=False)), *tokenizer.opening_ids]

    def _encoded(self, start: int, end: int) -> Iterator[list[int]]:
        """The tokens of these bytes, in pieces."""
        opening, between = self.inputs.tokenizer.opening_ids, self._between
        stream, decoder = TokenStream(self.inputs.tokenizer), codecs.getincrementaldecoder("utf-8")("ignore")
        yield [] if start else opening
        for offset in range(start, end, _PIECE_BYTES):
            piece = self._text.read(offset, min(_PIECE_BYTES, end - offset))
            *ended, begun = piece.split(END_OF_DOCUMENT)
            for number, text in enumerate(ended, 1):
                is_last = number == len(ended) and not begun and offset + len(piece) == self._text.nbytes
                yield stream.finish(decoder.decode(text)) + between[: len(between) - len(opening) * is_last]
            yield stream.add(decoder.decode(begun))
        yield stream.finish("")

    def _block(self, row: int) -> list[int]:
        if self._tokens:
            nbytes = self._length * _TOKEN_BYTES
            return array("I", self._tokens.read(row * nbytes, nbytes)).tolist()
        start, end = (self._word_after(each * self._text.nbytes // self.count) for each in (row, row + 1))
        return list(islice(chain.from_iterable(self._encoded(start, end)), self._length))

    def types(self, size: int) -> list[BatchType]:
        return [self.inputs.type(size, self._length, continued=True)]

    def read(self, rows: Sequence[int]) -> dict[str, Array]:
        return self.inputs.batch([Encoded(self._block(row)) for row in rows], self._length, continued=True)

    def origin(self, row: int) -> Origin:
        if self._tokens:
            return Origin("block", row + 1, self._captions[row][0] if self._captions else "")
        start = self._text.read(self._word_after(row * self._text.nbytes // self.count), _CAPTION_BYTES)
        return Origin("block", row + 1, start.decode(errors="ignore"))

    def recorded_in(self, model: Model) -> Model:
        return self.inputs.recorded_in(model, (), continued=True)

    def fingerprint(self) -> str:
        return digest(self._text.checksum, self._text.nbytes, self.inputs.tokenizer.checksums, self._length)
