"""ModernBERT: an encoder with rotary positions, a gated MLP, and a short window in most layers."""

from holdall import ops
from holdall.models import rope
from holdall.models.attention import FULL, SLIDING, attention, heads_of
from holdall.models.config import MOST_LAYERS
from holdall.models.family import Family
from holdall.models.heads import answer_bounds, features, mean_token
from holdall.models.names import ANSWERS, FEATURES, FILL_MASK, SEQUENCES, TAGS
from holdall.models.net import Net, Text
from holdall.ops.tensor import Tensor

_WORDS = "embeddings.tok_embeddings"


def _norm(net: Net, name: str, x: Tensor) -> Tensor:
    return net.layer_norm(name, x, net.config.number("norm_eps"), net.config.flag("norm_bias"))


def _body(net: Net, text: Text) -> Tensor:
    config = net.config
    width, head_width = config.count("hidden_size"), config.share_of("hidden_size", "num_attention_heads")
    period, depth = config.count("global_attn_every_n_layers"), config.count("num_hidden_layers", most=MOST_LAYERS)
    types = config.each_layer("layer_types", (FULL, SLIDING), [SLIDING if x % period else FULL for x in range(depth)])
    x = net.embedding(_WORDS, text.tokens, config.count("vocab_size"), width, config.token("pad_token_id"))
    x = net.dropout(_norm(net, "embeddings.norm", x), "embedding_dropout")
    rotations = {
        kind: rope.Rotation(rope.rope_settings_of(config, kind, theta, True), head_width, text.positions)
        for kind, theta in ((FULL, "global_rope_theta"), (SLIDING, "local_rope_theta"))
    }
    for index, kind in enumerate(types):
        layer, bias = net.at(f"layers.{index}"), config.flag("attention_bias")
        joined = layer.linear("attn.Wqkv", _norm(layer, "attn_norm", x) if index else x, 3 * width, bias)
        heads = [heads_of(each, head_width) for each in ops.split(joined, 3, -1)]
        window = config.count("local_attention") // 2 + 1 if kind == SLIDING else None
        attended = attention(layer.at("attn"), text, *heads, rotation=rotations[kind], window=window)
        x = x + net.dropout(layer.linear("attn.Wo", attended, width, bias), "attention_dropout")
        x = x + _mlp(layer.at("mlp"), _norm(layer, "mlp_norm", x))
    return _norm(net, "final_norm", x)


def _mlp(net: Net, x: Tensor) -> Tensor:
    bias = net.config.flag("mlp_bias")
    inner, gate = ops.split(net.linear("Wi", x, 2 * net.config.count("intermediate_size"), bias), 2, -1)
    return net.linear(
        "Wo", net.dropout(net.activation("hidden_activation", inner) * gate, "mlp_dropout"), x.shape[-1], bias
    )


def _transformed(net: Net, x: Tensor) -> Tensor:
    x = net.linear("head.dense", x, x.shape[-1], net.config.flag("classifier_bias"))
    return _norm(net, "head.norm", net.activation("classifier_activation", x))


def _dropped(net: Net, x: Tensor) -> Tensor:
    return net.dropout(_transformed(net, x), "classifier_dropout")


def _masked(net: Net, x: Tensor, text: Text) -> Tensor:
    logits = net.unembedding("decoder", _transformed(net, x), _WORDS)
    return logits + net.weight("decoder.bias", logits.shape[-1]) if net.config.flag("decoder_bias") else logits


def _classes(net: Net, x: Tensor, text: Text) -> Tensor:
    pooling = net.config.choice("classifier_pooling", ("cls", "mean"))
    x = mean_token(x, text.is_real) if pooling == "mean" else x[:, 0]
    return net.classifier("classifier", _dropped(net, x))


FAMILY = Family(
    "modernbert",
    "ModernBert",
    _body,
    {
        FEATURES: features,
        FILL_MASK: _masked,
        SEQUENCES: _classes,
        TAGS: lambda net, x, text: net.classifier("classifier", _dropped(net, x)),
        ANSWERS: lambda net, x, text: answer_bounds(net, _dropped(net, x), text, "classifier"),
    },
    {
        "vocab_size": 50368,
        "hidden_size": 768,
        "intermediate_size": 1152,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "pad_token_id": 50283,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160000,
        "local_rope_theta": 10000,
        "layer_types": None,
        "classifier_pooling": "cls",
        **rope.KEYS,
        **dict.fromkeys(("hidden_activation", "classifier_activation"), "gelu"),
        **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False),
        **dict.fromkeys(("decoder_bias", "tie_word_embeddings"), True),
        **dict.fromkeys(("attention_dropout", "embedding_dropout", "mlp_dropout", "classifier_dropout"), 0),
    },
    ignored=(
        *("deterministic_flash_attn", "initializer_cutoff_factor", "layer_norm_eps", "position_embedding_type"),
        *("reference_compile", "repad_logits_with_grad", "sparse_prediction", "sparse_pred_ignore_index"),
    ),
)
