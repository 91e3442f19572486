"""Memory against step time, from `min` to no budget, beside PyTorch's ways to save memory. Linux only.

Prints a Markdown table, and draws it.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import zoo
from matplotlib import rc_context
from matplotlib.figure import Figure
from measuring import (
    MIB,
    NO_BUDGET,
    TRAINING,
    JobFailed,
    conditions,
    markdown_table,
    open_bench,
    parser_with_shared_flags,
)

import holdall as ha

BUDGETS_BETWEEN = 4
PYTORCH_MARKERS = {"eager": "s", "checkpointed": "D", "micro-batched": "^"}
BLUE, ORANGE, GREY = "#1f5fa8", "#d9622b", "#707070"


def sweep(workload, bench):
    """Holdall's measurements by budget, and PyTorch's by mode."""
    ends = bench.measure([bench.train(workload, "min"), bench.train(workload, NO_BUDGET)])
    least, most = ends.values()
    between = np.geomspace(max(least.all("process_bytes")) / MIB, most.mebibytes, BUDGETS_BETWEEN + 2)[1:-1]
    ours = {budget: bench.train(workload, budget) for budget in (f"{each:.0f}MiB" for each in between)}
    theirs = {mode: bench.pytorch(workload, mode) for mode in PYTORCH_MARKERS}
    pairs = itertools.zip_longest(ours.values(), theirs.values())
    measured = bench.measure([job for pair in pairs for job in pair if job])
    by_budget = {"min": least, **{budget: measured[job] for budget, job in ours.items()}, "none": most}
    return by_budget, {mode: measured[job] for mode, job in theirs.items()}


def draw(workload, ours, theirs, threads):
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    sizes, seconds = zip(*((each.mebibytes, each.seconds) for each in ours.values()), strict=True)
    axes.plot(sizes, seconds, "o-", color=BLUE, label="Holdall, from the budget min to none")
    for mode, each in theirs.items():
        axes.plot(each.mebibytes, each.seconds, PYTORCH_MARKERS[mode], color=ORANGE, label=f"PyTorch, {mode}")
    weights = ha.load(zoo.model_path(workload.model)).weights
    axes.axvline(sum(each.nbytes for each in weights.values()) / MIB, color=GREY, linestyle=":", label="The weights")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.set(xlabel="Peak memory of the whole process (MiB)", ylabel="Seconds for a step")
    axes.set_title(f"A full AdamW step of {workload}, on {threads} thread{'s' * (threads > 1)}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def main():
    parser, picture = parser_with_shared_flags(__doc__), Path(__file__).resolve().parents[1] / "docs" / "sweep.svg"
    parser.add_argument("--model", choices=TRAINING, default="distilbert", help="default: distilbert")
    parser.add_argument("--output", type=Path, default=picture, help="the picture (default: docs/sweep.svg)")
    options = parser.parse_args()
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {str(options.output.parent)!r}")
    workload = TRAINING[options.model]
    with open_bench(options) as bench:
        ours, theirs = sweep(workload, bench)

    labelled = {f"Holdall, budget {budget}": each for budget, each in ours.items()}
    labelled |= {f"PyTorch, {mode}": each for mode, each in theirs.items()}
    rows = [[label, f"{each.mebibytes:,.0f}", f"{each.seconds:.2f}"] for label, each in labelled.items()]
    print(conditions(options), markdown_table([str(workload), "peak MiB", "step s"], rows), sep="\n\n")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "holdall"}):  # Small, and the same for the same figures.
        draw(workload, ours, theirs, options.threads).savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    try:
        main()
    except JobFailed as failure:
        sys.exit(f"failed: {failure}")
