"""The compiled extension. Each group of names comes from one `native/bind_*.cpp`."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from holdall.ir.types import Array

# bind_kernels.cpp
ALIGNMENT: int
DTYPES: list[str]
KERNELS: list[str]
MAP_OPS: list[str]
MAX_MAP_INSTRUCTIONS: int
MAX_MAP_OPERANDS: int
MAX_RANK: int
SUM_BLOCK: int

class Fault(enum.Enum):
    INDEX_OUT_OF_RANGE = 1
    LABEL_OUT_OF_RANGE = 2
    NOT_FINITE = 3

class Team:
    def __init__(self, workers: int) -> None: ...
    @property
    def workers(self) -> int: ...
    def on_each_thread(self, callback: Callable[[int], object]) -> None: ...

def available_isas() -> list[str]: ...
def current_isa() -> str: ...
def select_isa(name: str) -> None: ...
def scratch_bytes(kernel: int, inputs: Sequence[Array], outputs: Sequence[Array], attrs: Sequence[int]) -> int: ...
def call(
    team: Team,
    kernel: int,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    attrs: Sequence[int],
    scratch: Array,
    first: bool = True,
    last: bool = True,
) -> tuple[Fault, int, int] | None: ...

# bind_eager.cpp
class Strided:
    def __init__(self, dtype: int, shape: Sequence[int], strides: Sequence[int], offset: int) -> None: ...

class Buffer:
    @property
    def nbytes(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def views(self) -> int: ...
    @property
    def resident(self) -> bool: ...
    @property
    def keeper(self) -> object: ...
    def evict(self) -> bool: ...
    def refill(self, donor: Buffer, /) -> None: ...
    def array(self, layout: Strided, /) -> Array: ...
    def view(self, offset: int, keeper: object = None) -> Buffer: ...

class Launch:
    def __init__(
        self,
        team: Team,
        brief: bool,
        kernel: int,
        layouts: Sequence[Strided],
        attrs: Sequence[int],
        output_bytes: Sequence[int],
        refuse: Callable[[Fault, int, int], None],
        /,
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...
    def run(self, inputs: list[Buffer], /) -> list[Buffer]: ...

class Computation:
    def __init__(self, launch: Launch, cost: int, guard: object, tensor_type: type, forms: list[Any], /) -> None: ...
    def run(self, tensors: Sequence[Any], /) -> list[Any]: ...

def borrow(array: Array, /) -> Buffer: ...
def memory_counts() -> tuple[int, int, int]: ...
def reset_peak_bytes() -> None: ...

# bind_memory.cpp
def allocate(bytes: int) -> Array: ...
def map_file(descriptor: int, offset: int, bytes: int) -> Array: ...
def trim_heap() -> None: ...

# bind_packer.cpp
def pack(
    lower: Array, upper: Array, sizes: Array, offsets: Array, capacity: int | None, effort: int
) -> tuple[int, int]: ...

# bind_programs.cpp
DISK_BLOCK_BYTES: int
DISK_CHUNK_BYTES: int
DISK_SECTOR_BYTES: int
MAX_LOOP_DEPTH: int

class PlanBug(AssertionError): ...

class Disk:
    def __init__(self, direct: bool, dirty_limit: int) -> None: ...
    def move(self, writes: bool, descriptor: int, offset: int, memory: Array) -> int: ...

class Outcome:
    finished: bool
    committed: bool
    call: int
    wait_seconds: float
    disk_error: tuple[int, int]
    fault: tuple[Fault, int, int] | None
    event_count: int
    def record_into(self, totals: Array, events: Array) -> None: ...

class Program:
    def __init__(self, calls: Array, plan: Array, buffers: Array, spaces: Array, workers: int) -> None: ...
    def run(
        self, places: list[Array | tuple[int, int]], team: Team, disk: Disk, watch_signals: bool, outcome: Outcome
    ) -> None: ...

def scratch_sizes(calls: Array) -> list[int]: ...
