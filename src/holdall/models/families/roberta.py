"""RoBERTa: BERT, with positions that start after the padding token's number, and heads of its own."""

from dataclasses import replace

from holdall import ops
from holdall.models.families import bert
from holdall.models.names import FILL_MASK, POSITIONS, SEQUENCES
from holdall.models.net import Net, Text
from holdall.ops.tensor import Tensor


def positions_after(text: Text, padding: int) -> Tensor:
    """The given positions, or else those that count from after the padding token's number, which padding has itself."""
    counted = ops.not_equal(text.tokens, padding).astype("int64")
    return text.positions if POSITIONS in text.inputs else ops.cumsum(counted, 1) * counted + padding


def _body(net: Net, text: Text) -> Tensor:
    padding = net.config.token("pad_token_id")
    if padding is None:
        net.config.refuse("pad_token_id", "the number of a token")
    return bert.encoded(net, text, positions_after(text, padding), padding)


def _masked(net: Net, x: Tensor, text: Text) -> Tensor:
    head = net.at("lm_head")
    x = ops.gelu(head.linear("dense", x, x.shape[-1]))
    return bert.biased_logits(head, head.layer_norm("layer_norm", x, net.config.number("layer_norm_eps")))


def _classes(net: Net, x: Tensor, text: Text) -> Tensor:
    head, rate = net.at("classifier"), ("classifier_dropout", bert.DROPOUT)
    x = ops.tanh(head.linear("dense", net.dropout(x[:, 0], *rate), x.shape[-1]))
    return head.classifier("out_proj", net.dropout(x, *rate))


FAMILY = replace(
    bert.FAMILY,
    name="roberta",
    class_prefix="Roberta",
    body=_body,
    heads={**bert.FAMILY.heads, FILL_MASK: _masked, SEQUENCES: _classes},
    defaults={**bert.FAMILY.defaults, "vocab_size": 50265, "pad_token_id": 1},
    base="roberta",
)
