"""The ONNX file of a module: one graph for inference, one for training, and the weights that both read."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from holdall.base.errors import InputError
from holdall.formats.onnx import training
from holdall.formats.onnx.parameters import KIND_KEY, TRAINABLE_KEY
from holdall.formats.onnx.schema import TYPE_CODES, pb
from holdall.formats.onnx.writer import ModelWriter
from holdall.formats.transformers.state_dict import TIES_KEY, UNSAVED
from holdall.io.payloads import Payload
from holdall.ir.weights import HeldWeight
from holdall.ops.builder import GraphBuilder
from holdall.torch.calls import SEQUENCE, Axes, Call
from holdall.torch.gradients import require_same_gradients
from holdall.torch.tracing import Extent, Trace, evaluating, quietly, refusal, traced
from holdall.torch.translating import OPSET, translated

_IR_VERSION = 10


class FixedSize(InputError):
    """A size that has to vary does not. With `in_training`, it does in eval mode."""

    def __init__(self, message: str, in_training: bool) -> None:
        super().__init__(message)
        self.in_training = in_training


class _Mode(NamedTuple):
    """A module's trace in eval or training mode, and its ONNX graph."""

    trace: Trace
    graph: ir.Graph


class Exported(NamedTuple):
    """A file to write. `bounds` has the axes of its inputs that take only some sizes."""

    writer: ModelWriter
    bounds: Mapping[str, Mapping[int, Extent]]


def onnx_file(call: Call, metadata: Mapping[str, str] | None = None, *, or_fixed: bool = True) -> Exported:
    """Exports a call, with the first of its attempts that PyTorch can trace, or else at the sizes of its inputs.

    Without `or_fixed`, every axis of the first attempt has to vary, or it raises FixedSize.
    """
    _require_plain_numbers(call)
    attempts = [*((call.batched(), axes) for axes in call.attempts), (call, {})]
    for attempt, axes in attempts if or_fixed else attempts[:1]:
        try:
            with quietly():
                modes = _modes(attempt, axes, {} if or_fixed else axes)
        except InputError:
            raise
        except Exception as error:  # The module's own code runs here, and may raise anything.
            failure = error
        else:
            assembly = _Assembly(attempt, metadata or {})
            return Exported(assembly.of(modes, axes), assembly.bounds)
    raise refusal(failure) from failure


def _require_plain_numbers(call: Call) -> None:
    for name, tensor in {**dict(call.module.named_parameters()), **call.inputs}.items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"{name!r} has no numbers yet; load the module's weights, and call it once")
        if tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() < 4):
            raise InputError(f"{name!r} is {tensor.dtype}; call .float() on the module and its inputs first")


def _modes(call: Call, axes: Axes, required: Axes) -> list[_Mode]:
    """Traces a call for inference and for training. The second is translated on its own only if it differs."""
    with evaluating(call.module):
        inference = traced(call, axes)
    _require_varying(call, inference, required, in_training=False)
    as_given = traced(call, axes) if any(each.training for each in call.module.modules()) else inference
    _require_varying(call, as_given, required, in_training=True)
    differs = as_given.program.graph_module.code != inference.program.graph_module.code
    if not required:  # It is a module of the user's own, whose backward pass may be anything.
        require_same_gradients(call, inference)
    graph = translated(inference.program).graph
    return [_Mode(inference, graph), _Mode(as_given, translated(as_given.program).graph if differs else graph.clone())]


def _require_varying(call: Call, trace: Trace, axes: Axes, in_training: bool) -> None:
    for name, labels in axes.items():
        for axis, label in labels.items():
            if (name, axis) not in trace.extents:
                size = call.inputs[name].shape[axis]
                raise FixedSize(f"PyTorch can trace it only with the {label} of {name!r} fixed at {size}", in_training)


def _narrowest(extents: Sequence[Extent | None]) -> Extent | None:
    found = [each for each in extents if each]
    if len(found) < len(extents):
        return None
    most = min((each.most for each in found if each.most), default=None)
    return Extent(found[0].symbol, max(each.least for each in found), most)


class _Assembly:
    """Puts the graphs of a module's two modes into one ONNX model, over one set of initializers."""

    def __init__(self, call: Call, metadata: Mapping[str, str]) -> None:
        self.call, self.unique = call, GraphBuilder().unique
        self.model = pb.ModelProto(ir_version=_IR_VERSION, producer_name="holdall")
        self.model.graph.name = "main"
        self.model.opset_import.add(domain="", version=OPSET)
        self.writer = ModelWriter(self.model)
        self.stored: dict[int, str] = {}  # The initializer of each tensor, by identity.
        self.bounds: dict[str, dict[int, Extent]] = {}
        ties = {}
        for name, tensor in call.module.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.Tensor) and self._initializer(name, tensor, is_weight=True) != name:
                ties[name] = self.stored[id(tensor)]
        for key, value in {**metadata, **({TIES_KEY: json.dumps(ties)} if ties else {})}.items():
            self.model.metadata_props.add(key=key, value=value)

    def of(self, modes: Sequence[_Mode], axes: Axes) -> ModelWriter:
        inference, as_given = modes
        if as_given.trace.outputs != inference.trace.outputs:
            raise InputError(
                f"the module returns {inference.trace.outputs} in eval mode but {as_given.trace.outputs} in training; "
                "wrap it so that both agree, or call .eval() first"
            )
        for name in (*self.call.inputs, *inference.trace.outputs):
            if self.unique(name) != name:
                raise InputError(f"two of the module's inputs, outputs and weights are called {name!r}; rename one")
        sizes = self._add_inputs(modes, axes)
        if changed := self._changed_buffers(inference):
            raise InputError(f"the module changes {next(iter(changed))!r} in eval mode, which an ONNX graph cannot")
        if as_given.trace is not inference.trace or any(node.domain for node in as_given.graph.all_nodes()):
            self._add_training(as_given, sizes)
        for node in inference.graph.all_nodes():
            if node.domain == training.DOMAIN:
                node.domain, node.op_type = "", "Identity"
        results = dict(zip(inference.trace.outputs, inference.graph.outputs, strict=False))
        self._add_nodes(self.model.graph, inference.graph, results, "", sizes)
        return self.writer

    def _initializer(self, name: str, tensor: torch.Tensor, is_weight: bool) -> str:
        """Stores a tensor once, and returns its name. What is no weight is a constant for shape arithmetic."""
        if id(tensor) not in self.stored:
            array = tensor.detach().cpu().numpy()
            added = self.model.graph.initializer.add(name=self.unique(name), data_type=TYPE_CODES[array.dtype])
            added.dims.extend(array.shape)
            self.writer.attach(added, Payload(HeldWeight(array)))
            if is_weight:
                trains = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
                added.metadata_props.add(key=TRAINABLE_KEY, value=str(trains).lower())
            else:
                self.model.graph.value_info.add(name=added.name).metadata_props.add(key=KIND_KEY, value="BUFFER")
            self.stored[id(tensor)] = added.name
        return self.stored[id(tensor)]

    def _add_inputs(self, modes: Sequence[_Mode], axes: Axes) -> dict[str, str]:
        """Declares the inputs, and returns our name for each of PyTorch's symbols. Two texts may differ in length."""
        sizes: dict[str, str] = {}
        examples: dict[str, int] = {}
        for (name, tensor), value in zip(self.call.inputs.items(), modes[0].graph.inputs, strict=True):
            declared = self.model.graph.input.add(name=name).type.tensor_type
            declared.elem_type = int(value.dtype or 0)
            declared.shape.SetInParent()
            for axis, size in enumerate(tensor.shape):
                extent = _narrowest([mode.trace.extents.get((name, axis)) for mode in modes])
                if extent is None:
                    declared.shape.dim.add(dim_value=size)
                    continue
                label = axes[name][axis]
                if label in examples and (label == SEQUENCE or examples[label] != size):
                    label = f"{name}_{axis}"
                examples.setdefault(sizes.setdefault(extent.symbol, label), size)
                declared.shape.dim.add(dim_param=sizes[extent.symbol])
                if extent.least or extent.most:
                    self.bounds.setdefault(name, {})[axis] = extent
        return sizes

    def _changed_buffers(self, mode: _Mode) -> dict[str, ir.Value]:
        finals = mode.graph.outputs[len(mode.trace.outputs) :]
        changed = {}
        for (name, buffer), final in zip(self.call.module.named_buffers(), finals, strict=True):
            source: ir.Value | None = final
            while source and (maker := source.producer()) and maker.op_type == "Identity":
                source = maker.inputs[0]
            if not source or _tensor_of(source) is not buffer:
                changed[self._initializer(UNSAVED + name, buffer, is_weight=True)] = final
        return changed

    def _add_training(self, mode: _Mode, sizes: Mapping[str, str]) -> None:
        self.model.opset_import.add(domain=training.DOMAIN, version=1)
        info, changed = self.model.training_info.add(), self._changed_buffers(mode)
        info.algorithm.name = training.GRAPH_NAME
        for name in changed:
            info.update_binding.add(key=name, value=training.PREFIX + name)
        results = dict(zip(mode.trace.outputs, mode.graph.outputs, strict=False)) | changed
        self._add_nodes(info.algorithm, mode.graph, results, training.PREFIX, sizes)

    def _add_nodes(
        self,
        target: pb.GraphProto,
        graph: ir.Graph,
        results: Mapping[str, ir.Value],
        prefix: str,
        sizes: Mapping[str, str],
    ) -> None:
        graph.outputs.clear()
        graph.outputs.extend(results.values())
        RemoveUnusedNodesPass()(ir.Model(graph, ir_version=_IR_VERSION))
        for name, value in zip(self.call.inputs, graph.inputs, strict=True):
            value.name = self._add_bounds(target, name, prefix)
        for value in list(graph.initializers.values()):
            del graph.initializers[str(value.name)]
            name = UNSAVED + str(value.name).removeprefix("module.")
            value.name = self._initializer(name, _tensor_of(value), is_weight=False)
        for node in graph.all_nodes():
            node.name = self.unique(prefix + (node.name or node.op_type))
            node.metadata_props.clear()
            for index, value in enumerate(node.outputs):
                value.name = f"{node.name}:{index}"
                value.metadata_props.clear()
        target.node.extend(map(ir.serde.serialize_node, graph))
        for name, value in results.items():
            target.node.add(op_type="Identity", input=[str(value.name)], output=[prefix + name])
            declared = target.output.add(name=prefix + name).type.tensor_type
            declared.elem_type = int(value.dtype or 0)
            declared.shape.SetInParent()
            for size in value.shape or ():
                known = {"dim_value": size} if isinstance(size, int) else {"dim_param": sizes.get(str(size))}
                declared.shape.dim.add(**known)

    def _add_bounds(self, target: pb.GraphProto, name: str, prefix: str) -> str:
        """Adds nodes that fail for sizes at which the module would branch otherwise. Returns the checked input."""
        checked = name
        for axis, (_, least, most) in self.bounds.get(name, {}).items():
            label = f"{prefix}{name} was traced for {least or 1} to {most or 'any number'} on axis {axis}"
            rank = self.call.inputs[name].ndim
            target.node.add(op_type="Shape", input=[checked], output=[f"{label}:Shape"])
            shape = f"{label}:Shape"
            for op, bound, free in (("Max", least, 0), ("Min", most, None)):
                if bound:
                    limits = target.node.add(op_type="Constant", output=[f"{label}:{op} bounds"])
                    numbers = [bound if each == axis else free for each in range(rank)]
                    limits.attribute.add(name="value_ints", type=pb.AttributeProto.INTS).ints.extend(
                        2**31 if number is None else number for number in numbers
                    )
                    target.node.add(op_type=op, input=[shape, limits.output[0]], output=[f"{label}:{op}"])
                    shape = f"{label}:{op}"
            target.node.add(name=label, op_type="Reshape", input=[checked, shape], output=[f"{label}:0"])
            checked = f"{label}:0"
        return checked


def _tensor_of(value: ir.Value) -> torch.Tensor:
    """The module's own tensor, of which the exporter keeps no copy."""
    return getattr(value.const_value, "raw", None)
