"""Lays out a GGUF file from its values and tensors, and rounds or quantises each tensor a chunk at a time."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from holdall import _native
from holdall.base.errors import InputError
from holdall.formats.gguf import MAGIC
from holdall.formats.gguf.container import FORMATS, TENSOR_TYPES, USUAL_ALIGNMENT, VERSIONS, Kind
from holdall.io.atomic import atomic_write, require_room
from holdall.io.folders import Content
from holdall.io.payloads import elements
from holdall.ir.blocks import BLOCKS, Block
from holdall.ir.encodings import FLOAT16, EncodedWeight, nearest_bits, stored_form
from holdall.ir.sizes import typical
from holdall.ir.types import FLOAT32, Array
from holdall.ir.weights import CHUNK_BYTES, Weight
from holdall.system.threads import default_threads, new_team

WIDE = "float32"
_TYPE_NUMBERS = {encoding: number for number, encoding in TENSOR_TYPES.items()}
_KINDS = {bool: Kind.BOOL, int: Kind.UINT32, float: Kind.FLOAT32}
_AT_ONCE = CHUNK_BYTES // 8  # Weights, in whole blocks of any encoding.


def text_bytes(text: str) -> bytes:
    raw = text.encode()
    return struct.pack("<Q", len(raw)) + raw


def list_start(kind: Kind, count: int) -> bytes:
    return struct.pack("<IIQ", Kind.ARRAY, kind, count)


def value_of(plain: bool | int | float | str | list[str] | Array) -> Content:
    """A value with its type before it. Numbers take 32 bits, as llama.cpp expects of every setting."""
    if isinstance(plain, str):
        return Content.of(struct.pack("<I", Kind.STRING) + text_bytes(plain))
    if isinstance(plain, list):
        return Content.of(list_start(Kind.STRING, len(plain)) + b"".join(map(text_bytes, plain)))
    if isinstance(plain, np.ndarray):
        kind = next(kind for kind, code in FORMATS.items() if np.dtype(f"<{code}") == plain.dtype)
        return Content.of(list_start(kind, len(plain)) + plain.tobytes())
    return Content.of(struct.pack(f"<I{FORMATS[_KINDS[type(plain)]]}", _KINDS[type(plain)], plain))


def encoding_of(weight: Weight) -> str:
    return weight.encoding if isinstance(weight, EncodedWeight) else WIDE


class Tensor(NamedTuple):
    """A weight, and the encoding that it is written in. One that has that encoding already is copied.

    Attributes:
        key: If given, blocks are rounded at random, as this decides.
    """

    weight: Weight
    encoding: str
    key: int | None = None

    @property
    def _block(self) -> Block:
        return BLOCKS.get(self.encoding) or Block(1, 4 if self.encoding == WIDE else 2)

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes // FLOAT32.itemsize // self._block.weights * self._block.nbytes

    def chunks(self, team: _native.Team) -> Iterator[memoryview]:
        """Its bytes. A number that the encoding cannot hold raises OverflowError."""
        if self.encoding in (WIDE, encoding_of(self.weight)):
            yield from (self.weight if self.encoding == WIDE else stored_form(self.weight)).chunks()
            return
        for start in range(0, self.weight.nbytes // FLOAT32.itemsize, _AT_ONCE):
            numbers = elements(self.weight, start, _AT_ONCE)
            if self.encoding in BLOCKS:
                raw = np.empty(len(numbers) // self._block.weights * self._block.nbytes, np.uint8)
                key = None if self.key is None else self.key + start
                fits = _native.quantize(team, self.encoding, numbers, raw, key)
            else:
                raw = nearest_bits(numbers, self.encoding)
                fits = self.encoding != FLOAT16 or (raw & 0x7FFF).max() < 0x7C00
            if not fits:
                raise OverflowError
            yield raw.data


class Output(NamedTuple):
    """The contents of a file that is to be written."""

    values: Mapping[str, Content]
    tensors: Mapping[str, Tensor]
    alignment: int = USUAL_ALIGNMENT

    def _header(self) -> Iterator[Content]:
        yield Content.of(MAGIC + struct.pack("<IQQ", VERSIONS[-1], len(self.tensors), len(self.values)))
        for key, value in self.values.items():
            yield from (Content.of(text_bytes(key)), value)
        offset = 0
        for name, tensor in self.tensors.items():
            shape, kind = [*map(typical, reversed(tensor.weight.type.shape))], _TYPE_NUMBERS[tensor.encoding]
            yield Content.of(text_bytes(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset))
            offset += self._padded(tensor.nbytes)

    def _padded(self, nbytes: int) -> int:
        return nbytes + -nbytes % self.alignment

    @property
    def nbytes(self) -> int:
        parts = (sum(each.nbytes for each in self._header()), *(each.nbytes for each in self.tensors.values()))
        return sum(map(self._padded, parts))

    def write(self, path: str) -> None:
        require_room(path, self.nbytes)
        team = new_team(default_threads())
        with atomic_write(path) as file:
            for part in self._header():
                for chunk in part.chunks():
                    file.write(chunk)
            for name, tensor in self.tensors.items():
                file.write(bytes(-file.tell() % self.alignment))
                try:
                    for raw in tensor.chunks(team):
                        file.write(raw)
                except OverflowError:
                    raise InputError(
                        f"cannot write {path!r}: {name!r} has a number that is NaN or beyond 65,504, which "
                        f"{tensor.encoding} cannot hold; use --quantize bf16"
                    ) from None
            file.write(bytes(-file.tell() % self.alignment))
