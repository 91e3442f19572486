"""ViT: an encoder over a picture's patches, with the norms before its layers."""

from holdall import ops
from holdall.models.attention import heads_of
from holdall.models.config import MOST_LAYERS, Config
from holdall.models.family import Family
from holdall.models.names import FEATURES, PICTURES, PIXELS
from holdall.models.net import ACTIVATIONS, Call, Net
from holdall.ops.attention import attend_positions
from holdall.ops.tensor import Tensor

_DROPOUT = "hidden_dropout_prob"


def _sides(config: Config, key: str) -> list[int]:
    """A height and a width, for which one number may stand."""
    return config.counts(key, 2) if isinstance(config.get(key), list) else [config.count(key)] * 2


def _picture(config: Config) -> tuple[int, ...]:
    return config.count("num_channels"), *_sides(config, "image_size")


def _embedded(net: Net, pixels: Tensor) -> Tensor:
    width, (rows, columns) = net.config.count("hidden_size"), _sides(net.config, "patch_size")
    x = net.convolution("patch_embeddings.projection", pixels, width, (rows, columns), (rows, columns), bias=True)
    patches = ops.swapaxes(x.reshape(x.shape[0], width, x.shape[2] * x.shape[3]), 1, 2)
    first = ops.broadcast_to(net.weight("cls_token", 1, 1, width), (x.shape[0], 1, width))
    x = ops.concatenate([first, patches], 1)
    return net.dropout(x + net.weight("position_embeddings", 1, x.shape[1], width), _DROPOUT)


def _attended(net: Net, x: Tensor) -> Tensor:
    config = net.config
    width, features = config.count("hidden_size"), config.share_of("hidden_size", "num_attention_heads")
    heads = [heads_of(net.linear(f"{part}_proj", x, width, config.flag("qkv_bias")), features) for part in "qkv"]
    dropout = config.rate("attention_probs_dropout_prob") * net.is_training
    with ops.name_scope(net.scope()):
        joined = ops.swapaxes(attend_positions(*heads, scale=features**-0.5, causal=False, dropout=dropout), 1, 2)
    return net.linear("o_proj", joined.reshape(*x.shape), width)


def _body(net: Net, call: Call) -> Tensor:
    config, x = net.config, _embedded(net.at("embeddings"), call.inputs[PIXELS])
    eps = config.number("layer_norm_eps")
    for index in range(config.count("num_hidden_layers", most=MOST_LAYERS)):
        layer = net.at(f"layers.{index}")
        x = x + net.dropout(_attended(layer.at("attention"), layer.layer_norm("layernorm_before", x, eps)), _DROPOUT)
        inner = layer.linear("mlp.fc1", layer.layer_norm("layernorm_after", x, eps), config.count("intermediate_size"))
        x = x + net.dropout(layer.linear("mlp.fc2", layer.activation("hidden_act", inner), x.shape[-1]), _DROPOUT)
    return net.layer_norm("layernorm", x, eps)


def _features(net: Net, x: Tensor, call: Call) -> dict[str, Tensor]:
    if not net.has("pooler.dense.weight"):
        return {"last_hidden_state": x}
    config, activations = net.config, {**ACTIVATIONS, "tanh": ops.tanh}
    pooled = net.linear("pooler.dense", x[:, 0], config.count("pooler_output_size", config.count("hidden_size")))
    return {"last_hidden_state": x, "pooler_output": activations[config.choice("pooler_act", activations)](pooled)}


FAMILY = Family(
    "vit",
    "ViT",
    _body,
    {FEATURES: _features, PICTURES: lambda net, x, call: net.classifier("classifier", x[:, 0])},
    {
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "image_size": 224,
        "patch_size": 16,
        "num_channels": 3,
        "qkv_bias": True,
        "pooler_output_size": None,
        "pooler_act": "tanh",
        **dict.fromkeys((_DROPOUT, "attention_probs_dropout_prob"), 0.0),
    },
    ignored=("encoder_stride",),
    base="vit",
    stored_parts={
        "layers": "encoder.layer",
        "q_proj": "attention.query",
        "k_proj": "attention.key",
        "v_proj": "attention.value",
        "attention.o_proj": "attention.output.dense",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
    },
    picture=_picture,
)
