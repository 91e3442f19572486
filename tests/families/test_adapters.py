"""Adapters, to and from PEFT, which is the oracle for each."""

import json
import math
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from small_families import DECODERS, ENCODERS, FAMILIES, assert_close, saved, tensors, tokens

import holdall as ha
from holdall.formats.merging import Merged

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FEED = {"input_ids": tokens(2, 9), "attention_mask": np.ones((2, 9), np.int64)}
WITH_PICTURES = ("gemma3", "qwen3_5", "qwen3_vl")
CLASSES = "ForSequenceClassification"


def feed_of(model):
    return {name: FEED.get(name, np.zeros((2, 9), np.int64)) for name in model.inputs}


def prediction(model, **options):
    return next(iter(ha.compile(model, **options)(feed_of(model)).values()))


def their_prediction(module):
    return module.eval()(**tensors(FEED))[0]


def trained(model, loss="causal_lm", labels=None, **settings):
    # With some masks of dropout, rounding the merged weights to bfloat16 sends a token to another expert.
    trainer = ha.Trainer(model, loss, ha.optim.Adam(lr=0.02), seed=0, **settings)
    for _ in range(2):
        trainer.step(feed_of(trainer.model) | ({} if labels is None else {"labels": labels}))
    return trainer.model


def their_adapter(folder, base, dtype=torch.float32, **settings):
    """Saves an adapter in which all that trains is random, and returns the model that PEFT makes of the files."""
    module = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **settings}))
    with torch.no_grad():
        for weight in module.parameters():
            if weight.requires_grad:
                weight.copy_((weight + torch.randn_like(weight) * 0.1).to(dtype))
    module.save_pretrained(folder)
    path = folder / "adapter_model.safetensors"
    save_file({name: each.to(dtype) for name, each in load_file(path).items()}, path)
    return module


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_and_transformers_give_our_logits_from_what_we_wrote(tmp_path, family):
    saved(tmp_path / "base", family, None if family in DECODERS else "ForMaskedLM", dtype=torch.bfloat16)
    task = {} if family in DECODERS else {"loss": "cross_entropy", "labels": [0, 2], "classes": ["a", "b", "c"]}
    tuned = trained(ha.load(tmp_path / "base"), **task, lora=2, lora_alpha=5, lora_dropout=0.1)
    tuned.save(tmp_path / "adapter")
    ours, auto = prediction(tuned), CLASSES if task else "ForCausalLM"
    classes = {"num_labels": 3} if task else {}
    if family == "qwen3_vl":  # Transformers has no class for its text part alone.
        auto = "ForImageTextToText"
        base = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base", dtype=torch.float32)
        module = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    else:
        opener = getattr(peft, f"AutoPeftModel{auto}")
        module = opener.from_pretrained(tmp_path / "adapter", dtype=torch.float32, **classes)
    assert_close(ours, their_prediction(module))
    again = ha.load(tmp_path / "adapter")
    np.testing.assert_array_equal(prediction(again), ours)

    again.save(tmp_path / "merged")
    merged, report = getattr(transformers, f"AutoModel{auto}").from_pretrained(
        tmp_path / "merged", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    assert_close(prediction(ha.load(tmp_path / "merged")), their_prediction(merged))
    np.testing.assert_allclose(their_prediction(merged).detach(), ours, atol=0.05 * np.abs(ours).max())  # bfloat16.
    assert not task or merged.config.id2label == {0: "a", 1: "b", 2: "c"}


@pytest.mark.parametrize(("family", "pool"), [("llama", None), ("gpt2", None), ("gpt2", "none"), ("bert", "none")])
def test_a_new_head_on_a_decoder_or_for_tokens_is_one_that_peft_knows(tmp_path, family, pool):
    saved(tmp_path / "base", family)
    labels = tokens(2, 9) % 3 if pool else [0, 2]
    tuned = trained(ha.load(tmp_path / "base"), "cross_entropy", labels, classes=3, pool=pool, lora=2)
    tuned.save(tmp_path / "adapter")
    auto = peft.AutoPeftModelForTokenClassification if pool else peft.AutoPeftModelForSequenceClassification
    assert_close(prediction(tuned), their_prediction(auto.from_pretrained(tmp_path / "adapter", num_labels=3)))
    np.testing.assert_array_equal(prediction(ha.load(tmp_path / "adapter")), prediction(tuned))


LANGUAGE = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
PATTERNS = {"rank_pattern": {"layers.1.*q_proj": 2, "up_proj": 3}, "alpha_pattern": {"v_proj": 1.5}}
THEIRS = [
    *((family, None, LANGUAGE) for family in DECODERS if family not in WITH_PICTURES),
    *((x, None, {**LANGUAGE, "target_modules": r".*language_model.*\.(q|down)_proj"}) for x in WITH_PICTURES),
    *((family, CLASSES, {**LANGUAGE, "task_type": "SEQ_CLS"}) for family in (*ENCODERS, "llama")),
    ("llama", None, {**LANGUAGE, **PATTERNS, "use_rslora": True, "dtype": torch.bfloat16}),
    ("llama", None, {"target_modules": ["q_proj"], "layers_to_transform": [1], "modules_to_save": ["norm"]}),
    ("llama", None, {**LANGUAGE, "target_modules": ["embed_tokens", "k_proj"]}),
    ("llama", None, {**LANGUAGE, "target_modules": ["lm_head", "k_proj"]}),
    ("llama", None, {**LANGUAGE, "modules_to_save": ["lm_head"], "exclude_modules": ["o_proj"]}),
    ("llama", None, {**LANGUAGE, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ("gemma3_text", None, {**LANGUAGE, "target_modules": ["embed_tokens"]}),
    ("gpt2", None, {**LANGUAGE, "target_modules": ["c_attn", "wpe"], "bias": "all", "dtype": torch.float16}),
    ("bert", "", {"task_type": "FEATURE_EXTRACTION", "target_modules": ["query", "dense"]}),
    ("bert", "ForTokenClassification", {"task_type": "TOKEN_CLS"}),
    ("roberta", "ForMaskedLM", {}),
]


@pytest.mark.parametrize(("family", "head", "settings"), THEIRS)
def test_we_give_the_logits_of_peft_from_what_it_wrote(tmp_path, family, head, settings):
    base = saved(tmp_path / "base", family, dtype=torch.bfloat16, head="ForMaskedLM" if head == "ForMaskedLM" else None)
    if head is not None:
        classes = {"num_labels": 5} if head.endswith("Classification") else {}
        auto = getattr(transformers, f"AutoModel{head}")
        base = auto.from_pretrained(tmp_path / "base", dtype=torch.float32, **classes)
    if family == "modernbert":  # PEFT would leave the random layers of this head out of its files.
        settings = {**settings, "modules_to_save": ["head"]}
    if settings.get("dtype") == torch.float16:
        base = base.half().float()
        base.save_pretrained(tmp_path / "base")
    expected = their_prediction(their_adapter(tmp_path / "adapter", base, **settings))
    model = ha.load(tmp_path / "base", adapter=tmp_path / "adapter")
    assert_close(prediction(model), expected)
    assert_close(prediction(model, budget="min"), expected)
    model.save(tmp_path / "again", merge=False)
    head = "ForImageTextToText" if family == "qwen3_vl" else head
    auto = getattr(transformers, f"AutoModel{'ForCausalLM' if head is None else head}")
    base = auto.from_pretrained(tmp_path / "base", dtype=torch.float32, num_labels=base.config.num_labels)
    assert_close(prediction(model), their_prediction(peft.PeftModel.from_pretrained(base, tmp_path / "again")))
    model.save(tmp_path / "merged")
    merged = their_prediction(auto.from_pretrained(tmp_path / "merged", dtype=torch.float32)).detach()
    np.testing.assert_allclose(merged, expected.detach(), atol=0.05 * expected.abs().max().item())


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    their_adapter(folder / "adapter", saved(folder / "base", "llama"), **LANGUAGE, modules_to_save=["norm"])
    return folder


def test_training_goes_on_from_an_adapter_as_in_peft(made, tmp_path):
    module = peft.AutoPeftModelForCausalLM.from_pretrained(made / "adapter", is_trainable=True)
    optimizer = torch.optim.SGD([each for each in module.parameters() if each.requires_grad], lr=0.3)
    trainer = ha.Trainer(ha.load(made / "adapter"), "causal_lm", ha.optim.SGD(lr=0.3))
    for _ in range(3):
        optimizer.zero_grad()
        (loss := module(**tensors(FEED), labels=torch.from_numpy(FEED["input_ids"])).loss).backward()
        optimizer.step()
        assert trainer.step({"input_ids": FEED["input_ids"]}) == pytest.approx(loss.item(), rel=1e-4)
    trainer.model.save(tmp_path / "further")
    assert_close(prediction(ha.load(tmp_path / "further")), their_prediction(module))
    for settings in ({"lora": 8}, {"lora_alpha": 4}):
        with pytest.raises(ha.InputError, match="goes on from the model's adapter"):
            ha.Trainer(ha.load(made / "adapter"), "causal_lm", **settings)


def test_an_adapter_is_never_merged_in_memory(made, monkeypatch):
    monkeypatch.setattr(Merged, "read_into", None)
    model, data = ha.load(made / "adapter"), {"input_ids": FEED["input_ids"]}
    np.testing.assert_allclose(model(data)["logits"].numpy(), prediction(model), atol=1e-5)
    tuned = ha.finetune(model, data, steps=1, eval=data, budget="min").model
    assert ha.evaluate(tuned, data, budget="min") == ha.evaluate(tuned, data) != ha.evaluate(model, data)


def test_a_model_that_came_as_onnx_takes_an_adapter(made, tmp_path):
    ha.load(made / "base").save(tmp_path / "base.onnx")
    model = ha.load(tmp_path / "base.onnx", adapter=made / "adapter")
    np.testing.assert_allclose(prediction(model), prediction(ha.load(made / "adapter")), atol=1e-5)


def test_an_adapter_brings_its_larger_vocabulary(made, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(made / "base")
    base.resize_token_embeddings(70, mean_resizing=False)
    expected = their_prediction(their_adapter(tmp_path, base, **LANGUAGE))
    assert_close(prediction(ha.load(tmp_path)), expected)


def setting(**changed):
    def change(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changed))

    return change


def tensor(ending, make):
    def change(folder):
        held = load_file(folder / "adapter_model.safetensors")
        for name in [each for each in held if ending in each]:
            held |= make(name, held.pop(name).clone())
        save_file(held, folder / "adapter_model.safetensors")

    return change


def cut(name, count):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:count])


DAMAGE = [
    (setting(use_dora=True), "sets use_dora, which Holdall lacks"),
    (setting(lora_bias=True), "sets lora_bias"),
    (setting(from_the_future={"a": 1}), "sets from_the_future"),
    (setting(init_lora_weights="pissa"), "init_lora_weights to 'pissa'"),
    (setting(peft_type="IA3"), "peft_type 'IA3'"),
    (setting(r=8), "its config gives that a rank of 8"),
    (setting(r="4"), "'4' for r"),
    (setting(lora_alpha=math.nan), "nan for lora_alpha"),
    (setting(rank_pattern={"(": 2}), "no regular expression"),
    (setting(task_type="SEQ_CLS"), "neither it nor the model has a head"),
    (setting(target_modules=["q_proj"]), "which its config does not target"),
    (setting(base_model_name_or_path=None), "names no base model"),
    (setting(base_model_name_or_path="/no/such/base"), "if it has moved, name the model, and add --adapter"),
    (cut("adapter_config.json", 40), "is damaged"),
    (cut("adapter_model.safetensors", -9), "cut short"),
    (cut("adapter_model.safetensors", 0), "adapter_model.safetensors"),
    (lambda x: (x / "adapter_model.safetensors").rename(x / "adapter_model.bin"), "pickled"),
    (tensor("0.mlp.up_proj.lora_B", lambda *_: {}), "only one of the two factors"),
    (tensor("layers.1.", lambda *_: {}), "but it has no factors for that"),
    (tensor("layers.1.", lambda name, x: {name: x, name.replace("1", "2"): x + 1}), "convolution or embedding"),
    (tensor("up_proj.lora_A", lambda name, x: {name: x[:, :5].contiguous()}), "maps 32 numbers to 48"),
    (tensor("up_proj.lora_A", lambda name, x: {name: x * math.inf}), "NaN or infinite"),
    (tensor("up_proj.lora_A", lambda name, x: {name: x.to(torch.int8)}), "as int8"),
    (tensor("model.norm", lambda name, x: {name: x[:5]}), "in the adapter, and float32.32. in the model"),
    (tensor("model.norm", lambda name, x: {name + "s": x}), "does not fit this model"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE, ids=[message for _, message in DAMAGE])
def test_an_adapter_that_cannot_be_used_is_refused_in_one_line(made, tmp_path, damage, message):
    damage(shutil.copytree(made / "adapter", tmp_path / "adapter"))
    with pytest.raises(ha.ModelError, match=message):
        ha.load(tmp_path / "adapter")


def test_an_adapter_notices_that_its_base_was_replaced(tmp_path):
    saved(tmp_path / "base", "llama")
    trained(ha.load(tmp_path / "base"), lora=2).save(tmp_path / "adapter")
    assert ha.load(tmp_path / "adapter").adapter
    weights = load_file(path := tmp_path / "base/model.safetensors")
    save_file({name: each + 1 for name, each in weights.items()}, tmp_path / "other", {"format": "pt"})
    (tmp_path / "other").replace(path)
    with pytest.raises(ha.ModelError, match="has changed since the adapter"):
        ha.load(tmp_path / "adapter")
    assert ha.load(tmp_path / "base", adapter=tmp_path / "adapter").adapter
