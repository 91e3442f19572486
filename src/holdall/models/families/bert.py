"""BERT, and the many encoders that share its shape, such as MiniLM, E5 and BGE."""

from holdall import ops
from holdall.models.attention import attention, heads_of
from holdall.models.config import MOST_LAYERS
from holdall.models.family import Family
from holdall.models.heads import answer_bounds, features
from holdall.models.names import ANSWERS, FEATURES, FILL_MASK, SEGMENTS, SEQUENCES, TAGS
from holdall.models.net import Net, Text
from holdall.ops.tensor import Tensor

DROPOUT = "hidden_dropout_prob"
WORDS = "embeddings.word_embeddings"


def encoded(net: Net, text: Text, positions: Tensor, position_padding: int | None = None) -> Tensor:
    """The body, with the rows of the table of positions that the tokens have."""
    config, tables = net.config, net.at("embeddings")
    width, eps = config.count("hidden_size"), config.number("layer_norm_eps")
    head_width = config.share_of("hidden_size", "num_attention_heads")
    types = text.inputs[SEGMENTS] if SEGMENTS in text.inputs else ops.zeros((1, 1), "int64")
    x = net.embedding(WORDS, text.tokens, config.count("vocab_size"), width, config.token("pad_token_id"))
    x = x + tables.embedding("token_type_embeddings", types, config.count("type_vocab_size"), width)
    rows = config.count("max_position_embeddings")
    x = x + tables.embedding("position_embeddings", positions, rows, width, position_padding)
    x = net.dropout(tables.layer_norm("LayerNorm", x, eps), DROPOUT)

    def added(output: Net, x: Tensor, inner: Tensor) -> Tensor:
        return output.layer_norm("LayerNorm", net.dropout(output.linear("dense", inner, width), DROPOUT) + x, eps)

    for index in range(config.count("num_hidden_layers", most=MOST_LAYERS)):
        layer = net.at(f"encoder.layer.{index}")
        own = layer.at("attention.self")
        heads = [heads_of(own.linear(name, x, width), head_width) for name in ("query", "key", "value")]
        x = added(layer.at("attention.output"), x, attention(own, text, *heads, dropout="attention_probs_dropout_prob"))
        inner = layer.linear("intermediate.dense", x, config.count("intermediate_size"))
        x = added(layer.at("output"), x, layer.activation("hidden_act", inner))
    return x


def _pooled(net: Net, x: Tensor) -> Tensor:
    return ops.tanh(net.body.linear("pooler.dense", x[:, 0], x.shape[-1]))


def _features(net: Net, x: Tensor, text: Text) -> dict[str, Tensor]:
    pooled = {"pooler_output": _pooled(net, x)} if net.body.has("pooler.dense.weight") else {}
    return features(net, x, text) | pooled


def _classes(net: Net, x: Tensor) -> Tensor:
    return net.classifier("classifier", net.dropout(x, "classifier_dropout", DROPOUT))


def _masked(net: Net, x: Tensor, text: Text) -> Tensor:
    head = net.at("cls.predictions")
    x = head.activation("hidden_act", head.linear("transform.dense", x, x.shape[-1]))
    x = head.layer_norm("transform.LayerNorm", x, net.config.number("layer_norm_eps"))
    return biased_logits(head, x)


def biased_logits(head: Net, x: Tensor) -> Tensor:
    """Logits over the vocabulary. Their bias has two names, of which a file holds one if they are tied."""
    logits = head.unembedding("decoder", x, WORDS)
    is_shared = head.has("bias") and (head.config.flag("tie_word_embeddings") or not head.has("decoder.bias"))
    return logits + head.weight("bias" if is_shared else "decoder.bias", logits.shape[-1])


FAMILY = Family(
    "bert",
    "Bert",
    lambda net, text: encoded(net, text, text.positions),
    {
        FEATURES: _features,
        FILL_MASK: _masked,
        SEQUENCES: lambda net, x, text: _classes(net, _pooled(net, x)),
        TAGS: lambda net, x, text: _classes(net, x),
        ANSWERS: answer_bounds,
    },
    {
        "vocab_size": 30522,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
        "pad_token_id": 0,
        "classifier_dropout": None,
        "tie_word_embeddings": True,
        **dict.fromkeys((DROPOUT, "attention_probs_dropout_prob"), 0.1),
    },
    fixed={"position_embedding_type": "absolute", "is_decoder": False},
    ignored=(
        *("directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers"),
        *("pooler_size_per_head", "pooler_type"),
    ),
    base="bert",
)
