"""How tightly and how fast the packer places buffers.

    python benchmarks/packing.py [FILE.csv ...]

A file named like `A.1048576.csv` must fit that capacity; for any other the goal is 1% over the most bytes live at once.
With no files, greedy placement is timed on generated training steps. Times are CPU time.
"""

import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from holdall.io.buffer_csv import read_buffers
from holdall.plan.pack import FULL_EFFORT, pack

Buffers = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]


def training_step(count: int) -> Buffers:
    """A third of the forward pass is kept until its mirror image in the backward pass. The rest is short-lived."""
    rng, lower = np.random.default_rng(0), np.arange(count)
    kept = (lower < count // 2) & (rng.random(count) < 1 / 3)
    upper = np.where(kept, count - lower, lower + rng.integers(2, 6, count))
    return lower, upper, rng.choice([64, 3072, 393216, 1572864], count)


def report(name: str, buffers: Buffers, capacity: int | None, effort: int) -> None:
    start = time.process_time()
    packing = pack(*buffers, capacity=capacity, effort=effort)
    seconds, ratio = time.process_time() - start, packing.arena_bytes / packing.max_live_bytes
    verdict = "" if capacity is None else "fits" if packing.arena_bytes <= capacity else "MISSES"
    print(f"{name:20} {buffers[0].size:7} buffers {seconds:8.4f} s {ratio:7.4f} of the bound {verdict}", flush=True)


def main(paths: list[Path]) -> None:
    for path in paths:
        table = read_buffers(path)
        buffers = table.lower, table.upper, table.sizes
        stated = path.stem.rpartition(".")[2]
        capacity = int(stated) if stated.isdigit() else pack(*buffers).max_live_bytes * 101 // 100
        report(path.name, buffers, capacity, FULL_EFFORT)
    for count in () if paths else (300, 1000, 10_000, 100_000):
        report("generated", training_step(count), None, 0)


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
