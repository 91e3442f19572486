"""An open ONNX file: its small messages in memory, and its tensors as weights that stay on disk."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from holdall.errors import ModelError
from holdall.formats.onnx import wire
from holdall.formats.onnx.compressed import stored_type
from holdall.formats.onnx.schema import as_dict, pb
from holdall.ir.sizes import typical
from holdall.ir.weights import FileWeight, HeldWeight, OpenFile, Weight, open_model_file

_TYPED_FIELDS = {"float32": "float_data", "float64": "double_data", "int64": "int64_data"} | dict.fromkeys(
    ("uint32", "uint64"), "uint64_data"
)
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the model",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or .npz file; export the model to ONNX",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"<": "a web page; download the raw file instead",
}


class OnnxFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.files = {wire.SAME_FILE: open_model_file(self.path)}

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.path!r} {problem}")

    def parse(self) -> pb.ModelProto:
        file, problem = self.files[wire.SAME_FILE], "is not an ONNX model"
        head = os.pread(file.descriptor, 32, 0)
        try:
            model: pb.ModelProto = pb.ModelProto.FromString(wire.without_payloads(file))
            if model.ir_version > 0 and model.graph.output:
                if all(isinstance(name, str) for name in _names(model)):
                    return model
                problem = "is damaged: it has names that are not UTF-8 text"
        except (wire.WireError, DecodeError) as error:
            if isinstance(error, wire.CutShort) and head.startswith(b"\x08"):
                problem = f"ends in the middle, after {file.size} bytes: it was cut short; copy it again"
        for start, kind in _OTHER_FILES.items():
            if head.startswith(start):
                problem += f": it is {kind}"
        raise self.error(problem if head else "is empty")

    def weight(self, tensor: pb.TensorProto) -> Weight:
        value_type, sizes = stored_type(tensor), tuple(tensor.dims)
        dtype, shape = value_type.dtype, tuple(map(typical, value_type.shape))
        nbytes = math.prod(shape) * dtype.itemsize
        damaged = self.error(f"is damaged: tensor {tensor.name!r} does not hold the numbers of a {value_type}")
        if min(sizes, default=0) < 0 or len(sizes) > 32 or math.prod(filter(None, sizes)) >= 2**56:
            raise damaged
        if tensor.data_location != pb.TensorProto.EXTERNAL:
            typed = getattr(tensor, _TYPED_FIELDS.get(dtype.name, "int32_data"))
            raw = tensor.raw_data or np.array(typed).astype(dtype).tobytes()
            if len(raw) != nbytes:
                raise damaged
            return HeldWeight(np.frombuffer(raw, dtype).reshape(shape))
        entries = as_dict(tensor.external_data)
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", nbytes))
        except ValueError:
            raise damaged from None
        if offset < 0 or length != nbytes or not isinstance(entries.get("location"), str):
            raise damaged
        file = self._data_file(entries["location"])
        file.require(offset + nbytes)
        return FileWeight(file, offset, value_type) if nbytes else HeldWeight(np.empty(shape, dtype))

    def _data_file(self, location: str) -> OpenFile:
        if location not in self.files:
            # A Hugging Face cache links both the model and its data into one other folder.
            folders = os.path.realpath(os.path.dirname(self.path)), os.path.dirname(os.path.realpath(self.path))
            for folder in () if "\0" in location or os.path.isabs(location) else folders:
                path = os.path.realpath(os.path.join(folder, location))
                if not any(os.path.commonpath([path, allowed]) == allowed for allowed in folders):
                    break
                if os.path.exists(path):
                    self.files[location] = open_model_file(path)
                    return self.files[location]
                if folder == folders[-1]:
                    raise self.error(f"keeps its weights in {location!r}, which is missing; put that file beside it")
            raise self.error(f"keeps its weights in {location!r}, which leads outside its folder and is not read")
        return self.files[location]


def _names(model: pb.ModelProto) -> Iterator[str | bytes]:
    """The names that users may see. Protobuf gives those that it cannot decode as bytes."""
    graph = model.graph
    yield from (each.name for each in (*graph.input, *graph.output))
    yield from (tensor.name for tensor in graph.initializer)
    yield from (name for node in graph.node for name in (*node.input, *node.output))
    yield from (text for entry in model.metadata_props for text in (entry.key, entry.value))
