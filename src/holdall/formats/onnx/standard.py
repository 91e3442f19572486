"""What the onnx package says about operators. Importing it takes 18 MiB, so only rare operators come here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from holdall.base.errors import InputError
from holdall.formats.onnx.schema import TYPE_CODES, Unsupported, pb
from holdall.ops.tensor import Tensor

OLDEST_OPSET = 7
STANDARD_DOMAINS = ("", "ai.onnx")
_PREVIEW = "ai.onnx.preview"


def _definition(node: pb.NodeProto, opset: int) -> Any:
    if node.domain not in (*STANDARD_DOMAINS, _PREVIEW) or not isinstance(node.op_type, str):
        return None
    from onnx import defs

    try:
        return defs.get_schema(node.op_type, max(min(opset, 2**30), 0), _PREVIEW if node.domain == _PREVIEW else "")
    except defs.SchemaError:
        return None


def require_recent(node: pb.NodeProto, opset: int) -> None:
    """Refuses a node of too old an opset, unless its operator has not changed since."""
    if opset < OLDEST_OPSET and (oldest := _definition(node, OLDEST_OPSET)) and oldest.since_version > opset:
        raise Unsupported(f"opset {opset} (raise it to {OLDEST_OPSET} with onnx.version_converter.convert_version)")


def has_body(node: pb.NodeProto, opset: int) -> bool:
    """Whether the standard defines the node's operator in terms of others."""
    definition = _definition(node, opset)
    return definition is not None and (definition.has_function or definition.has_context_dependent_function)


def function_body(
    node: pb.NodeProto, attributes: Mapping[str, pb.AttributeProto], inputs: Sequence[Tensor | None], opset: int
) -> pb.FunctionProto:
    """The standard's definition of a node, for these attributes and input types."""
    definition = _definition(node, opset)
    call = pb.NodeProto(op_type=node.op_type, domain=definition.domain, output=node.output)
    call.input.extend("" if tensor is None else name for name, tensor in zip(node.input, inputs, strict=True))
    for name, attribute in attributes.items():
        if name not in definition.attributes:
            raise Unsupported(f"{node.op_type} with {ascii(name)[1:-1]}")
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    if not _is_well_formed(call, definition):
        raise InputError("its inputs, outputs or attributes are not those of the operator")
    if definition.has_context_dependent_function:
        text = _body_in_context(definition, call, inputs, opset)
    else:
        text = definition.get_function_with_opset_version(_nearest(definition.function_opset_versions, opset))
    function: pb.FunctionProto = pb.FunctionProto.FromString(text)
    if not function.node:
        raise Unsupported(f"{node.op_type} with these attributes and types")
    made = {name for each in function.node for name in each.output}
    while function.output and function.output[-1] not in made:  # A body leaves out optional outputs that nobody reads.
        del function.output[-1]
    defaults = (each.default_value for each in definition.attributes.values())
    function.attribute_proto.extend(each for each in defaults if each.name)
    return function


def _body_in_context(definition: Any, call: pb.NodeProto, inputs: Sequence[Tensor | None], opset: int) -> bytes:
    from onnx import checker, shape_inference

    version = _nearest(definition.context_dependent_function_opset_versions, opset)
    types = [_type_of(tensor).SerializeToString() for tensor in inputs]
    try:
        text = definition.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
    except (shape_inference.InferenceError, checker.ValidationError, RuntimeError, ValueError, IndexError) as error:
        raise InputError(str(error)) from None
    return bytes(text)


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _is_well_formed(node: pb.NodeProto, definition: Any) -> bool:
    """Whether a node fits its operator's definition, which the package's native code takes on trust."""
    given = {each.name: each.type for each in node.attribute}
    return (
        definition.min_input <= len(node.input) <= definition.max_input
        and definition.min_output <= len(node.output) <= definition.max_output
        and all(
            name or each.option.name == "Optional" for name, each in zip(node.input, definition.inputs, strict=False)
        )
        and all(
            given[name] == int(each.type) if name in given else not each.required
            for name, each in definition.attributes.items()
        )
    )


def _type_of(tensor: Tensor | None) -> pb.TypeProto:
    described = pb.TypeProto()
    if tensor is not None:
        described.tensor_type.elem_type = TYPE_CODES[tensor.dtype]
        described.tensor_type.shape.SetInParent()
        for size in tensor.shape:
            described.tensor_type.shape.dim.add(dim_value=size if isinstance(size, int) else None)
    return described


def standard_opset(imports: Sequence[pb.OperatorSetIdProto], default: int) -> int:
    return next((each.version for each in imports if each.domain in STANDARD_DOMAINS), default)
