"""Pretrained models against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import torch
import zoo
from onnx_harness import trainable

import holdall as ha

pytestmark = pytest.mark.models


ILL_CONDITIONED = "smollm2"  # Once tuned, one token moves by about 1e-4 with the order of float32 sums.


class InFloat64(torch.overrides.TorchFunctionMode):
    """Transformers casts to float32 for norms and rotary angles, whatever the type of the model."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(argument):
            return torch.float64 if argument is torch.float32 else argument

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{key: widened(each) for key, each in (kwargs or {}).items()})


def twin_of(name, original, tuned):
    """PyTorch's model with the tuned weights. The exporter has transposed some, as the original numbers show."""
    twin = zoo.pytorch_model(name)
    for each in trainable(original):
        parameter = twin.get_parameter(each.removeprefix("model.")).data
        is_transposed = not np.array_equal(parameter, original.weights[each])
        np.testing.assert_array_equal(parameter.T if is_transposed else parameter, original.weights[each])
        parameter.copy_(torch.tensor(tuned.weights[each].T if is_transposed else tuned.weights[each]))
    return twin


def assert_as_exact_as_pytorch(twin, model, path, feed):
    """Against float64, Holdall is at most twice as far off as PyTorch's float32. ONNX Runtime runs the file."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = {key: torch.from_numpy(array) for key, array in feed.items()}
    logits = {"Holdall": ha.compile(model)(feed)["logits"], "ONNX Runtime": session.run(None, feed)[0]}
    with torch.no_grad():
        logits["PyTorch"] = twin(**inputs).logits.numpy()
        with InFloat64():
            exact = twin.double()(**inputs).logits.numpy()
    errors = {engine: np.abs(each - exact).max() / np.abs(exact).max() for engine, each in logits.items()}
    print(", ".join(f"{engine} is off by {error:.1e}" for engine, error in errors.items()), "of the largest")
    assert errors["Holdall"] <= 2 * errors["PyTorch"]
    assert errors["ONNX Runtime"] <= max(1e-4, 2 * errors["PyTorch"])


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
    if name == ILL_CONDITIONED:
        assert_as_exact_as_pytorch(twin_of(name, original, trainer.model), trainer.model, path, feed)
    else:
        assert_agrees_with_onnx_runtime(trainer.model, path, [feed])
    before, after = (ha.compile(model)(feed)["logits"] for model in (original, saved))
    assert np.abs(after - before).max() > 1e-3 * np.abs(before).max()
    path.unlink()  # Pytest keeps the folders of its last runs.
