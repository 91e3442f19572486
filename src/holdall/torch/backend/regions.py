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

from holdall.base.errors import BudgetError, InputError, StateError
from holdall.base.recent import Recent
from holdall.base.units import Budget, format_size
from holdall.runtime.options import Options
from holdall.system.limits import auto_budget
from holdall.torch.backend import passes
from holdall.torch.backend.costs import Device, device_for
from holdall.torch.backend.joint import Joint, layouts_of
from holdall.torch.backend.plans import Planner, RegionPlan
from holdall.torch.backend.problem import Problem
from holdall.torch.backend.runs import RandomStates, Run, has_version

OPTIONS = ("budget", "spill")
STATE_COPIES = 3  # What "auto" leaves for each parameter: its gradient, and Adam's two moments.
CACHED_PLANNERS = 32


class Variant(NamedTuple):
    signature: Hashable
    inner: frozenset[int]  # The inputs that are not leaves.
    absent: frozenset[int]  # The tangents that do not come.
    swaps: bool
    replays: bool = False  # The caller has the outputs already.


class Ledger:
    """One budget, and the calls that hold part of it, oldest first."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.lock = threading.RLock()
        self.calls: WeakKeyDictionary[RegionCall, None] = WeakKeyDictionary()
        self._free: dict[torch.device, int] = {}

    def budget(self, device: torch.device, inputs: Sequence[Any]) -> Budget:
        """The budget, read at each call because PyTorch does not compile again when the options change."""
        if unknown := [name for name in self.options if name not in OPTIONS]:
            raise InputError(
                f"the holdall back end has no option {unknown[0]!r}; "
                f"it takes {' and '.join(OPTIONS)}, as in options={{'budget': '2GiB'}}"
            )
        budget = self.options.get("budget")
        if not isinstance(budget, str) or budget.strip().lower() != "auto":
            return Options(budget).budget_bytes()
        if device not in self._free:
            self._free[device] = _free_bytes(device, inputs)
        return self._free[device]

    def watch(self, outputs: Sequence[Any]) -> None:
        with self.lock:
            for call in self.calls:
                if call.run:
                    call.run.watch(outputs)

    def others(self, call: RegionCall) -> list[RegionCall]:
        return [each for each in self.calls if each is not call and each.region.device is call.region.device]

    def choose(self, call: RegionCall, planner: Planner, own_bytes: int, wished_bytes: int = 0) -> RegionPlan:
        """A plan that fits beside `own_bytes`, and beside `wished_bytes` instead unless being shed is cheaper."""
        if not isinstance(call.budget, int):
            return planner.smallest if call.budget else planner.fastest
        others = self.others(call)
        least = sum(each.lasting_bytes() for each in others) + own_bytes
        roomiest = planner.within(call.budget - least)
        if roomiest is None:
            raise call.refusal(call.budget, planner.smallest.peak_bytes + own_bytes, least - own_bytes)
        waiting = [each.run.plan for each in others if each.run]
        while True:
            room = call.budget - least - sum(each.waiting_bytes for each in waiting)
            plan = planner.within(room)
            if plan and (not waiting or plan.seconds <= roomiest.seconds + waiting[0].problem.forward_seconds):
                break
            del waiting[0]
        tighter = planner.within(room + own_bytes - wished_bytes) if wished_bytes > own_bytes else None
        if tighter and tighter.seconds <= plan.seconds + planner.problem.forward_seconds:
            plan = tighter
        self.make_room(call, plan.peak_bytes + own_bytes)
        return plan

    def make_room(self, call: RegionCall, needed: int) -> bool:
        """Sheds the oldest calls until `needed` bytes are free, if that can be done."""
        if not isinstance(call.budget, int):
            return True
        others = self.others(call)
        held = [each.held_bytes() for each in others]
        for index, each in enumerate(others):
            if each.run and sum(held) + needed > call.budget:
                each.shed(sum(held[index + 1 :]) + needed)
                held[index] = each.held_bytes()
        return sum(held) + needed <= call.budget


def _free_bytes(device: torch.device, inputs: Sequence[Any]) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = (torch.cuda.mem_get_info(device)[0] + cached) * 4 // 5  # The rest is for the allocator's fragmentation.
    else:
        free = auto_budget()
    trained = sum(each.nbytes for each in inputs if isinstance(each, torch.nn.Parameter) and each.requires_grad)
    return max(free - STATE_COPIES * trained, 0)


class Region:
    """A part of a model that PyTorch traced as one graph, with a planner for each variant that has been called."""

    def __init__(self, joint: Joint, ledger: Ledger) -> None:
        self.joint, self.ledger, self.device = joint, ledger, device_for(joint.device)
        self.headroom = Fraction(0)  # For later regions, over the bytes of the outputs, so that it holds at any size.
        self._planners: Recent[Variant, Planner] = Recent(CACHED_PLANNERS)

        # Until a backward pass shows: tangents come for the scalars, and unless one is the loss, for the first array.
        arrays = [index for index, node in enumerate(joint.tangents) if getattr(node.meta.get("val"), "ndim", 0)]
        has_loss = len(arrays) < len(joint.tangents) and joint.returns_its_loss()
        self.absent = frozenset(arrays if has_loss else arrays[1:])
        self.is_guessing = bool(self.absent) and not has_loss

    def planner(self, inputs: Sequence[Any], variant: Variant) -> Planner:
        if variant not in self._planners:
            self._planners[variant] = Planner(self._problem(inputs, variant), variant.swaps)
        return self._planners.use(variant)

    def _problem(self, inputs: Sequence[Any], variant: Variant) -> Problem:
        sized = self.joint.sized(inputs)
        passes.drop_tangents(sized, variant.absent)
        if variant.replays:
            passes.drop_outputs(sized)
        passes.fuse_cross_entropy(sized)
        passes.prune(sized, keeps_effects=not variant.replays)
        return Problem(sized, self.device, variant.inner)


class RegionCall:
    """One call of a region, from its forward pass until autograd lets go of it."""

    def __init__(self, region: Region, inputs: list[Any]) -> None:
        self.region, self._inputs, self._random_states = region, inputs, RandomStates()
        self.budget = region.ledger.budget(region.device.place, inputs)
        inner = frozenset(index for index, each in enumerate(inputs) if not getattr(each, "is_leaf", True))
        swaps = bool(region.ledger.options.get("spill", True))
        self._variant = Variant(region.joint.signature(inputs), inner, region.absent, swaps)
        self.run: Run | None = None
        self._outputs: dict[StorageWeakRef, int] = {}
        self._copied_bytes = 0
        self._versions: dict[int, int] = {}

    def lasting_bytes(self) -> int:
        """The bytes that shedding does not free."""
        return self._copied_bytes + sum(size for storage, size in self._outputs.items() if not storage.expired())

    def held_bytes(self) -> int:
        return self.lasting_bytes() + (self.run.plan.waiting_bytes if self.run else 0)

    def shed(self, wanted_bytes: int) -> None:
        assert self.run
        wanted = Fraction(wanted_bytes, self.run.plan.problem.output_bytes + 1)
        self.region.headroom, self.run = max(self.region.headroom, wanted), None

    def refusal(self, budget: int, own_bytes: int, earlier_bytes: int) -> BudgetError:
        minimum = own_bytes + earlier_bytes
        message = f"the budget is {format_size(budget)}, but the plan of budget='min' takes {format_size(minimum)}"
        ways_out = "raise the budget or use a smaller batch"
        if earlier_bytes:
            message += f", of which {format_size(earlier_bytes)} are outputs that wait for a backward pass"
            ways_out = "raise the budget, use a smaller batch, or evaluate under torch.no_grad()"
        if self.region.is_guessing and (safe := self._least_for_every_output() + earlier_bytes) > minimum:
            message, minimum = f"{message}, or {format_size(safe)} if the loss uses every output", safe
        return BudgetError(f"{message}; {ways_out}", minimum)

    def _least_for_every_output(self) -> int:
        """The smallest budget if the loss uses every output. The first such step runs forward twice."""
        variant = self._variant._replace(absent=frozenset())
        first, later = (self.region.planner(self._inputs, variant._replace(replays=each)) for each in (True, False))
        peak_bytes = max(first.smallest.peak_bytes + later.problem.output_bytes, later.smallest.peak_bytes)
        return peak_bytes + self._copied_bytes + _tangent_bytes(later.problem, variant.absent)

    def forward(self) -> list[Any]:
        region, ledger, inputs = self.region, self.region.ledger, self._inputs
        with ledger.lock:
            planner = region.planner(inputs, self._variant)
            problem = planner.problem
            changed = region.joint.changed_inputs if region.joint.tangents else []
            self._copied_bytes = sum(region.device.bytes_of(layouts_of(problem.sized.inputs[x])) for x in changed)
            tangent_bytes = _tangent_bytes(problem, self._variant.absent)
            wished = self._copied_bytes + math.ceil(region.headroom * (problem.output_bytes + 1))
            plan = ledger.choose(self, planner, self._copied_bytes + tangent_bytes, wished)
            for index in changed:
                inputs[index] = inputs[index].clone()
            run = Run(plan, inputs, self._random_states)
            outputs = run.forward()
            if region.joint.tangents:
                self._versions = {index: x._version for index, x in enumerate(inputs) if has_version(x)}
                given = _storage_bytes(region.device, inputs) if any(map(torch.is_tensor, outputs)) else {}
                self._outputs = {x: n for x, n in _storage_bytes(region.device, outputs).items() if x not in given}
                self.run, ledger.calls[self] = run, None
            return outputs

    def backward(self, tangents: Sequence[Any]) -> list[Any]:
        region, ledger = self.region, self.region.ledger
        absent = frozenset(
            index
            for index, each in enumerate(tangents)
            if each is None and "token" not in region.joint.tangents[index].name
        )
        with ledger.lock:
            region.absent, region.is_guessing = absent, False
            own_bytes = self._copied_bytes + sum(_storage_bytes(region.device, tangents).values())
            run, self.run = self.run, None
            usable = run and run.is_intact and absent == self._variant.absent
            if run and usable and ledger.make_room(self, run.plan.peak_bytes + own_bytes):
                self._require_unchanged(run.plan, forward=False)
                return run.backward(tangents)
            del run
            planner = region.planner(self._inputs, self._variant._replace(absent=absent, replays=True))
            plan = ledger.choose(self, planner, own_bytes + self.lasting_bytes() - self._copied_bytes)
            self._require_unchanged(plan, forward=True)
            run = Run(plan, self._inputs, self._random_states)
            run.forward()
            return run.backward(tangents)

    def _require_unchanged(self, plan: RegionPlan, forward: bool) -> None:
        for index, version in self._versions.items():
            if self._inputs[index]._version == version:
                continue
            buffer = plan.given.get(plan.problem.sized.inputs[index])
            if buffer is not None and (forward or buffer in plan.read_backward):
                raise StateError(
                    f"an input, parameter or buffer of shape {tuple(self._inputs[index].shape)} was changed in place "
                    "after the forward pass, and the backward pass needs it; change a copy, or wait for backward()"
                )


def _tangent_bytes(problem: Problem, absent: frozenset[int]) -> int:
    coming = (node for index, node in enumerate(problem.sized.tangents) if index not in absent)
    return sum(problem.device.bytes_of(layouts_of(node)) for node in coming)


def _storage_bytes(device: Device, values: Sequence[Any]) -> dict[StorageWeakRef, int]:
    storages = (each.untyped_storage() for each in values if torch.is_tensor(each) and each.device == device.place)
    return {StorageWeakRef(each): device.block_bytes(each.nbytes()) for each in storages}
