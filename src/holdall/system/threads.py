"""How many threads this process may use, and with which instruction set."""

import math
import os
from pathlib import Path

from holdall import _native
from holdall.base.errors import InputError
from holdall.system import cgroups


def default_threads(root: Path = cgroups.ROOT) -> int:
    """The cores that the process may run on, or fewer if its CPU quota cannot keep them all busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in cgroups.folders("cpu", root):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [number for name in names for number in cgroups.read_numbers(folder / name)]:
            case [quota, period] if period > 0:
                cores = min(cores, math.ceil(quota / period))
    return max(cores, 1)


def new_team(workers: int) -> _native.Team:
    """Makes the kernels' threads. A wrong `HOLDALL_ISA` is reported here, where a command can show it."""
    if (name := os.environ.get("HOLDALL_ISA")) and name.lower() not in (known := _native.available_isas()):
        raise InputError(f"HOLDALL_ISA is {name!r}, but this machine has {', '.join(known)}; pick one or unset it")
    return _native.Team(workers)


def choose_isa() -> None:
    """Obeys `HOLDALL_ISA`. Without it the kernels use the best instruction set that the processor has."""
    if (name := os.environ.get("HOLDALL_ISA", "").lower()) in _native.available_isas():
        _native.select_isa(name)
