"""GPT-2: learned positions, layer norms, and linear layers whose weights have a column for each output."""

from holdall import ops
from holdall.models.attention import attention, heads_of
from holdall.models.config import MOST_LAYERS, TRANSPOSED
from holdall.models.decoder import HEADS
from holdall.models.family import Family
from holdall.models.heads import answer_bounds
from holdall.models.names import ANSWERS, GENERATION, TAGS
from holdall.models.net import Net, Text
from holdall.ops.tensor import Tensor


def _linear(net: Net, name: str, x: Tensor, width: int) -> Tensor:
    if TRANSPOSED in net.config.layout:
        return net.linear(name, x, width)
    with ops.name_scope(net.at(name).scope()):
        return x @ net.weight(f"{name}.weight", x.shape[-1], width) + net.weight(f"{name}.bias", width)


def _body(net: Net, text: Text) -> Tensor:
    config = net.config
    width, eps, features = (
        config.count("n_embd"),
        config.number("layer_norm_epsilon"),
        config.share_of("n_embd", "n_head"),
    )
    x = net.embedding("wte", text.tokens, config.count("vocab_size"), width)
    x = net.dropout(x + net.embedding("wpe", text.positions, config.count("n_positions"), width), "embd_pdrop")
    for index in range(config.count("n_layer", most=MOST_LAYERS)):
        layer = net.at(f"h.{index}")
        joined = _linear(layer, "attn.c_attn", layer.layer_norm("ln_1", x, eps), 3 * width)
        heads = [heads_of(each, features) for each in ops.split(joined, 3, -1)]
        scale = features**-0.5 if config.flag("scale_attn_weights") else 1
        scale /= index + 1 if config.flag("scale_attn_by_inverse_layer_idx") else 1
        attended = attention(layer.at("attn"), text, *heads, causal_layer=index, scale=scale, dropout="attn_pdrop")
        x = x + net.dropout(_linear(layer, "attn.c_proj", attended, width), "resid_pdrop")
        inner = _linear(layer, "mlp.c_fc", layer.layer_norm("ln_2", x, eps), config.count("n_inner", 4 * width))
        added = _linear(layer, "mlp.c_proj", layer.activation("activation_function", inner), width)
        x = x + net.dropout(added, "resid_pdrop")
    return net.layer_norm("ln_f", x, eps)


FAMILY = Family(
    "gpt2",
    "GPT2",
    _body,
    {
        **HEADS,
        ANSWERS: answer_bounds,
        GENERATION: lambda net, x, text: net.unembedding("lm_head", x, "wte"),
        TAGS: lambda net, x, text: net.classifier("classifier", net.dropout(x, "classifier_dropout", "hidden_dropout")),
    },
    {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_by_inverse_layer_idx": False,
        **dict.fromkeys(("n_inner", "classifier_dropout")),
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "hidden_dropout"), 0.1),
        **dict.fromkeys(("scale_attn_weights", "tie_word_embeddings"), True),
    },
    ignored=(
        *("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn", "summary_type"),
        *("summary_activation", "summary_first_dropout", "summary_proj_to_labels", "summary_use_proj"),
    ),
    base="transformer",
    classes={GENERATION: "GPT2LMHeadModel"},
    synonyms={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
)
