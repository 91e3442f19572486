"""What passes between PyTorch's compiler and a region.

AOTAutograd traces the joint graph, and deals with changed inputs and with outputs that are views. It expects a forward
and a backward graph in return. Ours is split anew for each size and budget, so it is given two that only describe
their results, and all that it saves for the backward pass is a ticket.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition

from holdall.budget import auto_budget
from holdall.errors import InputError, StateError
from holdall.runtime.options import Options
from holdall.torch.backend.joint import Joint
from holdall.torch.backend.regions import Ledger, Pending, Region

OPTIONS = ("budget", "spill")
STATE_COPIES = 3  # What "auto" leaves for each parameter: its gradient, and Adam's two moments.

# PyTorch passes one dictionary of options to all the regions of one `torch.compile`. Its ledger keeps it alive.
_ledgers: WeakValueDictionary[int, Ledger] = WeakValueDictionary()


def compile_region(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    try:
        ledger = _ledger_for(options or {}, example_inputs)
    except InputError as error:
        return _raising(str(error))  # From here, PyTorch would wrap it in an error of its own.
    regions: list[Region] = []

    def partition(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **_: Any) -> Any:
        if not inputs:  # The body of a higher-order operator, which is one kernel to us.
            return default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs)
        regions.append(Region(Joint(joint, num_fwd_outputs), ledger))
        return _descriptions(regions[0].joint)

    compiled = aot_autograd(
        partition_fn=partition,
        fw_compiler=lambda *_: _boxed(regions[0], _train_forward),
        bw_compiler=lambda *_: _boxed(regions[0], _train_backward),
        inference_compiler=lambda graph, _: _boxed(Region(Joint(graph), ledger), _infer),
    )(module, example_inputs)
    is_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in example_inputs if torch.is_tensor(x))
    return _sparing_zeros(compiled) if regions and is_plain else compiled


def _ledger_for(options: Mapping[str, Any], example_inputs: Sequence[Any]) -> Ledger:
    if unknown := [name for name in options if name not in OPTIONS]:
        raise InputError(f"the holdall back end has no option {unknown[0]!r}; it takes {' and '.join(OPTIONS)}")
    ledger = _ledgers.get(id(options))
    if ledger is None:
        budget = options.get("budget")
        if isinstance(budget, str) and budget.strip().lower() == "auto":
            budget = _free_bytes([each for each in example_inputs if torch.is_tensor(each)])
        ledger = _ledgers[id(options)] = Ledger(Options(budget).budget_bytes(), options)
    return ledger


def _free_bytes(tensors: Sequence[torch.Tensor]) -> int:
    device = next((each.device for each in tensors if each.is_cuda), None)
    free = auto_budget()
    if device:
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = (torch.cuda.mem_get_info(device)[0] + cached) * 4 // 5  # The rest is for the allocator's gaps.
    trained = sum(each.nbytes for each in tensors if isinstance(each, torch.nn.Parameter) and each.requires_grad)
    return max(free - STATE_COPIES * trained, 0)


def _raising(message: str) -> Callable[..., Any]:
    def refuse(*_: Any) -> None:
        raise InputError(message)

    return refuse


def _descriptions(joint: Joint) -> tuple[fx.GraphModule, fx.GraphModule]:
    def describing(results: Sequence[Any], tickets: int) -> fx.GraphModule:
        graph = fx.Graph()
        nodes = [graph.placeholder(f"result_{index}") for index in range(len(results) + tickets)]
        for node in nodes:
            node.meta["val"] = None
        graph.output([None if each is None else node for node, each in zip(nodes, [*results, True], strict=False)])
        return fx.GraphModule({}, graph)

    return describing(joint.results[: joint.output_count], 1), describing(joint.results[joint.output_count :], 0)


def _boxed(region: Region, function: Callable[[Region, list[Any]], list[Any]]) -> Callable[..., Any]:
    def call(arguments: list[Any]) -> list[Any]:
        taken = arguments.copy()
        arguments.clear()
        return function(region, taken)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _infer(region: Region, inputs: list[Any]) -> list[Any]:
    return Pending(region, inputs).forward()


def _train_forward(region: Region, inputs: list[Any]) -> list[Any]:
    call, ticket = Pending(region, inputs), torch.empty(0, device="cpu")
    ticket.untyped_storage().holdall_call = call  # It outlasts any detached alias.
    return [*call.forward(), ticket]


def _train_backward(_: Region, arguments: list[Any]) -> list[Any]:
    ticket, *tangents = arguments
    call: Pending | None = getattr(ticket.untyped_storage(), "holdall_call", None)
    if call is None:
        raise StateError("a saved-tensor hook copied what the holdall back end keeps; run this model outside the hook")
    return call.backward(tangents)


def _sparing_zeros(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """An output that the loss does not use would otherwise get a tangent of zeros, as large as itself."""

    def call(*inputs: Any) -> Any:
        first = torch.autograd._get_sequence_nr()
        outputs = compiled(*inputs)
        for output in outputs:
            node = getattr(output, "grad_fn", None)
            if isinstance(node, torch.autograd.function.BackwardCFunction) and node._sequence_nr() >= first:
                node.set_materialize_grads(False)
        return outputs

    untraced: Callable[..., Any] = torch.compiler.disable(call)
    return untraced
