"""Pretrained models against PyTorch."""

import numpy as np
import onnx
import pytest
import torch
import zoo
from onnx_harness import trainable

import holdall as ha

pytestmark = pytest.mark.models

TRAINED_PARAMETERS = {
    "resnet50": 25_530_472,  # Each BatchNorm is folded into a convolution, and leaves one bias.
    "distilbert": 66_955_010,
    "distilbert-legacy": 66_955_010,
    "distilgpt2": 81_912_576,
    "distilgpt2-legacy": 81_912_576,
    "vit": 86_567_656,
    "smollm2": 134_515_008,
    "minilm": 22_565_376,
}
HUGE_RATE = 2.0**30  # One step then leaves nothing of a weight but its gradient, unrounded.
NOISE_FLOOR = 1e-4  # Of the model's largest gradient: for those, as of a key's bias, that are zero in theory.


def fold_batch_norms(twin):
    for block in list(twin.modules()):
        if isinstance(getattr(block, "normalization", None), torch.nn.BatchNorm2d):
            folded = torch.nn.utils.fuse_conv_bn_eval(block.convolution, block.normalization)
            block.convolution, block.normalization = folded.requires_grad_(), torch.nn.Identity()


def take_the_same_side_of_each_kink(twin, path, feed, folder):
    """Makes the twin's ReLUs give Holdall's numbers, once they are shown to agree.

    Of millions of sums, a few lie within rounding of zero, and so of a jump in the gradient. Those alone put PyTorch's
    own float32 gradients 3e-3 from its float64 ones.
    """
    exposed = onnx.load(path)
    names = [node.output[0] for node in exposed.graph.node if node.op_type == "Relu"]
    exposed.graph.output.extend(onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in names)
    onnx.save(exposed, folder / "exposed.onnx")
    activations = map(ha.compile(ha.load(folder / "exposed.onnx"))(feed).get, names)

    def follow(module, inputs, theirs):
        ours, (sums,) = torch.from_numpy(next(activations)), inputs
        assert (ours - theirs).abs().max() <= 1e-4 * theirs.max()
        return ours + (sums - sums.detach()) * (ours > 0)

    for module in twin.modules():
        if isinstance(module, torch.nn.ReLU):
            module.register_forward_hook(follow)


def twin_parameter(twin, name):
    return twin.get_parameter(name.removeprefix("model.").replace("weight_bias", "bias"))


def gradient_in_layout_of(weight, parameter):
    values, gradient = parameter.detach().numpy(), parameter.grad.numpy()
    if values.shape == weight.shape and np.allclose(values, weight, rtol=1e-4, atol=1e-6):
        return gradient
    np.testing.assert_array_equal(values.T, weight)
    return gradient.T


@pytest.mark.parametrize("name", TRAINED_PARAMETERS)
def test_the_real_parameters_train_and_nothing_else(name):
    model = ha.load(zoo.model_path(name))
    assert sum(model.weights[each].size for each in trainable(model)) == TRAINED_PARAMETERS[name]


@pytest.mark.parametrize("name", ["distilbert", "distilgpt2", "distilgpt2-legacy", "smollm2", "vit", "resnet50"])
def test_every_gradient_is_that_of_pytorch(name, tmp_path):
    model, twin = ha.load(zoo.model_path(name)), zoo.pytorch_model(name)
    batch = zoo.training_batch(name, 2, 19, padded=True)
    if name == "resnet50":
        fold_batch_norms(twin)
        take_the_same_side_of_each_kink(twin, zoo.model_path(name), zoo.feed(name, 2), tmp_path)
    zoo.pytorch_loss(twin, batch).backward()
    trainer = ha.Trainer(model, zoo.loss_name(name), ha.optim.SGD(lr=HUGE_RATE))
    trainer.step(batch)

    parameters = {each: twin_parameter(twin, each) for each in trainable(model)}
    assert sorted(map(id, parameters.values())) == sorted(map(id, twin.parameters()))
    floor = NOISE_FLOOR * max(parameter.grad.abs().max().item() for parameter in twin.parameters())
    stepped, errors = trainer.model.weights, {}
    for each, parameter in parameters.items():
        expected = gradient_in_layout_of(model.weights[each], parameter)
        gradient = (model.weights[each] - stepped[each]) / HUGE_RATE
        errors[each] = np.abs(gradient - expected).max() / max(np.abs(expected).max(), floor)
    worst = max(errors, key=errors.get)
    print(f"{worst}: off by {errors[worst]:.1e} of the largest")
    assert {each: error for each, error in errors.items() if not error <= 1e-3} == {}


@pytest.mark.parametrize(("optimizer", "rate"), [("SGD", 1e-3), ("AdamW", 1e-5)])
@pytest.mark.parametrize(("name", "examples", "length"), [("distilbert", 16, 128), ("distilgpt2", 4, 512)])
def test_the_first_losses_are_those_of_pytorch(name, examples, length, optimizer, rate):
    batch, twin = zoo.training_batch(name, examples, length), zoo.pytorch_model(name)
    trainer = ha.Trainer(ha.load(zoo.model_path(name)), zoo.loss_name(name), getattr(ha.optim, optimizer)(lr=rate))
    twin_optimizer = getattr(torch.optim, optimizer)(twin.parameters(), lr=rate)

    def twin_loss():
        twin_optimizer.zero_grad()
        loss = zoo.pytorch_loss(twin, batch)
        loss.backward()
        return loss.item()

    losses, expected = np.array([(trainer.step(batch), twin_optimizer.step(twin_loss)) for _ in range(3)]).T
    print(f"losses {losses}: off by {np.abs(losses / expected - 1).max():.1e}")
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
