"""One execution of a plan: a forward pass, a pause, and a backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from holdall.plan.problem import Home
from holdall.plan.schedule import CallStep, Place, TransferStep, WaitStep
from holdall.torch.backend.joint import layouts_of
from holdall.torch.backend.passes import is_random
from holdall.torch.backend.plans import Action, RegionPlan
from holdall.torch.backend.problem import Call, writing_form
from holdall.torch.backend.swaps import Swapper


class RandomStates:
    """The generator's state at each random kernel's first call, so that a later one draws the same."""

    def __init__(self) -> None:
        self._states: dict[str, torch.Tensor] = {}

    @contextmanager
    def of(self, node: fx.Node) -> Iterator[None]:
        device = next((each.device for each in layouts_of(node)), torch.device("cpu"))
        generators: Any = torch if device.type == "cpu" else torch.get_device_module(device)
        where = () if device.type == "cpu" else (device,)
        now = generators.get_rng_state(*where)
        first = self._states.setdefault(node.name, now)
        if first is now:
            yield
            return
        generators.set_rng_state(first, *where)
        try:
            yield
        finally:
            generators.set_rng_state(now, *where)


def has_version(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_inference()


class Run:
    def __init__(self, plan: RegionPlan, inputs: Sequence[Any], random_states: RandomStates) -> None:
        self.plan, self._random_states = plan, random_states
        given = dict(zip(plan.problem.sized.inputs, inputs, strict=True))
        self._values = {index: given.get(node, node.meta.get("constant")) for node, index in plan.given.items()}
        self._swapper = Swapper(plan.problem.device.place)
        self._kept_outputs: set[StorageWeakRef] = set()
        self._watched: list[tuple[torch.Tensor, int]] = []

    def forward(self) -> list[Any]:
        outputs = self._perform(self.plan.forward)
        for index, value in self._values.items():
            if getattr(self.plan.buffers[index].owner, "home", None) == Home.OUTPUT and torch.is_tensor(value):
                # Autograd is about to tie the output to what holds this run, and that must not be a cycle.
                self._values[index] = value.detach()
                self._kept_outputs.add(StorageWeakRef(value.untyped_storage()))
        self.watch(outputs)
        return outputs

    def watch(self, outputs: Sequence[Any]) -> None:
        """Notes the version of each output that the backward pass reads."""
        for each in filter(has_version, outputs if self._kept_outputs else ()):
            if StorageWeakRef(each.untyped_storage()) in self._kept_outputs:
                self._watched.append((each.detach(), each._version))

    @property
    def is_intact(self) -> bool:
        """Whether the caller has left alone the outputs that the backward pass reads."""
        return all(output._version == version for output, version in self._watched)

    def backward(self, tangents: Sequence[Any]) -> list[Any]:
        for node, tangent in zip(self.plan.problem.sized.tangents, tangents, strict=True):
            self._values[self.plan.given[node]] = tangent
        self._watched.clear()
        return self._perform(self.plan.backward)

    def _perform(self, actions: Sequence[Action]) -> list[Any]:
        values, calls, results = self._values, self.plan.problem.calls, []
        for step, frees in actions:
            if isinstance(step, CallStep):
                call = calls[step.task.call]
                if call.node:
                    self._call(call, call.node, step)
                else:
                    results = list(fx.map_arg(call.results, self._operands(call, step).__getitem__))
            elif isinstance(step, TransferStep):
                to_host = self.plan.buffers[step.target].place == Place.SPILL
                values[step.target] = self._swapper.start(values.get(step.source), to_host)
            elif isinstance(step, WaitStep):
                self._swapper.wait(step.transfer)
            for index in frees:
                values.pop(index, None)
        return results

    def _operands(self, call: Call, step: CallStep) -> _Operands:
        return _Operands(zip(call.reads, map(self._values.__getitem__, step.buffers), strict=False))

    def _call(self, call: Call, node: fx.Node, step: CallStep) -> None:
        operands, written = self._operands(call, step), step.buffers[len(step.task.reads) :]
        kernel: Any = node.target
        arguments = fx.map_arg(node.args, operands.__getitem__)
        keywords = fx.map_arg(node.kwargs, operands.__getitem__) if node.kwargs else {}
        for operand, (_, read) in zip(call.overwritable, step.task.overwrites, strict=True):
            if step.buffers[read] == written[0] and (form := writing_form(node)):
                kernel, keywords = form[0], {**keywords, form[1]: operands[operand]}
        if is_random(node):
            with self._random_states.of(node):
                result = kernel(*arguments, **keywords)
        else:
            result = kernel(*arguments, **keywords)
        for each, index in zip(call.writes, written, strict=False):
            self._values[index] = result if each is node else result[each.args[1]]


class _Operands(dict[fx.Node, Any]):
    """The storages that one call reads. A view of them is taken when it is asked for."""

    def __missing__(self, view: Any) -> Any:
        self[view] = view.target(*fx.map_arg(view.args, self.__getitem__), **fx.map_arg(view.kwargs, self.__getitem__))
        return self[view]
