import json
import os
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import small_models as small

from holdall.runtime import profiler

GROUPS = ("ops", "shapes", "layers", "phases")


def read_trace(path):
    events = json.loads(Path(path).read_text())["traceEvents"]
    return [x for x in events if x["ph"] == "X"], [x["args"]["bytes"] for x in events if x["ph"] == "C"]


def test_each_table_accounts_for_the_whole_run(command):
    figures = command("run words.onnx --input tokens.npy --repeat 3 --profile --json").figures
    profile = figures["profile"]
    assert (profile["runs"], profile["trace"]) == (2, "words-trace.json")
    for group in GROUPS:
        assert sum(row["flops"] for row in profile[group]) == figures["flops"]
        assert sum(row["seconds"] for row in profile[group]) == pytest.approx(profile["kernel_seconds"])
    [matmul] = [row for row in profile["ops"] if row["name"] == "matmul"]
    assert (matmul["calls"], matmul["flops"]) == (2, 2 * 4 * 6 * small.WIDTH * (small.WIDTH + small.VOCABULARY))


def test_the_tables_are_printed(command):
    out = command("train classifier.onnx --data labelled.npz --profile step.json").out
    for expected in ("GFLOP/s", "by op", "by layer", "hidden", "backward", "waiting for the disk", "saved step.json"):
        assert expected in out


def test_without_the_flag_there_is_no_profile(command):
    files = set(os.listdir())
    assert "profile" not in command("run words.onnx --input tokens.npy --json").figures
    assert set(os.listdir()) == files


@pytest.mark.parametrize("path", ["words.onnx", "tokens.npy", "absent/trace.json"])
def test_a_trace_that_cannot_be_saved_is_refused_before_the_run(command, path):
    outcome = command(f"run words.onnx --input tokens.npy --profile {path}")
    assert (outcome.status, outcome.out) == (2, "")
    assert path in outcome.err


def test_a_full_trace_ends_early_but_the_tables_do_not(command, monkeypatch):
    monkeypatch.setattr(profiler, "TRACED_EVENTS", 2)
    outcome = command("run words.onnx --input tokens.npy --profile --json")
    assert len(read_trace("words-trace.json")[0]) == 2
    assert "leaves out" in outcome.err
    assert all(row["seconds"] > 0 for row in outcome.figures["profile"]["shapes"])


@pytest.mark.skipif(sys.platform != "linux", reason="the budget is that of Linux's VmHWM")
def test_a_tiled_and_spilled_step_is_traced_inside_its_budget(process):
    small.language_model(vocabulary=20_000, width=64).save("wide.onnx")
    np.save("tokens.npy", small.tokens(4, 40))
    line = "train wide.onnx --data tokens.npy --steps 1 --output out.onnx --json"
    figures = process(f"{line} --budget min --profile").figures
    assert figures["measured_process_bytes"] <= figures["process_bytes"]
    assert figures["losses"] == process(line).figures["losses"]
    slices, memory = read_trace("wide-trace.json")
    calls = [each for each in slices if each["cat"] != "disk"]
    assert len(calls) == sum(row["calls"] for row in figures["profile"]["ops"]) < len(slices)
    assert max(each["args"]["pieces"] for each in calls) > 1
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in pairwise(slices))
    assert 0.9 * figures["peak_bytes"] < max(memory) <= figures["peak_bytes"]
