"""Copies between a device and pinned host memory, on a stream beside the one that computes."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any

import torch


def _streams_of(device: torch.device) -> Any:
    return torch.get_device_module(device)


@functools.cache
def _side_stream(streams: Any, device: torch.device) -> Any:
    return streams.Stream(device)


class Swapper:
    """Runs copies in the order in which they start, and holds both ends of each until it has been waited for.

    All device memory is taken and given back on the computing stream, so the allocator can reuse it at once.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = _streams_of(device)
        self._in_flight: deque[tuple[Any, torch.Tensor, torch.Tensor]] = deque()
        self._finished = 0

    def start(self, value: Any, to_host: bool) -> Any:
        """Starts a copy, and returns the value as it will be. One that is no tensor on the device stays as it is."""
        main, side = self._streams.current_stream(self._device), _side_stream(self._streams, self._device)
        moves = isinstance(value, _OnHost) or (isinstance(value, torch.Tensor) and value.device == self._device)
        if not moves:
            self._in_flight.append((side.record_event(), torch.empty(0), torch.empty(0)))
            return value
        if to_host:
            source = _bytes_of(value)
            target = torch.empty(len(source), dtype=torch.uint8, device="cpu", pin_memory=self._device.type != "cpu")
            moved = _OnHost(target, value)
        else:
            source = value.memory
            target = torch.empty(len(source), dtype=torch.uint8, device=self._device)
            moved = value.over(target)
        side.wait_stream(main)  # For the source to be written, or for the target's last owner to finish with it.
        with self._streams.stream(side):
            target.copy_(source, non_blocking=True)
        self._in_flight.append((side.record_event(), source, target))
        return moved

    def wait(self, transfer: int) -> None:
        """Holds back later kernels until the transfer of this number is done."""
        self._streams.current_stream(self._device).wait_event(self._in_flight[transfer - self._finished][0])
        while self._finished <= transfer:
            self._in_flight.popleft()
            self._finished += 1

    def __del__(self) -> None:
        if self._in_flight:  # A forward pass may never get its backward pass.
            self.wait(self._finished + len(self._in_flight) - 1)


class _OnHost:
    def __init__(self, memory: torch.Tensor, like: torch.Tensor) -> None:
        self.memory = memory
        self._dtype, self._geometry = like.dtype, (like.storage_offset(), like.shape, like.stride())

    def over(self, memory: torch.Tensor) -> torch.Tensor:
        return memory.new_empty(0, dtype=self._dtype).set_(memory.untyped_storage(), *self._geometry)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
