"""Protobuf's tags and lengths, walked so that weights pass in and out of a file without entering a message.

Reading swaps each large payload for an external-data entry that points back into the file. Writing undoes it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from holdall.formats.onnx.schema import pb
from holdall.io.payloads import Payload
from holdall.ir.weights import OpenFile

Piece: TypeAlias = bytes | Payload
Read: TypeAlias = Callable[[int, int], bytes]

SAME_FILE = ""  # The location of a payload that was left in the model's own file.
LIFTED_BYTES = 1024
READ_AHEAD_BYTES = 4096  # Most fields are a few bytes long.
MAX_GRAPH_DEPTH = 30  # Protobuf stops at 100 messages, and a graph in a graph takes three.
MAX_MESSAGE_BYTES = 2**31  # Protobuf's own limit, which here leaves out the weights.
MAX_FIELDS = 20_000_000
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_RAW_DATA, _FLOAT_DATA, _DOUBLE_DATA = 9, 4, 10
_NODE_NOTES = (6, 9)  # doc_string and metadata_props, where exporters leave megabytes of stack traces.

# For each kind of message, the numbers of the fields that can lead to a tensor.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}


class WireError(Exception):
    """The bytes are no protobuf message."""


class CutShort(WireError):
    """A field runs past the end of what holds it."""


class OverLimit(Exception):
    """A file passes a limit. The message ends a sentence that starts with the file's name."""


class _Field(NamedTuple):
    number: int
    delimited: bool
    start: int
    payload: int
    end: int


def _read_varint(head: bytes, position: int) -> tuple[int, int]:
    if position < len(head) and head[position] < 0x80:
        return head[position], position + 1
    number = 0
    for count, byte in enumerate(head[position : position + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, position + count + 1
    raise WireError if len(head) >= position + 10 else CutShort


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _fields(read: Read, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        head = read(start, min(20, end - start))
        tag, used = _read_varint(head, 0)
        number, kind = tag >> 3, tag & 7
        if number == 0 or kind not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise WireError
        length = _FIXED_BYTES.get(kind, 0)
        if not length:
            value, used = _read_varint(head, used)
            length = value if kind == _DELIMITED else 0
        if start + used + length > end:
            raise CutShort
        yield _Field(number, kind == _DELIMITED, start, start + used, start + used + length)
        start += used + length


def total_bytes(pieces: Sequence[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _framed(number: int, pieces: list[Piece]) -> list[Piece]:
    return [_varint(number << 3 | _DELIMITED) + _varint(total_bytes(pieces)), *pieces]


def _edited(
    read: Read, end: int, edit: Callable[[_Field], list[Piece]], kind: str = "model", start: int = 0, depth: int = 0
) -> list[Piece]:
    """A message's bytes without its nodes' notes, and with each tensor replaced by what `edit` makes of it.

    It has no inner function that calls itself, since that cycle would keep all the bytes until garbage is collected.
    """
    if depth > MAX_GRAPH_DEPTH:
        raise OverLimit(f"has graphs nested more than {MAX_GRAPH_DEPTH} deep, which is the limit")
    pieces: list[Piece] = []
    for field in _fields(read, start, end):
        child = _CHILDREN[kind].get(field.number) if field.delimited else None
        if child == "tensor":
            pieces += _framed(field.number, edit(field))
        elif child:
            inner = _edited(read, field.end, edit, child, field.payload, depth + (kind == "attribute"))
            pieces += _framed(field.number, inner)
        elif kind != "node" or field.number not in _NODE_NOTES:
            pieces.append(read(field.start, field.end - field.start))
    if all(isinstance(piece, bytes) for piece in pieces):
        return [b"".join(piece for piece in pieces if isinstance(piece, bytes))]
    return pieces


def _clear_numbers(tensor: pb.TensorProto) -> None:
    for field, _ in tensor.ListFields():
        if field.name.endswith("_data") or field.name == "data_location":
            tensor.ClearField(field.name)


def point_at(tensor: pb.TensorProto, location: str, offset: int, length: int) -> None:
    """Replaces a tensor's numbers by a reference to them."""
    _clear_numbers(tensor)
    tensor.data_location = pb.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def without_payloads(file: OpenFile) -> bytes:
    """A serialized model whose large tensors point into the file."""

    reads = bytes_read = ahead_start = 0
    ahead = b""

    def read(offset: int, count: int) -> bytes:
        nonlocal reads, bytes_read, ahead, ahead_start
        reads, bytes_read = reads + 1, bytes_read + count
        if bytes_read >= MAX_MESSAGE_BYTES or reads > 2 * MAX_FIELDS:  # A field is read for its tag, and then whole.
            raise OverLimit(f"is over the limit of 2 GiB or {MAX_FIELDS:,} fields beside its raw weights")
        if not ahead_start <= offset <= ahead_start + len(ahead) - count:
            ahead_start, ahead = offset, os.pread(file.descriptor, max(count, READ_AHEAD_BYTES), offset)
        return ahead[offset - ahead_start : offset - ahead_start + count]

    def lift(tensor: _Field) -> list[Piece]:
        fields = _fields(read, tensor.payload, tensor.end)
        payloads = [field for field in fields if field.number in (_RAW_DATA, _FLOAT_DATA, _DOUBLE_DATA)]
        if len(payloads) != 1 or payloads[0].end - payloads[0].payload < LIFTED_BYTES:
            return [read(tensor.payload, tensor.end - tensor.payload)]
        pointer, (data,) = pb.TensorProto(), payloads
        point_at(pointer, SAME_FILE, data.payload, data.end - data.payload)
        rest = read(tensor.payload, data.start - tensor.payload) + read(data.end, tensor.end - data.end)
        return [rest + pointer.SerializeToString()]

    (serialized,) = _edited(read, file.size, lift)
    assert isinstance(serialized, bytes)
    return serialized


def with_payloads(model: pb.ModelProto, payload: Callable[[pb.TensorProto], Payload | None]) -> list[Piece]:
    """The pieces of a model's file. `payload` may edit a tensor, and returns the numbers to embed in it, if any."""
    serialized = model.SerializeToString()

    def embed(field: _Field) -> list[Piece]:
        tensor = pb.TensorProto.FromString(serialized[field.payload : field.end])
        numbers = payload(tensor)
        if numbers is None:
            return [tensor.SerializeToString()]
        _clear_numbers(tensor)
        return [tensor.SerializeToString(), *_framed(_RAW_DATA, [numbers])]

    return _edited(lambda offset, count: serialized[offset : offset + count], len(serialized), embed)
