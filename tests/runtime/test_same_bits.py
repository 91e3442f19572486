"""Random graphs at random budgets and thread counts, against the plain plan."""

import os

import numpy as np
import pytest
from random_programs import coupled_program, per_example_program, random_program

import holdall as ha
from holdall.plan import search
from holdall.plan.candidates import Analysis, Candidates, Tactic
from holdall.plan.checkpoints import Drops
from holdall.plan.problem import Loop

SEEDS = range(int(os.environ.get("HOLDALL_TEST_SEEDS", "30")))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_budget_that_is_accepted_is_kept_and_gives_the_plain_bits(seed, tmp_path, spill_dir):
    program, rng = random_program(seed, tmp_path), np.random.default_rng(seed)
    expected = program.bits(program.session(optimize=False, threads=1))
    options = {"threads": int(rng.integers(1, 4)), "spill": bool(rng.integers(3)), "spill_dir": spill_dir}
    free = program.session(**options)
    assert program.bits(free) == expected

    with pytest.raises(ha.BudgetError) as refusal:
        program.session(budget=0, **options).run(program.feed)
    least, most = refusal.value.minimum_bytes, free.plan(program.shapes).peak_bytes
    assert least == program.session(budget="min", **options).plan(program.shapes).peak_bytes <= most
    for budget in (least, *rng.integers(least, most + 1, 2).tolist()):
        session = program.session(budget=budget, **options)
        plan = session.plan(program.shapes)
        assert plan.max_live_bytes <= plan.arena_bytes <= plan.peak_bytes <= budget
        assert options["spill"] or plan.written_bytes == plan.spill_bytes == 0
        assert program.bits(session) == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_any_tactic_gives_the_plain_bits(seed, tmp_path, spill_dir, monkeypatch):
    check_random_plans(random_program(1000 + seed, tmp_path), seed, lambda own, _: own.whole, spill_dir, monkeypatch)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_any_plan_of_a_micro_batch_gives_the_plain_bits(seed, tmp_path, spill_dir, monkeypatch):
    def micro_batch(own, rng):
        return Analysis(own.batch.work(int(rng.choice(own.batch.pieces()))))

    check_random_plans(per_example_program(seed, tmp_path), seed, micro_batch, spill_dir, monkeypatch)


@pytest.mark.parametrize("seed", range(5))
def test_any_plan_of_two_loops_gives_the_plain_bits(seed, tmp_path, spill_dir, monkeypatch):
    def two_loops(own, rng):
        work = own.batch.work(int(rng.choice(own.batch.pieces())))
        assert work.earlier
        return Analysis(work)

    check_random_plans(coupled_program(seed, tmp_path), seed, two_loops, spill_dir, monkeypatch)


def check_random_plans(program, seed, analysis_of, spill_dir, monkeypatch):
    """The cost model seldom picks the stranger plans, so this picks for it, with no scratch to outweigh small tiles."""
    rng, expected = np.random.default_rng(seed), program.bits(program.session(optimize=False, threads=1))

    def pick(choices):
        return choices[rng.integers(len(choices))]

    def fastest(self, capacity):
        candidates = Candidates(analysis := analysis_of(self, rng), self.disk, self.plain.movable)
        drops = Drops(analysis.checkpoints, pick(analysis.checkpoints.segmentings))
        dropped = drops.dropped(int(drops.total_bytes * rng.uniform(-1, 2)))
        scratch = {task.call: task.scratch for task in self.tasks}
        for limit in int(2 ** rng.uniform(16 - 2 * (analysis is not self.whole), 22)) << np.arange(20):
            tactic = Tactic(int(limit), int(limit >> rng.integers(9)), streams=bool(rng.integers(4)))
            set_scratch(analysis.work.body, dict.fromkeys(scratch, 0))
            blocks = list(candidates.tilings(tactic, dropped))[-1].blocks
            set_scratch(blocks, scratch)
            timeline = pick(list(candidates.rungs(blocks, tactic)))
            found = next(search.packings(timeline, int(timeline.floor_bytes * rng.uniform(1, 2)), np.inf))
            if found.residency.seconds < 0.1:  # Or it would take too long for a test.
                break
        return found

    monkeypatch.setattr(search.Search, "fastest", fastest)
    monkeypatch.setenv("HOLDALL_DIRECT_IO", str(seed % 5 // 4))
    for _ in range(3):
        session = program.session(budget=1, threads=2, spill=bool(rng.integers(4)), spill_dir=spill_dir)
        monkeypatch.setattr(session._compiler, "executable", unchecked(session._compiler))
        assert program.bits(session) == expected


def set_scratch(blocks, scratch):
    for block in blocks:
        if isinstance(block, Loop):
            set_scratch(block.body, scratch)
        else:
            block.scratch = scratch[block.call]


def unchecked(compiler):
    """A compiler's `executable`, which searches as if for a tiny budget and then accepts what it finds."""
    executable, sized = compiler.executable, compiler.sized
    compiler.sized = lambda bound, budget: sized(bound, 1)
    return lambda bindings, budget: executable(bindings, None)
