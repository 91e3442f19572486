"""The verifier refuses damaged plans, and whatever it lets through computes the right bits."""

from dataclasses import replace

import numpy as np
import pytest
from random_programs import program_of, random_program

import holdall as ha
from holdall import _native
from holdall.compiler.sized import sized_schedule
from holdall.plan.candidates import Analysis, Candidates
from holdall.plan.costs import CACHED_DISK
from holdall.plan.problem import Cut, Home
from holdall.plan.schedule import CallStep, CommitStep, LoopStep, Place, TransferStep, WaitStep
from holdall.plan.search import Search, packings
from holdall.runtime.feeds import bindings_of


def language_model(network):
    ids = network.input("ids", network.rng.integers(0, 3000, (2, 256)), 0)
    table = network.weight(3000, 64)
    x = ha.embedding(ids, table)
    for _ in range(3):
        x = x + ha.tanh(x @ network.weight(64, 256)) @ network.weight(256, 64)
    return ha.cross_entropy(x @ table.T, ids)


def of_the_whole_batch(search):
    search.batch = None
    return search.fastest(3 << 20)


class Subject:
    """A plan with loops, streams and transfers, to damage."""

    def __init__(self, folder, find=of_the_whole_batch):
        session = program_of(language_model, folder, ha.optim.AdamW()).session(threads=1)
        self.bound = session._compiler.bind({})
        self.found = find(Search(self.bound.tasks(), self.bound.geometry, CACHED_DISK, spill=True))
        self.schedule, self.steps = self.found.schedule, self.found.schedule.steps

    def positions(self, kind):
        return [position for position, step in enumerate(self.steps) if isinstance(step, kind)]

    def verify(self, steps):
        found = self.found._replace(schedule=replace(self.schedule, steps=steps))
        _native.Program(*sized_schedule(found, self.bound.lowered).words(self.bound))

    def refuses(self, position, *substitutes, match=None):
        with pytest.raises(_native.PlanBug, match=match):
            self.verify([*self.steps[:position], *substitutes, *self.steps[position + 1 :]])


@pytest.fixture
def subject(tmp_path):
    subject = Subject(tmp_path)
    subject.verify(subject.steps)
    return subject


@pytest.mark.parametrize("kind", [CallStep, LoopStep, TransferStep, CommitStep])
def test_no_step_can_be_left_out(subject, kind):
    assert subject.positions(kind)
    for position in subject.positions(kind):
        subject.refuses(position)


def test_a_transfer_must_be_awaited(subject):
    subject.refuses(subject.positions(WaitStep)[-1])
    with pytest.raises(_native.PlanBug, match="in flight"):
        subject.verify([step for step in subject.steps if not isinstance(step, WaitStep)])


def in_micro_batches(search):
    """A plan for one example at a time, which keeps next to nothing in memory."""
    candidates = Candidates(Analysis(search.batch.work(search.batch.pieces()[0])), CACHED_DISK, search.plain.movable)
    return next(packings(candidates.timeline(candidates.work.body, None), 0, np.inf))


def test_each_micro_batch_must_find_the_arena_as_the_first_did(tmp_path):
    subject = Subject(tmp_path, in_micro_batches)
    subject.verify(subject.steps)
    [position] = subject.positions(LoopStep)
    loop = subject.steps[position]
    transfers = [index for index, step in enumerate(loop.body) if isinstance(step, TransferStep)]
    assert len(transfers) > 10
    for index in transfers:
        subject.refuses(position, loop._replace(body=loop.body[:index] + loop.body[index + 1 :]))
    first, rest = loop.body[transfers[0]], loop.body[: transfers[0]] + loop.body[transfers[0] + 1 :]
    subject.refuses(position, first, loop._replace(body=rest), match="bytes that another needs")
    subject.refuses(position, loop._replace(body=[*loop.body, first]), match="outlasts its iteration")
    subject.refuses(position, loop._replace(body=[*loop.body, CommitStep()]), match="holds the commit")


def test_a_call_cannot_map_a_weight_that_transfers_change(subject):
    buffers, refused = subject.schedule.buffers, 0
    files = {each.owner: each.index for each in subject.schedule.at(Place.FILE) if each.owner.home == Home.STATE}
    for position in subject.positions(CallStep):
        step = subject.steps[position]
        if (mapped := [files.get(buffers[each].owner, each) for each in step.buffers]) != step.buffers:
            subject.refuses(position, step._replace(buffers=mapped), match="a file that transfers use")
            refused += 1
    assert refused


def test_data_is_checked_before_any_weight_changes(subject):
    subject.refuses(0, CommitStep(), subject.steps[0], match="checked after the commit")


def test_buffers_that_live_together_cannot_share_bytes(subject):
    arena = [each for each in subject.schedule.at(Place.ARENA) if each.size]
    pairs = [(a, b) for a in arena for b in arena if a.lower < b.lower < a.upper - 1 and b.size <= a.size]
    assert len(pairs) > 100
    for holder, intruder in pairs[:: len(pairs) // 50]:
        offset, intruder.offset = intruder.offset, holder.offset
        with pytest.raises(_native.PlanBug):
            subject.verify(subject.steps)
        intruder.offset = offset


def test_loops_cover_their_axis_in_whole_blocks(subject):
    summing = 0
    for position in subject.positions(LoopStep):
        step = subject.steps[position]
        subject.refuses(position, step._replace(loop=replace(step.loop, units=step.loop.units + 1)))
        call = step.body[0]
        uncut = replace(call.task, cuts=(tuple(Cut(-1, 0) for _ in call.task.cuts[0]),))
        subject.refuses(position, step._replace(body=[call._replace(task=uncut), *step.body[1:]]), match="not cut")
        if step.loop.piece % _native.SUM_BLOCK == 0 and any(each.task.cuts[0][-1].axis < 0 for each in step.body):
            try:
                subject.verify(
                    [
                        each._replace(loop=replace(each.loop, piece=each.loop.piece - 1)) if each is step else each
                        for each in subject.steps
                    ]
                )
            except _native.PlanBug as error:
                summing += "inside a block" in str(error) or "splits a panel" in str(error)
    assert summing


@pytest.mark.parametrize("seed", range(6))
def test_a_random_change_is_refused_or_harmless(seed, tmp_path, spill_dir):
    program, rng = random_program(2000 + seed, tmp_path), np.random.default_rng(seed)
    expected = program.bits(program.session(threads=1), steps=1)
    compiler = program.session(threads=1)._compiler
    bound = compiler.bind(bindings_of(program.shapes, compiler.lowered.inputs))
    words = compiler.sized(bound, "min").words(bound)
    accepted = []
    for _ in range(400):
        part = ("plan", "buffers")[rng.integers(2)]
        damaged = getattr(words, part).copy()
        flat, at = damaged.reshape(-1), rng.integers(damaged.size)
        changed = rng.choice(
            [flat[at] + 1, flat[at] - 1, flat[at] + 64, flat[at] // 2, rng.choice(flat), -(2**63), 2**62]
        )
        if changed != flat[at]:
            flat[at] = changed
            try:
                accepted.append(_native.Program(*words._replace(**{part: damaged})))
            except _native.PlanBug:
                continue
    assert len(accepted) < 100
    for harmless in accepted[:6]:
        session = program.session(threads=1, budget="min", spill_dir=spill_dir)
        session._compiler = compiler
        session.plan(program.shapes)
        ((key, executable),) = session._executables.items()
        session._executables[key] = executable._replace(program=harmless)
        assert program.bits(session, steps=1) == expected
