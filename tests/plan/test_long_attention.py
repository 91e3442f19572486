"""Attention is cut by queries and by keys, and its price follows the keys that it sees."""

import numpy as np
import pytest
from random_programs import program_of

import holdall as ha
from holdall.ops.attention import attend_positions
from holdall.ops.rotary import rotated

FEATURES, KIB = 16, 1024


def one_long_head(network, queries, keys, **limits):
    """Two heads of queries share one of keys, so only positions can be cut."""
    x = network.input("x", network.rng.standard_normal((1, keys, 4), np.float32), 2)
    cos, sin = (each(x[..., :1] * np.arange(FEATURES // 2, dtype="f4")) for each in (ha.cos, ha.sin))

    def heads(count):
        return ha.swapaxes((x @ network.weight(4, count * FEATURES)).reshape(*x.shape[:2], count, FEATURES), 1, 2)

    query, key = (rotated(heads(count), cos, sin, FEATURES) for count in (2, 1))
    query = query if queries == keys else ha.swapaxes(network.weight(1, queries, 2, FEATURES), 1, 2)
    return attend_positions(query, key, heads(1), scale=0.25, real_keys=x[..., 0] < 2, **limits)


@pytest.mark.parametrize(
    ("queries", "keys", "limits", "budget"),
    [
        (4000, 4000, {"causal": True, "window": 700, "dropout": 0.1}, 2400 * KIB),
        (70, 9000, {"causal": False}, 2400 * KIB),
        (9000, 9000, {"causal": False, "window": 300}, 2000 * KIB),
    ],
)
def test_one_long_head_trains_in_pieces(tmp_path, spill_dir, queries, keys, limits, budget):
    def describe(network):
        return ha.mean(ha.sin(one_long_head(network, queries, keys, **limits)))

    program = program_of(describe, tmp_path, ha.optim.SGD(1.0))
    plain, session = program.session(threads=2), program.session(budget=budget, threads=1, spill_dir=spill_dir)
    assert program.bits(session) == program.bits(plain)
    assert session.plan(program.shapes).peak_bytes <= budget < plain.plan(program.shapes).peak_bytes


def test_hidden_keys_cost_no_flops(tmp_path):
    def flops(**limits):
        program = program_of(lambda network: {"y": one_long_head(network, 8192, 8192, **limits)}, tmp_path)
        return program.session().plan(program.shapes).flops

    whole = flops(causal=False)
    assert flops(causal=True) / whole == pytest.approx(1 / 2, rel=0.02)
    assert flops(causal=True, window=1024) / whole == pytest.approx(1 / 8, rel=0.02)
    assert flops(causal=False, window=1024) / whole == pytest.approx(1 / 4, rel=0.02)
    assert flops(causal=True, window=10**6) / whole == pytest.approx(1 / 2, rel=0.02)
