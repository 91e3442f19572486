"""What passes between PyTorch's compiler and a region.

AOTAutograd traces the joint graph, and deals with changed inputs and with outputs that are views. It expects a forward
and a backward graph in return. Ours is split anew for each size and budget, so it is given two that only describe
their results, and all that it saves for the backward pass is a ticket.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition

from holdall.base.errors import StateError
from holdall.torch.backend.joint import Joint
from holdall.torch.backend.regions import Ledger, Region, RegionCall

# PyTorch passes one dictionary of options to all the regions of one `torch.compile`. Its ledger keeps it alive.
_ledgers: WeakValueDictionary[int, Ledger] = WeakValueDictionary()


def compile_region(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, **others: Any
) -> Callable[..., Any]:
    """The entry point that `torch.compile` calls with each region of a model.

    The options are checked at each call instead, since PyTorch would wrap an error from here in one of its own.
    """
    options = options or others
    ledger = _ledgers.setdefault(id(options), Ledger(options))
    _inline_nested_regions(module)
    regions: list[Region] = []

    def partition(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **_: Any) -> Any:
        if not inputs:  # The body of a higher-order operator, which is one kernel to us.
            return default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs)
        regions.append(Region(Joint(joint, num_fwd_outputs), ledger))
        return _descriptions(regions[0].joint)

    trace = aot_autograd(
        partition_fn=partition,
        fw_compiler=lambda *_: _boxed(regions[0], _train_forward),
        bw_compiler=lambda *_: _boxed(regions[0], _train_backward),
        inference_compiler=lambda graph, _: _boxed(Region(Joint(graph), ledger), _infer),
    )
    with _spelling_out_lstms(module):
        compiled = trace(module, example_inputs)
    is_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in example_inputs if torch.is_tensor(x))
    return _following_outputs(compiled, ledger) if regions and is_plain else compiled


def _inline_nested_regions(module: fx.GraphModule) -> None:
    """Inlines each `nested_compile_region`, which would else be one kernel, with nothing inside it planned."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in list(each.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)):
                with each.graph.inserting_before(node):
                    node.replace_all_uses_with(each.graph.call_module(node.args[0].target, node.args[2:]))
                each.graph.erase_node(node)
            each.recompile()


def _spelling_out_lstms(module: fx.GraphModule) -> Any:
    """Turns oneDNN off for a module with an LSTM, whose workspace there has a size that no trace can tell."""
    if module.graph.find_nodes(op="call_function", target=torch.lstm):
        return torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None)
    return nullcontext()


def _descriptions(joint: Joint) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Two graphs that only describe their results, since DistributedDataParallel traces the next region on them."""

    def describing(values: Sequence[Any]) -> fx.GraphModule:
        graph = fx.Graph()
        nodes = [graph.placeholder(f"result_{index}") for index in range(len(values))]
        for node, value in zip(nodes, values, strict=True):
            node.meta["val"] = value
        graph.output([None if value is None else node for node, value in zip(nodes, values, strict=True)])
        return fx.GraphModule({}, graph)

    values = [each.meta["val"] if isinstance(each, fx.Node) else each for each in joint.results]
    return describing([*values[: joint.output_count], _ticket()]), describing(values[joint.output_count :])


def _ticket() -> torch.Tensor:
    """A tensor to save. It requires a gradient, so that PyTorch refuses a second derivative, which would be wrong."""
    return torch.empty(0, device="cpu", requires_grad=True)


def _boxed(region: Region, function: Callable[[Region, list[Any]], list[Any]]) -> Callable[..., Any]:
    def call(arguments: list[Any]) -> list[Any]:
        taken = arguments.copy()
        arguments.clear()
        with torch._C._DisableAutocast():  # The graph has its casts, whatever surrounds backward().
            return function(region, taken)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _infer(region: Region, inputs: list[Any]) -> list[Any]:
    return RegionCall(region, inputs).forward()


def _train_forward(region: Region, inputs: list[Any]) -> list[Any]:
    call, ticket = RegionCall(region, inputs), _ticket()
    ticket.untyped_storage().holdall_call = call  # It outlasts any detached alias.
    return [*call.forward(), ticket]


def _train_backward(_: Region, arguments: list[Any]) -> list[Any]:
    ticket, *tangents = arguments
    call: RegionCall | None = getattr(ticket.untyped_storage(), "holdall_call", None)
    if call is None:
        raise StateError("a saved-tensor hook copied what the holdall back end keeps; run this model outside the hook")
    return call.backward(tangents)


def _following_outputs(compiled: Callable[..., Any], ledger: Ledger) -> Callable[..., Any]:
    """Wraps a region so that an output that the loss does not use gets no tangent of zeros as large as itself."""

    def call(*inputs: Any) -> Any:
        first = torch.autograd._get_sequence_nr()
        outputs = compiled(*inputs)
        ledger.watch(outputs)  # AOTAutograd gives some a new version counter.
        for output in outputs:
            node = getattr(output, "grad_fn", None)
            if isinstance(node, torch.autograd.function.BackwardCFunction) and node._sequence_nr() >= first:
                node.set_materialize_grads(False)
        return outputs

    untraced: Callable[..., Any] = torch.compiler.disable(call)
    return untraced
