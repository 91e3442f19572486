"""Qwen3: Qwen2 without its biases, and with a norm on each head of the queries and keys."""

from holdall.models.decoder import HEADS
from holdall.models.families.qwen2 import DEFAULTS, Qwen
from holdall.models.family import Family
from holdall.models.net import Net
from holdall.ops.tensor import Tensor


class Qwen3(Qwen):
    def projected(self, net: Net, x: Tensor, bias: bool | None = None) -> list[Tensor]:
        query, key, value = super().projected(net, x)
        return [self.norm(net, "q_norm", query), self.norm(net, "k_norm", key), value]


FAMILY = Family("qwen3", "Qwen3", Qwen3.body, HEADS, DEFAULTS | {"head_dim": 128, "attention_bias": False})
