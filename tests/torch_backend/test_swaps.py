"""Swapping on a CPU, by the code that swaps on CUDA, against a side stream that is as late as it may be."""

import dataclasses
from collections import deque

import pytest
import torch
from backend_harness import Stack, Twins
from torch.overrides import TorchFunctionMode

from holdall import _native
from holdall.plan.costs import DiskCosts
from holdall.plan.schedule import WaitStep
from holdall.plan.scheduler import Scheduler
from holdall.torch.backend import regions, swaps


class LateStreams(TorchFunctionMode):
    """Stands for `torch.cuda` and both its streams. A copy's target holds NaNs until the copy is waited for."""

    def __init__(self):
        super().__init__()
        self.queue, self.started, self.may_start, self.most_in_flight = deque(), 0, False, 0

    def Stream(self, *_):
        return self

    current_stream = stream = Stream

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function is torch.Tensor.copy_ and self.may_start
        args[0].fill_(255)
        self.queue.append(args)
        self.started, self.may_start = self.started + 1, False
        self.most_in_flight = max(self.most_in_flight, len(self.queue))

    def wait_stream(self, _):
        self.may_start = True

    def record_event(self):
        return self.started

    def wait_event(self, event):
        while self.started - len(self.queue) < event:
            torch.Tensor.copy_(*self.queue.popleft())


@pytest.fixture
def streams(monkeypatch):
    streams, cpu = LateStreams(), regions.device_for(torch.device("cpu"))
    linked = dataclasses.replace(cpu, link=DiskCosts(read=1e-10, write=1e-10, run=1e-6, takes_a_core=False))
    monkeypatch.setattr(regions, "device_for", lambda _: linked)
    monkeypatch.setattr(swaps, "_streams_of", lambda _: streams)
    return streams


def swapping(share):
    """Host memory is the device's own here, so the peak says nothing."""
    twins, x = Twins(Stack(dropout=0.1), "cpu"), torch.randn(2048, 32)
    twins.compile(int(twins.eager_peak(x) * share) if share else "min").budget = None
    return twins, x


@pytest.mark.parametrize("share", [0.5, 0.3, None])
def test_swapped_values_are_waited_for(streams, share):
    twins, x = swapping(share)
    twins.check(x)
    assert streams.started >= 8 and not streams.queue
    assert streams.most_in_flight > 1 or share is None


def test_memory_is_not_given_back_under_a_copy_when_a_run_is_dropped(streams):
    swapper = swaps.Swapper(torch.device("cpu"))
    swapper.start(torch.ones(4), to_host=True)
    assert streams.queue
    del swapper
    assert not streams.queue


def test_without_the_waits_the_stand_in_gives_wrong_gradients(streams, monkeypatch):
    monkeypatch.setattr(swaps.Swapper, "wait", lambda *_: None)
    twins, x = swapping(0.3)
    with pytest.raises(AssertionError, match="not close"):
        twins.check(x)


def test_the_verifier_refuses_a_plan_that_lacks_a_wait(streams, monkeypatch):
    finish = Scheduler.finish

    def careless(scheduler):
        schedule = finish(scheduler)
        waits = [step for step in schedule.steps if isinstance(step, WaitStep)]
        schedule.steps = [step for step in schedule.steps if step not in waits[:-1]]
        return schedule

    monkeypatch.setattr(Scheduler, "finish", careless)
    twins, x = swapping(0.3)
    with pytest.raises(_native.PlanBug, match="in flight"):
        twins.compiled(x)
