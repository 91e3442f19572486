"""With the cycle collector off, so that only reference counts free anything."""

import contextlib
import sys
import threading

import numpy as np
import pytest
from eager import LOOPS

import holdall as ha

CONV, IMAGE = ha.nn.Conv2d(1, 2, 3), np.ones((1, 1, 5, 5), "float32")


def leave_by_exception(budget=None):
    with contextlib.suppress(KeyError), ha.GradientTape(persistent=True, budget=budget) as tape:
        x = ha.constant(IMAGE)
        tape.watch(x)
        raise KeyError(ha.tanh(CONV(x)))


def second_derivative():
    x = ha.Variable(2.0)
    with ha.GradientTape() as outer:
        with ha.GradientTape() as inner:
            y = ha.exp(ha.recompute_grad(ha.tanh)(x))
        slope = inner.gradient(y, x)
    return outer.gradient(slope, x)


def refused_index():
    with contextlib.suppress(ha.InputError):
        ha.constant([1.0])[[5]]


BODIES = {name: body for name, (body, _) in LOOPS.items()} | {
    "a layer": lambda: CONV(IMAGE),
    "an exception": leave_by_exception,
    "an exception under a budget": lambda: leave_by_exception("1GiB"),
    "nested tapes": second_derivative,
    "a refused index": refused_index,
    "exports": lambda: np.from_dlpack(ha.constant(IMAGE)[0].T).sum(),
}


def allocated_blocks():
    """Without the names that Python's cache of attributes holds, whose number drifts by hundreds."""
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    return sys.getallocatedblocks()


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_loop_leaves_no_tensor_and_no_object(body, held):
    for _ in range(2200):  # Python keeps up to 2,000 freed tuples of each size.
        body()
    blocks = allocated_blocks()
    for _ in range(1000):
        body()
    assert held() == (0, 0)
    assert allocated_blocks() - blocks < 300


def test_another_thread_can_drop_the_last_reference(held):
    x = ha.Variable(np.ones(1000, "float32"))
    with ha.GradientTape(persistent=True) as tape:
        owner = [x, tape, ha.tanh(ha.exp(x))]
    del x, tape
    assert held() == (3, 12_000)
    thread = threading.Thread(target=owner.clear)
    thread.start(), thread.join()
    assert held() == (0, 0)


def test_a_result_that_outlives_its_tape_holds_nothing_else(held):
    for budget in (None, "1GiB"):
        with ha.GradientTape(persistent=True, budget=budget) as tape:
            y = ha.tanh(ha.exp(ha.Variable(np.ones(1000, "float32"))))
        del tape
        assert held() == (1, y.type.nbytes)


def test_a_view_or_an_export_keeps_its_tensor(held):
    exported = np.asarray((ha.constant(np.arange(100.0)) * 2)[10::-5])
    assert (exported.tolist(), held()) == ([20, 10, 0], (1, 800))
    assert ha.memory_stats().peak_bytes >= ha.memory_stats().live_bytes + 800
    del exported
    assert held() == (0, 0)
