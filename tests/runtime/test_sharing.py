"""Sessions with `budget="auto"` in one process, on a machine that is said to have little memory."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import holdall as ha
from holdall.base.units import MIB

TOTAL = 8 * MIB
X = np.random.default_rng(0).standard_normal((384, 4), np.float32)


@pytest.fixture(autouse=True)
def small_machine(monkeypatch, spill_dir):
    gc.collect()
    monkeypatch.setenv("XDG_CACHE_HOME", str(spill_dir))
    monkeypatch.setattr("holdall.runtime.sharing.auto_budget", lambda **_: TOTAL)


def network(width=4096, depth=0):
    layers = [ha.nn.Linear(4, width), *(ha.nn.Linear(width, width) for _ in range(depth)), ha.nn.Linear(width, 2)]

    def forward(x):
        for layer in layers[:-1]:
            x = ha.tanh(layer(x))
        return layers[-1](x)

    return forward


def model(**sizes):
    return ha.capture(network(**sizes), ha.TensorType(np.float32, ("batch", 4)))


def peak(compiled, rows=384):
    return compiled.plan({"x": (rows, 4)}).peak_bytes


def test_a_small_model_leaves_a_large_one_its_fastest_plan():
    large, small = (ha.compile(each, budget="auto", threads=1) for each in (model(), model(width=8)))
    peak(small)
    assert TOTAL / 2 < peak(large) == peak(ha.compile(model(), threads=1))


def test_what_the_sessions_hold_never_comes_to_more_than_there_is():
    wide, draws = model(), random.Random(0)
    expected = ha.compile(wide)({"x": X})["output"]
    models = [ha.compile(wide, budget="auto", threads=1) for _ in range(3)]
    for _ in range(30):
        rows = draws.choice([1, 100, 250, 384])
        np.testing.assert_array_equal(draws.choice(models)({"x": X[:rows]})["output"], expected[:rows])
        assert sum(each._session._arena.nbytes for each in models) <= TOTAL


def test_threads_that_make_each_other_give_memory_back_do_not_deadlock():
    forward = network()
    wide = ha.capture(forward, X)
    runs = [ha.function(forward, budget="auto", threads=1) for _ in range(2)]
    runs += [lambda x, each=ha.compile(wide, budget="auto", threads=1): each({"x": x})["output"] for _ in range(2)]  # noqa: B008
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda run: np.asarray(run(X)), runs * 4, timeout=120)]
    assert all((each == results[0]).all() for each in results)


def test_a_trainer_makes_room_and_keeps_its_bits():
    deep, batch = model(width=512, depth=1), {"x": X[:64], "labels": np.arange(64) % 2}
    shared, free = ha.Trainer(deep, budget="auto", threads=1), ha.Trainer(deep, threads=1)
    others = []
    for _ in range(3):
        assert shared.step(batch) == free.step(batch)
        others.append(ha.compile(model(), budget="auto", threads=1))
        others[-1]({"x": X})
        assert shared.evaluate([batch]) == free.evaluate([batch])


def test_memory_that_cannot_be_given_back_is_named():
    trainer = ha.Trainer(model(width=700, depth=1), budget="auto", threads=1, spill=False)
    trainer.step({"x": X[:2], "labels": np.arange(2)})
    held = ha.compile(model(width=1024, depth=1), budget="auto", threads=1)
    with pytest.raises(ha.BudgetError, match="other trainers keep with spill=False"):
        peak(held)
    trainer.close()
    assert peak(held) <= TOTAL
