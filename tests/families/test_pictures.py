"""ViT and ResNet against Transformers and PEFT, on small random models."""

import json
from contextlib import closing

import numpy as np
import peft
import pytest
import small_data
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file, save_file
from small_families import assert_close, change_config

import holdall as ha

SIDE = 32
_VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL = {
    "vit": {**_VIT, "image_size": SIDE, "patch_size": 8},
    "resnet": {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1]},
}
TARGETS = {"vit": ["q_proj", "fc2", "projection"], "resnet": ["convolution"]}
CLASSIFIER = transformers.AutoModelForImageClassification


def saved(folder, family, auto=CLASSIFIER, **settings):
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(family, num_labels=3, **SMALL[family] | settings))
    for name, tensor in model.state_dict().items():  # Norms start as ones and zeros, which would hide mistakes.
        tensor += 7 if name.endswith("tracked") else torch.randn_like(tensor) * 0.15
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder)
    steps = {"size": {"shortest_edge": SIDE}} if family == "resnet" else {"size": {"height": SIDE, "width": SIDE}}
    (folder / "preprocessor_config.json").write_text(json.dumps(steps))
    return model.eval()


def batch(seed=0, shape=(3, SIDE, SIDE)):
    draws = np.random.default_rng(seed)
    return {"pixel_values": draws.standard_normal((4, *shape), np.float32), "labels": draws.integers(3, size=4)}


def assert_agree(model, theirs, shape=(3, SIDE, SIDE)):
    pixels = batch(9, shape)["pixel_values"]
    expected, found = theirs.eval()(torch.from_numpy(pixels)), ha.compile(model)({"pixel_values": pixels})
    assert found.keys() == expected.keys()
    for name, array in found.items():
        assert_close(array, expected[name])


def their_losses(model, steps):
    optimizer = torch.optim.SGD([each for each in model.train().parameters() if each.requires_grad], 0.05)
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(**{name: torch.from_numpy(each) for name, each in batch(step).items()}).loss
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.parametrize(
    ("family", "settings", "shape"),
    [
        ("vit", {}, (3, SIDE, SIDE)),
        ("vit", {"qkv_bias": False, "num_channels": 1, "image_size": [12, 22], "patch_size": [4, 5]}, (1, 12, 22)),
        ("resnet", {"downsample_in_bottleneck": True, "hidden_act": "silu"}, (3, 21, 40)),
        ("resnet", {"layer_type": "basic", "downsample_in_first_stage": True, "num_channels": 1}, (1, 33, 30)),
    ],
)
@pytest.mark.parametrize("auto", [CLASSIFIER, transformers.AutoModel])
def test_outputs_and_the_names_of_weights_are_those_of_transformers(tmp_path, family, settings, shape, auto):
    theirs, model = saved(tmp_path, family, auto, **settings), ha.load(tmp_path)
    assert_agree(model, theirs, shape)
    assert {*model.weights} == {*theirs.state_dict()}


@pytest.mark.parametrize("family", SMALL)
def test_training_gives_the_losses_weights_and_statistics_of_transformers(tmp_path, family):
    theirs = saved(tmp_path / "base", family)
    with closing(ha.Trainer(ha.load(tmp_path / "base"), "cross_entropy", ha.optim.SGD(0.05))) as trainer:
        losses = [trainer.step(batch(step)) for step in range(3)]
        for name in ("tuned", "tuned.onnx", "tuned.hold"):
            trainer.model.save(tmp_path / name)
    np.testing.assert_allclose(losses, [*their_losses(theirs, 3)], atol=1e-4)
    found = CLASSIFIER.from_pretrained(tmp_path / "tuned").state_dict()
    torch.testing.assert_close(found, theirs.state_dict(), atol=1e-4, rtol=0)
    for name in ("tuned.onnx", "tuned.hold"):
        assert_agree(ha.load(tmp_path / name), theirs)
    expected = [*their_losses(theirs, 2)]
    for name in ("tuned.onnx", "tuned.hold"):  # They keep the mode for training.
        with closing(ha.Trainer(ha.load(tmp_path / name), "cross_entropy", ha.optim.SGD(0.05))) as trainer:
            np.testing.assert_allclose([trainer.step(batch(step)) for step in range(2)], expected, atol=1e-4)


@pytest.mark.parametrize("family", SMALL)
def test_an_adapter_from_peft_runs_and_trains_as_it_does_there(tmp_path, family):
    saved(tmp_path / "base", family)
    config = peft.LoraConfig(
        r=2, target_modules=TARGETS[family], modules_to_save=["classifier"], init_lora_weights=False
    )
    theirs = peft.get_peft_model(CLASSIFIER.from_pretrained(tmp_path / "base"), config)
    theirs.save_pretrained(tmp_path / "adapter")
    assert_agree(model := ha.load(tmp_path / "adapter"), theirs)
    with closing(ha.Trainer(model, "cross_entropy", ha.optim.SGD(0.05))) as trainer:
        losses = [trainer.step(batch(step)) for step in range(3)]
    np.testing.assert_allclose(losses, [*their_losses(theirs, 3)], atol=1e-4)


def test_an_adapter_may_name_the_layers_of_vit_as_older_releases_did(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(saved(tmp_path / "base", "vit"), config)
    theirs.save_pretrained(tmp_path / "adapter")
    weights, settings = (tmp_path / "adapter" / f"adapter_{x}" for x in ("model.safetensors", "config.json"))
    old = {
        x.replace("layers", "encoder.layer").replace("q_proj", "attention.query"): y
        for x, y in load_file(weights).items()
    }
    save_file(old, weights)
    settings.write_text(settings.read_text().replace("q_proj", "query"))
    assert_agree(ha.load(tmp_path / "base", adapter=tmp_path / "adapter"), theirs)


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize(("family", "auto"), [("vit", transformers.AutoModel), ("resnet", CLASSIFIER)])
def test_a_model_tuned_on_new_classes_predicts_the_same_in_transformers(tmp_path, family, auto, lora):
    base, out, photos = tmp_path / "base", tmp_path / "out", tmp_path / "photos"
    saved(base, family, auto)
    for number in range(6):
        path = photos / ("blue", "red")[number % 2] / f"{number}.png"
        small_data.write_picture(path, colour=(200 * (number % 2), 20 * number, 100))
    done = ha.finetune(base, photos, output=out, lora=lora, steps=3, batch_size=3, lr=0.01, eval=photos)
    if lora:
        theirs = peft.PeftModel.from_pretrained(
            CLASSIFIER.from_pretrained(base, num_labels=2, ignore_mismatched_sizes=True), out
        )
    else:
        theirs, loading = CLASSIFIER.from_pretrained(out, output_loading_info=True)
        assert not any(loading.values()) and theirs.config.id2label == {0: "blue", 1: "red"}
        assert not any("q_proj" in name for name in load_file(out / "model.safetensors"))  # For older releases.
    processor = transformers.AutoImageProcessor.from_pretrained(base if lora else out)
    for model in (done.model, out):
        rows = ha.predict(model, photos)
        pixels = processor([Image.open(row["file"]) for row in rows], return_tensors="pt")
        scores, classes = theirs.eval()(**pixels).logits.softmax(-1).detach().max(-1)
        assert [row["label"] for row in rows] == [("blue", "red")[each] for each in classes]
        np.testing.assert_allclose([row["score"] for row in rows], scores, atol=1e-4)
    assert ha.evaluate(out, photos)["loss"] == pytest.approx(done.evaluations[-1]["loss"], abs=1e-5)


def test_batch_norms_train_to_the_same_bits_at_the_smallest_budget(tmp_path):
    saved(tmp_path, "resnet")
    results = []
    for budget in (None, "min"):
        with closing(ha.Trainer(ha.load(tmp_path), "cross_entropy", budget=budget)) as trainer:
            losses = [trainer.step(batch(step, (3, 96, 96))) for step in range(2)]
            results.append([losses, *(np.asarray(each).tobytes() for each in trainer.model.weights.values())])
    assert results[0] == results[1]


def test_pictures_are_refused_without_a_preprocessor_and_so_is_a_wrong_configuration(tmp_path):
    saved(tmp_path / "base", "resnet")
    (tmp_path / "base/preprocessor_config.json").unlink()
    with pytest.raises(ha.ModelError, match=r"has no preprocessor_config\.json"):
        ha.predict(tmp_path / "base", small_data.write_picture(tmp_path / "a.png"))
    change_config(tmp_path / "base", depths=[2])
    with pytest.raises(ha.ModelError, match=r"depths.*a list of 2 whole numbers"):
        ha.load(tmp_path / "base")
