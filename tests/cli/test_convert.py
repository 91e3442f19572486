import numpy as np
import pytest
import small_models as small
from onnx_harness import assert_agrees

import holdall as ha
from holdall.formats.hold.writer import hold_writer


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


@pytest.mark.parametrize("line", ["convert both.hold", "train both.hold --data labelled.npz --steps 1 --output"])
def test_losing_the_graph_for_training_is_said_once(command, line):
    model = small.classifier()
    hold_writer(model.graph, model.store, {}, training=model.graph).write("both.hold")
    kept, lost = command(f"{line} kept.hold"), command(f"{line} lost.onnx")
    assert (kept.status, lost.status) == (0, 0)
    assert "warning" not in kept.err
    assert lost.err.count("warning: 'lost.onnx' gets the graph for running alone") == 1
    with pytest.warns(UserWarning, match="end the name in .hold"):
        ha.load("kept.hold").save("again.onnx")
