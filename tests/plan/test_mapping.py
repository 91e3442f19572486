"""Plans whose calls map their weights, on random graphs, against the plain plan."""

import os

import numpy as np
import pytest
from random_programs import random_program

import holdall as ha
from holdall.compiler.mapping import MappingCompiler
from holdall.runtime import Options, Session


@pytest.mark.parametrize("seed", range(int(os.environ.get("HOLDALL_TEST_SEEDS", "8"))))
def test_any_budget_that_is_accepted_is_kept_and_gives_the_plain_bits(seed, tmp_path, spill_dir):
    program, rng = random_program(3000 + seed, tmp_path), np.random.default_rng(seed)
    plain = program.session(threads=1)
    options = {"threads": int(rng.integers(1, 4)), "spill": bool(rng.integers(3)), "spill_dir": spill_dir}

    def session(budget):
        options_in = Options(budget, **options)
        return Session(program.graph, program.store, options_in, new_compiler=MappingCompiler, direct_io=seed % 4 == 3)

    with pytest.raises(ha.BudgetError) as refusal:
        session(0).run(program.feed)
    least, expected = refusal.value.minimum_bytes, program.bits(plain)
    assert least == session("min").plan(program.shapes).peak_bytes
    for budget in (least, int(rng.integers(least, max(plain.plan(program.shapes).peak_bytes, least) + 1))):
        plan = (mapping := session(budget)).plan(program.shapes)
        assert plan.max_live_bytes <= plan.arena_bytes <= plan.peak_bytes <= budget
        assert options["spill"] or plan.written_bytes == plan.spill_bytes == 0
        assert program.bits(mapping) == expected
