"""SmolLM3: Llama, with no rotation in every fourth layer."""

from holdall.models.decoder import DEFAULTS, HEADS, Decoder
from holdall.models.family import Family
from holdall.models.rope import Rotation


class SmolLM3(Decoder):
    def rotates(self) -> list[int]:
        interval = self.config.count("no_rope_layer_interval")
        usual = [int((index + 1) % interval != 0) for index in range(self.depth)]
        return self.config.each_layer("no_rope_layers", (0, 1), usual)  # Despite its name, 1 stands for rotation.

    def rotations(self) -> list[Rotation | None]:
        return [each if rotates else None for each, rotates in zip(super().rotations(), self.rotates(), strict=True)]

    def windows(self) -> list[int | None]:
        slides = self.config.flag("use_sliding_window") and self.config.get("sliding_window") is not None
        return self.typed_windows([slides and not rotates for rotates in self.rotates()])


_OWN = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "pad_token_id": 128004,
    "no_rope_layer_interval": 4,
    **dict.fromkeys(("no_rope_layers", "layer_types", "sliding_window")),
    **dict.fromkeys(("use_sliding_window", "attention_bias", "mlp_bias"), False),
}
FAMILY = Family(
    "smollm3", "SmolLM3", SmolLM3.body, HEADS, DEFAULTS | _OWN, ignored=("max_window_layers", "pretraining_tp")
)
