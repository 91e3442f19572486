import numpy as np
import pytest
import safetensors.torch
import torch

import holdall as ha

LAYERS = [
    ("Linear", (5, 3), {}, (2, 4, 5)),
    ("Linear", (5, 3), {"bias": False}, (5,)),
    ("Conv2d", (4, 6, (3, 2)), {"stride": 2, "padding": 1, "groups": 2}, (2, 4, 7, 6)),
    ("LayerNorm", ((3, 4),), {}, (2, 3, 4)),
    ("LayerNorm", (4,), {"bias": False, "eps": 0.1}, (2, 3, 4)),
    ("BatchNorm2d", (3,), {"momentum": 0.3}, (4, 3, 2, 5)),
    ("BatchNorm2d", (3,), {"affine": False}, (1, 3, 2, 1)),
    ("Embedding", (7, 3), {}, None),
]


def noise(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("float32")


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=1e-4, atol=1e-4, strict=True)


def assert_same_results_and_gradients(layer, peer, run, run_peer):
    with ha.GradientTape() as tape:
        result = run()
        loss = ha.sum(ha.sin(result))
    expected = run_peer()
    assert_close(result, expected)
    grads = tape.gradient(loss, dict(layer.named_parameters()))
    assert list(grads) == [name for name, _ in peer.named_parameters()]
    if grads:
        peer_grads = torch.autograd.grad(expected.sin().sum(), list(peer.parameters()))
        for grad, peer_grad in zip(grads.values(), peer_grads, strict=True):
            assert_close(grad, peer_grad)


def twins(name, *arguments, peer_options=None, **options):
    layer = getattr(ha.nn, name)(*arguments, **options)
    peer = getattr(torch.nn, name)(*arguments, **options, **peer_options or {})
    for weight in peer.parameters():
        weight.data = torch.tensor(noise(*weight.shape)) / 2
    layer.load_state_dict(peer.state_dict())
    return layer, peer


@pytest.mark.parametrize(("name", "arguments", "options", "shape"), LAYERS)
def test_a_layer_matches_pytorch_in_training_and_after(name, arguments, options, shape):
    layer, peer = twins(name, *arguments, **options)
    x = noise(*shape) if shape else np.array([[1, 6], [1, 0]])
    for training in (True, True, False):
        layer.train(training), peer.train(training)
        assert_same_results_and_gradients(layer, peer, lambda: layer(x), lambda: peer(torch.tensor(x)))
    for key, value in layer.state_dict().items():
        assert_close(value, peer.state_dict()[key])


@pytest.mark.parametrize("bias", [True, False])
def test_attention_matches_pytorch(bias):
    layer, peer = twins("MultiheadAttention", 8, 2, bias=bias, peer_options={"batch_first": True})
    x, memory = torch.tensor(noise(2, 3, 8)), torch.tensor(noise(2, 5, 8))
    future = torch.ones(3, 3).triu(1).bool()
    assert_same_results_and_gradients(
        layer, peer, lambda: layer(x, is_causal=True), lambda: peer(x, x, x, attn_mask=future)[0]
    )
    assert_same_results_and_gradients(layer, peer, lambda: layer(x, memory), lambda: peer(x, memory, memory)[0])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("Linear", (90, 200)), ("Conv2d", (8, 200, 3)), ("Embedding", (90, 50)), ("MultiheadAttention", (64, 4))],
)
def test_weights_start_as_widely_spread_as_pytorchs(name, arguments):
    torch.manual_seed(0), ha.nn.manual_seed(0)
    layer, peer = getattr(ha.nn, name)(*arguments), getattr(torch.nn, name)(*arguments)
    for ours, theirs in zip(layer.parameters(), peer.parameters(), strict=True):
        assert ours.numpy().std() == pytest.approx(theirs.std().item(), rel=0.15)


def test_a_seed_repeats_weights_and_masks():
    def draw(seed):
        ha.nn.manual_seed(seed)
        return ha.nn.Dropout(0.25)(ha.nn.Linear(2, 4000).bias).numpy()

    assert (draw(1) == draw(1)).all()
    assert np.mean((draw(1) == 0) & (draw(2) == 0)) == pytest.approx(0.25**2, abs=0.02)
    assert ha.nn.Dropout().eval()(ha.ones(100)).numpy().sum() == 100


class Tied(ha.nn.Module):
    def __init__(self):
        self.table = ha.nn.Embedding(5, 4)
        self.blocks = [ha.nn.Linear(4, 4), ha.nn.Dropout()]
        self.head = ha.nn.Linear(4, 5, bias=False)
        self.head.weight = self.table.weight
        self.head.parent = self

    def forward(self, ids):
        return self.head(self.blocks[1](self.blocks[0](self.table(ids))))


def test_a_module_finds_each_variable_once_and_names_what_is_captured():
    model = Tied().eval()
    names = ["table.weight", "blocks.0.weight", "blocks.0.bias"]
    assert [name for name, _ in model.named_parameters()] == names
    assert not model.blocks[1].training
    captured = ha.capture(lambda ids: model(ids), ha.TensorType("int64", ("batch", "length")))
    assert list(captured.weights) == names
    assert "blocks.0/matmul" in [node.name for node in captured.graph.nodes]


def test_weights_go_to_and_from_safetensors(tmp_path):
    first, second, path = Tied().eval(), Tied().eval(), tmp_path / "weights.safetensors"
    first.save_weights(path)
    stored = safetensors.torch.load_file(path)
    assert_close(first.head.weight, stored["head.weight"])
    del stored["table.weight"]  # PyTorch's writers keep one name of a tied weight.
    safetensors.torch.save_file({name: value.double() for name, value in stored.items()}, path)
    second.load_weights(path)
    assert (first([1, 2]).numpy() == second([1, 2]).numpy()).all()


def test_weights_that_do_not_fit_change_nothing():
    layer = ha.nn.Linear(2, 3)
    before = layer.weight.numpy()
    with pytest.raises(ha.InputError, match="lacks 'bias' and also has 'scale'"):
        layer.load_state_dict({"weight": noise(3, 2), "scale": noise(3)})
    with pytest.raises(ha.InputError, match=r"'bias' is float32\[3\], but has the shape \[4\]"):
        layer.load_state_dict({"weight": noise(3, 2), "bias": noise(4)})
    assert (layer.weight.numpy() == before).all()
    layer.load_state_dict({"weight": noise(3, 2)}, strict=False)
    assert (layer.weight.numpy() == noise(3, 2)).all()


def test_a_state_that_cannot_all_be_read_changes_no_weight():
    layer = ha.nn.Linear(2, 2)
    before = layer.weight.numpy()
    with pytest.raises(ha.InputError):
        layer.load_state_dict({"weight": np.zeros((2, 2)), "bias": np.array(["a", "b"])})
    np.testing.assert_array_equal(layer.weight.numpy(), before)
