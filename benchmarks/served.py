"""The zoo's models that are only run, never trained: how each file is made, and feeds of two sizes for it."""

import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

CACHE_NAMES = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
_RESNET_PARTS = {"conv": "convolution", "bn": "normalization"}


class Served(NamedTuple):
    make: Callable  # Writes the model to the path that it is given.
    feed: Callable  # From a generator and a scale, which is 1 for the usual size.


def _downloaded(repository, file):
    def make(path):
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(repository, file), path)

    return make


def _pretrained(kind, repository):
    """DETR gets Transformers' own ResNet for timm's, which is the same network under other names."""
    import torch
    import transformers

    settings = {"attn_implementation": "eager"} if "t5" in repository else {}  # The exporter fails on its default.
    if kind == "AutoModelForObjectDetection":
        backbone = transformers.ResNetConfig(out_features=["stage4"])
        names = {r"\.model\.conv1\.": ".model.embedder.embedder.convolution."}
        names[r"\.model\.bn1\."] = ".model.embedder.embedder.normalization."
        parts = {f"{old}{n + 1}": f"layer.{n}.{new}" for n in range(3) for old, new in _RESNET_PARTS.items()}
        parts |= {f"downsample.{n}": f"shortcut.{new}" for n, new in enumerate(_RESNET_PARTS.values())}
        for stage in range(4):
            for old, new in parts.items():
                names[rf"\.layer{stage + 1}\.(\d+)\.{old}\."] = rf".encoder.stages.{stage}.layers.\1.{new}."
        settings = {"config": transformers.DetrConfig(backbone_config=backbone, num_labels=91), "key_mapping": names}
    loader = getattr(transformers, kind).from_pretrained
    model, report = loader(repository, dtype=torch.float32, output_loading_info=True, **settings)
    assert not report["missing_keys"], report
    return model


def _export(path, kind, repository, call, example, axes, outputs):
    """`call` takes the PyTorch model and the example's tensors, and returns the outputs."""
    import torch

    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = _pretrained(kind, repository)

        def forward(self, *tensors):
            return call(self.model, *tensors)

    arguments = tuple(map(torch.from_numpy, example.values()))
    names = {"input_names": list(example), "output_names": outputs}
    torch.onnx.export(Wrapped().eval(), arguments, path, dynamic_shapes=(tuple(axes),), verbose=False, **names)


def _exported(kind, repository, feed, axes, outputs):
    def make(path):
        example = feed(np.random.default_rng(0), 1, examples=2)

        def call(model, *tensors):
            results = model(**dict(zip(example, tensors, strict=True)))
            return tuple(results[name] for name in outputs)

        _export(path, kind, repository, call, example, axes, outputs)

    return Served(make, feed)


def _tokens(rng, examples, length):
    return rng.integers(1000, 30000, (examples, int(length)))


def _speech(rng, scale, examples=1):
    features = rng.standard_normal((examples, 80, 3000), np.float32)
    return {"input_features": features, "decoder_input_ids": _tokens(rng, examples, 16 * scale)}


def _translation(rng, scale, examples=1):
    tokens = _tokens(rng, examples, 64 * scale)
    mask = np.ones_like(tokens)
    mask[-1, -3:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "decoder_input_ids": _tokens(rng, examples, 24 * scale)}


def _images(height, width):
    def feed(rng, scale, examples=1):
        return {"pixel_values": rng.standard_normal((examples, 3, int(height * scale), int(width * scale)), np.float32)}

    return feed


def _next_token(rng, scale, examples=1, new=1):
    """At any scale but 1, a whole prompt with an empty cache."""
    past, new = (64, new) if scale == 1 else (0, int(40 * scale))
    cache = {f"past_key_values.{x}": rng.standard_normal((examples, 12, past, 64), np.float32) for x in CACHE_NAMES}
    mask = np.ones((examples, past + new), np.int64)
    return {"input_ids": _tokens(rng, examples, new), "attention_mask": mask, **cache}


def _next_token_or_prompt(rng, scale):
    return {**_next_token(rng, scale), "use_cache_branch": np.array([scale == 1])}


def _export_decoder(path, cached=True):
    import transformers

    def call(model, tokens, mask, *past):
        cache = transformers.DynamicCache(config=model.config)
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(input_ids=tokens, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    example = _next_token(np.random.default_rng(0), 1, examples=2, new=3)
    axes = [{0: "batch", 1: "sequence"}, {0: "batch", 1: "total"}, *[{0: "batch", 2: "past"}] * len(CACHE_NAMES)]
    if not cached:
        example, axes = {"input_ids": example["input_ids"], "attention_mask": np.ones((2, 3), np.int64)}, axes[:1] * 2
    outputs = ["logits", *(f"present.{name}" for name in CACHE_NAMES)]
    _export(path, "AutoModelForCausalLM", "distilbert/distilgpt2", call, example, axes, outputs)


def _export_merged_decoder(path):
    """As Optimum merges them: the decoders with and without a cache are the branches of one If, and share weights."""
    import onnx

    shared, branches = {}, {}
    for branch, cached in (("else_branch", False), ("then_branch", True)):
        part = path.with_name(branch)
        _export_decoder(part, cached)
        model = onnx.load(part)
        graph, names = model.graph, {each.name: each.name for each in model.graph.input} | {"": ""}
        for tensor in graph.initializer:
            original, tensor.name = tensor.name, f"{branch}/{tensor.name}"
            names[original] = shared.setdefault((tensor.data_type, *tensor.dims, tensor.raw_data), tensor).name
        for listed in (each for node in graph.node for each in (node.input, node.output)):
            listed[:] = [names.get(name, f"{branch}/{name}") for name in listed]
        results = [onnx.helper.make_value_info(f"{branch}/{each.name}", each.type) for each in graph.output]
        branches[branch] = onnx.helper.make_graph(graph.node, branch, [], results)
    for leftover in path.parent.iterdir():
        leftover.unlink()
    switch = onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    choice = onnx.helper.make_node("If", [switch.name], [each.name for each in graph.output], "optimum::if", **branches)
    merged = onnx.helper.make_graph([choice], "merged", [*graph.input, switch], graph.output, shared.values())
    onnx.save(onnx.helper.make_model(merged, opset_imports=model.opset_import, ir_version=model.ir_version), path)


def _phonemes(rng, scale):
    """The scales are of the noise, the length, and the noise in the durations."""
    ids = rng.integers(14, 60, (1, int(80 * scale)))
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], np.float32)}


def _styled_phonemes(rng, scale):
    style = 0.1 * rng.standard_normal((1, 256), np.float32)
    return {"input_ids": rng.integers(43, 69, (1, int(24 * scale))), "style": style, "speed": np.ones(1, np.float32)}


_BATCH, _SOURCE, _TARGET = {0: "batch"}, {0: "batch", 1: "source"}, {0: "batch", 1: "target"}
_ANY_IMAGE = {0: "batch", 2: "height", 3: "width"}
SERVED = {
    "piper": Served(
        _downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), _phonemes
    ),
    "kokoro": Served(_downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), _styled_phonemes),
    "distilgpt2-cache": Served(_export_decoder, _next_token),
    "distilgpt2-merged": Served(_export_merged_decoder, _next_token_or_prompt),
    "whisper-tiny": _exported(
        "AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", _speech, [_BATCH, _TARGET], ["logits"]
    ),
    "t5-small": _exported(
        "AutoModelForSeq2SeqLM", "google-t5/t5-small", _translation, [_SOURCE, _SOURCE, _TARGET], ["logits"]
    ),
    "dinov2-small": _exported(
        "AutoModel", "facebook/dinov2-small", _images(224, 224), [_ANY_IMAGE], ["last_hidden_state"]
    ),
    "detr": _exported(
        "AutoModelForObjectDetection",
        "facebook/detr-resnet-50",
        _images(384, 512),
        [_ANY_IMAGE],
        ["logits", "pred_boxes"],
    ),
}


def feed(name, scale=1):
    return SERVED[name].feed(np.random.default_rng(0), scale)
