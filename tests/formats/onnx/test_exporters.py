"""Tiny fresh models of common families, through both of PyTorch's exporters."""

import numpy as np
import pytest
from onnx_harness import assert_agrees, floats, trainable

import holdall as ha

pytestmark = pytest.mark.models

TEXT = {
    "vocab_size": 1100,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
FAMILIES = {
    "bert": ("MaskedLM", TEXT),
    "roberta": ("MaskedLM", TEXT),
    "llama": ("CausalLM", {**TEXT, "num_key_value_heads": 2, "tie_word_embeddings": True, "use_cache": False}),
    "gemma2": ("CausalLM", {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 8, "use_cache": False}),
    "convnext": ("ImageClassification", {"hidden_sizes": [8, 16], "depths": [1, 2], "num_stages": 2}),
    "mobilenet_v2": ("ImageClassification", {"depth_multiplier": 0.25}),
}


def batch(task, count, length):
    if task == "ImageClassification":
        return {"pixel_values": floats(count, 3, 64, 64)}
    ids = np.random.default_rng(0).integers(3, 1100, (count, length))
    return {"input_ids": ids, "attention_mask": (np.arange(length) < length - np.arange(count)[:, None]).astype("i8")}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_exported_models_agree_with_onnx_runtime(tmp_path, family, dynamo):
    import torch
    import transformers

    task, settings = FAMILIES[family]
    example = batch(task, 2, 16)
    torch.manual_seed(0)

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            config = transformers.AutoConfig.for_model(family, **settings)
            self.model = getattr(transformers, f"AutoModelFor{task}").from_config(config)

        def forward(self, x, mask=None):
            return self.model(**dict(zip(example, (x, mask), strict=False))).logits

    module, path = Logits().eval(), tmp_path / "model.onnx"
    axes = {0: "batch", 1: "sequence"} if "input_ids" in example else {0: "batch"}
    dynamic = {"dynamic_shapes": (axes,) * len(example)} if dynamo else {"dynamic_axes": dict.fromkeys(example, axes)}
    arguments = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(module, arguments, path, input_names=list(example), dynamo=dynamo, verbose=False, **dynamic)

    model = ha.load(path)
    for count, length in [(3, 11), (1, 1)]:
        assert_agrees(model, path, batch(task, count, length), 1e-4)
    if "input_ids" in example:  # In the others, the exporters fold BatchNorm and drop biases that are zero.
        expected = sum(parameter.numel() for parameter in module.parameters())
        assert sum(model.weights[name].size for name in trainable(model)) == expected
