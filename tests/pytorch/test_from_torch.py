import copy
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch_harness import assert_trains_alike, images, sentences

import holdall as ha


@pytest.fixture(autouse=True)
def seeded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)


class Calling(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def test_a_resnet_trains_as_in_pytorch_and_then_serves_in_eval_mode(tmp_path):
    config = transformers.ResNetConfig(layer_type="basic", depths=[1, 1], hidden_sizes=[8, 16], embedding_size=8)
    module, batches = transformers.ResNetForImageClassification(config), images(24)
    tuned = assert_trains_alike(module, batches, tmp_path, budget="min", spill=False)
    assert tuned.inputs["pixel_values"].shape == ("batch", 3, 24, 24)
    assert tuned.weights.keys() == module.state_dict().keys()

    feed = {"pixel_values": batches[0]["pixel_values"][:1]}
    expected = module.eval()(torch.from_numpy(feed["pixel_values"])).logits.detach()
    tuned.save(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx")
    served = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, feed)[0]
    for logits in (served, ha.compile(tuned)(feed)["logits"]):
        np.testing.assert_allclose(logits, expected, atol=1e-4)
    tuned.save(tmp_path / "tuned.hold")
    for name in ("tuned.onnx", "tuned.hold"):
        assert_trains_alike(copy.deepcopy(module).train(), batches, tmp_path, model=ha.load(tmp_path / name))


def test_a_distilbert_trains_as_in_pytorch(tmp_path):
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    config = transformers.DistilBertConfig(vocab_size=50, dim=16, n_layers=1, n_heads=2, hidden_dim=32, **rates)
    tuned = assert_trains_alike(transformers.DistilBertForSequenceClassification(config), sentences(50, 6), tmp_path)
    assert tuned.inputs["attention_mask"].shape == ("batch", "sequence")


def test_ties_frozen_weights_and_stopped_gradients_are_kept(tmp_path):
    def forward(self, x):
        hidden = self.norm(self.twin(self.first(self.words(x).mean(1))))
        with torch.no_grad():
            gate = hidden.sigmoid()
        self.average.lerp_(hidden.detach().mean(0), 0.25) if self.training else None
        return self.head(self.fixed(hidden * gate + hidden.detach().square()) + self.average + self.offset)

    first = nn.Linear(6, 6)
    layers = {"words": nn.Embedding(9, 6, padding_idx=0), "first": first, "twin": copy.deepcopy(first)}
    layers |= {"norm": nn.BatchNorm1d(6, affine=False), "fixed": nn.BatchNorm1d(6).eval(), "unused": nn.Linear(2, 2)}
    module = Calling(forward, **layers, head=nn.Linear(6, 9, bias=False))
    module.head.weight = module.words.weight
    module.twin.bias.requires_grad_(False)
    module.register_buffer("average", torch.zeros(6))
    module.register_buffer("offset", torch.rand(6), persistent=False)
    before = copy.deepcopy(module)
    batches = [{"x": each["input_ids"], "labels": each["labels"]} for each in sentences(9, 4, examples=5)]
    tuned = assert_trains_alike(module, batches, tmp_path, rate=0.02)
    assert "head.weight" not in tuned.weights
    assert (module.norm.training, module.fixed.training) == (True, False)
    before.load_state_dict(load_file(tmp_path / "tuned.safetensors"))
    before.load_state_dict({name: torch.tensor(each) for name, each in tuned.weights.items()}, strict=False)
    torch.testing.assert_close(before.state_dict(), module.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "dropped",
    [
        lambda x, on: nn.functional.dropout(x, 0.25, on),
        lambda x, on: nn.functional.dropout2d(x, 0.25, on),
        lambda x, on: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.25 * on),
    ],
)
def test_dropout_is_on_only_in_training(dropped):
    module = Calling(lambda self, x: dropped(x * self.scale, self.training), scale=nn.Parameter(torch.ones(())))
    model, feed = ha.from_torch(module, torch.ones(1, 40, 1, 2)), {"x": np.ones((100, 40, 1, 2), np.float32)}
    np.testing.assert_allclose(ha.compile(model)(feed)["output"], 1)

    def zeros(outputs, batch):
        return ha.mean(outputs["output"] * 0 + ha.equal(outputs["output"], 0).astype("float32"))

    trainers = [ha.Trainer(model, zeros, seed=seed) for seed in (1, 1, 2)]
    first, again, other = ([trainer.step(feed) for _ in range(2)] for trainer in trainers)
    np.testing.assert_allclose(first + other, 0.25, atol=0.03)
    assert first == again != other
    assert first[0] != first[1]


def test_nested_arguments_and_results_have_names():
    class Nested(nn.Module):
        def forward(self, pair, *, scale, shift):
            return {"sum": pair[0] + pair[1] * scale, "rest": (pair[0] - shift, None)}

    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    model = ha.from_torch(Nested().eval(), {"pair": [x, x], "scale": 3, "shift": torch.tensor(1.0)})
    x = np.arange(20, dtype=np.float32).reshape(5, 4)
    outputs = ha.compile(model)({"pair.0": x, "pair.1": -x, "shift": 2.0})
    np.testing.assert_equal(outputs, {"sum": -2 * x, "rest.0": x - 2})


def test_sizes_that_would_take_another_branch_are_refused():
    def forward(_, x):
        return x + (1 if x.shape[1] > 8 else 0) + (1 if x.shape[2] % 3 == 1 else 0)

    model = ha.from_torch(Calling(forward).eval(), torch.ones(2, 4, 5))
    assert model.inputs["x"].shape == ("batch", "sequence", 5)
    run = ha.compile(model)
    np.testing.assert_array_equal(run({"x": np.ones((3, 8, 5), np.float32)})["output"], 1)
    with pytest.raises(ha.InputError, match="traced for 1 to 8 on axis 1"):
        run({"x": np.ones((3, 9, 5), np.float32)})


def test_a_loop_over_long_chunks_bounds_the_length():
    def forward(_, x):
        padded = x.shape[1] + (200 - x.shape[1] % 200) % 200
        return sum(x[:, 200 * chunk] for chunk in range(padded // 200))

    run = ha.compile(ha.from_torch(Calling(forward).eval(), torch.ones(2, 4)))
    np.testing.assert_array_equal(run({"x": np.ones((3, 200), np.float32)})["output"], 1)
    with pytest.raises(ha.InputError, match="traced for 1 to 200 on axis 1"):
        run({"x": np.ones((3, 201), np.float32)})


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, slope):
        context.slope = slope
        return 2 * x

    @staticmethod
    def backward(context, grad):
        return context.slope * grad, None


def test_a_backward_pass_that_the_trace_would_lose_is_refused():
    def module_with(slope):
        return Calling(lambda self, x: Doubled.apply(self.layer(x), slope), layer=nn.Linear(2, 2))

    x, hooked, reversing = torch.ones(3, 2), module_with(2), module_with(-2)
    ha.from_torch(hooked, x)
    hooked.layer.bias.register_hook(torch.zeros_like)
    for module, name in ((reversing, "layer.weight"), (hooked, "layer.bias")):
        with pytest.raises(ha.InputError, match=f"'{name}' would get another gradient"):
            ha.from_torch(module, x)
    hooked(x).sum().backward()
    assert not hooked.layer.bias.grad.any()
    model = ha.from_torch(reversing.requires_grad_(False), x)
    np.testing.assert_allclose(ha.compile(model)({"x": x.numpy()})["output"], reversing(x), atol=1e-6)


@pytest.mark.parametrize(
    ("module", "examples", "message"),
    [
        (len, torch.ones(2), "torch.nn.Module"),
        (nn.ReLU(), (3,), "no tensor"),
        (nn.ReLU(), (torch.ones(2), torch.ones(2)), "takes 1 argument"),
        (nn.Linear(2, 2).bfloat16(), torch.ones(2, 2), r"bfloat16; call \.float"),
        (nn.Linear(2, 2), torch.ones(2, 3), "cannot export"),
        (Calling(lambda _, x: x if x.sum() > 0 else -x), torch.ones(2), "cannot export"),
        (Calling(lambda _, x: None), torch.ones(2), "returns a NoneType"),
        (
            Calling(lambda self, x: x * self.n.add_(1), n=nn.Buffer(torch.ones(()))),
            torch.ones(2),
            "changes 'n' in eval",
        ),
    ],
)
def test_what_cannot_be_exported_gets_one_line(module, examples, message, capfd):
    with pytest.raises(ha.InputError, match=message) as raised:
        ha.from_torch(module, examples)
    assert "\n" not in str(raised.value)
    assert capfd.readouterr() == ("", "")


def test_importing_holdall_does_not_import_pytorch():
    subprocess.run([sys.executable, "-c", "import holdall, sys; assert 'torch' not in sys.modules"], check=True)
