"""`holdall demo`: trains a small GPT under a budget well below what the plain plan needs."""

from __future__ import annotations

import textwrap
from argparse import Namespace
from contextlib import closing
from dataclasses import replace

import numpy as np

from holdall.api.capture import capture
from holdall.api.model import compile_session
from holdall.base.units import format_size
from holdall.cli.arguments import keywords
from holdall.cli.demo_gpt import CONTEXT, GPT, Passages
from holdall.cli.result import Result
from holdall.ir.types import INT64, TensorType
from holdall.ir.weights import HeldWeight
from holdall.jobs.memory import fit_budget
from holdall.jobs.progress import Progress, trained_parameters
from holdall.jobs.recipe import Recipe
from holdall.jobs.sessions import reserve_disk
from holdall.jobs.settings import Resources
from holdall.report.terminal import say
from holdall.report.text import bar_lines
from holdall.system.limits import peak_resident_bytes

BATCH_SIZE = 32
RATE = 2e-3
PROMPT = "When a function is called"
SHOWN_LOSSES = 6


def main(arguments: Namespace) -> Result:
    resources = Resources.among(keywords(arguments))
    resources.spill &= arguments.spill_dir is not None  # So that the demo runs on a machine with no disk to write to.
    corpus, gpt = Passages(), GPT()
    model = capture(lambda input_ids: {"logits": gpt(input_ids)}, TensorType(INT64, ("batch", CONTEXT)))
    with closing(Recipe(lr=RATE).training(model, "causal_lm", resources, seed=None)) as training:
        words = f"{len(corpus.tokens):,} words of Python's reference pages"
        say(f"training a GPT of {trained_parameters(training):,} parameters on {words}")
        weight_bytes = sum(weight.nbytes for weight in model.store.values())
        fit = fit_budget(resources, training, [{"input_ids": TensorType(INT64, (BATCH_SIZE, CONTEXT))}], weight_bytes)
        reserve_disk(fit, "step")
        progress = Progress(training, arguments.steps, fit)
        for number in range(1, arguments.steps + 1):
            progress.step(number, lambda: training.step({"input_ids": corpus.passages(BATCH_SIZE)}))
        figures = progress.figures
        model = replace(model, store={name: HeldWeight(array) for name, array in training.tuned.weights.items()})
    with closing(compile_session(model, resources.options)) as session:
        session.budget = figures["peak_bytes"]
        sample = corpus.continuation(PROMPT, lambda tokens: session.run({"input_ids": tokens[None]})["logits"][0])
    figures |= {"sample": sample, "measured_process_bytes": peak_resident_bytes()}

    sizes = {
        "plain plan": figures["process_bytes"] - figures["peak_bytes"] + figures["plain_bytes"],
        "budget": fit.budget_bytes,
        "predicted": figures["process_bytes"],
        "measured": figures["measured_process_bytes"],
    }
    steps = np.linspace(1, arguments.steps, SHOWN_LOSSES).astype(int).tolist()
    lines = ["", "Memory of the whole process", *bar_lines(sizes, format_size), "", "Loss"]
    lines += bar_lines({f"step {step}": figures["losses"][step - 1] for step in steps}, "{:.2f}".format)
    lines += ["", "A sample", *textwrap.wrap(f"{sample} ...", 78, initial_indent="  ", subsequent_indent="  ")]
    return Result(figures, lines)
