"""A mixture of experts: a router chooses a few gated MLPs for each token, and their results are weighed and added."""

from __future__ import annotations

from typing import NamedTuple

from holdall import ops
from holdall.base.errors import ModelError
from holdall.ir.stacks import MOST_EXPERTS
from holdall.models.net import Net
from holdall.ops.experts import expert_linear
from holdall.ops.interpreter import apply
from holdall.ops.selection import TopK
from holdall.ops.tensor import Tensor


class Routing(NamedTuple):
    """The experts of each token, out of `total`, and the share that each has in its result. Both are [..., chosen]."""

    total: int
    chosen: Tensor
    shares: Tensor

    def picked(self, numbers: Tensor) -> Tensor:
        """Of a number for each expert, those of the chosen ones. Unlike a lookup, this can be cut along the tokens."""
        return ops.where(ops.equal(self.chosen[..., None], ops.arange(self.total)), numbers[..., None, :], 0).sum(-1)


def routed(net: Net, router: str, x: Tensor, chosen_key: str, *, is_normalized: bool) -> Routing:
    """Chooses by the softmax of the linear layer `router`. If `is_normalized`, a token's shares add up to 1."""
    if net.is_training and net.config.get("output_router_logits") and net.config.get("router_aux_loss_coef") != 0:
        raise ModelError(
            f"{net.config.where} sets output_router_logits, which asks for a loss that balances the experts, "
            "and Holdall has none; set it to false to do without that loss"
        )
    count = net.config.count("num_experts", most=MOST_EXPERTS)
    scores = net.linear(router, x, count, bias=False)
    with ops.name_scope(f"{net.scope()}.{router}"):
        chances = ops.softmax(scores, -1)
        routing = Routing(count, apply(TopK(net.config.count(chosen_key, most=count), False), chances), chances)
        shares = routing.picked(chances)
        return routing._replace(shares=shares / shares.sum(-1, keepdims=True) if is_normalized else shares)


def experts(net: Net, x: Tensor, routing: Routing, activation: str = "hidden_act") -> Tensor:
    """What the module `net`, which holds the stacks `gate_up_proj` and `down_proj`, adds."""
    (count, chosen, shares), width, inner = routing, x.shape[-1], net.config.count("moe_intermediate_size")
    gate_up, down = net.weight("gate_up_proj", count, 2 * inner, width), net.weight("down_proj", count, width, inner)
    with ops.name_scope(f"{net.scope()}.gate_up_proj"):
        rows = ops.broadcast_to(x[..., None, :], (*chosen.shape, width))
        gate, up = ops.split(expert_linear(rows, gate_up, chosen), 2, -1)
    gate = net.activation(activation, gate)
    with ops.name_scope(f"{net.scope()}.down_proj"):
        # The shares go in before the last product, so that the backward pass needs none of its results.
        return expert_linear(gate * up * shares[..., None], down, chosen).sum(-2)
