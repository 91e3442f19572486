"""Feeds, shapes, results and interruptions."""

import mmap
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from random_programs import program_of

import holdall as ha
from holdall.runtime import Options, Session

ROWS = ha.TensorType(np.dtype("float32"), ("n", 3))
IDS = ha.TensorType(np.dtype("int32"), ("n",))


@pytest.fixture
def run():
    return ha.compile(ha.capture(lambda x, ids: x * ha.take(np.arange(5.0, dtype="f"), ids)[:, None], ROWS, IDS))


@pytest.mark.parametrize("count", [0, 1, 7])
def test_feeds_are_converted_and_any_size_runs(run, count):
    x, ids = np.arange(count * 6).reshape(count, 6)[:, ::2], np.arange(count) % 5
    output = run({"x": x, "ids": ids.tolist()})["output"]
    np.testing.assert_array_equal(output, (x * ids[:, None]).astype("f"), strict=True)
    assert output.flags.owndata


@pytest.mark.parametrize(
    ("feed", "words"),
    [
        ({"x": np.ones((2, 3))}, "'ids' is missing"),
        ({"x": np.ones((2, 3)), "ids": [0, 1], "y": 1}, "'y' is not an input"),
        ({"x": np.ones((2, 4)), "ids": [0, 1]}, r"shape \[n,3\], but got \[2,4\]"),
        ({"x": np.ones((2, 3)), "ids": [0]}, "makes 'n' 1, but 'x' makes it 2"),
        ({"x": np.ones((2, 3)), "ids": [0.5, 1]}, "float64 cannot be converted"),
        ({"x": [["a"] * 3] * 2, "ids": [0, 1]}, "cannot be converted"),
        ({"x": [[1], [1, 2]], "ids": [0, 1]}, "is not an array"),
        ({"x": np.ones((2, 3)), "ids": [0, 2**40]}, "cannot hold its value 1099511627776"),
        ({"x": np.ones((2, 3)), "ids": [0, 5]}, "index 5 is out of range"),
        (np.ones((2, 3)), "in a dictionary"),
    ],
)
def test_a_bad_feed_is_named_and_the_next_call_works(run, feed, words):
    with pytest.raises(ha.InputError, match=words):
        run(feed)
    assert run({"x": np.ones((1, 3)), "ids": [2]})["output"].tolist() == [[2, 2, 2]]


@pytest.mark.parametrize("size", [-1, 1.5, 2**50, 10**30])
def test_a_shape_that_cannot_be_is_refused(run, size):
    with pytest.raises(ha.InputError):
        run.plan({"x": (size, 3), "ids": (size,)})


@pytest.mark.parametrize("feed", [np.ones((2, 3), "f"), np.ones((2, 3), int), np.ones((2, 1), int), np.ones(2)])
def test_a_feed_given_in_place_of_its_shape_is_refused(run, feed):
    with pytest.raises(ha.InputError, match=r"'x' .* got an array of the shape \[2.*; give its .shape"):
        run.plan({"x": feed, "ids": (2,)})


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": 1.5}, {"budget": "lots"}, {"budget": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(ha.InputError):
        ha.compile(ha.capture(lambda x: -x, ROWS), **options)


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"budget": "min"}])
def test_outputs_may_be_inputs_views_or_each_other(options):
    def function(x):
        y = x + 1
        return {"same": x, "y": y, "again": y, "turned": y.T, "part": y[:, 1], "later": y * 2, "fixed": ha.ones(2)}

    x = np.arange(6, dtype="f").reshape(2, 3)
    outputs = ha.compile(ha.capture(function, ROWS), **options)({"x": x})
    for name, expected in function(ha.constant(x)).items():
        np.testing.assert_array_equal(outputs[name], expected.numpy(), strict=True)
    assert not any(np.shares_memory(a, b) for a in (x, *outputs.values()) for b in outputs.values() if a is not b)


@pytest.mark.parametrize("options", [Options(), Options(optimize=False), Options(budget="min", spill=False)])
def test_weights_change_all_at_once(options):
    a, b, c = (ha.Variable(np.arange(4.0).reshape(2, 2) + index, name=name) for index, name in enumerate("abc"))

    def rotate():
        old_a, old_b = a + 0, b[:]
        a.assign(b), b.assign(old_a), c.assign(c.T + old_b)
        return c * 1

    model = ha.capture(rotate)
    session = Session(model.graph, model.store, options)
    for _ in range(3):
        np.testing.assert_array_equal(session.run({})["output"], rotate().numpy())
    assert [session.weights[each.name].array().tolist() for each in (a, b)] == [a.numpy().tolist(), b.numpy().tolist()]


def test_calls_from_many_threads_take_turns(run):
    def call(count):
        return run({"x": np.ones((count, 3)), "ids": [3] * count})["output"].sum()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(1, 100))) == [9 * count for count in range(1, 100)]


def test_the_plain_plan_gives_each_value_its_own_bytes(tmp_path):
    program = program_of(lambda network: network.text()[1], tmp_path, ha.optim.SGD())
    plan = program.session(optimize=False).plan(program.shapes)
    values = sorted((each.offset, each.size) for each in plan.origin.sized.buffers() if each.name != "scratch")
    assert all(offset + size <= following for (offset, size), (following, _) in zip(values, values[1:]))  # noqa: B905, RUF007
    assert plan.peak_bytes == plan.plain_bytes == program.session().plan(program.shapes).plain_bytes


@contextmanager
def signals(handler):
    """Has a signal pending whenever the run looks for one."""
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


class Interruption(Exception):
    pass


@pytest.mark.parametrize(("committed", "count"), [(False, 1), (True, 1), (True, 2)])
def test_a_step_is_all_or_nothing_unless_signalled_twice(tmp_path, committed, count):
    def describe(network):
        x = network.input("x", np.ones((1536, 512), "f"), 0)
        for _ in range(16):
            x = ha.tanh(x @ network.weight(512, 512))
        return ha.mean(x)

    program, raised = program_of(describe, tmp_path, ha.optim.SGD(0.1)), []
    session, twin = program.session(threads=1), program.session()
    session.plan(program.shapes)

    def handler(number, frame):
        outcome = frame.f_locals.get("outcome")
        if (
            outcome
            and outcome.call >= 0
            and outcome.committed == committed
            and not outcome.finished
            and len(raised) < count
        ):
            raised.append(number)
            raise Interruption

    with signals(handler), pytest.raises(Interruption):
        session.run(program.feed)
    if count == 2:
        with pytest.raises(ha.HoldallError, match="cut off"):
            session.run(program.feed)
    else:
        assert program.bits(session, steps=0) == program.bits(twin, steps=committed)[committed:]


def test_a_large_output_under_a_budget_goes_back_to_the_system():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    run, x = (
        ha.compile(ha.capture(lambda x: x * 2, ha.TensorType("float32", ("n",))), budget="32MiB"),
        np.ones(1 << 21, "f"),
    )
    for _ in range(3):  # The heap starts to keep blocks of a size once it has seen one freed.
        (doubled,) = run({"x": x}).values()
        assert doubled.flags.writeable and doubled[-1] == 2
        before = resident_bytes()
        del doubled
        assert before - resident_bytes() > x.nbytes // 2
