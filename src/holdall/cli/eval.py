"""`holdall eval`: how well a model does on the examples of a file."""

from __future__ import annotations

import math
from argparse import Namespace

from holdall.cli.arguments import keywords
from holdall.cli.result import Result
from holdall.jobs.evaluate import evaluate
from holdall.report.measures import measure_lines, single_figures


def main(arguments: Namespace) -> Result:
    measures = evaluate(**keywords(arguments))
    overflowed = {name: None for name, each in single_figures(measures).items() if not math.isfinite(each)}
    return Result(measures | overflowed | measures.figures, measure_lines(measures))
