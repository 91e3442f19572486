"""The parts that the heads of several families share."""

from __future__ import annotations

from holdall import ops
from holdall.models.net import Net, Text
from holdall.ops.tensor import Tensor


def features(net: Net, x: Tensor, text: Text) -> dict[str, Tensor]:
    """The head of a model that has none."""
    return {"last_hidden_state": x}


def answer_bounds(net: Net, x: Tensor, text: Text, name: str = "qa_outputs") -> dict[str, Tensor]:
    """The logits of an answer's starting and ending at each position."""
    logits = net.linear(name, x, 2)
    return {"start_logits": logits[..., 0], "end_logits": logits[..., 1]}


def last_token(net: Net, x: Tensor, text: Text) -> Tensor:
    """The vector of each text's last token that is no padding, which in a decoder has seen all the others."""
    places, padding = (
        ops.broadcast_to(ops.arange(1, x.shape[1] + 1), text.tokens.shape),
        net.config.token("pad_token_id"),
    )
    if padding is not None:
        places = ops.where(ops.equal(text.tokens, padding), 0, places)
    if text.is_real is not None:
        places = ops.where(text.is_real, places, 0)
    is_last = ops.equal(ops.arange(x.shape[1]), ops.argmax(places, 1)[:, None])
    return ops.sum(ops.where(is_last[..., None], x, 0), 1)  # Unlike a lookup, a sum can be cut between examples.


def mean_token(x: Tensor, is_real: Tensor | None) -> Tensor:
    """The mean of each text's vectors, without those of padding."""
    if is_real is None:
        return ops.mean(x, 1)
    counted = is_real.astype(x.dtype)[..., None]
    return ops.sum(x * counted, 1) / ops.maximum(ops.sum(counted, 1), 1)
