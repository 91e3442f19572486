"""An open ONNX file: its small messages in memory, and its tensors as weights that stay on disk."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from holdall.base.errors import ModelError
from holdall.formats.onnx import structure, wire
from holdall.formats.onnx.compressed import stored_type
from holdall.formats.onnx.schema import TRANSPOSE_KEY, as_dict, pb, subgraphs, tensors
from holdall.io import file_signatures
from holdall.ir.sizes import typical
from holdall.ir.types import MOST_ELEMENTS
from holdall.ir.weights import FileWeight, HeldWeight, OpenFile, TransposedWeight, Weight, open_model_file

_TYPED_FIELDS = {"float32": "float_data", "float64": "double_data", "int64": "int64_data"} | dict.fromkeys(
    ("uint32", "uint64"), "uint64_data"
)
_MOST_DIMENSIONS = 32
_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"


class OnnxFile:
    """Parses an ONNX file, and opens its tensors and the files of its external data."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.files = {wire.SAME_FILE: open_model_file(self.path)}
        # A Hugging Face cache links both the model and its data into one other folder.
        self._folders = os.path.realpath(os.path.dirname(self.path)), os.path.dirname(os.path.realpath(self.path))

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.path!r} {problem}")

    def parse(self) -> pb.ModelProto:
        try:
            model = self._message()
            if not all(isinstance(name, str) for name in _names(model)):
                raise self.error("is damaged: it has names that are not UTF-8 text")
            structure.require_bounded(model)
            structure.sort_nodes(model)
        except (wire.OverLimit, structure.BadStructure) as error:
            raise self.error(str(error)) from None
        return model

    def _message(self) -> pb.ModelProto:
        file = self.files[wire.SAME_FILE]
        try:
            model: pb.ModelProto = pb.ModelProto.FromString(wire.without_payloads(file))
            if model.ir_version > 0 and model.graph.output:
                return model
        except (wire.WireError, DecodeError) as error:
            if isinstance(error, wire.CutShort) and os.pread(file.descriptor, 1, 0) == b"\x08":
                problem = f"ends in the middle, after {file.size} bytes: it was cut short; copy it again"
                raise self.error(problem) from None
        finally:
            file.require_unchanged()
        raise self.error(
            file_signatures.what_it_is(file, "not an ONNX model", "give a model that was exported to ONNX")
        )

    def external_files(self) -> set[str]:
        """Lists the paths that the file declares for its external data, unchecked."""
        external = (each for each in tensors(self.parse()) if each.data_location == pb.TensorProto.EXTERNAL)
        declared = {as_dict(tensor.external_data).get("location") for tensor in external}
        return {each for each in declared if isinstance(each, str) and each != wire.SAME_FILE}

    def weight(self, tensor: pb.TensorProto) -> Weight:
        """The numbers of a tensor. One that `unfold_transposes` has renamed holds them column by column."""
        if len(tensor.dims) != 2 or as_dict(tensor.metadata_props).get(TRANSPOSE_KEY) != tensor.name:
            return self._weight(tensor)
        flipped = pb.TensorProto.FromString(tensor.SerializeToString())
        flipped.dims.reverse()
        stored = self._weight(flipped)
        return TransposedWeight(stored) if isinstance(stored, FileWeight) else HeldWeight(stored.array().T)

    def _weight(self, tensor: pb.TensorProto) -> Weight:
        sizes = tuple(tensor.dims)
        if (
            len(sizes) > _MOST_DIMENSIONS
            or min(sizes, default=0) < 0
            or math.prod(filter(None, sizes)) >= MOST_ELEMENTS
        ):
            raise self.error(f"is damaged: no tensor can have the shape of {tensor.name!r}, {list(sizes[:8])}")
        value_type = stored_type(tensor)
        dtype, shape = value_type.dtype, tuple(map(typical, value_type.shape))
        nbytes = math.prod(shape) * dtype.itemsize

        def damaged() -> ModelError:
            return self.error(f"is damaged: tensor {tensor.name!r} does not hold the numbers of a {value_type}")

        if tensor.data_location != pb.TensorProto.EXTERNAL:
            typed = getattr(tensor, _TYPED_FIELDS.get(dtype.name, "int32_data"))
            raw = tensor.raw_data or np.array(typed).astype(dtype).tobytes()
            if len(raw) != nbytes:
                raise damaged()
            return HeldWeight(np.frombuffer(raw, dtype).reshape(shape))
        entries = as_dict(tensor.external_data)
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", nbytes))
        except ValueError:
            raise damaged() from None
        if offset < 0 or length != nbytes or not isinstance(entries.get("location"), str):
            raise damaged()
        file = self._data_file(entries["location"])
        file.require(offset + nbytes)
        return FileWeight(file, offset, value_type) if nbytes else HeldWeight(np.empty(shape, dtype))

    def _data_file(self, location: str) -> OpenFile:
        if location not in self.files:
            file = open_model_file(self._data_path(location))
            if kind := file_signatures.stand_in(file):
                raise self.error(f"keeps its weights in {location!r}, which is {kind}")
            self.files[location] = file
        return self.files[location]

    def _data_path(self, location: str) -> str:
        outside = self.error(f"keeps its weights in {location!r}, which leads outside its folder and is not read")
        if "\0" in location or os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir:
            raise outside
        allowed = (*self._folders, *_shared_blobs(self._folders[-1]))
        for folder in self._folders:
            path = os.path.realpath(os.path.join(folder, location))
            if not any(os.path.commonpath([path, each]) == each for each in allowed):
                raise outside
            if os.path.exists(path):
                return path
        raise self.error(f"keeps its weights in {location!r}, which is missing; put that file beside it")


def _shared_blobs(folder: str) -> list[str]:
    """Where a newer Hugging Face cache keeps all its large files, if `folder` holds blobs of that cache."""
    store = os.path.join(os.path.dirname(os.path.dirname(folder)), "blobs")
    return [store] if os.path.isfile(os.path.join(store, _SHARED_BLOBS_MARKER)) else []


def _names(model: pb.ModelProto) -> Iterator[str | bytes]:
    """The names that users may see or that the importer reads. Protobuf gives those that it cannot decode as bytes."""

    def of_nodes(nodes: Iterable[pb.NodeProto]) -> Iterator[str | bytes]:
        for node in nodes:
            yield from (node.op_type, node.domain, *node.input, *node.output, *(each.name for each in node.attribute))
            for graph in subgraphs(node.attribute):
                yield from of_graph(graph)

    def of_graph(graph: pb.GraphProto) -> Iterator[str | bytes]:
        yield from (each.name for each in (*graph.input, *graph.output))
        yield from (tensor.name for tensor in graph.initializer)
        yield from of_nodes(graph.node)

    yield from of_graph(model.graph)
    for function in model.functions:
        yield from (*function.input, *function.output, *of_nodes(function.node))
    yield from (text for entry in model.metadata_props for text in (entry.key, entry.value))
