import numpy as np
import pytest
from onnx_harness import assert_agrees

import holdall as ha


def test_a_converted_model_runs_trains_and_converts_back(command):
    assert command("convert words.onnx words.hold --json").figures["weight_bytes"] > 0
    for suffix in ("onnx", "hold"):
        assert command(f"run words.{suffix} --input tokens.npy --output {suffix}.npy").status == 0
    np.testing.assert_array_equal(np.load("hold.npy"), np.load("onnx.npy"))
    assert command("train words.hold --data tokens.npy --steps 2").status == 0
    assert command("convert words-tuned.hold back.onnx").status == 0
    assert_agrees(ha.load("words-tuned.hold"), "back.onnx", {"input_ids": np.load("tokens.npy")})


@pytest.mark.parametrize(
    ("line", "message"),
    [("words.onnx words.bin", ".hold or .onnx"), ("words.onnx words.onnx", "loaded from"), ("no.onnx a.hold", "open")],
)
def test_bad_conversions_are_refused(command, line, message):
    outcome = command(f"convert {line}")
    assert outcome.status == 2
    assert message in outcome.err
