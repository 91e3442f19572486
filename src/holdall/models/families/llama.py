"""Llama 1 to 3, and the many models that share its shape, such as SmolLM2 and TinyLlama."""

from holdall.models.decoder import DEFAULTS, HEADS, Decoder
from holdall.models.family import Family

FAMILY = Family(
    "llama",
    "Llama",
    Decoder.body,
    HEADS,
    DEFAULTS | {"attention_bias": False, "mlp_bias": False},
    fixed={"rope_interleaved": False},
    ignored=("is_llama_config", "pretraining_tp"),
)
