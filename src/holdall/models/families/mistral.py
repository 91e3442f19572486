"""Mistral: Llama, with a sliding window in every layer or in none."""

from holdall.models.decoder import DEFAULTS, HEADS, Decoder
from holdall.models.family import Family


class Mistral(Decoder):
    def windows(self) -> list[int | None]:
        return [self.config.optional_count("sliding_window")] * self.depth


_OWN = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
FAMILY = Family(
    "mistral", "Mistral", Mistral.body, HEADS, DEFAULTS | _OWN, fixed={"attention_bias": False, "mlp_bias": False}
)
