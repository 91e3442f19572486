"""The regions of one compiled model, and how they share its budget.

A graph break makes several regions, whose forward passes all wait for their backward passes at once. When a later one
needs the room, an earlier one is shed: it keeps only its inputs, and runs forward again when its tangents come. It then
remembers how much was asked of it, and leaves that free from the next step on, if that is the cheaper way.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from holdall.budget import format_size
from holdall.errors import BudgetError, StateError
from holdall.runtime.options import Budget
from holdall.torch.backend import passes
from holdall.torch.backend.costs import Device, device_for
from holdall.torch.backend.joint import Joint, layouts_of
from holdall.torch.backend.plans import Plan, Planner
from holdall.torch.backend.problem import Problem
from holdall.torch.backend.runs import Draws, Run

REMEMBERED_GRAPHS = 32


class Variant(NamedTuple):
    signature: Hashable
    absent: frozenset[int]  # The tangents that do not come.
    replays: bool  # The caller has the outputs already.


class Ledger:
    """One budget, and the calls that hold part of it, oldest first."""

    def __init__(self, budget: Budget, options: Mapping[str, Any]) -> None:
        self.budget, self.options = budget, options
        self.lock = threading.RLock()
        self.calls: WeakKeyDictionary[Pending, None] = WeakKeyDictionary()

    def others(self, call: Pending) -> list[Pending]:
        return [each for each in self.calls if each is not call and each.region.device is call.region.device]

    def choose(self, call: Pending, planner: Planner, own_bytes: int, wished_bytes: int = 0) -> Plan:
        """A plan that fits beside `own_bytes`, and beside `wished_bytes` instead unless being shed is cheaper."""
        if not isinstance(self.budget, int):
            return planner.smallest if self.budget else planner.fastest
        others = self.others(call)
        least = sum(each.lasting_bytes() for each in others) + own_bytes
        roomiest = planner.within(self.budget - least)
        if roomiest is None:
            raise _refusal(self.budget, least + planner.smallest.peak_bytes, least - own_bytes)
        waiting = [each.run.plan for each in others if each.run]
        while True:
            room = self.budget - least - sum(each.waiting_bytes for each in waiting)
            plan = planner.within(room)
            if plan and (not waiting or plan.seconds <= roomiest.seconds + waiting[0].problem.forward_seconds):
                break
            del waiting[0]
        tighter = planner.within(room + own_bytes - wished_bytes) if wished_bytes > own_bytes else None
        if tighter and tighter.seconds <= plan.seconds + planner.problem.forward_seconds:
            plan = tighter
        self.make_room(call, plan.peak_bytes + own_bytes)
        return plan

    def make_room(self, call: Pending, needed: int) -> bool:
        """Sheds the oldest calls until `needed` bytes are free, if that can be done."""
        if not isinstance(self.budget, int):
            return True
        others = self.others(call)
        held = [each.held_bytes() for each in others]
        for index, each in enumerate(others):
            if each.run and sum(held) + needed > self.budget:
                each.shed(sum(held[index + 1 :]) + needed)
                held[index] = each.held_bytes()
        return sum(held) + needed <= self.budget


def _refusal(budget: int, minimum: int, earlier_bytes: int) -> BudgetError:
    message = f"the budget is {format_size(budget)}, but the smallest plan found takes {format_size(minimum)}"
    if not earlier_bytes:
        return BudgetError(f"{message}; raise the budget or use a smaller batch", minimum)
    return BudgetError(
        f"{message}, of which {format_size(earlier_bytes)} are outputs that wait for a backward pass; raise the "
        "budget, use a smaller batch, or evaluate under torch.no_grad()",
        minimum,
    )


class Region:
    def __init__(self, joint: Joint, ledger: Ledger) -> None:
        self.joint, self.ledger, self.device = joint, ledger, device_for(joint.device)
        self.absent = _likely_absent(joint)
        self.headroom = Fraction(0)  # For later regions, over the bytes of the outputs, so that it holds at any size.
        self._leaves: frozenset[int] | None = None
        self._planners: dict[Variant, Planner] = {}

    def planner(self, inputs: Sequence[Any], absent: frozenset[int], replays: bool = False) -> Planner:
        variant = Variant(self.joint.signature(inputs), absent, replays)
        swaps = bool(self.ledger.options.get("spill", True))
        planner = self._planners.pop(variant, None) or Planner(self._problem(inputs, variant), swaps)
        self._planners[variant] = planner
        if len(self._planners) > REMEMBERED_GRAPHS:
            del self._planners[next(iter(self._planners))]
        return planner

    def _problem(self, inputs: Sequence[Any], variant: Variant) -> Problem:
        if self._leaves is None:
            self._leaves = frozenset(index for index, each in enumerate(inputs) if getattr(each, "is_leaf", True))
        sized = self.joint.sized(inputs)
        passes.without_tangents(sized, variant.absent)
        if variant.replays:
            passes.without_outputs(sized)
        passes.with_lean_cross_entropy(sized)
        passes.pruned(sized, keeps_effects=not variant.replays)
        return Problem(sized, self.device, self._leaves)


def _likely_absent(joint: Joint) -> frozenset[int]:
    """A guess for the first step: a scalar output is the loss, and otherwise the first output leads to it."""
    ranks = [getattr(node.meta.get("val"), "ndim", 0) for node in joint.tangents]
    return frozenset(index for index, rank in enumerate(ranks) if rank and (0 in ranks or index))


class Pending:
    """One call of a region, from its forward pass until autograd lets go of it."""

    def __init__(self, region: Region, inputs: list[Any]) -> None:
        self.region, self._inputs, self._absent, self._draws = region, inputs, region.absent, Draws()
        self.run: Run | None = None
        self._outputs: dict[StorageWeakRef, int] = {}
        self._copied_bytes = 0
        self._versions: dict[int, int] = {}

    def lasting_bytes(self) -> int:
        """What shedding does not free."""
        return self._copied_bytes + sum(size for storage, size in self._outputs.items() if not storage.expired())

    def held_bytes(self) -> int:
        return self.lasting_bytes() + (self.run.plan.waiting_bytes if self.run else 0)

    def shed(self, wanted_bytes: int) -> None:
        assert self.run
        wanted = Fraction(wanted_bytes, self.run.plan.problem.output_bytes + 1)
        self.region.headroom, self.run = max(self.region.headroom, wanted), None

    def forward(self) -> list[Any]:
        region, ledger, inputs = self.region, self.region.ledger, self._inputs
        with ledger.lock:
            planner = region.planner(inputs, self._absent)
            problem = planner.problem
            changed = region.joint.changed_inputs if region.joint.tangents else []
            self._copied_bytes = sum(region.device.bytes_of(layouts_of(problem.sized.inputs[x])) for x in changed)
            coming = (node for index, node in enumerate(problem.sized.tangents) if index not in self._absent)
            tangent_bytes = sum(region.device.bytes_of(layouts_of(node)) for node in coming)
            wished = self._copied_bytes + math.ceil(region.headroom * (problem.output_bytes + 1))
            plan = ledger.choose(self, planner, self._copied_bytes + tangent_bytes, wished)
            for index in changed:
                inputs[index] = inputs[index].clone()
            run = Run(plan, inputs, self._draws)
            outputs = run.forward()
            if region.joint.tangents:
                self._versions = {index: x._version for index, x in enumerate(inputs) if _has_version(x)}
                given = _storage_bytes(region.device, inputs) if any(map(torch.is_tensor, outputs)) else {}
                self._outputs = {x: n for x, n in _storage_bytes(region.device, outputs).items() if x not in given}
                self.run, ledger.calls[self] = run, None
            return outputs

    def backward(self, tangents: Sequence[Any]) -> list[Any]:
        region, ledger = self.region, self.region.ledger
        region.absent = frozenset(
            index
            for index, each in enumerate(tangents)
            if each is None and "token" not in region.joint.tangents[index].name
        )
        with ledger.lock:
            own_bytes = self._copied_bytes + sum(_storage_bytes(region.device, tangents).values())
            run, self.run = self.run, None
            usable = run and run.is_intact and region.absent == self._absent
            if run and usable and ledger.make_room(self, run.plan.peak_bytes + own_bytes):
                self._require_unchanged(run.plan, forward=False)
                return run.backward(tangents)
            del run
            planner = region.planner(self._inputs, region.absent, replays=True)
            plan = ledger.choose(self, planner, own_bytes + self.lasting_bytes() - self._copied_bytes)
            self._require_unchanged(plan, forward=True)
            run = Run(plan, self._inputs, self._draws)
            run.forward()
            return run.backward(tangents)

    def _require_unchanged(self, plan: Plan, forward: bool) -> None:
        for index, version in self._versions.items():
            if self._inputs[index]._version == version:
                continue
            buffer = plan.given.get(plan.problem.sized.inputs[index])
            if buffer is not None and (forward or buffer in plan.read_backward):
                raise StateError(
                    f"an input or parameter of shape {tuple(self._inputs[index].shape)} was changed in place after "
                    "the forward pass, and the backward pass needs it; change a copy, or change it after backward()"
                )


def _has_version(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_inference()


def _storage_bytes(device: Device, values: Sequence[Any]) -> dict[StorageWeakRef, int]:
    storages = (each.untyped_storage() for each in values if torch.is_tensor(each) and each.device == device.place)
    return {StorageWeakRef(each): device.block_bytes(each.nbytes()) for each in storages}
