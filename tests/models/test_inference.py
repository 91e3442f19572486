"""Pretrained models against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import zoo

import holdall as ha

pytestmark = pytest.mark.models


def assert_agrees_with_onnx_runtime(model, path, feeds):
    session, run = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), ha.compile(model)
    for feed in feeds:
        outputs = run(feed)
        for output, expected in zip(session.get_outputs(), session.run(None, feed), strict=True):
            assert outputs[output.name].shape == expected.shape
            error = np.abs(outputs[output.name] - expected).max() / np.abs(expected).max()
            print(f"{output.name} {expected.shape}: off by {error:.1e} of the largest")
            assert error <= 1e-4


@pytest.mark.parametrize("name", zoo.SOURCES)
def test_outputs_are_those_of_onnx_runtime(name):
    path = zoo.model_path(name)
    assert_agrees_with_onnx_runtime(ha.load(path), path, [zoo.feed(name, 1, 128), zoo.feed(name, 3, 37, padded=True)])


@pytest.mark.parametrize("name", [name for name, source in zoo.SOURCES.items() if source.task])
def test_onnx_runtime_runs_the_tuned_file(name, tmp_path):
    original, path = ha.load(zoo.model_path(name)), tmp_path / "tuned.onnx"
    trainer = ha.Trainer(original, zoo.loss_name(name), ha.optim.AdamW(lr=1e-4))
    trainer.step(zoo.training_batch(name, 2, 16, padded=True))
    trainer.model.save(path)

    saved, feed = ha.load(path), zoo.feed(name, 1, 21)
    assert (saved.inputs, saved.outputs) == (original.inputs, original.outputs)
    assert_agrees_with_onnx_runtime(trainer.model, path, [feed])
    before, after = (ha.compile(model)(feed)["logits"] for model in (original, saved))
    assert np.abs(after - before).max() > 1e-3 * np.abs(before).max()
    path.unlink()  # Pytest keeps the folders of its last runs.
