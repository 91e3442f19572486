"""Folders as people have them: under other names, from the hub, damaged or mismatched."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import small_models as small
import torch
import transformers
from small_families import assert_close, change_config, saved, tensors, tokens

import holdall as ha

FEED = {"input_ids": tokens(2, 7)}
INDEX = "model.safetensors.index.json"


def rewrite(folder, change, name="model.safetensors"):
    changed = change({key: each.clone() for key, each in safetensors.torch.load_file(folder / name).items()})
    safetensors.torch.save_file(changed, folder / name, {"format": "pt"})


def assert_like(folder, reference, output="logits"):
    assert_close(ha.compile(ha.load(folder))(FEED)[output], reference(**tensors(FEED))[output])


def test_the_first_gpt2_files_have_no_prefix_and_hold_their_masks(tmp_path):
    reference = saved(tmp_path, "gpt2")
    masks = {"h.0.attn.bias": torch.ones(1, 1, 64, 64), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    rewrite(tmp_path, lambda old: {name.removeprefix("transformer."): x for name, x in old.items()} | masks)
    assert_like(tmp_path, reference)


def test_the_first_bert_files_call_a_norms_weights_gamma_and_beta(tmp_path):
    def old_name(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    reference = saved(tmp_path, "bert", "ForMaskedLM")
    rewrite(tmp_path, lambda old: {old_name(name): x for name, x in old.items()})
    assert_like(tmp_path, reference)
    change_config(tmp_path, architectures=["BertModel"])
    assert_like(tmp_path, reference.bert, "last_hidden_state")


@pytest.mark.parametrize("form", ["both", "only the head", "different"])
def test_a_tied_table_may_be_stored_under_either_name_or_both(tmp_path, form):
    def change(old):
        table = old.pop("model.embed_tokens.weight") if form == "only the head" else old["model.embed_tokens.weight"]
        return old | {"lm_head.weight": table + (form == "different") * table.flip(0)}

    saved(tmp_path, "llama")
    rewrite(tmp_path, change)
    assert_like(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert ("lm_head.weight" in ha.load(tmp_path).weights) == (form == "different")


def test_sentence_transformers_take_the_body_of_a_decoder(tmp_path):
    reference = saved(tmp_path, "qwen3", "")
    change_config(tmp_path, architectures=["Qwen3ForCausalLM"])
    kinds = [f"sentence_transformers.models.{kind}" for kind in ("Transformer", "Pooling")]
    (tmp_path / "modules.json").write_text(json.dumps([{"type": kind, "path": ""} for kind in kinds]))
    assert_like(tmp_path, reference, "last_hidden_state")


def test_a_config_from_a_windows_editor_with_keys_that_change_nothing(tmp_path):
    reference = saved(tmp_path, "llama")
    change_config(tmp_path, unsloth_version="2025.1", _note="x", quantization_config=None, num_hidden_layers=2.0)
    path = tmp_path / "config.json"
    path.write_bytes(json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    assert_like(tmp_path, reference)


UNKNOWN = {
    "model_type 'mamba'": {"model_type": "mamba"},
    "sets attention_multiplier, logits_scaling, which": {"attention_multiplier": 0.1, "logits_scaling": 8},
    "rope_type to 'dynamic'": {"rope_scaling": {"rope_type": "dynamic", "factor": 2}},
    "sets xdrope_section": {"rope_scaling": {"rope_type": "default", "xdrope_section": [1, 2]}},
    "rope_interleaved to True": {"rope_interleaved": True},
    "partial_rotary_factor to 0.5": {"partial_rotary_factor": 0.5},
    "hidden_act to 'xielu'": {"hidden_act": "xielu"},
    "architectures .'LlamaBiModel'": {"architectures": ["LlamaBiModel"]},
}
MISMATCHED = {
    "lack 'model.layers.2.input_layernorm.weight'": {"num_hidden_layers": 3},
    "9 weights that its configuration has no place for": {"num_hidden_layers": 1},
    r"is \[61,32\], but its configuration calls for \[99,32\]": {"vocab_size": 99},
    "lack 'lm_head.weight'": {"tie_word_embeddings": False},
    "lack 'model.layers.0.self_attn.q_proj.bias'": {"attention_bias": True},
    "num_hidden_layers to 1000000000, which must be a whole number from 1 to 1,024": {"num_hidden_layers": 10**9},
    "hidden_size to '32', which must be a whole number": {"hidden_size": "32"},
    "a multiple of num_key_value_heads": {"num_key_value_heads": 3},
    "rms_norm_eps to nan": {"rms_norm_eps": float("nan")},
    "has no model_type": {"model_type": ...},
    "has a quantization_config": {"quantization_config": {"quant_method": "bitsandbytes"}},
}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("sharded"), "llama", dtype=torch.bfloat16, shard="12KB")
    return folder


@pytest.fixture
def folder(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "model")


@pytest.mark.parametrize("message", UNKNOWN | MISMATCHED)
def test_a_config_that_does_not_fit_is_refused_by_name(folder, message):
    change_config(folder, **(UNKNOWN | MISMATCHED)[message])
    with pytest.raises(ha.ModelError, match=message) as refusal:
        ha.load(folder)
    assert (f"`holdall convert {folder} model.onnx`" in str(refusal.value)) == (message in UNKNOWN)


def _with_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps({"weight_map": change(index["weight_map"])}))


DAMAGE = {
    "it was cut short": lambda folder, shard: os.truncate(shard, shard.stat().st_size - 1),
    "do not fill its": lambda folder, shard: shard.write_bytes(shard.read_bytes() + bytes(100)),
    "is empty": lambda folder, shard: shard.write_bytes(b""),
    "git lfs pull": lambda folder, shard: shard.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "has a damaged header": lambda folder, shard: shard.write_bytes(shard.read_bytes().replace(b'"shape"', b'"sha"e"')),
    "No such file": lambda folder, shard: shard.unlink(),
    "says that it holds": lambda folder, shard: shutil.copy(max(folder.glob("*.safetensors")), shard),
    "has no weight_map": lambda folder, shard: _with_index(folder, lambda old: []),
    "no .safetensors file beside it": lambda folder, shard: _with_index(folder, lambda old: {"a": "../b.safetensors"}),
    "as int8": lambda folder, shard: rewrite(folder, lambda old: {k: x.char() for k, x in old.items()}, shard.name),
    "as F8_E4M3": lambda folder, shard: rewrite(
        folder, lambda old: {name: x.to(torch.float8_e4m3fn) for name, x in old.items()}, shard.name
    ),
    "config.json' is damaged": lambda folder, shard: os.truncate(folder / "config.json", 50),
    "no config.json to say": lambda folder, shard: (folder / "config.json").unlink(),
    f"but no {INDEX}": lambda folder, shard: (folder / INDEX).unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_files_are_refused_when_they_are_opened(folder, message):
    DAMAGE[message](folder, min(folder.glob("*.safetensors")))
    with pytest.raises(ha.ModelError, match=message):
        ha.load(folder)


def test_naming_the_weights_in_place_of_their_folder_says_so(folder):
    with pytest.raises(ha.ModelError, match="name its folder"):
        ha.load(min(folder.glob("*.safetensors")))


def test_which_files_of_a_repository_are_chosen(folder, hub, monkeypatch, tmp_path, capfd):
    def pushed(name):
        hub.push(name, folder)
        hub.downloaded.clear()
        return name

    def large():
        return {name for name in hub.downloaded if not name.endswith(".json")}

    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    shards = {path.name for path in folder.glob("*.safetensors")}
    (folder / "onnx").mkdir()
    small.classifier().save(folder / "onnx/model.onnx")
    for name in ("pytorch_model.bin", "consolidated.safetensors"):
        (folder / name).write_text("another copy")
    expected = ha.compile(ha.load(folder))(FEED)["logits"]
    np.testing.assert_array_equal(ha.compile(ha.load(pushed("someone/known")))(FEED)["logits"], expected)
    assert large() == shards
    assert f"(2 of {len(shards)})" in capfd.readouterr().err
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert list(ha.load("someone/known").inputs) == ["input_ids"]
    assert not capfd.readouterr().err
    assert list(ha.load("someone/known:onnx/model.onnx").inputs) == ["x"]

    change_config(folder, model_type="mamba")
    assert list(ha.load(pushed("someone/other")).inputs) == list(ha.load(folder).inputs) == ["x"]
    assert large() == {"onnx/model.onnx"}
    (folder / "onnx/model.onnx").rename(tmp_path / "model.onnx")
    with pytest.raises(ha.ModelError, match="holdall convert someone/alone@main"):
        ha.load(pushed("someone/alone") + "@main")
    assert not large()

    change_config(folder, model_type="llama")
    (tmp_path / "model.onnx").rename(folder / "model.onnx")
    assert list(ha.load(folder).inputs) == ["x"]
