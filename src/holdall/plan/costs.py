"""The one model of time by which tiling, recomputing and spilling are compared.

Its figures are those of a nominal machine and are never measured, so that one problem always gives one plan.
Only their ratios matter.
"""

from dataclasses import dataclass

import numpy as np

from holdall import _native
from holdall.ir.types import Array

CALL_SECONDS = 5e-6
HANDOVER_SECONDS = 20e-6  # Of one piece, to the I/O thread and back.
FLOP_SECONDS = 1 / 200e9
MEMORY_BYTE_SECONDS = 1 / 20e9
MEMORY_RUN_SECONDS = 10e-9  # For each separate run of bytes in a strided piece.


def task_seconds(flops: int, touched_bytes: int) -> float:
    return CALL_SECONDS + flops * FLOP_SECONDS + touched_bytes * MEMORY_BYTE_SECONDS


@dataclass(frozen=True)
class DiskCosts:
    """Seconds for a byte read, a byte written, and each separate run of bytes."""

    read: float
    write: float
    run: float
    alignment: int = _native.ALIGNMENT  # Of the buffers that it moves without a copy.
    takes_a_core: bool = True  # If so, each transfer also pays the toll.

    def of(self, size: int, *, writes: bool, runs: int = 1) -> float:
        return size * (self.write if writes else self.read) + runs * self.run

    def of_each(self, sizes: Array, writes: Array | bool, runs: Array | int = 1) -> Array:
        return np.asarray(sizes * np.where(writes, self.write, self.read) + runs * self.run)


# How long the I/O thread is busy, which arithmetic can hide.
CACHED_DISK = DiskCosts(read=0.3e-9, write=0.45e-9, run=2e-6)
DIRECT_DISK = DiskCosts(read=0.45e-9, write=0.6e-9, run=60e-6, alignment=_native.DISK_SECTOR_BYTES)

# What nothing hides: the copying takes a core from the kernels, and a write also wears the disk.
TOLL = DiskCosts(read=0.15e-9, write=0.45e-9, run=1e-6)
