"""Checkpoints that cannot be converted whole: what is given up is named, or the conversion is refused."""

from pathlib import Path

import numpy as np
import torch
import transformers

import holdall as ha

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
UNKNOWN = {"no_family_knows_this": True}  # So the model goes through PyTorch.


def test_a_model_whose_length_would_be_fixed_is_refused(command):
    heads = {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    heads |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    kinds = ["linear_attention", "full_attention"]
    config = transformers.Qwen3_5TextConfig(**SIZES, **heads, **UNKNOWN, layer_types=kinds)
    transformers.Qwen3_5ForCausalLM(config).save_pretrained("qwen")
    outcome = command("convert qwen qwen.onnx")
    assert outcome.status == 2
    assert "the sequence of 'input_ids' fixed at 11" in outcome.err.splitlines()[-1]
    assert not Path("qwen.onnx").exists()


def test_a_lost_cache_is_named_and_any_length_runs(command):
    config = transformers.Lfm2Config(**SIZES, **UNKNOWN, layer_types=["conv", "full_attention"])
    module = transformers.Lfm2ForCausalLM(config)
    module.save_pretrained("lfm")
    outcome = command("convert lfm lfm.onnx")
    assert outcome.status == 0
    assert "converted without a cache" in outcome.err
    run = ha.compile(ha.load("lfm.onnx"))
    for shape in ((1, 1), (3, 70)):
        tokens = np.random.default_rng(0).integers(64, size=shape)
        expected = module.eval()(torch.from_numpy(tokens)).logits.detach()
        logits = run({"input_ids": tokens, "attention_mask": np.ones_like(tokens)})["logits"]
        np.testing.assert_allclose(logits, expected, atol=1e-5)


def test_a_setting_that_no_family_knows_goes_through_pytorch(command):
    config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1, "hidden_act": "tanh"})
    (module := transformers.LlamaForCausalLM(config)).save_pretrained("llama")
    assert "has to go through PyTorch" in command("convert llama llama.onnx --budget 100MiB").err
    assert "a folder is for" in command("convert llama folder").err
    assert "another machine" in command("convert llama llama.onnx").err
    assert "present.0.key" in ha.load("llama.onnx").outputs
    tokens = np.arange(6).reshape(2, 3)
    logits = ha.predict("llama.onnx", {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}).outputs["logits"]
    np.testing.assert_allclose(logits, module.eval()(torch.from_numpy(tokens)).logits.detach(), atol=1e-5)


def test_a_checkpoint_that_lacks_a_layer_is_refused(command):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained("llama")
    transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 3}).save_pretrained("llama")
    outcome = command("convert llama llama.onnx --task text-generation")
    assert outcome.status == 2
    assert "lack 'model.layers.2." in outcome.err
    transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 3, "hidden_act": "tanh"}).save_pretrained("llama")
    assert "lacks 9 of the weights" in command("convert llama llama.onnx").err
