"""Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values, and perhaps a window in the later layers."""

from holdall.models import decoder
from holdall.models.family import Family
from holdall.models.net import Net
from holdall.ops.tensor import Tensor

DEFAULTS = decoder.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}


class Qwen(decoder.Decoder):
    def windows(self) -> list[int | None]:
        if not self.config.flag("use_sliding_window") or self.config.get("sliding_window") is None:
            return super().windows()
        first = 0 if self.config.get("max_window_layers") == 0 else self.config.count("max_window_layers")
        return self.typed_windows([index >= first for index in range(self.depth)])


class Qwen2(Qwen):
    def projected(self, net: Net, x: Tensor, bias: bool | None = None) -> list[Tensor]:
        return super().projected(net, x, bias=True)


FAMILY = Family("qwen2", "Qwen2", Qwen2.body, decoder.HEADS, DEFAULTS, fixed={"use_mrope": False})
