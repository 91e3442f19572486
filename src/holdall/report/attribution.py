"""Which layer of the model, and which phase of a training step, each kernel call belongs to.

Exporters give nodes names such as `node_linear_28`, but weights keep those of their modules. So a call belongs to the
layer that its own name or its weights' names give, or else to that of the last call that it reads from.
"""

from __future__ import annotations

import re
from enum import StrEnum
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from holdall.compiler.lowered import Call, Lowered, Slot
from holdall.ir.graph import RECOMPUTED
from holdall.plan.problem import Home

NO_LAYER = "(inputs)"
_GRADIENTS = re.compile(r"(?:^|/)gradients(?:_\d+)?/")
_SEPARATORS = re.compile(r"[./]+")


class Phase(StrEnum):
    FORWARD = "forward"
    RECOMPUTED = "recomputed"
    BACKWARD = "backward"
    UPDATE = "update"


class Attribution(NamedTuple):
    """The layer and phase of each call, and the model's own weights, which leave out optimizer state."""

    layers: list[str]
    phases: list[Phase]
    weights: set[Slot]


def attribute(lowered: Lowered) -> Attribution:
    reads = [call.slots[: lowered.signatures[call.signature].input_count] for call in lowered.calls]
    phases = _phases(lowered.calls, reads)
    forward = (slots for slots, phase in zip(reads, phases, strict=True) if phase == Phase.FORWARD)
    weights = {slot for slots in forward for slot in slots if slot.home >= Home.HELD}
    return Attribution(_shortened(_layers(lowered.calls, reads, phases, weights)), phases, weights)


def _phases(calls: list[Call], reads: list[tuple[Slot, ...]]) -> list[Phase]:
    phases, from_gradients = [], set[Slot]()
    for call, slots in zip(calls, reads, strict=True):
        writes, phase = call.slots[len(slots) :], Phase.FORWARD
        if call.name.startswith("optimizer/") or any(slot.replaces for slot in writes):
            phase = Phase.UPDATE
        elif call.name.startswith(RECOMPUTED):
            phase = Phase.RECOMPUTED
        elif _GRADIENTS.search(call.name) or not from_gradients.isdisjoint(slots):
            phase = Phase.BACKWARD
        if phase in (Phase.BACKWARD, Phase.UPDATE):
            from_gradients.update(writes)
        phases.append(phase)
    return phases


def _layers(calls: list[Call], reads: list[tuple[Slot, ...]], phases: list[Phase], weights: set[Slot]) -> list[str]:
    module_of = cache(_module)
    modules = {module_of(slot.name) for slot in weights} - {""}
    of_slot = {slot: module_of(slot.name) if modules else slot.name for slot in weights}
    of_node: dict[str, str] = {}
    made_by: dict[Slot, int] = {}
    layers: list[str] = []
    for call, slots, phase in zip(calls, reads, phases, strict=True):
        node = _GRADIENTS.split(call.name.removeprefix(RECOMPUTED))[-1]
        layer = module_of(node) if phase == Phase.FORWARD and node.startswith("/") else ""
        if (named := module_of(node.partition("/")[0])) in modules:  # As in `fc_0.w_0@GRAD`.
            layer = named
        layer = layer or next((of_slot[slot] for slot in slots if of_slot.get(slot)), "")
        while phase != Phase.FORWARD and node and not layer:
            layer, node = of_node.get(node, ""), node.rpartition("/")[0]
        if not layer and (makers := [made_by[slot] for slot in slots if slot in made_by]):
            layer = layers[max(makers)]
        if layer and phase == Phase.FORWARD:
            of_node[node] = layer
            of_slot.update((slot, layer) for slot in slots if slot in weights and not of_slot[slot])
        if layer:
            made_by.update(dict.fromkeys(call.slots[len(slots) :], len(layers)))
        layers.append(layer)
    return layers


def _module(name: str) -> str:
    """A name's layer: `encoder.layer.3` for all in that block, and `encoder.norm` for `encoder.norm.weight`."""
    parts = _SEPARATORS.split(name.strip("/"))[:-1]
    number = next((index for index, part in enumerate(parts) if part.isdigit()), len(parts))
    return ".".join(parts[: number + 1])


def _shortened(layers: list[str]) -> list[str]:
    """The layers' names without the modules that hold them all. A number keeps the word before it."""
    paths = [layer.split(".") for layer in set(layers) if layer]
    levels = zip(*(path[: -2 if path[-1].isdigit() else -1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return [layer.split(".", shared)[-1] or NO_LAYER for layer in layers]
