"""Which encoding each tensor gets under `--quantize`: llama.cpp's choices, so that a name means the same size."""

from __future__ import annotations

from holdall.formats.gguf import MIXES
from holdall.formats.gguf.output import WIDE
from holdall.ir.blocks import BLOCKS
from holdall.ir.encodings import BFLOAT16, FLOAT16
from holdall.ir.sizes import typical
from holdall.ir.weights import Weight

FILE_TYPES = {WIDE: 0, FLOAT16: 1, "q4_0": 2, "q8_0": 7, "q4_k": 15, BFLOAT16: 32}  # By the usual encoding.
_ALWAYS_WIDE = ("position_embd.weight", ".ssm_conv1d.weight", ".conv.weight", "_inp.weight", "_inp_shexp.weight")
_MORE_BITS = ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps", "ffn_down_shexp")
_IN_SHORT_BLOCKS = {"q4_k": "q5_0", "q6_k": "q8_0"}


def is_always_wide(name: str, weight: Weight) -> bool:
    """Whether llama.cpp needs a tensor in float32."""
    return weight.type.rank < 2 or name.endswith(_ALWAYS_WIDE)


def encoding_in(mix: str, name: str, weight: Weight, depth: int, output: str) -> str:
    """The encoding of a tensor of a model with so many layers, whose logits come from the tensor `output`."""
    if is_always_wide(name, weight):
        return WIDE
    encoding, parts = MIXES[mix], name.split(".")
    if name == "per_layer_model_proj.weight" and encoding in BLOCKS:
        return FLOAT16
    if name in (output, "per_layer_token_embd.weight") and encoding in ("q4_0", "q4_k"):
        encoding = "q6_k"
    elif encoding == "q4_k" and parts[0] == "blk" and parts[2] in _MORE_BITS:
        layer, first = int(parts[1]), depth // 8
        if not first <= layer < 7 * depth // 8 or (layer - first) % 3 == 2:
            encoding = "q6_k"
    choices = (encoding, _IN_SHORT_BLOCKS.get(encoding, FLOAT16), FLOAT16)
    return next(x for x in choices if x not in BLOCKS or typical(weight.type.shape[-1]) % BLOCKS[x].weights == 0)
