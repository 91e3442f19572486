"""What the page and the terminal say about a plan, against sums done by hand and against the planner itself."""

import mmap

import numpy as np
import pytest
from stacked_model import DEPTH, WEIGHT_BYTES, WIDTH, stack, step_plan

import holdall as ha
from holdall import fluid
from holdall.report.contents import OUTSIDE
from holdall.report.plan import PlanReport

PAGES = (DEPTH + 2) * mmap.PAGESIZE  # Each trained weight is rounded up to whole pages.


def test_the_peak_is_split_by_kind():
    peaks = PlanReport(step_plan(batch=1024)._summary).peaks
    for parts in peaks.values():
        assert WEIGHT_BYTES <= parts["weights"] <= WEIGHT_BYTES + PAGES
        assert 2 * WEIGHT_BYTES <= parts["optimizer state"] <= 2 * (WEIGHT_BYTES + PAGES)
    layer_bytes = 1024 * WIDTH * 4  # The last layer's may have given way to its gradient.
    assert (DEPTH - 1) * layer_bytes <= peaks["current"]["activations"] < (DEPTH + 1) * layer_bytes
    assert peaks["plain"]["gradients"] > peaks["current"]["gradients"] > 0


def test_calls_and_buffers_belong_to_their_layers():
    report = PlanReport(step_plan()._summary)
    products = [(work.phase, work.layer) for work in report.steps.calls if work.op == "matmul"]
    layers = [*(f"blocks.{number}" for number in range(DEPTH)), "head"]
    assert [layer for phase, layer in products if phase == "forward"] == layers
    assert sorted(layer for phase, layer in products if phase == "backward") == sorted(2 * layers)[1:]
    for each in report.contents.holdings:
        if each.name.endswith(".weight"):
            assert each.layer in each.name


def test_a_fluid_gradient_belongs_to_the_layer_that_it_is_named_after():
    main, startup = fluid.Program(), fluid.Program()
    with fluid.program_guard(main, startup), fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        loss = fluid.layers.mean(fluid.layers.fc(fluid.layers.fc(fluid.layers.data("x", [8]), 8, act="relu"), 2))
        fluid.optimizer.SGD(0.1).minimize(loss)
        executor = fluid.Executor(fluid.CPUPlace())
        executor.run(startup)
        plan = executor.plan(main, {"x": np.zeros((4, 8), "f")}, [loss])
    steps = PlanReport(plan._summary).steps.calls
    assert [work.layer for work in steps if work.op == "matmul" and "w_0@GRAD" in work.name] == ["fc_1", "fc_0"]


@pytest.mark.parametrize("options", [{}, {"budget": "min"}, {"budget": "768KiB"}, {"budget": "min", "spill": False}])
def test_the_holdings_are_the_plans_buffers(options):
    plan = step_plan(**options)
    report = PlanReport(plan._summary)
    live = np.zeros((2, len(report.steps.calls)), int)
    inside = [each for each in report.contents.holdings if each.offset != OUTSIDE]
    for row, buffers in zip(live, (inside, plan.buffers), strict=True):
        for each in buffers:
            row[each.lower : each.upper] += each.size
    np.testing.assert_array_equal(*live)
    assert sum(report.peaks["current"].values()) == plan.peak_bytes
    assert 0 <= report.peaks["current"]["gaps"] < 0.05 * plan.peak_bytes
    fates = " ".join(each.fate for each in inside)
    assert ("written to the spill file" in fates) == (plan.written_bytes > 0)
    assert ("recomputed, then" in fates) == ("to be recomputed" in fates) == (plan.recomputed_flops > 0)


def test_each_budget_of_the_sweep_gives_the_plan_that_it_describes():
    points = PlanReport(step_plan("768KiB")._summary).points
    assert [point.budget_bytes for point in points if point.is_current] == [768 << 10]
    assert (points[0].budget_bytes, points[-1].budget_bytes) == (step_plan("min").peak_bytes, step_plan().peak_bytes)
    assert points[0].estimated_seconds > points[-1].estimated_seconds
    assert len(points) >= 5
    for point in points[1:]:
        plan = step_plan(point.budget_bytes)
        assert (plan.peak_bytes, plan.written_bytes) == (point.peak_bytes, point.written_bytes)


def test_the_largest_batch_fits_and_the_next_does_not():
    run = ha.compile(stack(), budget="224KiB", threads=1, spill=False)
    _, largest, fast, tried = PlanReport(run.plan({"x": (2, WIDTH)})._summary).batches
    assert 2 < fast < largest < tried
    assert run.plan({"x": (largest, WIDTH)}).peak_bytes <= 224 << 10
    with pytest.raises(ha.BudgetError):
        run.plan({"x": (largest + 1, WIDTH)})
    free = ha.compile(stack(), threads=1)
    assert free.plan({"x": (fast, WIDTH)}).peak_bytes <= 224 << 10 < free.plan({"x": (fast + 1, WIDTH)}).peak_bytes


def test_there_is_no_largest_batch_without_a_budget_or_a_free_axis():
    assert PlanReport(step_plan()._summary).batches is None
    assert PlanReport(step_plan("64MiB", 8, stack(batch=8))._summary).batches is None
