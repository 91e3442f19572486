"""Adapters and tuned models between GGUF, PEFT and Transformers, in every direction. PEFT is the oracle."""

import os
from pathlib import Path

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from small_families import assert_close, saved, tokens
from small_gguf import MODELS, stored, values, with_adapter, written

import holdall as ha

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FEED = {"input_ids": tokens(2, 9)}
BASES = ["llama with biases", "qwen3", "gemma3", "qwen35", "lfm2", "phi3", "gpt2"]


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def base(name="llama with biases", kind="F32", **settings):
    reference = saved("folder", MODELS[name][0], **MODELS[name][1], **settings)
    written(Path("base.gguf"), reference, kind)
    return reference


def logits(model):
    return ha.compile(model)(FEED)["logits"]


def their_logits(module):
    return module.eval()(torch.from_numpy(FEED["input_ids"])).logits


def opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def trained(name, **settings):
    trainer = ha.Trainer(ha.load(name), "causal_lm", ha.optim.Adam(lr=0.02), **settings)
    for _ in range(2):
        trainer.step(FEED)
    return trainer.model


@pytest.mark.parametrize("name", BASES)
def test_a_peft_adapter_goes_through_gguf_and_back(name):
    module = with_adapter(base(name), "peft", rank_pattern={"o_proj": 2}, alpha_pattern={"down_proj": 1})
    expected = their_logits(module)
    for number, model in enumerate(("folder", "base.gguf")):
        assert_close(logits(adapted := ha.load(model, adapter="peft")), expected)
        adapted.save(f"{number}.gguf", merge=False)
        adapted.save(f"merged{number}.gguf")
        assert_close(logits(ha.load(f"merged{number}.gguf")), expected)
    assert Path("0.gguf").read_bytes() == Path("1.gguf").read_bytes()
    # By llama.cpp's formula, on the tensors that the `gguf` package wrote.
    factors, before = stored("0.gguf"), stored("base.gguf")
    for model in ("folder", "base.gguf"):
        assert_close(logits(adapted := ha.load(model, adapter="0.gguf")), expected)
    adapted.save("again", merge=False)
    assert_close(their_logits(peft.PeftModel.from_pretrained(opened("folder"), "again")), expected)
    for tensor, (_, after) in stored(written(Path("theirs.gguf"), module.merge_and_unload())).items():
        a, b = (factors.get(f"{tensor}.lora_{letter}", (None, np.zeros((1, 1))))[1] for letter in "ab")
        change = b @ a * values("0.gguf")["adapter.lora.alpha"] / len(a)
        np.testing.assert_allclose(before[tensor][1] + change.squeeze(), after, atol=1e-6)


def test_an_embedding_has_its_factors_the_other_way_round():
    expected = their_logits(with_adapter(base(), "peft", target_modules=["embed_tokens", "lm_head"]))
    ha.load("folder", adapter="peft").save("adapter.gguf", merge=False, quantize="f16")
    shapes = {name: numbers.shape for name, (_, numbers) in stored("adapter.gguf").items()}
    assert [shapes[f"token_embd.weight.lora_{letter}"] for letter in "ab"] == [(61, 4), (32, 4)]
    np.testing.assert_allclose(logits(ha.load("base.gguf", adapter="adapter.gguf")), expected.detach(), atol=0.01)


@pytest.mark.parametrize("name", ["llama with biases", "gemma3", "gpt2"])
@pytest.mark.parametrize("lora", [None, 2])
def test_a_tuned_gguf_model_is_saved_for_transformers(name, lora):
    base(name)
    expected = torch.from_numpy(logits(tuned := trained("base.gguf", lora=lora)))
    tuned.save("tuned", merge=True)
    assert_close(their_logits(opened("tuned")).detach(), expected)
    tuned.save("tuned.gguf", merge=True)
    assert_close(logits(ha.load("tuned.gguf")), expected)
    if lora:
        tuned.save("adapter")
        assert_close(their_logits(peft.PeftModel.from_pretrained(opened("folder"), "adapter")).detach(), expected)
        assert_close(logits(ha.load("adapter")), expected)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_quantised_model_is_saved_exactly_and_in_transformers_order(name):
    reference = base(name, "Q8_0")
    for output in ("plain", "plain.safetensors", "plain.hold"):
        ha.load("base.gguf").save(output)
    again = stored(written(Path("again.gguf"), opened("plain")))
    for tensor, (_, numbers) in stored("base.gguf").items():
        np.testing.assert_array_equal(again[tensor][1], numbers)
    for weights in (load_file("plain.safetensors"), ha.load("plain.hold").weights):
        for key, parameter in reference.named_parameters():
            np.testing.assert_allclose(weights[key], parameter.detach(), atol=0.01)


def kept_share(path, tuned):
    """How much of the change to a layer is in a file."""
    name = "model.layers.0.mlp.up_proj.weight"
    before = ha.load("base.gguf").weights[name]
    change = (tuned.weights[name] - before).ravel()
    return (ha.load(path).weights[name] - before).ravel() @ change / (change @ change)


@pytest.mark.parametrize(("alpha", "kind"), [(0.4, "F16"), (1e-3, "F32")])
def test_merging_into_four_bits_keeps_what_was_learned(capsys, alpha, kind):
    with_adapter(base("llama", "Q4_0", hidden_size=128, intermediate_size=512), "peft", lora_alpha=alpha)
    tuned = ha.load("base.gguf", adapter="peft")
    tuned.save("merged.gguf", merge=True)
    assert "since rounding to their own q4_0 would lose" in capsys.readouterr().err
    ours, before = stored("merged.gguf"), stored("base.gguf")
    assert (ours["blk.0.ffn_up.weight"][0], ours["token_embd.weight"][0]) == (kind, "Q4_0")
    np.testing.assert_array_equal(ours["token_embd.weight"][1], before["token_embd.weight"][1])
    assert kept_share("merged.gguf", tuned) == pytest.approx(1, abs=0.01)
    if kind == "F16":
        tuned.save("small.gguf", merge=True, quantize="q4_0")
        assert stored("small.gguf")["blk.0.ffn_up.weight"][0] == "Q4_0"
        assert kept_share("small.gguf", tuned) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("settings", "saving", "message"),
    [
        ({"modules_to_save": ["norm"]}, {}, "holds only factors, but 'model.norm.weight' has changed"),
        ({"target_modules": ["embed_tokens"]}, {}, "cannot put an adapter on this model's token_embd"),
        ({}, {"quantize": "q4_0"}, "is for a whole model"),
    ],
)
def test_an_adapter_that_llama_cpp_cannot_hold_is_refused(settings, saving, message):
    with_adapter(base("llama"), "peft", **settings)
    with pytest.raises(ha.InputError, match=message):
        ha.load("base.gguf", adapter="peft").save("adapter.gguf", merge=False, **saving)
    assert not os.path.exists("adapter.gguf")


PAIR = {"blk.0.attn_q.weight.lora_a": (2, 32), "blk.0.attn_q.weight.lora_b": (32, 2)}


@pytest.mark.parametrize(
    ("architecture", "shapes", "message"),
    [
        ("qwen2", PAIR, "it is for a qwen2, and the model is a llama"),
        ("llama", PAIR | {"blk.0.attn_q.weight.lora_b": (48, 2)}, r"are \[2,32\] and \[48,2\], but that is \[32,32\]"),
        ("llama", {key.replace("0", "7"): each for key, each in PAIR.items()}, "no linear layer"),
        ("llama", PAIR | {"output_norm.weight": (32,)}, "which is no factor"),
        ("llama", {"blk.0.attn_q.weight.lora_a": (2, 32)}, "lacks a lora_a or a lora_b"),
        (None, {}, "is no LoRA adapter"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(architecture, shapes, message):
    base("llama")
    writer = gguf.GGUFWriter("adapter.gguf", architecture or "llama")
    writer.add_type("adapter" if architecture else "model")
    writer.add_string("adapter.type", "lora")
    for name, shape in shapes.items():
        writer.add_tensor(name, np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(ha.ModelError, match=message):
        ha.load("base.gguf", adapter="adapter.gguf")
