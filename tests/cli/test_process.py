"""What only a process of its own can show: its resident size, and its response to signals."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import small_models as small

MIB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the prediction is that of Linux's VmHWM")


def assert_predicted(figures, measured_bytes):
    assert 0 <= figures["process_bytes"] - measured_bytes <= max(16 * MIB, 0.05 * measured_bytes)


@on_linux
@pytest.mark.parametrize(
    ("work", "plan"),
    [
        ("run wide.onnx --input tokens.npy --repeat 2 --output out.npz", "plan wide.onnx --input tokens.npy"),
        (
            "train wide.onnx --data tokens.npy --batch-size 3 --steps 3 --output out.onnx",
            "plan wide.onnx --train --shape input_ids=3x40",
        ),
    ],
)
def test_the_budget_that_a_refusal_names_holds_as_planned(process, work, plan):
    small.language_model(vocabulary=30_000, width=192).save("wide.onnx")
    np.save("tokens.npy", small.tokens(4, 40))
    refused = process(f"{work} --budget 20MiB --json")
    assert (refused.status, "step 1" in refused.err) == (3, False)
    budget = refused.figures["minimum_bytes"]
    tight, free = (process(f"{work} --budget {each} --json").figures for each in (budget, "auto"))
    assert tight["process_bytes"] <= budget < free["process_bytes"]
    assert tight.get("losses") == free.get("losses")
    for figures in (tight, free, process(f"{plan} --budget {budget} --json").figures):
        assert_predicted(figures, figures.get("measured_process_bytes", tight["measured_process_bytes"]))


def test_spilling_is_announced_and_can_be_forbidden(process):
    small.language_model(vocabulary=30_000, width=192).save("wide.onnx")
    line = "train wide.onnx --data tokens.npy --steps 1 --budget min --spill-dir spills --output out.onnx --json"
    spilled, kept = process(line), process(f"{line} --no-spill")
    assert spilled.err.index(f"spilling to {Path('spills').absolute()}") < spilled.err.index("step 1/1")
    assert spilled.figures["written_bytes"] > kept.figures["written_bytes"] == 0
    assert os.listdir("spills") == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_training_without_a_checkpoint_and_leaves_no_file(start, number):
    files = set(os.listdir())
    running = start("train classifier.onnx --data labelled.npz --steps 1000000 --no-checkpoint")
    assert any(line.startswith("step ") for line in running.stderr)
    running.send_signal(number)
    assert running.stderr.read().splitlines()[-1] == f"holdall: stopped by {number.name}"
    assert running.wait() == 128 + number
    assert set(os.listdir()) == files


@on_linux
def test_the_demo_learns_inside_its_budget(process):
    figures = process("demo --steps 8 --json").figures
    assert figures["losses"][-1] < figures["losses"][0] - 0.5
    assert figures["process_bytes"] <= 112 * MIB < figures["plain_bytes"] / 1.5
    assert_predicted(figures, figures["measured_process_bytes"])
    assert figures["sample"].startswith("When a function is called")
