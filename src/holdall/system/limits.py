"""The memory that this machine, its container and `ulimit` leave to the process."""

import os
import resource
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from holdall.base.units import MIB
from holdall.system import cgroups

SMALLEST_MARGIN_BYTES = 16 * MIB
MARGIN_SHARE = 20  # A twentieth of the room is left for page tables, dirty pages and neighbours.
HEAP_SPACE_BYTES = 64 * MIB  # The addresses that glibc reserves for the heap of a thread that allocates.
DEFAULT_STACK_BYTES = 8 * MIB

_peak_with_children = 0


def auto_budget(root: Path = cgroups.ROOT, *, threads: int = 1, own_bytes: int = 0, mapped_bytes: int = 0) -> int:
    """The bytes that this process can take now, on top of what it holds.

    Args:
        threads: How many are yet to start. `ulimit` counts each one's whole stack.
        own_bytes: Memory that the caller holds, and that the budget is to include.
        mapped_bytes: The same for mappings of files, which only `ulimit -v` counts as taken.
    """
    rooms = [room + own_bytes for room in (_machine_room(root), *_container_rooms(root))]
    for limit, key, held_bytes in (
        (resource.RLIMIT_DATA, "VmData", own_bytes),
        (resource.RLIMIT_AS, "VmSize", own_bytes + mapped_bytes - HEAP_SPACE_BYTES),
    ):
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            taken_bytes = cgroups.read_table(root / "proc/self/status").get(key, 0) * 1024
            rooms.append(most - taken_bytes + held_bytes - threads * _stack_bytes())
    room = min(rooms)
    return max(room - max(room // MARGIN_SHARE, SMALLEST_MARGIN_BYTES), 0)


def free_memory(root: Path = cgroups.ROOT) -> int:
    """The bytes that the machine and the container have left now, with no margin."""
    return max(min([_machine_room(root), *_container_rooms(root)]), 0)


def has_ulimit() -> bool:
    """Whether `ulimit -v` or `-d` bounds this process's memory."""
    return any(resource.getrlimit(x)[0] != resource.RLIM_INFINITY for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA))


def _stack_bytes() -> int:
    size = resource.getrlimit(resource.RLIMIT_STACK)[0]
    return DEFAULT_STACK_BYTES if size == resource.RLIM_INFINITY else size


def _machine_room(root: Path) -> int:
    kibibytes = cgroups.read_table(root / "proc/meminfo").get("MemAvailable")
    if kibibytes is None:  # The system does not say what it could reclaim, so half is left to it.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return kibibytes * 1024


def _container_rooms(root: Path) -> Iterator[int]:
    for folder in cgroups.folders("memory", root):
        stats = cgroups.read_table(folder / "memory.stat")
        # Version 1 counts the groups below only under `total_`.
        cache = sum(stats.get(f"total_{name}", stats.get(name, 0)) for name in ("active_file", "inactive_file"))
        used = sum(_numbers(folder, "memory.current", "memory.usage_in_bytes"))
        held = max(used - cache - stats.get("slab_reclaimable", 0), 0)
        yield from (limit - held for limit in _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes"))
        if (inherited := stats.get("hierarchical_memory_limit")) is not None:  # A container cannot see those above it.
            yield inherited - held


def _numbers(folder: Path, *names: str) -> list[int]:
    return [number for name in names for number in cgroups.read_numbers(folder / name)]


def _status_bytes(key: str) -> int:
    if kibibytes := cgroups.read_table(Path("/proc/self/status")).get(key):
        return kibibytes * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def count_children(process_ids: Sequence[int]) -> None:
    """Counts children that are about to end in the peak of this process, since a container counts them too."""
    global _peak_with_children
    peaks = (cgroups.read_table(Path(f"/proc/{each}/status")).get("VmHWM", 0) * 1024 for each in process_ids)
    if nbytes := sum(peaks):
        _peak_with_children = max(_peak_with_children, current_resident_bytes() + nbytes)


def peak_resident_bytes() -> int:
    """The most that this process has had resident, with the children that were counted."""
    return max(_status_bytes("VmHWM"), _peak_with_children)


def current_resident_bytes() -> int:
    return _status_bytes("VmRSS")
