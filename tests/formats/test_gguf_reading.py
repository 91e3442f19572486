"""GGUF files that the `gguf` package wrote, against the models of Transformers that they came from."""

import json
import os
import struct

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from small_families import VOCABULARY, assert_close, saved, tokens
from small_gguf import MODELS, written

import holdall as ha
from holdall.data.text.tokenizer import Tokenizer


def logits(model, length=23):
    return ha.compile(model)({"input_ids": tokens(2, length)})["logits"]


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_are_those_of_the_model_that_was_converted(tmp_path, name):
    family, settings = MODELS[name]
    reference = saved(tmp_path / "folder", family, **settings)
    model = ha.load(written(tmp_path / "model.gguf", reference))
    config = transformers.AutoConfig.for_model(**model.metadata.settings("config.json"))
    again = transformers.AutoModelForCausalLM.from_config(config).eval()
    again.load_state_dict(reference.state_dict())
    for length in (9, 23):
        assert_close(logits(model, length), reference(torch.from_numpy(tokens(2, length))).logits)
        assert_close(logits(model, length), again(torch.from_numpy(tokens(2, length))).logits)
    assert name != "llama 3" or config.rope_parameters["rope_type"] == "llama3"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), "llama", intermediate_size=64)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_the_weights_are_what_the_gguf_package_decodes(tmp_path, llama, kind):
    model = ha.load(path := written(tmp_path / "model.gguf", llama, kind))
    stored = next(each for each in gguf.GGUFReader(path).tensors if each.name == "blk.1.ffn_down.weight")
    expected = gguf.dequantize(stored.data, stored.tensor_type)
    np.testing.assert_array_equal(model.weights["model.layers.1.mlp.down_proj.weight"], expected)
    exact = llama(torch.from_numpy(tokens(2, 23))).logits.detach().numpy()
    assert np.corrcoef(logits(model).ravel(), exact.ravel())[0, 1] > 0.9


def test_a_split_file_opens_by_any_part_its_folder_or_the_hub(tmp_path, llama, hub, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    expected, folder = logits(ha.load(written(tmp_path / "whole.gguf", llama))), tmp_path / "parts"
    folder.mkdir()
    first = written(folder / "model.gguf", llama, split_max_tensors=8)
    *_, last = parts = sorted(folder.iterdir())
    hub.push("someone/split", folder)
    assert len(parts) == 3
    for name in (first, last, folder, "someone/split", f"someone/split:{first.name}"):
        np.testing.assert_array_equal(logits(ha.load(name)), expected)
    last.write_bytes(parts[1].read_bytes())
    with pytest.raises(ha.ModelError, match="does not go with the other parts"):
        ha.load(first)
    last.unlink()
    with pytest.raises(ha.ModelError, match=r"cannot open .*00003-of-00003"):
        ha.load(first)
    with pytest.raises(ha.ModelError, match="is one of 3 parts"):
        ha.load(first.rename(folder / "renamed.gguf"))


REFUSED = {
    "as Q2_K": lambda x: x.add_tensor("a", np.zeros((1, 84), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q2_K),
    "the tensor 'blk.0.ffn_gate_inp.weight'": lambda x: x.add_tensor("blk.0.ffn_gate_inp.weight", np.ones(4, "f4")),
    "no place for": lambda x: x.add_tensor("blk.7.ffn_norm.weight", np.ones(32, "f4")),
    "sets expert_count to 8": lambda x: x.add_expert_count(8),
    "the architecture 'mamba'": lambda x: x.add_string("general.architecture", "mamba"),
    "give this file with --adapter": lambda x: x.add_type("adapter"),
    "sets block_count to 'two'": lambda x: x.add_string("llama.block_count", "two"),
    "lack 'model.layers.2": lambda x: x.add_block_count(3),
    "alignment is no power of two": lambda x: x.add_uint32("general.alignment", 0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_known_is_refused_by_name(tmp_path, llama, message):
    with pytest.raises(ha.ModelError, match=message):
        ha.load(written(tmp_path / "model.gguf", llama, change=REFUSED[message]))


@pytest.mark.parametrize(
    ("message", "header"),
    [
        ("of version 1", struct.pack("<IQQ", 1, 0, 0)),
        ("big-endian", struct.pack(">IQQ", 3, 0, 0)),
        ("tensors, and the limit is 65,536", struct.pack("<IQQ", 3, 1 << 60, 0)),
        ("bytes in a text", struct.pack("<IQQQ", 3, 0, 1, 1 << 40)),
        ("entries in lists", struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"a", 9, 8, 1 << 50)),
        ("list of lists", struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"a", 9, 9, 1)),
        ("cannot hold", struct.pack("<IQQQcIQQIQ", 3, 1, 0, 1, b"a", 2, 1 << 63, 1 << 63, 0, 0)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_header_has_limits(tmp_path, message, header):
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + header)
    with pytest.raises(ha.ModelError, match=message):
        ha.load(tmp_path / "model.gguf")


def test_a_file_that_was_cut_short_says_so(tmp_path, llama):
    path = written(tmp_path / "model.gguf", llama)
    for size in (path.stat().st_size - 40, 1000, 100, 10):
        os.truncate(path, size)
        with pytest.raises(ha.ModelError, match="cut short"):
            ha.load(path)


TEXTS = ["the theory  then 1234", " a\n\nheater's<|im_end|> the", "étH 😀"]


def test_a_byte_level_tokenizer_gives_the_tokens_of_the_one_that_it_was_made_from(tmp_path, llama):
    original = tokenizers.Tokenizer(tokenizers.models.BPE())
    original.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    original.train_from_iterator(
        TEXTS, tokenizers.trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=["<s>", "<|im_end|>"])
    )
    vocabulary = sorted(original.get_vocab(), key=original.token_to_id)

    def describe(writer, pre="gpt-2"):
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list(vocabulary)
        writer.add_token_types([3, 3] + [1] * (len(vocabulary) - 2))
        writer.add_token_merges([" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(0)
        writer.add_add_bos_token(True)
        writer.add_chat_template("{{ bos_token }}{{ messages[0].content }}")
        writer.add_tokenizer_pre(pre)

    tokenizer = Tokenizer(ha.load(written(tmp_path / "model.gguf", llama, change=describe)))
    for text in TEXTS:
        assert tokenizer.encode(text) == [0, *original.encode(text).ids]
        assert tokenizer.decode(tokenizer.encode(text)[1:], special=True) == text
    with tokenizer.chat_templates() as templates:
        assert (tokenizer.end_ids, templates.render([{"role": "user", "content": "a"}])) == ((0, 1), "<s>a")
    for pre, message in (("", "does not say how its tokenizer splits"), ("jais-9", "to 'jais-9'")):
        model = ha.load(written(tmp_path / f"{pre}a.gguf", llama, change=lambda x, pre=pre: describe(x, pre)))
        with pytest.raises(ha.ModelError, match=message):
            Tokenizer(model)


def test_a_sentencepiece_tokenizer_merges_by_score_and_falls_back_on_bytes(tmp_path, llama):
    scores = {"<unk>": 0, "<s>": 0, "<0xC3>": 0, "<0xA9>": 0, "▁": -9, "a": -9, "b": -9, "▁a": -2, "ab": -1, "▁ab": -3}

    def describe(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([*scores])
        writer.add_token_scores([float(each) for each in scores.values()])
        writer.add_token_types([2, 3, 6, 6] + [1] * 6)
        writer.add_bos_token_id(1)

    tokenizer = Tokenizer(ha.load(written(tmp_path / "model.gguf", llama, change=describe)))
    spelt = [[*scores][number] for number in tokenizer.encode("ab aé<s>bab")]
    assert spelt == ["<s>", "▁ab", "▁a", "<0xC3>", "<0xA9>", "<s>", "▁", "b", "ab"]
    assert tokenizer.decode(tokenizer.encode("ab aé")) == "ab aé"
