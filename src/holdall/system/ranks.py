"""The processes of one MPI job: the mean of their arrays, and how they fail together.

Every exchange starts with the same roll call. A rank that has failed answers the next one with its error, so that
the others raise it too and nobody waits for ever.
"""

from __future__ import annotations

import functools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from holdall.base import errors
from holdall.base.errors import BudgetError, HoldallError, InputError
from holdall.base.extras import require

BUCKET_BYTES = 4 << 20  # MPI may take a hidden buffer in proportion to a message.
EXCHANGE_BYTES = 2 * BUCKET_BYTES  # What MPI adds to a process once messages flow.
SPIN_SECONDS, NAP_SECONDS = 0.02, 0.001
_RANK_VARIABLES = ("PMI_RANK", "PMI_ID", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_SLURM_SIZE_VARIABLE = "SLURM_STEP_NUM_TASKS"  # Tasks are ranks only if srun has also given them a way to meet.
_FLOATS = (np.dtype("float32"), np.dtype("float64"))
_COUNTING, _FAILING = -1, -2  # The topics of roll calls outside a graph. Those inside are numbered from 0.


def _number(*variables: str) -> int | None:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)


def _launched_size() -> int | None:
    """How many ranks the launcher says that it started, or None if it gives only this one's number, as PMIx does."""
    if _number(*_RANK_VARIABLES) is None:
        return _number(*_SIZE_VARIABLES) or 1
    return _number(*_SIZE_VARIABLES, _SLURM_SIZE_VARIABLE)


def may_have_peers() -> bool:
    """Whether a launcher may have started this process as one of several ranks. MPI is not loaded to find out."""
    return _launched_size() != 1 or bool(_number(*_RANK_VARIABLES))


def joining_note() -> str:
    """What the first rank should say before it joins a PMIx job, since an MPI that cannot ends the process itself."""
    if _number("PMIX_RANK") != 0 or _number(*_SIZE_VARIABLES) is not None:
        return ""
    return "joining the launcher's other ranks, which needs an MPI built for PMIx; to train alone, unset PMIX_RANK"


class Ranks:
    """The ranks of a job. This base class is a job of one process, which needs no MPI."""

    rank, size, local_size = 0, 1, 1

    def gathered(self, *numbers: float) -> NDArray[np.float64]:
        """The numbers that each rank gave, as a row for each."""
        return np.array([numbers], np.float64)

    def agree_on(self, *numbers: float) -> bool:
        return bool((self.gathered(*numbers) == numbers).all())

    @contextmanager
    def together(self) -> Iterator[None]:
        """Makes an error in the block, on any one rank, the same error on all."""
        yield


class World(Ranks):
    """The ranks of an MPI job."""

    def __init__(self) -> None:
        self._mpi = require("mpi4py.MPI", "mpi", "training on several ranks")
        self._all = self._mpi.COMM_WORLD.Dup()  # The program's own messages cannot meet ours.
        self.rank, self.size = self._all.Get_rank(), self._all.Get_size()
        self.local_size = self._all.Split_type(self._mpi.COMM_TYPE_SHARED).Get_size()
        self._shared_error: BaseException | None = None
        launched = max(_launched_size() or 1, (_number(*_RANK_VARIABLES) or 0) + 1)
        if self.size == 1 and launched > 1:
            raise HoldallError(
                f"the launcher started at least {launched} ranks, but mpi4py sees only one; use the mpiexec of its "
                "own MPI, or an MPI that was built for this launcher"
            )

    def gathered(self, *numbers: float) -> NDArray[np.float64]:
        self._roll_call(_COUNTING, len(numbers))
        return self._rows(np.array(numbers, np.float64))

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
            self.gathered()
        except BaseException as error:
            if error is self._shared_error:
                raise
            if isinstance(error, HoldallError | OSError):
                self._roll_call(_FAILING, 0, error)
            # It may have come in the middle of a message. Ending MPI in good order would then wait for the others.
            require("mpi4py.run", "mpi", "training on several ranks").set_abort_status(error)
            raise

    def average(self, source: NDArray[Any], target: NDArray[Any], topic: int) -> None:
        """Writes the ranks' mean of a flat array. Their pieces may differ, so a bucket is what all have at hand."""
        done = 0
        while done < len(source):
            count = self._roll_call(topic, min(len(source) - done, BUCKET_BYTES // source.itemsize))
            with np.errstate(all="ignore"):
                self._average_bucket(source[done : done + count], target[done : done + count])
            done += count

    def _average_bucket(self, source: NDArray[Any], target: NDArray[Any]) -> None:
        """Averages in rank order, a part on each rank. MPI's own sum would vary its bits with the size."""
        even = len(source) - len(source) % self.size
        if even:
            parts = target[:even].reshape(self.size, -1)
            self._wait(self._all.Ialltoall(source[:even], parts))
            _mean_in_order(parts, parts[self.rank])
            self._wait(self._all.Iallgather(self._mpi.IN_PLACE, parts))
        if even < len(source):
            _mean_in_order(self._rows(source[even:]), target[even:])

    def _roll_call(self, topic: int, count: int, error: BaseException | None = None) -> int:
        """Checks that all ranks are well and in step, and returns the least of their counts."""
        report = np.frombuffer(_described(error), np.uint8) if error else np.empty(0, np.uint8)
        topics, counts, report_sizes = self._rows(np.array([topic, count, len(report)], np.int64)).T
        if report_sizes.any():
            first = int(report_sizes.nonzero()[0][0])
            told = report.copy() if first == self.rank else np.empty(report_sizes[first], np.uint8)
            self._wait(self._all.Ibcast(told, first))
            self._fail(_revived(told.tobytes(), "" if report_sizes.all() or not first else f"rank {first}: "))
        if (topics != topic).any():
            self._fail(InputError("the ranks are out of step; each must make the same calls on the same model"))
        return int(counts.min())

    def _fail(self, error: HoldallError) -> NoReturn:
        self._shared_error = error
        raise error

    def _rows(self, own: NDArray[Any]) -> NDArray[Any]:
        rows = np.empty((self.size, len(own)), own.dtype)
        self._wait(self._all.Iallgather(own, rows))
        return rows

    @staticmethod
    def _wait(request: Any) -> None:
        """Waits with naps, since MPI's own wait would keep a core busy while another rank saves or plans."""
        spin_until = time.monotonic() + SPIN_SECONDS
        while not request.Test():
            if time.monotonic() < spin_until:
                os.sched_yield()
            else:
                time.sleep(NAP_SECONDS)


_joined = functools.cache(World)


def world(replicas: int = 0) -> World:
    """The job that this process is a rank of, which must have so many ranks unless that is 0."""
    if replicas not in (0, size := _joined().size):
        raise InputError(f"num_replicas is {replicas}, but this job has {size}; start it with mpiexec -n {replicas}")
    return _joined()


def average_bytes(source: memoryview, target: memoryview, item_bytes: int, topic: int, replicas: int) -> None:
    """Averages one piece of an all-reduce, for the native step loop."""
    dtype = next(each for each in _FLOATS if each.itemsize == item_bytes)
    world(replicas).average(np.frombuffer(source, dtype), np.frombuffer(target, dtype), topic)


def _mean_in_order(rows: NDArray[Any], mean: NDArray[Any]) -> None:
    for row in rows[1:]:
        rows[0] += row
    np.divide(rows[0], len(rows), out=mean)


def _described(error: BaseException) -> bytes:
    return json.dumps([type(error).__name__, str(error), getattr(error, "minimum_bytes", 0)]).encode()


def _revived(report: bytes, prefix: str) -> HoldallError:
    name, message, minimum_bytes = json.loads(report)
    kind: type[HoldallError] = getattr(errors, name, HoldallError)
    return BudgetError(prefix + message, minimum_bytes) if kind is BudgetError else kind(prefix + message)
