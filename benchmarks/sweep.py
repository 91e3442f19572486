"""Memory against step time, from `min` to no budget, beside PyTorch's ways to save memory. Linux only.

Prints a Markdown table, and draws it.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import zoo
from drawing import draw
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

BUDGETS_BETWEEN = 4
PYTORCH_MODES = ("eager", "checkpointed", "micro-batched")


def sweep(workload, bench):
    """Holdall's measurements by budget, and PyTorch's by mode."""
    ends = bench.measure([bench.train(workload, "min"), bench.train(workload, NO_BUDGET)])
    least, most = ends.values()
    between = np.geomspace(max(least.all("process_bytes")) / MIB, most.mebibytes, BUDGETS_BETWEEN + 2)[1:-1]
    ours = {budget: bench.train(workload, budget) for budget in (f"{each:.0f}MiB" for each in between)}
    theirs = {mode: bench.pytorch(workload, mode) for mode in PYTORCH_MODES}
    pairs = itertools.zip_longest(ours.values(), theirs.values())
    measured = bench.measure([job for pair in pairs for job in pair if job])
    by_budget = {"min": least, **{budget: measured[job] for budget, job in ours.items()}, "none": most}
    return by_budget, {mode: measured[job] for mode, job in theirs.items()}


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
    title = f"A full AdamW step of {workload}, on {options.threads} thread{'s' * (options.threads > 1)}"
    peers = {f"PyTorch, {mode}": each for mode, each in theirs.items()}
    draw(options.output, title, ours, peers, zoo.model_path(workload.model))


if __name__ == "__main__":
    try:
        main()
    except JobFailed as failure:
        sys.exit(f"failed: {failure}")
