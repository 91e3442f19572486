"""`holdall convert`: a model from one file format to the other."""

import os
from argparse import Namespace

from holdall.budget import format_size
from holdall.cli import Result
from holdall.errors import InputError
from holdall.model import load


def main(arguments: Namespace) -> Result:
    output = arguments.output
    suffix = os.path.splitext(output)[1].lower()
    if suffix not in (".hold", ".onnx"):
        raise InputError(f"cannot tell which format {output!r} is to have; end its name in .hold or .onnx")
    model = load(arguments.model)
    model.save(output)
    lines = [f"saved {output} ({format_size(os.path.getsize(output))})"]
    if suffix == ".hold":
        lines += [f"it runs at sizes where {condition}" for condition in model.graph.assumptions]
    return Result({"weight_bytes": sum(model._store[name].nbytes for name in model.weights)}, lines)
