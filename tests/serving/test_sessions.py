"""What a long-lived process needs of a compiled model: any shapes, any threads, and forks."""

import os
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import small_models as small
from onnx_harness import floats

import holdall as ha
from holdall import lite
from holdall.runtime.arena import REMEMBERED_RUNS
from holdall.runtime.session import CACHED_PLANS, FEW_PLANS

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@contextmanager
def in_child(check, *, after_parent=False):
    """Runs `check` in a forked child, during the block or after it."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(30)
            os.close(writer)
            os.read(reader, int(after_parent))
            check()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    try:
        yield
    finally:
        os.close(reader)
        os.close(writer)
        assert os.waitpid(child, 0)[1] == 0


@contextmanager
def held_elsewhere(*locks):
    holding, done = threading.Event(), threading.Event()

    def hold(first, *rest):
        with first:
            hold(*rest) if rest else (holding.set(), done.wait())

    thread = threading.Thread(target=hold, args=locks)
    thread.start()
    holding.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_plans_are_few_and_the_arena_forgets_a_large_request(path):
    run = ha.compile(ha.load(path), threads=1)
    run({"x": floats(1000, 64)})
    for rows in range(1, REMEMBERED_RUNS + 2):
        run({"x": floats(rows, 64)})
    assert len(run._session._executables) == CACHED_PLANS
    assert len(run._session._arena._memory) <= 2 * run.plan({"x": (rows, 64)}).arena_bytes


def with_many_plans(run):
    for rows in range(1, FEW_PLANS + 2):
        run.plan({"x": (rows, 64)})
    return run


def test_many_plans_leave_room_for_themselves(path):
    model, shapes, feed = ha.load(path), {"x": (1000, 64)}, {"x": floats(1000, 64)}
    fastest = ha.compile(model).plan(shapes)
    run = ha.compile(model, budget=fastest.peak_bytes)
    assert run.plan(shapes).arena_bytes == fastest.arena_bytes
    expected = run(feed)["y"].tobytes()
    assert with_many_plans(run).plan(shapes).peak_bytes < 0.9 * fastest.peak_bytes
    assert run(feed)["y"].tobytes() == expected


def test_that_room_refuses_no_request_and_displaces_no_weight(path):
    model, shapes = ha.load(path), {"x": (3000, 64)}
    with pytest.raises(ha.BudgetError) as refusal:
        ha.compile(model, budget=1).plan(shapes)
    least = refusal.value.minimum_bytes
    assert with_many_plans(ha.compile(model, budget=least)).plan(shapes).peak_bytes <= least
    with pytest.raises(ha.BudgetError, match=f"takes .*{least} bytes"):
        with_many_plans(ha.compile(model, budget=least // 2)).plan(shapes)
    snug = ha.compile(model).plan({"x": (8, 64)}).peak_bytes
    assert with_many_plans(ha.compile(model, budget=snug)).plan({"x": (1, 64)}).read_bytes == 0


def test_one_compiled_model_serves_many_threads(path):
    model = ha.load(path)
    feeds = [{"x": floats(rows, 64)} for rows in (*range(1, CACHED_PLANS + 8), 300)]
    expected = [y["y"].tobytes() for y in map(ha.compile(model), feeds)]
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(ha.compile(model, budget="2MiB", spill=False), feeds * 4)
        assert [y["y"].tobytes() for y in answers] == expected * 4


def test_a_child_serves_although_its_parent_was_in_a_run(path):
    net, x = lite.Network(), floats(90, 64)
    lite.Runtime.set_cpu_threads_number(net, 2)
    net.load_model(path)
    net.get_input_tensor(0).set_data_by_copy(x)
    net.forward()
    expected = net.get_output_tensor(0).to_numpy()

    def check():
        with pytest.raises(RuntimeError, match="forked during this run"):
            net.wait()
        net.get_output_tensor(0).fill_zero()
        net.forward()
        net.wait()
        assert (net.get_output_tensor(0).to_numpy() == expected).all()

    with held_elsewhere(net._loaded.session._lock, net._arena.lock):
        net.forward()
        with in_child(check):
            pass
    net.wait()
    assert (net.get_output_tensor(0).to_numpy() == expected).all()


@pytest.mark.parametrize("after_parent", [False, True])
def test_parent_and_child_each_keep_their_own_spilled_weights(spill_dir, after_parent):
    model = small.language_model(vocabulary=3000, width=64)

    def started(**options):
        trainer = ha.Trainer(model, loss="causal_lm", optimizer=ha.optim.AdamW(lr=0.01), threads=2, **options)
        trainer.step({"input_ids": small.tokens(2, 6)})
        return trainer

    def losses(trainer, seed):
        return [trainer.step({"input_ids": small.tokens(2, 6, seed=seed)}) for _ in range(3)]

    expected, trainer = [losses(started(), seed) for seed in (0, 1)], started(budget="min", spill_dir=spill_dir)
    assert trainer.plan({"input_ids": (2, 6)}).written_bytes > 0
    with in_child(lambda: np.testing.assert_equal(losses(trainer, 0), expected[0]), after_parent=after_parent):
        assert losses(trainer, 1) == expected[1]


def test_a_child_refuses_weights_that_another_thread_was_changing():
    trainer = ha.Trainer(small.classifier(), loss="cross_entropy", optimizer=ha.optim.SGD(lr=0.1))
    first = trainer.step(small.labelled(4))

    def check():
        with pytest.raises(ha.HoldallError, match="cut off"):
            trainer.step(small.labelled(4))

    with held_elsewhere(trainer._training.session._lock), in_child(check):
        pass
    assert trainer.step(small.labelled(4)) < first
