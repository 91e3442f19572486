"""A traced program as ONNX nodes, with what PyTorch's exporter leaves out because it exports for inference."""

from __future__ import annotations

import ast
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset18 as op
from onnxscript.optimizer import fold_constants

from holdall.formats.onnx.training import DOMAIN, STOP_GRADIENT

OPSET = 20
_aten = torch.ops.aten


@torch.library.custom_op(f"{DOMAIN}::stop_gradient", mutates_args=())
def _stop_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_stop_gradient.register_fake(torch.empty_like)
_STOP_GRADIENT = getattr(torch.ops, DOMAIN).stop_gradient.default


def translated(program: Any) -> ir.Model:
    """Translates a program to ONNX. Nothing is folded into a weight, so each keeps its name and layout."""
    _mark_stopped_gradients(program.graph_module)
    table = {
        _STOP_GRADIENT: _stopped,
        _aten.embedding.default: _embedding,
        _aten._native_batch_norm_legit_functional.default: _tracking_batch_norm,
        _aten._native_batch_norm_legit.no_stats: _batch_norm,
    }
    exported = torch.onnx.export(
        program, custom_translation_table=table, opset_version=OPSET, optimize=False, verbose=False
    )
    assert exported is not None
    model: ir.Model = exported.model
    passes.InlinePass()(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Shrink" and node.attributes.get_float("lambd") == 0:
            node.domain, node.op_type = DOMAIN, STOP_GRADIENT
            node.attributes.clear()
        node.name = _scoped_name(node)
        if node.op_type == "Dropout" and len(node.inputs) == 2:  # That of attention comes switched off.
            switch = ir.node("Constant", [], {"value": ir.tensor(True)})
            node.prepend(switch)
            node.resize_inputs(3)
            node.replace_input_with(2, switch.outputs[0])
    _simplify(model)
    return model


def _simplify(model: ir.Model) -> None:
    """Resolves sequences and drops what does nothing, with the weights hidden so that none is taken for a constant."""
    hidden = {value: value.const_value for value in model.graph.initializers.values()}
    for value in hidden:
        value.const_value = None
    fold_constants(model, should_fold=lambda _: False, onnx_shape_inference=False)
    for value, tensor in hidden.items():
        value.const_value = tensor
    passes.IdentityEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)


def _scoped_name(node: ir.Node) -> str:
    """Names a node after its module, as in `layer1.0.conv1/Conv`."""
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    path = scopes[-2].partition(".")[2] if len(scopes) > 1 else ""
    return f"{path}/{node.op_type}" if path else node.op_type


def _mark_stopped_gradients(module: Any) -> None:
    """Marks the results of `detach` and of `no_grad` blocks, which the exporter would treat like any other."""
    graph = module.graph
    for node in list(graph.nodes):
        stopped = [node] if node.target in (_aten.detach.default, _aten.detach_.default) else []
        if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
            stopped = list(node.users)
        for result in stopped:
            value, readers = result.meta.get("val"), list(result.users)
            if isinstance(value, torch.Tensor) and value.is_floating_point() and not any(map(_is_in_place, readers)):
                with graph.inserting_after(result):
                    marker = graph.call_function(_STOP_GRADIENT, (result,))
                marker.meta.update(result.meta)
                for reader in readers:
                    if reader.op != "output":
                        reader.replace_input_with(result, marker)
    module.recompile()


def _is_in_place(node: Any) -> bool:
    """Whether a node writes to its operand. It must then keep the tensor itself, which may be a buffer."""
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def _stopped(x: Any) -> Any:
    """An Identity that the exporter's passes leave alone, until `translated` gives it its own name."""
    return op.Shrink(x, lambd=0.0)


def _embedding(
    weight: Any, indices: Any, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    rows = op.Gather(weight, indices)
    if padding_idx < 0:
        return rows
    is_padding = op.Unsqueeze(op.Equal(indices, padding_idx), [-1])
    return op.Where(is_padding, _stopped(rows), rows)


def _normalized(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    """The result, and the batch's mean and biased variance, which is what a momentum of 0 leaves."""
    ones, zeros = (op.Expand(op.CastLike(number, x), op.Shape(x, start=1, end=2)) for number in (1.0, 0.0))
    scale, shift = ones if weight is None else weight, zeros if bias is None else bias
    return op.BatchNormalization(x, scale, shift, zeros, ones, epsilon=eps, momentum=0.0, training_mode=1)


def _batch_norm(x: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    y, mean, variance = _normalized(x, weight, bias, eps)
    return y, mean, op.Reciprocal(op.Sqrt(op.Add(variance, eps)))


def _tracking_batch_norm(
    x: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, momentum: float, eps: float
) -> Any:
    """Translates a batch norm that tracks the unbiased variance, as PyTorch does and ONNX does not."""
    y, mean, variance = _normalized(x, weight, bias, eps)
    count = op.CastLike(op.Div(op.Size(x), op.Size(running_mean)), x)
    unbiased = op.Mul(variance, op.Div(count, op.Sub(count, 1.0)))
    moved = (
        op.Add(op.Mul(old, 1.0 - momentum), op.Mul(new, float(momentum)))
        for old, new in ((running_mean, mean), (running_var, unbiased))
    )
    return y, mean, op.Reciprocal(op.Sqrt(op.Add(variance, eps))), *moved
