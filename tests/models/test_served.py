"""Speech, vision, translation and cached decoders against ONNX Runtime, with no budget and with the smallest."""

import numpy as np
import onnx
import pytest
import served
import zoo
from onnx_harness import assert_close, run_peer

import holdall as ha

pytestmark = pytest.mark.models
PHASES = "/decoder/decoder/generator/Concat_3_output_0"
PITCH = "/decoder/decoder/generator/m_source/l_sin_gen/Resize_1_output_0"


def outputs_at_both_budgets(model, feeds):
    fastest, smallest = (ha.compile(model, budget=budget) for budget in (None, "min"))
    for feed in feeds:
        outputs = fastest(feed)
        assert_close(smallest(feed), outputs, tolerance=0)
        yield outputs


@pytest.mark.parametrize("name", [name for name in served.SERVED if name != "kokoro"])
def test_outputs_are_those_of_onnx_runtime(name):
    path, feeds = zoo.model_path(name), [served.feed(name, scale) for scale in (1, 0.75)]
    for feed, outputs in zip(feeds, outputs_at_both_budgets(ha.load(path), feeds), strict=True):
        assert_close(outputs, run_peer(path, feed), tolerance=1e-3 if name == "piper" else 1e-4)


def test_kokoro_agrees_on_each_side_of_its_phases(tmp_path):
    """It takes the phase of bins that hold only rounding noise, so ONNX Runtime's own optimiser moves the waveform by
    half its size. Here the pitch is compared before that step, and the waveform from one set of phases after it.
    """
    proto, feed = onnx.load(zoo.model_path("kokoro")), served.feed("kokoro")
    proto.graph.output.extend(onnx.helper.make_tensor_value_info(name, 1, [None] * 3) for name in (PITCH, PHASES))
    onnx.save(proto, tmp_path / "model.onnx")
    expected = run_peer(tmp_path / "model.onnx", feed)
    proto.graph.node.remove(next(node for node in proto.graph.node if PHASES in node.output))
    proto.graph.input.append(proto.graph.output.pop())
    onnx.save(proto, tmp_path / "model.onnx")
    (outputs,) = outputs_at_both_budgets(ha.load(tmp_path / "model.onnx"), [feed | {PHASES: expected.pop(PHASES)}])
    assert_close(outputs, expected, tolerance=1e-3)
    (tmp_path / "model.onnx").unlink()  # Pytest keeps the folders of its last runs.


def test_kokoro_is_as_loud_as_in_onnx_runtime_in_most_frames():
    """Its noisy phases put spikes in a few frames, which differ from one runtime or setting to the next."""
    path, feed = zoo.model_path("kokoro"), served.feed("kokoro", 0.75)
    (outputs,) = outputs_at_both_budgets(ha.load(path), [feed])
    ours, theirs = (each["waveform"].reshape(-1, 600).std(1) for each in (outputs, run_peer(path, feed)))
    print("the median frame's loudness is off by", error := np.median(np.abs(np.log(ours / theirs))))
    assert error < 0.25


def test_a_piper_voice_keeps_its_bits_as_a_hold_file(tmp_path):
    model, feed = ha.load(zoo.model_path("piper")), served.feed("piper", 0.5)
    model.save(tmp_path / "voice.hold")
    assert_close(ha.compile(ha.load(tmp_path / "voice.hold"))(feed), ha.compile(model)(feed), tolerance=0)
    (tmp_path / "voice.hold").unlink()
