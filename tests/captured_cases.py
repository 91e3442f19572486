"""Functions that between them use every primitive, for the formats to write and read again."""

import numpy as np
from onnx_harness import floats

import holdall as ha
from holdall.autodiff import gradients
from holdall.ops.attention import attend_positions
from holdall.ops.builder import GraphBuilder
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import ARCTAN, BITWISE_AND, Bitcast
from holdall.ops.rotary import rotated
from holdall.ops.selection import UPDATES, TopK, scatter
from holdall.rewrite.passes import optimized

SEQUENCES = ha.TensorType("f4", ("b", "s", 4)), [(2, 7, 4), (3, 12, 4)]
IMAGES = ha.TensorType("f4", ("b", 4, "h", "w")), [(2, 4, 9, 8), (1, 4, 12, 11)]
MATRIX, VECTOR, FILTERS = (ha.Variable(floats(*shape)) for shape in [(4, 4), (4,), (6, 2, 3, 2)])


def attention(x):
    heads = ha.swapaxes((x @ MATRIX).reshape(*x.shape[:2], 2, 2), 1, 2)
    return ha.scaled_dot_product_attention(heads, heads * 2, ha.tanh(heads), is_causal=True)


def positions(x):
    heads, angles = ha.swapaxes((x @ MATRIX).reshape(*x.shape[:2], 2, 2), 1, 2), x[:1, :, :1]
    query, shared = rotated(heads, ha.cos(angles), ha.sin(angles), 2), ha.tanh(heads[:, :1])
    near = attend_positions(query[:, :, 2:], shared, shared, scale=1, causal=True, window=3, real_keys=x[..., 0] > -1)
    return near + attend_positions(query[:, :, 2:], shared, shared * 2, scale=0.5, causal=False)


def scatters(x):
    table, rows = ha.swapaxes(x, 0, 1), ha.constant([3, 0, 5])
    return ha.stack([scatter(update, table, rows, ha.tanh(table[1:4])) for update in UPDATES])


FUNCTIONS = {
    "pointwise": lambda x: ha.gelu(x) + ha.silu(x) * ha.cos(x) - ha.log(abs(x) + 1) ** ha.sin(x) / ha.exp(-x),
    "choices": lambda x: ha.where((x > 0) & ~ha.isnan(x) | (x <= -1), ha.maximum(x, VECTOR), ha.minimum(x, 0.3)),
    "rounding": lambda x: x * (ha.floor(x) + ha.ceil(x) * ha.round(x) + ha.sign(x) + ha.isinf(x)),
    "booleans": lambda x: x * ha.max(ha.where(x > 0, x < 1, ha.maximum(x < -1, ha.equal(x, 0))), 1, keepdims=True),
    "integers": lambda x: x * ha.relu(ha.argmax(x, 1, keepdims=True) - ha.argmin(x, 1, keepdims=True)),
    "sizes": lambda x: x[:, : x.shape[1] // 2] * x.shape[0] + ha.arange(x.shape[1] // 2)[:, None],
    "slices": lambda x: ha.concatenate([x[:, ::-2], x[:, 1:-1:3], x[:, -2:1:-1], ha.stop_gradient(x)], 1),
    "split": lambda x: ha.stack(ha.split(x, 2, -1)[::-1]) + np.float32([1, 2]),
    "take": lambda x: ha.take(x, [[0, -1], [2, 2]], 1)[..., None, :] * ha.embedding(ha.argmax(x[0, :3], -1), MATRIX),
    "reductions": lambda x: ha.cumsum(x, 1) * ha.mean(x, (0, 2), keepdims=True) + ha.min(x, 1, keepdims=True),
    "norms": lambda x: ha.softmax(ha.layer_norm(x, 4, VECTOR), 1) + ha.rms_norm(x, 4) * ha.log_softmax(x),
    "products": lambda x: ha.relu(ha.linear(x, MATRIX, VECTOR)) @ ha.swapaxes(x, 1, 2) + (x @ VECTOR)[..., None],
    "loss": lambda x: ha.cross_entropy(x, ha.where(x[..., 0] > 1, -100, ha.argmin(x, -1))),
    "attention": attention,
    "positions": positions,
    "bits": lambda x: ARCTAN(x) * BITWISE_AND(apply(Bitcast(np.dtype("i4")), x), 7),
    "top k": lambda x: ha.take_along_axis(x, apply(TopK(3, True), x)) * apply(TopK(1, False), x),
    "scatters": scatters,
    "conv": lambda x: ha.relu(ha.conv2d(x, FILTERS, stride=(2, 3), padding=(1, 2), dilation=(2, 1), groups=2)),
    "max pool": lambda x: ha.max_pool2d(x, (3, 2), 2, 1, (1, 2)),
    "average pool": lambda x: ha.avg_pool2d(x, (2, 3), (1, 2), (2, 1)),
}


def with_gradients(graph):
    builder = GraphBuilder()
    with builder.active():
        outputs = builder.include(graph)
        sources = [*builder.inputs.values(), *(each.value for each in builder.parameters.values())]
        grads = gradients(builder, ha.sum(ha.sin(outputs["output"])), [*map(ha.Tensor, sources)])
    return builder.finish(outputs | {f"gradient_{index}": grad for index, grad in enumerate(grads)})


TRANSFORMS = [with_gradients, optimized, lambda graph: optimized(with_gradients(graph))]


def captured(name, transform):
    """A model, and shapes to feed it."""
    example, shapes = IMAGES if name == "conv" or "pool" in name else SEQUENCES
    model = ha.capture(FUNCTIONS[name], example)
    return model.with_graph(transform(model.graph)), shapes
