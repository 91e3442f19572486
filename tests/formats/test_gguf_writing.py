"""The GGUF files that Holdall writes, as the `gguf` package reads them, and against what that package writes."""

import json
import os
import random
from pathlib import Path

import gguf
import numpy as np
import pytest
import small_tokenizers
import torch
from small_families import assert_close, saved, tokens
from small_gguf import FURTHER_MODELS, LLAMA3, MODELS, ORIGINAL, YARN, stored, values, written
from small_tokenizers import TEXTS, TOKENS, of_bytes, of_pieces
from tokenizers import normalizers, pre_tokenizers

import holdall as ha
from holdall.data.text.tokenizer import Tokenizer, with_tokenizer
from holdall.io.json_stream import JsonStream

FEED = {"input_ids": tokens(2, 23)}


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(source="folder", output="ours.gguf", **settings):
    ha.load(source).save(output, **settings)
    return output


@pytest.mark.parametrize("name", MODELS | FURTHER_MODELS)
def test_each_family_is_written_as_the_gguf_package_has_it(name):
    family, settings = (MODELS | FURTHER_MODELS)[name]
    reference = saved("folder", family, **settings)
    path = converted()
    assert_close(ha.compile(ha.load(path))(FEED)["logits"], reference(torch.from_numpy(FEED["input_ids"])).logits)
    if name in MODELS:
        ours, theirs = stored(path), stored(other := written(Path("theirs.gguf"), reference))
        assert ours.keys() == theirs.keys()
        for key in ours:
            np.testing.assert_allclose(ours[key][1], theirs[key][1], rtol=1e-5 * key.startswith("rope"))
        assert values(other).items() <= values(path).items()


def test_gemma4_has_the_names_of_the_gguf_package():
    reference, names = saved("folder", "gemma4_text"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 4)
    tensors, keys = stored(path := converted()), values(path)
    for key, expected in reference.state_dict().items():
        if key != "lm_head.weight":
            np.testing.assert_array_equal(tensors[f"{names.get_name(key.removesuffix('.weight'))}.weight"][1], expected)
    assert tensors["rope_freqs.weight"][1].tolist() == pytest.approx([1] * 2 + [1e30] * 6)
    sizes = gguf.Keys.Attention
    for key, value in {sizes.KEY_LENGTH: 16, sizes.KEY_LENGTH_SWA: 8, sizes.SHARED_KV_LAYERS: 2}.items():
        assert keys[key.format(arch="gemma4")] == value


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("bert", {}, "and not bert"),
        ("llama", {"head": "ForSequenceClassification"}, "this one is for text-classification"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("qwen3", {"attention_bias": True}, "attention_bias is True"),
        ("qwen2", {"head_dim": 16}, "head_dim is 16"),
        ("qwen2", {"rope_parameters": LLAMA3 | {ORIGINAL: 16}}, "rotary scaling is llama3"),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "yarn with other settings"),
        ("qwen3_moe", {}, "mlp_only_layers is"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("smollm3", {}, "no_rope_layer"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_llama_cpp_would_compute_wrongly_is_refused(family, settings, message):
    saved("folder", family, **settings)
    with pytest.raises(ha.InputError, match=message):
        converted()
    assert os.listdir() == ["folder"]


def test_a_window_that_llama_cpp_lacks_ends_the_context(capsys):
    saved("folder", "mistral", sliding_window=5)
    assert values(converted())["llama.context_length"] == 5
    assert "context is cut to 5 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mix", "number", "kinds"),
    [
        (None, 32, "BF16 BF16 BF16 BF16 BF16 BF16"),
        ("f16", 1, "F16 F16 F16 F16 F16 F16"),
        ("q8_0", 7, "Q8_0 Q8_0 Q8_0 Q8_0 F16 Q8_0"),
        ("q4_0", 2, "Q6_K Q4_0 Q4_0 Q4_0 F16 Q4_0"),
        ("Q4_K_M", 15, "Q6_K Q4_K Q4_K Q6_K F16 Q5_0"),
    ],
)
def test_each_quantization_gives_llama_cpps_types(mix, number, kinds):
    reference = saved("folder", "llama", dtype=torch.bfloat16, hidden_size=256, head_dim=8)
    ours, exact = stored(path := converted(quantize=mix)), stored(written(Path("theirs.gguf"), reference))
    names = ["token_embd", *(f"blk.{x}" for x in ("0.attn_q", "0.attn_v", "1.attn_v", "1.ffn_down", "0.attn_output"))]
    assert [ours[f"{name}.weight"][0] for name in names] == kinds.split()
    assert values(path)["general.file_type"] == number
    for name, (kind, numbers) in ours.items():
        assert (kind == "F32") == (numbers.ndim == 1)
        error = np.linalg.norm(numbers - exact[name][1]) / np.linalg.norm(exact[name][1])
        assert error <= {"Q4": 0.09, "Q5": 0.045, "Q6": 0.02, "Q8": 0.006, "F1": 1e-6}.get(kind[:2], 0)


def test_a_number_that_does_not_fit_leaves_the_old_file():
    reference = saved("folder", "llama")
    reference.model.layers[1].mlp.up_proj.weight.data[3, 4] = 1e5
    reference.save_pretrained("folder")
    before = values(converted(quantize="bf16"))
    for mix, message in (("f16", "'blk.1.ffn_up.weight' has a number"), ("q8_0", "beyond 65,504"), ("q3", "choose")):
        with pytest.raises(ha.InputError, match=message):
            converted(quantize=mix)
    with pytest.raises(ha.InputError, match="--quantize is for GGUF"):
        converted(output="ours.hold", quantize="q4_0")
    assert (sorted(os.listdir()), values("ours.gguf")) == (["folder", "ours.gguf"], before)


def test_a_gguf_file_is_copied_as_it_is():
    def add_more(writer):
        writer.add_custom_alignment(64)
        writer.add_array("general.tags", ["a", "b"])
        writer.add_float64("mine.number", 0.1)

    reference = saved("folder", "gemma3_text", **MODELS["gemma3"][1])
    theirs = written(Path("theirs.gguf"), reference, "Q5_1", add_more)
    assert Path(converted(theirs)).read_bytes() == theirs.read_bytes()
    joined = converted(written(Path("split.gguf"), reference, "Q5_1", split_max_tensors=30))
    assert stored(joined).keys() == stored("theirs.gguf").keys() and "split.count" not in values(joined)
    assert stored(converted("theirs.gguf", quantize="q8_0"))["blk.0.attn_q.weight"][0] == "Q8_0"


@pytest.fixture
def folder():
    saved("folder", "llama", vocab_size=TOKENS)
    return "folder"


def assert_same_tokens(original, path):
    ours = Tokenizer(ha.load(path))
    assert [ours.encode(text) for text in TEXTS] == original(TEXTS).input_ids


@pytest.mark.parametrize("name", small_tokenizers.SPLITTERS)
def test_a_tokenizer_of_bytes_gets_the_name_of_its_splitter(folder, name):
    original = of_bytes(name, adds_bos=name == "tekken")
    original.save_pretrained(folder)
    found, count = values(path := converted()), len(original)
    assert (found["tokenizer.ggml.pre"], found["tokenizer.ggml.add_bos_token"]) == (name, name == "tekken")
    assert found["tokenizer.ggml.tokens"][:count] == original.convert_ids_to_tokens(range(count))
    assert found["tokenizer.ggml.token_type"][count - 5 :] == [1, 3, 3, 3, 4] + [5] * (TOKENS - count)
    assert found["tokenizer.chat_template"] == original.chat_template
    assert_same_tokens(original, path)


@pytest.mark.parametrize("has_prefix", [True, False])
def test_a_tokenizer_of_pieces_gets_scores(folder, has_prefix):
    (original := of_pieces(has_prefix)).save_pretrained(folder)
    found = values(path := converted())
    assert (found["tokenizer.ggml.model"], found["tokenizer.ggml.add_space_prefix"]) == ("llama", has_prefix)
    assert found["tokenizer.ggml.token_type"][:260] == [2, 3, 3, *[6] * 256, 1]
    assert_same_tokens(original, path)


def test_the_tokens_that_end_a_turn_are_declared(folder):
    (original := of_bytes(chat_template="{{ messages[0].content }}<think>")).save_pretrained(folder)
    turn, other = original.convert_tokens_to_ids(["<think>", "Z"])
    with open("folder/generation_config.json", "w") as file:
        json.dump({"eos_token_id": [other, turn]}, file)
    found = values(converted())
    ends = [found[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")]
    assert ends == [original.eos_token_id, turn, other]


def test_another_tokenizer_takes_the_place_of_a_files_own(folder):
    of_bytes().save_pretrained(folder)
    (other := of_pieces()).save_pretrained("other")
    with_tokenizer(ha.load(converted()), "other").save("changed.gguf")
    assert "tokenizer.ggml.merges" not in values("changed.gguf")
    assert_same_tokens(other, "changed.gguf")


@pytest.mark.parametrize(
    ("part", "step", "message"),
    [
        ("normalizer", normalizers.Lowercase(), "has the normalizer Lowercase"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "sets add_prefix_space"),
        ("pre_tokenizer", small_tokenizers.by_pattern(r"\w+|\W"), r"splits words by '\\\\w"),
        ("pre_tokenizer", small_tokenizers.SPLITTERS["tekken"][0], "ignore_merges to False"),
        ("pre_tokenizer", pre_tokenizers.Whitespace(), "has no token for each byte"),
        (None, None, "has no merge for some way of joining two tokens"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_get_wrong_is_refused(folder, part, step, message):
    original = of_bytes() if part else of_pieces(is_complete=False)
    if part:
        setattr(original.backend_tokenizer, part, step)
    original.save_pretrained(folder)
    with pytest.raises(ha.InputError, match=message):
        converted()


def test_a_tokenizer_in_another_form_is_not_left_out(folder):
    assert values(converted())["tokenizer.ggml.model"] == "none"
    Path("folder/tokenizer.model").touch()
    with pytest.raises(ha.InputError, match="needs the tokenizer as a"):
        converted()


def test_a_damaged_tokenizer_is_refused_in_a_line(folder):
    of_pieces().save_pretrained(folder)
    with open("folder/tokenizer.json") as file:
        text, model, rng = file.read(), ha.load(folder), random.Random(0)
    for _ in range(40):
        place = rng.randrange(rng.choice([3000, len(text)]))
        with open("folder/tokenizer.json", "w") as file:
            file.write(text[:place] + rng.choice(['"', "-", "[", "null", "9999999999999", ""]) + text[place + 3 :])
        try:
            model.save("ours.gguf")
        except (ha.ModelError, ha.InputError) as error:
            assert "\n" not in str(error)
        else:
            assert len(values("ours.gguf")["tokenizer.ggml.tokens"]) == TOKENS


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
def test_json_is_walked_wherever_its_chunks_end(size):
    whole = {"é😀": [1e-5, -12345, {"a": []}, 'x\\"y', None], "": [], "b": [1234567]}
    raw = b"\xef\xbb\xbf" + json.dumps(whole, ensure_ascii=False, indent=size % 2 or None).encode()
    stream = JsonStream(raw[at : at + size] for at in range(0, len(raw), size))
    assert {key: [*stream.items()] for key in stream.keys()} == whole  # noqa: SIM118


def test_a_new_adapter_of_gemma4_is_one_that_llama_cpp_applies():
    saved("folder", "gemma4_text")
    ha.finetune("folder", FEED, lora=2, steps=1, output="adapter.gguf", progress=False)
    assert {name.split(".")[0] for name in stored("adapter.gguf")} == {"blk"}
