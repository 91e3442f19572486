"""ONNX Runtime's own operators, one at a time, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper
from onnx_harness import Fixed, assert_close, assert_node_agrees, floats, loaded, one_node, run, run_peer

import holdall as ha

X, SKIP, VECTOR, OTHER = floats(2, 5, 16), floats(2, 5, 16, seed=1), floats(16), floats(16, seed=1)
PADDING = np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
IDS = np.int32([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
COS, SIN = (function(np.outer(np.arange(12), np.geomspace(1, 0.01, 8))).astype("f4") for function in (np.cos, np.sin))


def codes(*shape, dtype="u1", seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 128, shape).astype(dtype)


def steps(scale, zero, dtype="u1"):
    return Fixed(np.float32(scale)), Fixed(np.array(zero, dtype))


def case(op, *inputs, **options):
    return pytest.param(op if op.startswith("Simpl") else f"com.microsoft.{op}", inputs, options, id=op)


def attention(*inputs, width=48, **options):
    return case("Attention", X, floats(16, width) / 4, floats(width), *inputs, num_heads=2, **options)


def multi_head(*inputs, keys=5, **options):
    return case(
        "MultiHeadAttention",
        X,
        floats(2, keys, 16, seed=2),
        floats(2, keys, 16, seed=3),
        *inputs,
        num_heads=2,
        **options,
    )


def grouped(steps, room, lengths, *inputs, packed=False, **options):
    """`lengths` count the new steps too."""
    batch = len(lengths)
    parts = [floats(batch, steps, 16 * heads, seed=seed) for seed, heads in enumerate((4, 2, 2))]
    filled = (np.arange(room) < np.array(lengths)[:, None] - steps)[:, None, :, None]
    past = [floats(batch, 2, room, 16, seed=seed) * filled for seed in (0, 1)]
    parts = [np.concatenate(parts, -1), None, None] if packed else parts
    given = *parts, *past, np.int32(lengths) - 1, Fixed(np.int32(max(lengths))), *inputs
    return case("GroupQueryAttention", *given, **{"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **options})


def unary(op, x, **options):
    return case(op, x, *steps(0.05, 60, x.dtype), *steps(0.0137, 9, x.dtype), **options)


CASES = [
    case("Gelu", X),
    case("BiasGelu", X, VECTOR),
    case("FastGelu", X),
    case("FastGelu", X, VECTOR),
    case("QuickGelu", X),
    case("QuickGelu", X, alpha=1.0),
    case("FusedMatMul", X, SKIP, transB=1, alpha=0.25),
    case("FusedMatMul", floats(5, 2, 3, 4), floats(5, 2, 3, 6), transA=1, transBatchA=1, transBatchB=1),
    case("FusedMatMul", VECTOR, floats(16, 3), transA=1),
    case("FusedGemm", X[0], SKIP[0], floats(5), transB=1, beta=0.5, activation="LeakyRelu", activation_alpha=0.3),
    case("FusedConv", floats(2, 4, 6, 5), floats(6, 2, 3, 3), floats(6), group=2, pads=[1, 0, 1, 2], activation="Relu"),
    case("FusedConv", X, floats(3, 5, 2), floats(3), floats(2, 3, 15), activation="Clip", activation_params=[0.0, 2.0]),
    case("FusedConv", X, floats(3, 5, 2), activation="HardSigmoid", activation_params=[0.1, 0.4]),
    case("SimplifiedLayerNormalization", X, VECTOR, epsilon=0.1, outputs=2),
    case("SkipLayerNormalization", X, SKIP, VECTOR),
    case("SkipLayerNormalization", X, SKIP[0], VECTOR, OTHER, -VECTOR, epsilon=0.1, outputs=["y", "", "", "sum"]),
    case("SkipSimplifiedLayerNormalization", X, SKIP, VECTOR, OTHER, epsilon=0.1, outputs=["y", "", "", "sum"]),
    case("EmbedLayerNormalization", IDS, None, floats(10, 16), floats(7, 16), None, VECTOR, OTHER, outputs=2),
    case(
        "EmbedLayerNormalization",
        IDS,
        IDS % 2,
        floats(10, 16),
        floats(7, 16),
        floats(2, 16),
        VECTOR,
        OTHER,
        PADDING,
        IDS % 7,
        outputs=3,
    ),
    attention(),
    attention(PADDING, scale=0.2, mask_filter_value=-3.0),
    attention(np.int32([3, 5]), unidirectional=1),
    attention(np.int32([4, 5, 1, 2])),
    attention(np.int32(floats(2, 5, 5) < 1), None, floats(1, 2, 5, 5)),
    attention(np.int32(floats(2, 8) < 1), floats(2, 2, 2, 3, 8), unidirectional=1, outputs=2),
    attention(width=44, qkv_hidden_sizes=[16, 16, 12]),
    multi_head(keys=7),
    multi_head(floats(48), PADDING, floats(2, 1, 5, 5), scale=0.3),
    multi_head(None, np.int32([2, 4])),
    multi_head(floats(48), None, None, floats(2, 2, 3, 8), floats(2, 2, 3, 8, seed=1), unidirectional=1, outputs=3),
    case("MultiHeadAttention", X, floats(2, 2, 7, 8), floats(2, 2, 7, 8, seed=1), floats(48), num_heads=2),
    grouped(5, 0, [5, 5]),
    grouped(1, 6, [7, 7], COS, SIN, do_rotary=1),
    grouped(1, 6, [4, 7], COS, SIN, do_rotary=1, rotary_interleaved=1, packed=True),
    grouped(1, 11, [4, 7], scale=0.1),
    grouped(3, 6, [9], COS, SIN, do_rotary=1, local_window_size=4),
    grouped(3, 6, [9], COS, SIN, np.int64([[2, 7, 3]]), floats(1, 1, 3, 9), do_rotary=1, softcap=1.5),
    grouped(4, 0, [4], None, None, None, None, floats(4)),
    grouped(4, 0, [4], smooth_softmax=1),
    grouped(4, 2, [6], causal=0),
    case("RotaryEmbedding", floats(2, 5, 32), np.int64(IDS), COS, SIN),
    case("RotaryEmbedding", floats(2, 3, 5, 16), np.int64([4]), COS, SIN, interleaved=1),
    case("RotaryEmbedding", floats(2, 5, 40), np.int64(IDS), COS, SIN, num_heads=2, rotary_embedding_dim=16),
    case("QLinearAdd", codes(3, 9), *steps(0.031, 5), codes(9), *steps(0.0173, 70), *steps(0.0411, 30)),
    case(
        "QLinearMul",
        codes(9, dtype="i1"),
        *steps(0.031, 5, "i1"),
        codes(9, dtype="i1", seed=1),
        *steps(0.0173, 70, "i1"),
        *steps(0.0411, -3, "i1"),
    ),
    unary("QLinearSigmoid", codes(40)),
    *(
        case("QLinearWhere", PADDING == 1, codes(2, 5), *steps(0.031, 5), codes(5), *steps(0.0173, 70), *steps(*result))
        for result in [(0.0411, 30), (0.031, 5)]
    ),
    *(
        case(
            "DynamicQuantizeLSTM",
            X,
            *(codes(2, rows, 12) for rows in (16, 3)),
            floats(2, 24),
            *[None] * 4,
            *steps(np.geomspace(0.003, 0.005, np.prod(shape)).reshape(shape), np.full(shape, 60)),
            *steps(np.full(shape, 0.01), np.full(shape, 70)),
            direction="bidirectional",
            hidden_size=3,
            outputs=3,
            tolerance=0.02,
        )
        for shape in [(2,), (2, 12)]
    ),
    unary("QLinearLeakyRelu", codes(40, dtype="i1"), alpha=0.2),
    unary("QLinearGlobalAveragePool", codes(2, 3, 4, 5), channels_last=1),
    unary("QLinearAveragePool", codes(2, 3, 4, 5), kernel_shape=[2, 3], strides=[2, 1]),
    case("QLinearConcat", *steps(0.0411, 30), codes(2, 3), *steps(0.031, 5), codes(2, 4), *steps(0.0173, 70), axis=1),
    case(
        "QGemm",
        codes(3, 8),
        *steps(0.03, 5),
        codes(4, 8, dtype="i1"),
        *steps([0.1, 0.2, 0.3, 0.4], [0] * 4, "i1"),
        np.int32([9, -700, 0, 4]),
        transB=1,
        alpha=0.5,
    ),
    case("QGemm", codes(8, 3), *steps(0.031, 50), codes(8, 4), *steps(0.0173, 70), None, *steps(0.0411, 100), transA=1),
    case(
        "QAttention",
        codes(2, 5, 16),
        codes(16, 48),
        floats(48),
        np.float32(0.01),
        np.float32(0.02),
        PADDING,
        np.uint8(60),
        np.uint8(64),
        num_heads=2,
    ),
    case(
        "QEmbedLayerNormalization",
        IDS,
        IDS % 2,
        *(codes(rows, 16) for rows in (10, 7, 2)),
        codes(16),
        codes(16, seed=1),
        PADDING,
        *np.float32([0.1, 0.2, 0.3, 0.01, 0.02]),
        *np.uint8([60, 50, 40, 30, 20]),
        outputs=2,
    ),
    case("GatherBlockQuantized", codes(10, 24) * 2, IDS, floats(10, 3), block_size=16),
    case("GatherBlockQuantized", codes(10, 24) * 2, IDS, floats(10, 3), codes(10, 2), block_size=16),
    case("GatherBlockQuantized", codes(10, 32), IDS, floats(10, 2), codes(10, 2), block_size=16, bits=8),
]


@pytest.mark.parametrize(("op", "inputs", "options"), CASES)
def test_an_operator_means_what_it_does_in_onnx_runtime(tmp_path, op, inputs, options):
    assert_node_agrees(tmp_path, op, *inputs, **options)


@pytest.mark.parametrize("version", [11, 13])
@pytest.mark.parametrize(("dtype", "zero"), [("u1", 0), ("i1", -128)])
def test_a_quantised_softmax_has_the_axes_of_its_own_opset(tmp_path, version, dtype, zero):
    inputs = codes(2, 3, 4, dtype=dtype), *steps(0.05, 60, dtype), *steps(1 / 256, zero, dtype)
    proto, feed = one_node("com.microsoft.QLinearSoftmax", *inputs, axis=1)
    proto.graph.node[0].attribute.append(helper.make_attribute("opset", version))
    assert_close(run(loaded(tmp_path, proto), feed), run_peer(tmp_path / "model.onnx", feed), 0.01)


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        attention(do_rotary=1),
        grouped(1, 6, [7], k_quant_type="PER_TENSOR"),
        grouped(1, 6, [7], qk_output=1, outputs=4),
        case("MultiHeadAttention", floats(2, 5, 2, 3, 8), num_heads=2),
        case("FusedConv", X, floats(3, 5, 2), activation="Exp"),
    ],
)
def test_what_is_not_done_is_refused(tmp_path, op, inputs, options):
    with pytest.raises(ha.ModelError, match="does not support"):
        loaded(tmp_path, one_node(op, *inputs, **options)[0])
