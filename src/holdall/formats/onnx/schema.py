"""ONNX's protobuf classes and element types, without the 18 MiB that `import onnx` takes."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from holdall.base.errors import InputError, ModelError
from holdall.ir.types import FLOAT32, DType


def _generated_module() -> ModuleType:
    """Loads ONNX's protobuf classes outside `sys.modules`. A later `import onnx` runs as usual, and gets the same."""
    if "onnx.onnx_ml_pb2" in sys.modules:
        return sys.modules["onnx.onnx_ml_pb2"]
    package = importlib.util.find_spec("onnx")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("ONNX files need the onnx package; run `pip install onnx`", name="onnx")
    path = os.path.join(os.path.dirname(package.origin), "onnx_ml_pb2.py")
    spec = importlib.util.spec_from_file_location("onnx_ml_pb2", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _generated_module()

__all__ = ["pb"]

MAX_NESTING = 32  # Of functions, branches and loop bodies.
TRANSPOSE_KEY = "holdall.transpose_of"  # On an initializer: the name of the weight whose transpose it holds.
_TYPE_NAMES = {"FLOAT": "float32", "DOUBLE": "float64", "BOOL": "bool"} | {
    f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)
}
DTYPES: dict[int, DType] = {getattr(pb.TensorProto, name): np.dtype(dtype) for name, dtype in _TYPE_NAMES.items()}
HALVES: dict[int, str] = {pb.TensorProto.FLOAT16: "float16", pb.TensorProto.BFLOAT16: "bfloat16"}
TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Unsupported(ModelError):
    """Something valid that Holdall cannot do. The message names it, to be listed with the others of its model."""


class Undecided(InputError):
    """A node does not fit the named sizes as they were taken to be, and might fit numbers."""


def dtype_of(code: int) -> DType:
    """The type in which Holdall computes on such elements."""
    if code in HALVES:
        return FLOAT32
    if code not in DTYPES:
        names = {number: name.lower() for name, number in pb.TensorProto.DataType.items()}
        raise Unsupported(f"element type {names.get(code, code)}")
    return DTYPES[code]


def as_dict(entries: Iterable[pb.StringStringEntryProto]) -> dict[str, str]:
    return {entry.key: entry.value for entry in entries}


def subgraphs(attributes: Iterable[pb.AttributeProto]) -> Iterator[pb.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def tensors(model: pb.ModelProto) -> Iterator[pb.TensorProto]:
    """Every initializer and tensor attribute, in subgraphs and functions too."""

    def in_attributes(attributes: Iterable[pb.AttributeProto]) -> Iterator[pb.TensorProto]:
        for attribute in attributes:
            yield from ([attribute.t] if attribute.HasField("t") else []) + list(attribute.tensors)
            for graph in subgraphs([attribute]):
                yield from in_graph(graph)

    def in_graph(graph: pb.GraphProto) -> Iterator[pb.TensorProto]:
        yield from graph.initializer
        yield from in_attributes(attribute for node in graph.node for attribute in node.attribute)

    yield from in_graph(model.graph)
    for function in model.functions:
        yield from in_attributes(function.attribute_proto)
        yield from in_attributes(attribute for node in function.node for attribute in node.attribute)
