import os
import sys
from pathlib import Path

import pytest
import small_models as small

LINE = "plan words.onnx --shape input_ids=4x6 --train"


def test_the_summary_says_what_fills_the_peak(command):
    out = command(LINE).out
    for expected in ("With no budget a step takes", "optimizer state", "by layer", "table", "--sweep"):
        assert expected in out
    assert "sweep" not in command(f"{LINE} --json").figures


def test_the_sweep_is_printed_and_the_page_is_saved(command):
    out = command(f"{LINE} --sweep --html plan.html").out
    for expected in ("estimate", "this plan", "batch", "saved plan.html"):
        assert expected in out
    assert "<title>words.onnx" in Path("plan.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("path", ["words.onnx", "absent/plan.html", "."])
def test_a_page_that_cannot_be_saved_is_refused(command, path):
    files, outcome = set(os.listdir()), command(f"{LINE} --html {path}")
    assert (outcome.status, outcome.out, set(os.listdir())) == (2, "", files)
    assert repr(path) in outcome.err


@pytest.mark.skipif(sys.platform != "linux", reason="the budget is that of Linux's VmHWM")
def test_the_smallest_budget_of_the_sweep_works_as_a_flag(process):
    small.language_model(vocabulary=30_000, width=96).save("wide.onnx")
    figures = process("plan wide.onnx --shape input_ids=4x6 --train --sweep --json").figures
    smallest, *_, free = figures["sweep"]
    assert free["is_current"] and figures["largest_batch"] >= figures["largest_batch_at_full_speed"] >= 4
    trained = process(f"train wide.onnx --data tokens.npy --steps 1 --budget {smallest['budget_bytes']} --json")
    assert trained.figures["measured_process_bytes"] <= smallest["budget_bytes"] < free["budget_bytes"]
