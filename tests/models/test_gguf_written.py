"""llama.cpp runs the GGUF files that Holdall writes, to the logits and the tokens of Transformers."""

import ctypes
import os

import numpy as np
import pytest
import small_tokenizers
import torch
import transformers
from small_families import saved, tokens
from small_gguf import FURTHER_MODELS, MODELS, stored, with_adapter
from small_tokenizers import TEXTS, TOKENS, of_bytes, of_pieces

import holdall as ha

llama_cpp = pytest.importorskip("llama_cpp")
pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
ALL = MODELS | FURTHER_MODELS


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(name, tokenizer=None, quantize=None, **more):
    family, settings = ALL[name]
    more = {"vocab_size": TOKENS, **more} if "sees" not in name else {}
    more |= {"vocab_size_per_layer_input": TOKENS} if family == "gemma4_text" else {}
    reference = saved(
        "folder", family, **settings | more | {"sliding_window": None} if family == "phi3" else settings | more
    )
    if "sees" not in name:
        (tokenizer or of_bytes()).save_pretrained("folder")
    ha.load("folder").save("model.gguf", quantize=quantize)
    return reference


def error_of(reference, **settings):
    """The norm of the differences of the logits, as a share of that of Transformers'."""
    wide = llama_cpp.GGML_TYPE_F32
    theirs = llama_cpp.Llama(
        "model.gguf",
        n_ctx=64,
        logits_all=True,
        type_k=wide,
        type_v=wide,
        verbose=False,
        n_threads=1,
        n_threads_batch=1,
        **settings,
    )
    theirs.eval((text := tokens(1, 23))[0].tolist())
    expected = reference(torch.from_numpy(text)).logits[0].detach().numpy()
    return np.linalg.norm(theirs.scores[:23] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", ALL)
def test_the_logits_of_each_family(name):
    assert error_of(converted(name)) < 2e-3  # Its GELU is a table in float16.


@pytest.mark.parametrize(
    ("mix", "most"), [("f16", 0.01), ("bf16", 0.05), ("q8_0", 0.1), ("q4_0", 0.5), ("q4_k_m", 0.5)]
)
def test_each_quantization(mix, most):
    assert error_of(converted("qwen3", quantize=mix, hidden_size=256, intermediate_size=256)) < most


@pytest.mark.parametrize(
    "name", ["llama with biases", "smollm3", "qwen2", "qwen3", "qwen35", "lfm2", "gemma3", "gemma4", "phi3", "gpt2"]
)
def test_an_adapter_on_each_family(name):
    ends = {"target_modules": ["embed_tokens", "lm_head", "k_proj", "down_proj"]} if name.startswith("llama") else {}
    ends |= {"exclude_modules": ["per_layer_model_projection"]} if name == "gemma4" else {}
    module = with_adapter(converted(name), "peft", use_rslora=True, rank_pattern={"down_proj": 2}, **ends)
    ha.load("folder", adapter="peft").save("adapter.gguf", merge=False)
    assert error_of(module, lora_path="adapter.gguf") < 2e-3


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35moe that sees"])
def test_an_adapter_on_experts(name):
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"]
    module = with_adapter(converted(name), "peft", target_modules=["q_proj"], target_parameters=stacks)
    ha.load("folder", adapter="peft").save("adapter.gguf", merge=False)
    assert error_of(module, lora_path="adapter.gguf") < 2e-3


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K_M", "Q5_K_M", "Q6_K"])
def test_experts_as_llama_cpp_quantises_them(kind):
    converted("qwen3moe", hidden_size=256, moe_intermediate_size=256, num_experts_per_tok=11)  # No choice is close.
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert not llama_cpp.llama_model_quantize(b"model.gguf", b"theirs.gguf", ctypes.byref(settings))
    ha.load("theirs.gguf").save("decoded")
    reference = transformers.AutoModelForCausalLM.from_pretrained("decoded")
    expected = reference(torch.from_numpy(text := tokens(1, 23))).logits.detach().numpy()
    ours = ha.compile(ha.load("theirs.gguf"))({"input_ids": text})["logits"]
    if kind in ("Q8_0", "Q4_0", "Q4_K_M"):
        ha.load("folder").save("model.gguf", quantize=kind)
        assert {x: y[0] for x, y in stored("model.gguf").items()} == {x: y[0] for x, y in stored("theirs.gguf").items()}
    os.replace("theirs.gguf", "model.gguf")
    assert np.linalg.norm(ours - expected) / np.linalg.norm(expected) < 1.5 * error_of(reference) < 0.3


@pytest.mark.parametrize(
    "name", [*small_tokenizers.SPLITTERS, True, False, "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_the_tokens_and_where_a_text_ends(name):
    if isinstance(name, bool):
        original = of_pieces(has_prefix=name)
    else:
        original = transformers.AutoTokenizer.from_pretrained(name) if "/" in name else of_bytes(name, name == "qwen2")
    converted("llama", original, vocab_size=len(original) + 3)
    theirs = llama_cpp.Llama("model.gguf", vocab_only=True, verbose=False)
    assert [theirs.tokenize(text.encode(), special=True) for text in TEXTS] == original(TEXTS).input_ids
    assert theirs.token_eos() == original.eos_token_id
