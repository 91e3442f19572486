"""Holdall against its targets for memory and speed, as Markdown. Linux only.

    python benchmarks/targets.py                     every row, written to docs/results.md too
    python benchmarks/targets.py tight lean-vit      the rows whose names hold one of these words

The exit status is 1 if a target is missed.
"""

import itertools
import math
import statistics
import sys
from functools import partial
from pathlib import Path

import speed
import zoo
from measuring import (
    MET,
    MIB,
    MISSED,
    NO_BUDGET,
    TRAINING,
    JobFailed,
    Line,
    Row,
    Trial,
    Workload,
    chosen_rows,
    conditions,
    markdown_table,
    open_bench,
    parser_with_shared_flags,
)

import holdall as ha

ROOMY_MEBIBYTES = {"distilgpt2": 2000, "distilbert": 1200, "resnet50": 900}
TIGHT_MEBIBYTES = {"distilgpt2": 300, "distilbert": 224, "resnet50": 224, "smollm2": 400}
SMALLEST_MEBIBYTES, LEAN_MEBIBYTES = 160, 96
NEW_SHAPES = [(1, 128), (1, 17), (2, 40), (1, 93), (3, 29), (1, 141), (4, 11), (2, 66), (1, 55), (1, 160)]
RESULTS = Path(__file__).resolve().parents[1] / "docs" / "results.md"
HEADER = ["row", "measure", "Holdall", "against", "ratio", "target", "met"]
PLANS_HEADER = ["job", "predicted MiB", "measured MiB", "ratio", "arena / most live", "planning s", "met"]
PLANS_TARGETS = (
    "The prediction must be no less than the measured peak, and within 5% or 16 MiB of it; "
    "the arena at most 1.01 times the most bytes live; planning at most 10 s."
)


def under_budget(budgets, limits, workload, bench):
    budget = budgets[workload.model]

    def lines(peer, free, ours):
        return [
            Line(f"{workload}: peak", "MiB", ours.mebibytes, budget, "budget"),
            Line(f"{workload}: peak", "MiB", ours.mebibytes, peer.mebibytes, "PyTorch", limits.get("peer_peak")),
            Line(f"{workload}: step", "s", ours.seconds, peer.seconds, "PyTorch", limits.get("peer_step")),
            Line(f"{workload}: step", "s", ours.seconds, free.seconds, "no budget", limits.get("free_step")),
        ]

    ours = [bench.train(workload, each) for each in (NO_BUDGET, f"{budget}MiB")]
    return Trial([bench.pytorch(workload, "eager"), *ours], lines)


roomy = partial(under_budget, ROOMY_MEBIBYTES, {"peer_step": 1.25})
tight = partial(under_budget, TIGHT_MEBIBYTES, {"peer_peak": 0.1, "free_step": 1.25})


def direct(workload, bench):
    budget = TIGHT_MEBIBYTES[workload.model]

    def lines(free, ours, disk):
        read, written = (max(ours.all(key)) for key in ("read_bytes", "written_bytes"))
        read_rate, write_rate = (statistics.median(disk.all(key)) for key in ("read_rate", "write_rate"))
        traffic = f"reading {read / MIB:,.0f} MiB at {read_rate / MIB:,.0f} MiB/s"
        traffic += f" and writing {written / MIB:,.0f} at {write_rate / MIB:,.0f}"
        bound = max((free.seconds, "no budget"), (read / read_rate + written / write_rate, traffic))
        return [
            Line(f"{workload}: peak", "MiB", ours.mebibytes, budget, "budget"),
            Line(f"{workload}: step", "s", ours.seconds, *bound, 1.25),
        ]

    ours = bench.train(workload, f"{budget}MiB", direct_io=True)
    return Trial([bench.train(workload, NO_BUDGET), ours, bench.disk()], lines)


def smallest(workload, bench):
    def lines(ours):
        measure = f"{workload}: peak, with a first step of {ours.seconds:.1f} s"
        return [Line(measure, "MiB", ours.mebibytes, SMALLEST_MEBIBYTES, "goal")]

    return Trial([bench.train(workload, "min", warm_up_only=True)], lines)


def lean(model, bench):
    workload = Workload(model, (1,) if zoo.takes_images(model) else (1, 128))
    budget = LEAN_MEBIBYTES * MIB + input_and_output_bytes(workload)

    def lines(ours):
        measure = f"{workload}: peak, with a run of {1e3 * ours.seconds:,.0f} ms"
        return [Line(measure, "MiB", ours.mebibytes, budget / MIB, f"{LEAN_MEBIBYTES} MiB, inputs and outputs")]

    return Trial([bench.run(workload, f"{budget // 1024}KiB", 2)], lines)


def input_and_output_bytes(workload):
    model, feed = ha.load(zoo.model_path(workload.model)), zoo.feed(workload.model, *workload.sizes)
    sizes = {dim: size for name in feed for dim, size in zip(model.inputs[name].shape, feed[name].shape, strict=True)}
    types = [*model.inputs.values(), *model.outputs.values()]
    return sum(each.dtype.itemsize * math.prod(sizes.get(dim, dim) for dim in each.shape) for each in types)


def new_shape(model, bench):
    def lines(ours):
        extra = [1e3 * each for run in ours.all("extra_seconds") for each in run]
        measure = f"{model}: a new shape less a repeat, median of {len(extra)} (worst {max(extra):.1f} ms)"
        return [Line(measure, "ms", statistics.median(extra), 10, "goal")]

    return Trial([bench.new_shapes(model, NEW_SHAPES)], lines)


def all_rows():
    for model, workload in TRAINING.items():
        kinds = {"roomy": roomy, "tight": tight, "direct": direct, "min": smallest}
        for kind in kinds if model in ROOMY_MEBIBYTES else ("tight", "direct"):
            yield Row(f"train-{kind}-{model}", partial(kinds[kind], workload), model)
        if model in ROOMY_MEBIBYTES:
            budgets = ROOMY_MEBIBYTES[model], TIGHT_MEBIBYTES[model]
            yield Row(f"train-speed-{model}", partial(speed.training, workload, budgets), model)
        if model == speed.THREADED.model:
            yield Row(f"threads-train-{model}", speed.training_threads, model)
    yield from speed.inference_rows()
    for model in zoo.SOURCES:
        yield Row(f"lean-{model}", partial(lean, model), "lean")
    yield Row("new-shape-minilm", partial(new_shape, "minilm"), "new-shape")


def row_cells(name, trial, measurements):
    try:
        return [[name, *line.cells()] for line in trial.lines(*(measurements[job] for job in trial.jobs))]
    except JobFailed as failure:
        return [[name, f"failed: {failure}", "", "", "", "", MISSED]]


def plan_cells(job, run):
    predicted, measured = run["process_bytes"] / MIB, run["measured_process_bytes"] / MIB
    packing, seconds = run["arena_bytes"] / run["max_live_bytes"], run["plan_seconds"]
    checks = {
        "prediction": 0 <= predicted - measured <= max(0.05 * measured, 16),
        "arena": packing <= 1.01,
        "planning": seconds <= 10,
    }
    missed = ", ".join(name for name, is_met in checks.items() if not is_met)
    figures = [f"{predicted:,.1f}", f"{measured:,.1f}", f"{predicted / measured:.3f}", f"{packing:.4f}"]
    return [job.label, *figures, f"{seconds:.2f}", f"{MISSED}: {missed}" if missed else MET]


def worst_plan_cells(job, measurement):
    """Returns the cells of the job's first run that misses a target, or else of its first run."""
    return min((plan_cells(job, run) for run in measurement.runs), key=lambda cells: cells[-1] == MET)


def measure_rows(rows, bench):
    """Prints each group's lines as they come, and returns the cells of both tables."""
    lines, plans, known = [], [], {}
    for (_, starts), group in itertools.groupby(rows, lambda row: (row.group, row.starts)):
        trials = {row.name: row.trial(bench) for row in group}
        measurements = bench.measure([job for each in trials.values() for job in each.jobs if job not in known], starts)
        known |= measurements
        fresh = [cells for name, trial in trials.items() for cells in row_cells(name, trial, known)]
        print(*(" | ".join(cells) for cells in fresh), sep="\n", file=sys.stderr, flush=True)
        lines += fresh
        for job, measurement in measurements.items():
            if measurement.runs and "process_bytes" in measurement.runs[0]:
                plans.append(worst_plan_cells(job, measurement))
    return lines, plans


def write_results(lines, names, sentence):
    """Rows that were not measured this time keep their lines."""
    table = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    old = [line[2:-2].replace("\\|", "|").split(" | ", len(HEADER) - 1) for line in table if line.startswith("| ")]
    lines = [cells for name in names for cells in _lines_of(name, lines) or _lines_of(name, old)]
    source = "`scripts/benchmark targets` writes this page. [Benchmarks](benchmarks.md) explains its rows."
    RESULTS.write_text(f"# Results\n\n{source}\n\n{sentence}\n\n{markdown_table(HEADER, lines)}\n")


def _lines_of(name, lines):
    return [cells for cells in lines if cells[0] == name]


def main():
    parser, names = parser_with_shared_flags(__doc__), [row.name for row in all_rows()]
    parser.add_argument("--write", action="store_true", help="replace the chosen rows in docs/results.md")
    options, rows = chosen_rows(parser, lambda options: all_rows())
    with open_bench(options) as bench:
        lines, plans = measure_rows(rows, bench)
    print(conditions(options), markdown_table(HEADER, lines), sep="\n\n")
    if options.write or not options.words:
        write_results(lines, names, conditions(options))
    if plans:
        print(f"\n{PLANS_TARGETS}\n\n{markdown_table(PLANS_HEADER, plans)}")
    return int(any(cells[-1].startswith(MISSED) for cells in lines + plans))


if __name__ == "__main__":
    sys.exit(main())
