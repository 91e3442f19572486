"""New heads, frozen weights, adapters, schedules and clipping, against PyTorch and ONNX Runtime."""

import json
import math
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import small_models as small
import torch
from onnx_harness import build, floats, loaded, run_peer
from torch import nn
from torch.nn import functional

import holdall as ha


class Encoder(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.ending, self.embeddings = ending, nn.Embedding(small.VOCABULARY, 8)
        self.layer = nn.ModuleList(nn.Sequential(nn.Linear(8, 8, bias=index != 1), nn.Tanh()) for index in range(11))
        self.classifier, self.lm_head = nn.Linear(8, 2), nn.Linear(8, small.VOCABULARY, bias=False)
        self.lm_head.weight = self.embeddings.weight

    def features(self, input_ids, attention_mask):
        x = self.embeddings(input_ids) * attention_mask[..., None]
        for layer in self.layer:
            x = x + layer(x)
        return x

    def forward(self, input_ids, attention_mask):
        x = self.features(input_ids, attention_mask)
        return {"none": x, "classes": self.classifier(x[:, 0]), "words": self.lm_head(x)}[self.ending]


def exported(module, path, examples, opset=17):
    axes = {name: {0: "batch", 1: "length"} if each.ndim == 2 else {0: "batch"} for name, each in examples.items()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(map(torch.tensor, examples.values())),
            path,
            input_names=list(examples),
            output_names=["logits"],
            dynamic_axes=axes,
            dynamo=False,
            opset_version=opset,
        )
    return ha.load(path)


def text(count=4, length=5):
    return {"input_ids": small.tokens(count, length), "attention_mask": np.tri(count, length, 1, dtype=np.int64)}


def encoder(tmp_path, ending, opset=17):
    torch.manual_seed(0)
    module = Encoder(ending)
    return module, exported(module, tmp_path / "encoder.onnx", text(), opset)


def pictures(count=3):
    return {"pixels": np.random.default_rng(0).standard_normal((count, 3, 8, 8)).astype(np.float32)}


def convolutions(tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 6, 3, stride=2, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 5, 1))
    return exported(module, tmp_path / "convolutions.onnx", pictures())


def changed(before, after):
    return {name for name, array in after.weights.items() if not np.array_equal(array, before.weights.get(name))}


def assert_file_agrees(trainer, batch, path):
    """ONNX Runtime, given the saved file, finds the loss that the trainer does."""
    trainer.model.save(path)
    onnx.checker.check_model(path, full_check=True)
    feed = {name: array for name, array in batch.items() if name != "labels"}
    [logits] = onnxruntime.InferenceSession(path).run(None, feed)
    loss = functional.cross_entropy(torch.tensor(logits), torch.tensor(batch["labels"]))
    assert trainer.evaluate(batch)["loss"] == pytest.approx(loss.item(), rel=1e-4)
    np.testing.assert_allclose(*ha.compile(ha.load(path))(feed).values(), logits, atol=1e-4)


@pytest.mark.parametrize(
    ("ending", "opset", "pool"), [("classes", 17, None), ("none", 11, None), ("none", 13, "cls"), ("words", 17, None)]
)
def test_a_new_head_trains_as_in_pytorch_and_is_saved_into_the_files_own_nodes(tmp_path, ending, opset, pool):
    module, model = encoder(tmp_path, ending, opset)
    trainer = ha.Trainer(model, optimizer=ha.optim.SGD(lr=0.01), classes=["bad", "fair", "good"], pool=pool)
    module.classifier = nn.Linear(8, 3)
    module.classifier.load_state_dict(
        {name: torch.tensor(trainer.model.weights[f"classifier.{name}"]) for name in ("weight", "bias")}
    )
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    for batch in ({**text(), "labels": np.array([0, 2, 1, 2])}, {**text(1, 1), "labels": np.array([1])}) * 2:
        ids, mask, labels = map(torch.tensor, batch.values())
        x = module.features(ids, mask)
        pooled = x[:, 0] if ending == "classes" or pool else (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        optimizer.zero_grad()
        (loss := functional.cross_entropy(module.classifier(pooled), labels)).backward()
        optimizer.step()
        assert trainer.step(batch) == pytest.approx(loss.item(), rel=1e-4)
    assert_file_agrees(trainer, {**text(3, 7), "labels": np.arange(3)}, tmp_path / "tuned.onnx")
    assert "/layer.3/layer.3.0/MatMul" in {node.name for node in onnx.load(tmp_path / "tuned.onnx").graph.node}
    tuned = ha.load(tmp_path / "tuned.onnx")
    assert json.loads(tuned.metadata["config.json"])["id2label"] == {"0": "bad", "1": "fair", "2": "good"}
    assert tuned.weights.keys() == trainer.model.weights.keys()


@pytest.mark.parametrize("opset", [7, 9, 10, 12, 13, 21])
@pytest.mark.parametrize(("pool", "masked"), [("mean", True), ("mean", False), ("cls", False), ("none", False)])
def test_a_head_is_saved_in_the_files_opset_and_can_be_replaced_again(tmp_path, opset, pool, masked):
    ports = "int64[n,t] input_ids" + ", int64[n,t] attention_mask" * masked
    proto = build(f"({ports}) => (float[n,t,4] hidden) {{ hidden = Gather(w, input_ids) }}", w=floats(9, 4))
    proto.opset_import[0].version = opset
    feed = {"input_ids": np.arange(6).reshape(2, 3)} | ({"attention_mask": np.tri(2, 3, 0, int)} if masked else {})
    model = loaded(tmp_path, proto)
    for classes in (3, 5):
        headed, path = ha.Trainer(model, classes=classes, pool=pool).model, tmp_path / f"{classes}.onnx"
        headed.save(path)
        assert onnx.load(path).opset_import[0].version == opset
        np.testing.assert_allclose(run_peer(path, feed)["logits"], ha.compile(headed)(feed)["logits"], atol=1e-6)
        model = ha.load(path)
        assert model.weights.keys() == {"w", "classifier.weight", "classifier.bias"}


def test_pixels_are_averaged_for_a_new_head_and_convolutions_take_adapters(tmp_path):
    model, batch = convolutions(tmp_path), {**pictures(), "labels": np.arange(3)}
    trainer = ha.Trainer(model, optimizer=ha.optim.Adam(lr=0.05), classes=4, lora=2, freeze="3.weight")
    losses = [trainer.step(batch) for _ in range(8)]
    assert losses[-1] < losses[0]
    assert sorted(trainer.model.weights[name].shape for name in changed(model, trainer.model)) == [
        (4,),
        (4, 5),
        (6, 3, 3, 3),
    ]
    assert_file_agrees(trainer, batch, tmp_path / "tuned.onnx")


def test_a_convolution_over_one_axis_takes_an_adapter(tmp_path):
    text = """(float[n,3,t] x) => (float[n,2] logits) {
        c = Conv(x, w)  m = ReduceMax<keepdims=0>(c, last)  logits = MatMul(m, head) }"""
    model = loaded(tmp_path, build(text, w=floats(6, 3, 5), head=floats(6, 2), last=np.int64([2])))
    trainer, batch = (
        ha.Trainer(model, optimizer=ha.optim.Adam(lr=0.05), lora=2),
        {"x": floats(4, 3, 9), "labels": np.arange(4) % 2},
    )
    trainer.step(batch)
    assert np.linalg.matrix_rank((trainer.model.weights["w"] - model.weights["w"]).reshape(6, -1), tol=1e-4) == 2
    assert_file_agrees(trainer, batch, tmp_path / "tuned.onnx")


@pytest.mark.parametrize(
    ("output", "pool", "shape"), [("logits", None, (2, 5, 4)), ("logits", "mean", (2, 4)), ("hidden", None, (2, 4))]
)
def test_only_a_model_that_scored_each_position_goes_on_doing_so(tmp_path, output, pool, shape):
    text = f"(float[n,m,8] x) => (float[n,m,3] {output}) {{ {output} = MatMul(x, w) }}"
    ha.Trainer(loaded(tmp_path, build(text, w=floats(8, 3))), classes=4, pool=pool).model.save(tmp_path / "tuned.onnx")
    assert run_peer(tmp_path / "tuned.onnx", {"x": floats(2, 5, 8)})["logits"].shape == shape


def test_a_pytorch_module_trains_with_its_dropout_and_is_judged_without(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 2))
    batch = small.labelled(6)
    batch = {"input": batch["x"], "labels": batch["labels"]}
    model = ha.from_torch(module, (torch.tensor(batch["input"]),))
    trainer = ha.Trainer(model, optimizer=ha.optim.SGD(lr=0.1), classes=3, lora=2)
    assert trainer.evaluate(batch)["loss"] != trainer.step(batch)
    assert changed(model, trainer.model) >= {"0.weight", "1.running_mean", "3.weight", "3.bias"}
    assert changed(model, trainer.model).isdisjoint({"0.bias", "1.weight"})
    assert_file_agrees(trainer, batch, tmp_path / "tuned.onnx")
    trainer.model.save(tmp_path / "tuned.hold")
    again = [ha.Trainer(ha.load(tmp_path / name), seed=1) for name in ("tuned.hold", "tuned.onnx")]
    assert all({"random_key", "1.running_mean"} <= each.graph.updates.keys() for each in again)
    assert again[0].step(batch) == pytest.approx(again[1].step(batch), rel=1e-5)


@pytest.mark.parametrize("name", ["tuned.onnx", "tuned.hold"])
def test_a_captured_model_gets_a_head_that_the_seed_decides(tmp_path, name):
    first, again, other = (ha.Trainer(small.classifier(), classes=7, seed=seed).model for seed in (1, 1, 2))
    assert (changed(first, again), changed(first, other)) == (set(), {"classifier.weight"})
    first.save(tmp_path / name)
    x, weights = small.labelled(2)["x"], first.weights
    expected = np.tanh(x @ weights["hidden"]) @ weights["classifier.weight"].T
    np.testing.assert_allclose(ha.compile(ha.load(tmp_path / name))({"x": x})["output"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "trains"),
    [
        ({"freeze": "embeddings"}, lambda name: "embeddings" not in name),
        ({"train_only": ["layer.1", "classifier"]}, lambda name: name.startswith(("layer.1.", "classifier"))),
        ({"train_only": "layer.[2-4].*.weight"}, lambda name: name in {f"layer.{n}.0.weight" for n in "234"}),
        ({"train_only": "bias", "freeze": "layer.10,layer.0"}, lambda name: "bias" in name and "0.0." not in name),
    ],
)
def test_patterns_use_pytorchs_names_though_the_exporter_renamed_the_matrices(tmp_path, options, trains):
    module, model = encoder(tmp_path, "classes")
    assert any(name.startswith("onnx::MatMul") for name in model.weights)
    trainer, batch = ha.Trainer(model, **options), {**text(), "labels": np.array([0, 1, 1, 0])}
    trainer.step(batch)
    expected = [each.detach().numpy() for name, each in module.named_parameters() if trains(name)]
    found = [model.weights[name] for name in changed(model, trainer.model)]
    assert sorted(np.sort(each, None).tobytes() for each in found) == sorted(
        np.sort(each, None).tobytes() for each in expected
    )


def test_a_tied_weight_goes_by_both_its_names(tmp_path):
    _, model = encoder(tmp_path, "words")
    for name in ("embeddings", "lm_head"):
        assert ha.Trainer(model, "causal_lm", train_only=name).graph.updates.keys() >= {"embeddings.weight"}


def test_a_tied_name_that_only_the_exporters_signature_has_is_found(tmp_path):
    text = "(int64[n,m] ids) => (float[n,m,9] y) { x = Gather(w, ids) t = Transpose(w) y = MatMul(x, t) }"
    proto = build(text, w=floats(9, 4))
    signature = "".join(f"p: PARAMETER target='{name}.weight'\n" for name in ("body.wte", "body.norm"))
    proto.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    model = loaded(tmp_path, proto)
    assert "w" in ha.Trainer(model, "causal_lm", train_only="wte").graph.updates
    with pytest.raises(ha.InputError, match="matches no trainable weight"):
        ha.Trainer(model, "causal_lm", train_only="norm")


def test_a_frozen_weight_costs_no_gradient_and_no_state():
    model, shapes = small.language_model(vocabulary=3000, width=64), {"input_ids": (2, 9)}
    whole, frozen = (ha.Trainer(model, "causal_lm", freeze=freeze) for freeze in (None, "table"))
    table_bytes = model.weights["table"].nbytes
    assert whole.plan(shapes).weight_bytes - frozen.plan(shapes).weight_bytes == 2 * table_bytes
    assert frozen.plan(shapes).flops < 0.75 * whole.plan(shapes).flops
    assert not any(
        y.type.shape == (3000, 64) and node.op != "transpose" for node in frozen.graph.nodes for y in node.outputs
    )


@pytest.mark.parametrize(("alpha", "scale"), [(None, 1), (3, 1.5)])
def test_lora_follows_the_usual_formula_and_is_merged(tmp_path, alpha, scale):
    weights, batch = small.classifier_weights(), small.labelled(6)
    trainer = ha.Trainer(small.classifier(), optimizer=ha.optim.SGD(lr=0.5), lora=2, lora_alpha=alpha)
    assert changed(small.classifier(), trainer.model) == set()
    a, b = (torch.tensor(trainer._training.weights[f"hidden/lora_{x}"].array(), requires_grad=True) for x in "AB")
    head, bias = (torch.tensor(weights[name], requires_grad=True) for name in ("head", "bias"))
    optimizer = torch.optim.SGD([a, b, head, bias], lr=0.5)
    for _ in range(4):
        twins = {"hidden": torch.tensor(weights["hidden"]) + scale * a @ b, "head": head, "bias": bias}
        logits = small.classifier_logits(torch, twins, torch.tensor(batch["x"]))
        optimizer.zero_grad()
        (loss := functional.cross_entropy(logits, torch.tensor(batch["labels"]))).backward()
        optimizer.step()
        assert trainer.step(batch) == pytest.approx(loss.item(), rel=1e-5)
    merged = weights["hidden"] + scale * (a @ b).detach().numpy()
    np.testing.assert_allclose(trainer.model.weights["hidden"], merged, atol=1e-6)
    assert trainer.model.weights.keys() == weights.keys()
    assert_file_agrees(trainer, batch, tmp_path / "tuned.onnx")


def test_lora_dropout_is_on_what_the_adapter_reads_and_new_at_each_step():
    weight = ha.Variable(np.ones((4000, 3), np.float32), name="weight")
    model = ha.capture(lambda x: ha.tanh(x @ weight * 1e-4), ha.TensorType(np.dtype("float32"), ("batch", 4000)))
    trainer = ha.Trainer(model, "mse", ha.optim.SGD(lr=1e6), lora=1, lora_dropout=0.25)
    batch = {"x": np.ones((1, 4000), np.float32), "labels": np.zeros((1, 3), np.float32)}
    assert trainer.evaluate(batch)["loss"] == pytest.approx(trainer.step(batch), rel=1e-6)  # The layer reads all.
    factors = [trainer._training.weights["weight/lora_A"].array()]
    trainer._training.optimizer.lr = 100
    for _ in range(2):
        trainer.step(batch)
        factors.append(trainer._training.weights["weight/lora_A"].array())
    first, second = np.diff(factors, axis=0) == 0  # An input that is dropped gives its row no gradient.
    assert [first.mean(), second.mean(), (first & second).mean()] == pytest.approx([1 / 4, 1 / 4, 1 / 16], abs=0.025)
    assert trainer.evaluate(batch) == trainer.evaluate(batch)


def test_a_merged_weight_has_the_same_bits_however_it_is_read():
    first, last = ha.nn.Linear(700, 450), ha.nn.Linear(450, 2)
    model = ha.capture(lambda x: last(first(x)), ha.TensorType(np.dtype("float32"), ("batch", 700)))
    trainer = ha.Trainer(model, optimizer=ha.optim.Adam(lr=0.1), lora=3)
    trainer.step({"x": np.ones((2, 700)), "labels": [0, 1]})
    merged = max(trainer.model.store.values(), key=lambda weight: weight.nbytes)
    whole, piece = merged.array().tobytes(), np.empty(5001, np.uint8)
    merged.read_into(piece, 2799)
    assert (b"".join(map(bytes, merged.chunks())), piece.tobytes()) == (whole, whole[2799:7800])


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [
        ("constant", lambda s: 1),
        ("linear", lambda s: 1 - s / 6),
        ("cosine", lambda s: (1 + math.cos(math.pi * s / 6)) / 2),
    ],
)
def test_warmup_decay_clipping_and_weight_decay_follow_pytorch(schedule, after_warmup):
    twins = {name: torch.tensor(array, requires_grad=True) for name, array in small.classifier_weights().items()}
    optimizer = torch.optim.SGD(twins.values(), lr=0.5, weight_decay=0.1)
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: s / 2 if s < 2 else after_warmup(s - 2))
    options = {"warmup": 0.25, "schedule": schedule, "steps": 8, "clip_norm": 0.6, "weight_decay": 0.1}
    trainer, norms = ha.Trainer(small.classifier(), optimizer=ha.optim.SGD(lr=0.5), **options), []
    for batch in (small.labelled(6, seed) for seed in range(8)):
        optimizer.zero_grad()
        logits = small.classifier_logits(torch, twins, torch.tensor(batch["x"]))
        functional.cross_entropy(logits, torch.tensor(batch["labels"])).backward()
        norms.append(nn.utils.clip_grad_norm_(twins.values(), 0.6))
        optimizer.step()
        rates.step()
        trainer.step(batch)
    assert min(norms) < 0.6 < max(norms)
    for name, twin in twins.items():
        np.testing.assert_allclose(trainer.model.weights[name], twin.detach(), atol=1e-6)


def test_clipping_refuses_a_gradient_that_is_not_finite():
    trainer = ha.Trainer(small.classifier(), lambda outputs, _: ha.sum(ha.sqrt(outputs["output"] * 0)), clip_norm=1)
    with pytest.raises(ha.DivergedError, match="the gradient is not finite"):
        trainer.step({"x": small.labelled(2)["x"]})
    assert changed(small.classifier(), trainer.model) == set()


@pytest.mark.parametrize(
    "options", [{"clip_norm": 0.1}, {"lora": 4, "lora_dropout": 0.5, "warmup": 2}, {"classes": 5, "freeze": "w"}]
)
def test_the_bits_are_the_same_at_any_budget(spill_dir, options):
    def trained(**memory):
        loss = "cross_entropy" if "classes" in options else "causal_lm"
        trainer = ha.Trainer(
            small.language_model(vocabulary=3000, width=64), loss, spill_dir=spill_dir, **options, **memory
        )
        batch = {"input_ids": small.tokens(4, 70), **({"labels": np.arange(4)} if "classes" in options else {})}
        figures = [(trainer.step(batch), trainer.evaluate(batch)) for _ in range(3)]
        return figures, [array.tobytes() for array in trainer.model.weights.values()]

    assert trained(optimize=False, threads=1) == trained(budget="min", threads=2) == trained(budget="2MiB")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"freeze": "hiden"}, "freeze 'hiden' matches no trainable weight; did you mean 'hidden'"),
        ({"train_only": 3}, "a pattern or a list"),
        ({"freeze": "*"}, "all 3 trainable weights are frozen"),
        ({"lora": 0}, "lora must be a whole number"),
        ({"lora": 2, "lora_alpha": 0}, "would stop all learning"),
        ({"lora": 2, "lora_dropout": 1}, "at least 0 and below 1"),
        ({"lora_alpha": 16}, "--lora-alpha is for adapters"),
        ({"lora": 10**9}, "no matrix here has a rank above 5"),
        ({"lora": 2, "freeze": "hidden"}, "leave lora out"),
        ({"classes": ["a", "a"]}, "different names"),
        ({"pool": "mean"}, "pool is for a new head"),
        ({"classes": 10**12}, "at most 1,000,000 classes"),
        ({"schedule": "linear"}, "give steps="),
        ({"schedule": "step", "steps": 3}, "'cosine'"),
        ({"warmup": 2.5}, "whole number of steps"),
        ({"clip_norm": 0}, "leave it out"),
        ({"weight_decay": -1}, "at least 0"),
    ],
)
def test_bad_options_are_explained(options, words):
    with pytest.raises(ha.InputError, match=words):
        ha.Trainer(small.classifier(), **options)
