"""The GGUF files that `gguf_models.py` measures on. Those that a folder lacks are made there."""

import ctypes
import math
import os
import subprocess
import sys

import numpy as np
from language_models import LLAMA_8B
from random_models import weight_shapes

_QWEN = {"num_key_value_heads": 2, "vocab_size": 151936, "max_position_embeddings": 32768, "model_type": "qwen2"}
_QWEN["tie_word_embeddings"] = True
SHAPES = {
    "qwen-0.5B": _QWEN
    | {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14},
    "qwen-3B": _QWEN
    | {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "num_attention_heads": 16},
    "llama-8B": LLAMA_8B,
}
RANDOM_BLOCKS = 100_003


def hub_name(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def smollm2(folder, size, kind):
    """SmolLM2 as llama.cpp's own quantiser makes it, from float16."""
    path = folder / f"{size}-{kind}.gguf"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "f16":
        subprocess.run(
            [sys.executable, "-m", "holdall", "convert", hub_name(size), path, "--quantize", kind], check=True
        )
        return path
    import llama_cpp

    settings, unfinished = llama_cpp.llama_model_quantize_default_params(), path.with_suffix(".part")
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    source = smollm2(folder, size, "f16")
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(unfinished), ctypes.byref(settings)):
        sys.exit(f"llama.cpp could not make {path}")
    return unfinished.rename(path)


def _tensor_shapes(config):
    for name, shape in weight_shapes(config).items():
        if name.endswith("experts.gate_up_proj"):
            half = shape[0], shape[1] // 2, shape[2]
            yield from ((name.replace("gate_up", each) + ".weight", half) for each in ("gate", "up"))
        else:
            yield name + ".weight" * (len(shape) == 3), shape


def shaped(folder, name, config=None, declare=lambda writer: None):
    """A file in Q4_0 with a model's shapes, whose weights repeat some random blocks. `declare` may add keys."""
    import gguf

    config, path, kinds = config or SHAPES[name], folder / f"{name}-Q4_0.gguf", gguf.GGMLQuantizationType
    shapes, architecture = dict(_tensor_shapes(config)), config["model_type"].replace("_", "")
    writer = gguf.GGUFWriter(path, architecture)
    declare(writer)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-6)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    rng = np.random.default_rng(0)
    blocks = gguf.quantize(rng.standard_normal((RANDOM_BLOCKS, 32), np.float32) * 0.02, kinds.Q4_0)
    matrices = {key: shape for key, shape in shapes.items() if len(shape) > 1 and not key.endswith(".gate.weight")}
    stored = {key: gguf.quant_shape_to_byte_shape(shape, kinds.Q4_0) for key, shape in matrices.items()}
    for key, shape in shapes.items():
        dtype, kind = (np.dtype("uint8"), kinds.Q4_0) if key in stored else (np.dtype("float32"), None)
        shape = stored.get(key, shape)
        writer.add_tensor_info(
            names.get_name(key, (".weight", ".bias")), shape, dtype, math.prod(shape) * dtype.itemsize, kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for key, shape in shapes.items():
        if key in stored:
            writer.write_tensor_data(np.resize(blocks, stored[key]))
        elif len(shape) > 1:  # A router.
            writer.write_tensor_data(rng.standard_normal(shape, np.float32) * 0.02)
        else:
            writer.write_tensor_data(np.full(shape, "norm" in key, np.float32))
    writer.close()
    return path
