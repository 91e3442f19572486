"""Gaps between rows change no bit, and cost no budget."""

import os

import numpy as np
import pytest
from random_programs import program_of, random_program

import holdall as ha
from holdall.compiler import gaps
from holdall.report.contents import Contents
from holdall.report.steps import Anatomy

ROWS, WIDE = 96, 1024
DENSE_BYTES, GAPPED_BYTES = ROWS * WIDE * 4, ROWS * (WIDE * 4 + gaps.GAP_BYTES)


def perceptron(network, named=0):
    x = network.input("x", network.rng.standard_normal((2, ROWS // 2, 32), np.float32), named)
    for _ in range(3):
        x = ha.gelu(x @ network.weight(32, WIDE)) @ network.weight(WIDE, 32)
    return x


def buffer_sizes(program, **options):
    return {each.size for each in program.session(**options).plan(program.shapes).buffers}


@pytest.mark.parametrize("seed", range(int(os.environ.get("HOLDALL_TEST_SEEDS", "60"))))
def test_gaps_between_rows_of_any_width_give_the_plain_bits(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(gaps, "PAGE_BYTES", 16)
    program = random_program(2000 + seed, tmp_path)
    assert program.bits(program.session(threads=2)) == program.bits(program.session(optimize=False, threads=1))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("optimizer", [None, ha.optim.AdamW(0.01)])
def test_wide_values_get_gaps_and_are_still_overwritten_in_place(seed, optimizer, tmp_path):
    program = program_of(lambda network: ha.mean(perceptron(network, named=2)), tmp_path, optimizer, seed)
    session = program.session()
    plan = session.plan(program.shapes)
    sizes = [each.size for each in plan.buffers]
    assert GAPPED_BYTES in sizes
    assert DENSE_BYTES not in sizes
    assert program.bits(session) == program.bits(program.session(optimize=False))
    assert not any("piece" in each.fate for each in Contents(Anatomy(plan._source)).holdings)

    dense = [each.size for each in program.session(gaps=False).plan(program.shapes).buffers]
    assert dense == [DENSE_BYTES if size == GAPPED_BYTES else size for size in sizes]


def test_gaps_are_the_first_thing_that_a_budget_takes_away(tmp_path):
    program = program_of(lambda network: {"y": perceptron(network)}, tmp_path)
    roomy = program.session().plan(program.shapes)
    assert GAPPED_BYTES in buffer_sizes(program, budget=roomy.peak_bytes)
    tight = program.session(budget=roomy.peak_bytes - 1).plan(program.shapes)
    assert tight.peak_bytes == roomy.peak_bytes - (GAPPED_BYTES - DENSE_BYTES)
    assert (tight.plain_bytes, tight.read_bytes, tight.recomputed_flops) == (roomy.plain_bytes, 0, 0)


def test_a_view_that_runs_across_rows_keeps_them_together(tmp_path):
    def describe(network):
        hidden = network.input("x", np.ones((ROWS, 32), np.float32), 0) @ network.weight(32, WIDE)
        return {"y": ha.tanh(ha.sin(hidden.reshape(-1)[5::3]).reshape(-1, 7)) @ network.weight(7, 3)}

    program = program_of(describe, tmp_path)
    assert DENSE_BYTES in buffer_sizes(program)
    assert program.bits(program.session()) == program.bits(program.session(optimize=False))


def test_gaps_never_make_a_plan_larger_than_the_plain_one(tmp_path):
    def describe(network):
        x = network.input("x", np.ones((ROWS, 32), np.float32), 0)
        return {"y": x @ network.weight(32, WIDE) @ network.weight(WIDE, 32)}

    program = program_of(describe, tmp_path)
    plan = program.session().plan(program.shapes)
    assert plan.peak_bytes <= plan.plain_bytes
