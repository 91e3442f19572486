"""ResNet: stages of convolutions with batch norms, in blocks that each add to their input."""

from holdall import ops
from holdall.models.config import MOST_LAYERS
from holdall.models.family import Family
from holdall.models.names import FEATURES, PICTURES, PIXELS
from holdall.models.net import Call, Net
from holdall.ops.tensor import Tensor


def _normalized(net: Net, x: Tensor, width: int, side: int, stride: int = 1) -> Tensor:
    return net.batch_norm("normalization", net.convolution("convolution", x, width, (side, side), stride, side // 2))


def _block(net: Net, x: Tensor, width: int, stride: int) -> Tensor:
    if net.config.choice("layer_type", ("basic", "bottleneck")) == "basic":
        layers = [(width, 3, stride), (width, 3, 1)]
    else:
        first, second = (stride, 1) if net.config.flag("downsample_in_bottleneck") else (1, stride)
        layers = [(width // 4, 1, first), (width // 4, 3, second), (width, 1, 1)]
    y = x
    for index, sizes in enumerate(layers):
        y = _normalized(net.at(f"layer.{index}"), y, *sizes)
        y = ops.relu(y) if index < len(layers) - 1 else y  # Transformers takes `hidden_act` only after the sum.
    shortcut = x if x.shape[1] == width and stride == 1 else _normalized(net.at("shortcut"), x, width, 1, stride)
    return net.activation("hidden_act", y + shortcut)


def _body(net: Net, call: Call) -> Tensor:
    config, stem = net.config, net.at("embedder.embedder")
    x = stem.activation("hidden_act", _normalized(stem, call.inputs[PIXELS], config.count("embedding_size"), 7, 2))
    x, widths = ops.max_pool2d(x, 3, 2, 1), config.counts("hidden_sizes")
    for stage, (width, depth) in enumerate(zip(widths, config.counts("depths", len(widths), MOST_LAYERS), strict=True)):
        shrinks = stage > 0 or config.flag("downsample_in_first_stage")
        for index in range(depth):
            block = net.at(f"encoder.stages.{stage}.layers.{index}")
            x = _block(block, x, width, 2 if shrinks and index == 0 else 1)
    return x


def _features(net: Net, x: Tensor, call: Call) -> dict[str, Tensor]:
    return {"last_hidden_state": x, "pooler_output": ops.mean(x, (2, 3), keepdims=True)}


FAMILY = Family(
    "resnet",
    "ResNet",
    _body,
    {FEATURES: _features, PICTURES: lambda net, x, call: net.classifier("classifier.1", ops.mean(x, (2, 3)))},
    {
        "num_channels": 3,
        "embedding_size": 64,
        "hidden_sizes": [256, 512, 1024, 2048],
        "depths": [3, 4, 6, 3],
        "layer_type": "bottleneck",
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    },
    ignored=("stage_names", "out_features", "out_indices"),  # They are for its use inside a detector.
    base="resnet",
    picture=lambda config: (config.count("num_channels"), "height", "width"),
)
