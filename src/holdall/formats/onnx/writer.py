"""Writing an ONNX file a chunk at a time, with its weights embedded unless that would pass protobuf's limit."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence

from holdall.base.errors import InputError
from holdall.formats.onnx import wire
from holdall.formats.onnx.schema import as_dict, pb
from holdall.io.atomic import SyncedFile, atomic_write, refuse_replacing, require_room
from holdall.io.payloads import Payload
from holdall.ir.weights import FileWeight, OpenFile

EMBEDDED_LIMIT = 2_000_000_000
_DATA_ALIGNMENT = 64


class ModelWriter:
    """Holds the numbers of a model's tensors apart from its messages until they are written."""

    def __init__(self, model: pb.ModelProto, protected: Iterable[OpenFile] = ()) -> None:
        """Takes a model to write. Neither the files of its numbers nor the `protected` ones are ever replaced."""
        self.model = model
        self._payloads: list[Payload] = []
        self._protected = set(protected)

    def attach(self, tensor: pb.TensorProto, payload: Payload) -> None:
        wire.point_at(tensor, wire.SAME_FILE, len(self._payloads), payload.nbytes)
        self._payloads.append(payload)
        if isinstance(payload.weight, FileWeight):
            self._protected.add(payload.weight.file)

    def check(self, path: str) -> None:
        """Raises InputError if `write` would be refused."""
        nbytes = wire.total_bytes(wire.with_payloads(self.model, self.attached))
        if nbytes > EMBEDDED_LIMIT and os.path.lexists(_data_path(path)) and not os.path.lexists(path):
            raise InputError(
                f"the weights of {path!r} would replace {_data_path(path)!r}, which may be another model's; "
                "remove that file, or save under another name"
            )
        for each in [path, _data_path(path)] if nbytes > EMBEDDED_LIMIT else [path]:
            refuse_replacing(each, self._protected)
            require_room(each, nbytes)

    def write(self, path: str) -> None:
        self.check(path)
        pieces = wire.with_payloads(self.model, self.attached)
        if wire.total_bytes(pieces) > EMBEDDED_LIMIT:
            del pieces  # They hold a copy of the metadata, in which a tokenizer may take tens of megabytes.
            self._write_apart(path)
        else:
            with atomic_write(path) as file:
                _write_pieces(file, pieces)

    def attached(self, tensor: pb.TensorProto) -> Payload | None:
        if tensor.data_location != pb.TensorProto.EXTERNAL:
            return None
        return self._payloads[int(as_dict(tensor.external_data)["offset"])]

    def _write_apart(self, path: str) -> None:
        data_path = _data_path(path)
        with atomic_write(path) as file, atomic_write(data_path) as data:

            def move_out(tensor: pb.TensorProto) -> Payload | None:
                payload = self.attached(tensor)
                if payload is None or payload.nbytes < wire.LIFTED_BYTES:
                    return payload
                data.write(bytes(-data.tell() % _DATA_ALIGNMENT))
                wire.point_at(tensor, os.path.basename(data_path), data.tell(), payload.nbytes)
                data.write_runs(payload.runs())
                return None

            _write_pieces(file, wire.with_payloads(self.model, move_out))
            file.sync()
            data.sync()
            # An older model must not be left pointing into the new data, should the second rename never come.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def _data_path(path: str) -> str:
    return f"{path}.data"


def _write_pieces(file: SyncedFile, pieces: Sequence[wire.Piece]) -> None:
    for piece in pieces:
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            file.write_runs(piece.runs())
