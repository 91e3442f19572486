"""DistilBERT: BERT with no token types and no pooler, under other names."""

from holdall import ops
from holdall.models.attention import attention, heads_of
from holdall.models.config import MOST_LAYERS
from holdall.models.family import Family
from holdall.models.heads import answer_bounds, features
from holdall.models.names import ANSWERS, FEATURES, FILL_MASK, SEQUENCES, TAGS
from holdall.models.net import Net, Text
from holdall.ops.tensor import Tensor

_EPS, _WORDS = 1e-12, "embeddings.word_embeddings"


def _body(net: Net, text: Text) -> Tensor:
    config = net.config
    width, head_width = config.count("dim"), config.share_of("dim", "n_heads")
    x = net.embedding(_WORDS, text.tokens, config.count("vocab_size"), width, config.token("pad_token_id"))
    rows = config.count("max_position_embeddings")
    x = x + net.embedding("embeddings.position_embeddings", text.positions, rows, width)
    x = net.dropout(net.layer_norm("embeddings.LayerNorm", x, _EPS), "dropout")
    for index in range(config.count("n_layers", most=MOST_LAYERS)):
        layer = net.at(f"transformer.layer.{index}")
        own = layer.at("attention")
        heads = [heads_of(own.linear(name, x, width), head_width) for name in ("q_lin", "k_lin", "v_lin")]
        x = layer.layer_norm("sa_layer_norm", own.linear("out_lin", attention(own, text, *heads), width) + x, _EPS)
        inner = layer.activation("activation", layer.linear("ffn.lin1", x, config.count("hidden_dim")))
        x = layer.layer_norm(
            "output_layer_norm", net.dropout(layer.linear("ffn.lin2", inner, width), "dropout") + x, _EPS
        )
    return x


def _masked(net: Net, x: Tensor, text: Text) -> Tensor:
    x = net.activation("activation", net.linear("vocab_transform", x, x.shape[-1]))
    logits = net.unembedding("vocab_projector", net.layer_norm("vocab_layer_norm", x, _EPS), _WORDS)
    return logits + net.weight("vocab_projector.bias", logits.shape[-1])


def _classes(net: Net, x: Tensor, text: Text) -> Tensor:
    x = ops.relu(net.linear("pre_classifier", x[:, 0], x.shape[-1]))
    return net.classifier("classifier", net.dropout(x, "seq_classif_dropout"))


FAMILY = Family(
    "distilbert",
    "DistilBert",
    _body,
    {
        FEATURES: features,
        FILL_MASK: _masked,
        SEQUENCES: _classes,
        TAGS: lambda net, x, text: net.classifier("classifier", net.dropout(x, "dropout")),
        ANSWERS: lambda net, x, text: answer_bounds(net, net.dropout(x, "qa_dropout"), text),
    },
    {
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "n_layers": 6,
        "n_heads": 12,
        "dim": 768,
        "hidden_dim": 3072,
        "activation": "gelu",
        "seq_classif_dropout": 0.2,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
        **dict.fromkeys(("dropout", "attention_dropout", "qa_dropout"), 0.1),
    },
    # The first says only how the stored table was made.
    ignored=("sinusoidal_pos_embds", "tie_weights_", "classifier_dropout"),
    base="distilbert",
    synonyms={"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"},
)
