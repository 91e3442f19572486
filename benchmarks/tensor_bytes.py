"""The bytes of PyTorch's tensors over time, as its own allocator reports them to its profiler."""

import itertools

import torch
from torch._C._profiler import _EventType
from torch.profiler import ProfilerActivity, profile


def allocations(work, device):
    """Each (address, bytes) that `work` takes on the device, or with negative bytes gives back, in order."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        work()
    events, stack = [], list(profiler.profiler.kineto_results.experimental_event_tree())
    while stack:
        event = stack.pop()
        stack += event.children
        if event.tag == _EventType.Allocation and event.extra_fields.device.type == torch.device(device).type:
            events.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
    return [event[1:] for event in sorted(events)]


def activation_peak(step, parameters, device):
    """The most bytes that a step holds at once, kernels' working space included, apart from the new gradients."""
    parameters = list(parameters)
    for parameter in parameters:
        parameter.grad = None
    changes, latest = [], {}
    for address, size in allocations(step, device):
        if size > 0:
            latest[address] = len(changes)
        if size > 0 or latest.pop(address, None) is not None:
            changes.append(size)
    for parameter in parameters:
        if parameter.grad is not None and (address := parameter.grad.untyped_storage().data_ptr()) in latest:
            changes[latest[address]] = 0
    return max(itertools.accumulate(changes), default=0)
