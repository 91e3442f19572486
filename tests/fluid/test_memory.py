"""`memory_optimize`: what it saves, what it prints, and that no fetch notices it."""

import random
import re

import numpy as np
import pytest
from fluid_harness import bits, start
from fluid_run import convolutional_net, plan_of
from onnx_harness import floats

import holdall as ha
import holdall.fluid as fluid
from holdall.fluid import layers as L

CHANNELS, SIDE = 4, 6
GROWTHS = [
    lambda x, y: L.relu(x),
    lambda x, y: L.tanh(x) * y,
    lambda x, y: x + y,
    lambda x, y: L.square_error_cost(L.abs(x), y),
    lambda x, y: L.conv2d(x, CHANNELS, 3, padding=1, act="relu"),
    lambda x, y: L.conv2d(x, CHANNELS, 1) + y,
    lambda x, y: L.batch_norm(x),
    lambda x, y: L.dropout(x, 0.3),
    lambda x, y: L.pool2d(x, 3, "avg", 1, 1),
    lambda x, y: L.transpose(x, [0, 1, 3, 2]),
    lambda x, y: L.fc(x, SIDE, 3, act="sigmoid"),
    lambda x, y: L.matmul(L.softmax(L.matmul(x, y, transpose_y=True, alpha=0.1)), y),
    lambda x, y: L.concat([L.split(x, 2, 1)[1], L.split(y, 2, 1)[0]], 1),
    lambda x, y: L.reshape(L.scale(L.reshape(x, [0, -1]), 0.5), [0, CHANNELS, SIDE, SIDE]),
    lambda x, y: x - L.reduce_mean(y, [2, 3], keep_dim=True),
    lambda x, y: L.assign(L.sums([x, y, x]), L.assign(y)),
]


def random_program(rng):
    main, startup = fluid.default_main_program(), fluid.default_startup_program()
    main.random_seed = startup.random_seed = 1
    values = [L.data(name, [CHANNELS, SIDE, SIDE]) for name in "xy"]
    for _ in range(rng.randint(3, 8)):
        values.append(rng.choice(GROWTHS)(rng.choice(values[-2:]), rng.choice(values)))
    loss = L.mean(L.tanh(values[-1]))
    if trainer := rng.choice([None, fluid.optimizer.Adam(0.01), fluid.optimizer.Momentum(0.01, 0.9)]):
        if rng.random() < 0.3:
            fluid.backward.append_backward(loss, checkpoints=[rng.choice(values)])
            main._memory = None  # It stays the reference.
        trainer.minimize(loss)
    return main


@pytest.mark.parametrize("seed", range(12))
def test_optimized_and_cloned_programs_give_the_plain_bits(seed):
    rng, exe = random.Random(seed), fluid.Executor()
    plain = random_program(rng)
    names = list(plain.global_block().vars)
    fetch_lists = [rng.choices(names, k=rng.randint(1, 5)) for _ in range(2)]
    feed = {name: floats(5, CHANNELS, SIDE, SIDE, seed=index) for index, name in enumerate("xy")}

    def results(program):
        with fluid.scope_guard(fluid.Scope()):
            exe.run(fluid.default_startup_program())
            fetched = [each for fetches in fetch_lists for each in exe.run(program, feed, fetches)]
            return bits(fetched + [np.array(fluid.global_scope().var(x.name).get_tensor()) for x in state])

    state, optimized, smallest = [x for x in plain.list_vars() if x.persistable], plain.clone(), plain.clone()
    fluid.memory_optimize(optimized, rng.sample(names, 3), level=seed % 2, skip_grads=seed % 3 == 0)
    fluid.memory_optimize(smallest, budget="min")
    saved = fluid.Program.parse_from_string(smallest.serialize_to_string())
    expected, untouched = results(plain), bits(feed.values())
    assert results(optimized.clone()) == expected
    assert results(saved) == expected
    assert bits(feed.values()) == untouched
    fetch_lists = [[], []]
    if "softmax" not in str(plain):  # Fetching from inside an attention keeps it from being fused.
        assert results(plain) == expected[len(expected) - len(state) :]


@pytest.mark.parametrize("optimize", [fluid.memory_optimize, fluid.transpiler.release_memory])
def test_partial_losses_survive(optimize):
    x = L.data("x", [3], False) * L.create_parameter([1], "float32", attr=fluid.initializer.Constant(1))
    parts = [L.mean(x), L.mean(x * x)]
    total, feed = L.sums(parts), {"x": np.float32([1, 2, 3])}
    fluid.optimizer.SGD(0).minimize(total)
    optimize(fluid.default_main_program())
    exe = start()
    assert exe.run(None, feed, total)[0].item() == pytest.approx(20 / 3)
    assert np.ravel(exe.run(None, feed, [*parts, total])) == pytest.approx([2, 14 / 3, 20 / 3])


def test_the_log_tells_each_reuse_and_skipped_variables_share_nothing(capsys):
    x, main = L.data("x", [1000]), fluid.default_main_program()
    for _ in range(5):
        x = L.fc(x, 1000, bias_attr=False)
    y = L.mean(L.softmax(x))
    peaks, skipped = [fluid.Executor().plan(main, {"x": (1, 1000)}, y).peak_bytes], {"fc_0.tmp_0"}
    fluid.memory_optimize(main, print_log=True)
    peaks.append(fluid.Executor().plan(main, {"x": (1, 1000)}, y).peak_bytes)
    log = capsys.readouterr().out
    assert "  fc_2.tmp_0 takes the place of fc_0.tmp_0, shape [1,1000]\n" in log
    assert "  softmax_0.tmp_0 takes the place of fc_4.tmp_0, shape [1,1000]\n" in log
    assert [int(number) for number in re.findall(r"\((\d+) bytes\)", log)] == peaks
    assert peaks[0] - peaks[1] >= 4 * 4000

    fluid.memory_optimize(main, skipped, True, skip_grads=True)
    assert "fc_0.tmp_0" not in capsys.readouterr().out
    assert fluid.Executor().plan(main, {"x": (1, 1000)}, y).peak_bytes == peaks[1] + 4000
    assert skipped == {"fc_0.tmp_0"}


def test_only_level_1_lets_a_value_take_the_place_of_another_shape(capsys):
    x, main, logs, arenas = L.data("x", [1000]), fluid.default_main_program(), [], []
    for width in (4096, 2048, 1024, 2048, 512):
        x = L.fc(x, width, bias_attr=False)
    y = L.mean(x)
    for level in (0, 1):
        fluid.memory_optimize(main, print_log=True, level=level)
        logs.append(re.findall(r"(fc_\d).tmp_0 takes the place of (fc_\d)", capsys.readouterr().out))
        saved = fluid.Program.parse_from_string(main.serialize_to_string())
        arenas.append(fluid.Executor().plan(saved, {"x": (64, 1000)}, y).arena_bytes)
    assert logs[0] == [("fc_3", "fc_1")]
    assert {"fc_2", "fc_3", "fc_4"} <= dict(logs[1]).keys()
    assert arenas[0] - arenas[1] >= 64 * (1024 + 512) * 4


def test_a_deep_net_trains_in_half_and_infers_in_a_fifth():
    program, loss = convolutional_net(batch_norm=False)
    half = plan_of(program, loss, budget=None).peak_bytes // 2
    assert plan_of(program, loss, budget=half).peak_bytes <= half
    test = program.clone(for_test=True)
    assert plan_of(test, loss, budget=None).arena_bytes * 5 <= plan_of(test, loss).arena_bytes


def test_a_budget_that_cannot_be_met_says_what_would_do():
    y, feed = L.fc(L.data("x", [300]), 300), {"x": floats(8, 300)}
    fluid.memory_optimize(fluid.default_main_program(), budget="2KiB")
    exe = start()
    with pytest.raises(ha.BudgetError) as refusal:
        exe.run(None, feed, y)
    fluid.memory_optimize(fluid.default_main_program(), budget=refusal.value.minimum_bytes)
    assert exe.run(None, feed, y)[0].shape == (8, 300)
