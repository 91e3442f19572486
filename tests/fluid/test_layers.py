"""Each layer's results and gradients, beside PyTorch's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fluid_harness import declared, start, starting_as, value
from onnx_harness import floats

import holdall as ha
import holdall.fluid as fluid
from holdall.fluid import layers as L

LABELS = np.array([[2], [0], [-100], [1]])
IDS = np.array([[[1], [4]], [[0], [4]]])
IMAGE, CUBE, ROWS = (2, 4, 7, 6), (2, 3, 4), (4, 3)


def pooled(x, kind, **options):
    return L.pool2d(x, 3, kind, 2, 1, **options)


def batch_norm(x, scale, bias, *_):
    return F.batch_norm(x, None, None, scale, bias, training=True)


def conv_group(x, first, first_bias, scale, bias, mean, variance, second, second_bias):
    x = batch_norm(F.conv2d(x, first, first_bias, padding=1), scale, bias).tanh()
    return F.avg_pool2d(F.conv2d(x, second, second_bias).tanh(), 2)


# Ours takes the inputs. PyTorch's takes them too, and then the parameters in the order that they were made.
CASES = {
    "fc": (lambda x: L.fc(x, 5, act="tanh"), lambda x, w, b: (x.flatten(1) @ w + b).tanh(), CUBE),
    "fc of rows": (lambda x: L.fc(x, 5, 2, bias_attr=False), lambda x, w: x @ w, CUBE),
    "fc of two": (lambda *x: L.fc(x, 2), lambda x, y, v, w, b: x @ v + y @ w + b, ROWS, (4, 5)),
    "embedding": (
        lambda ids: L.embedding(ids, [5, 3], padding_idx=-1),
        lambda ids, w: w[ids[..., 0]] * (ids != 4),
        IDS,
    ),
    "embedding on a new axis": (
        lambda ids: fluid.embedding(ids, [5, 3], padding_idx=0),
        lambda ids, w: w[ids] * (ids != 0)[..., None],
        IDS,
    ),
    "group of convolutions": (
        lambda x: fluid.nets.img_conv_group(x, [3, 2], 2, [1, 0], 3, "tanh", None, [True, False], 0, 2, "avg"),
        conv_group,
        IMAGE,
    ),
    "cosine": (L.cos_sim, lambda x, y: F.cosine_similarity(x.flatten(1), y.flatten(1))[:, None], CUBE, CUBE),
    "cosine with one row": (L.cos_sim, lambda x, y: F.cosine_similarity(x, y)[:, None], ROWS, (1, 3)),
    "conv": (
        lambda x: L.conv2d(x, 6, [3, 2], [2, 1], [1, 2], [1, 2], 2, act="relu"),
        lambda *x: F.conv2d(*x, (2, 1), (1, 2), (1, 2), 2).relu(),
        IMAGE,
    ),
    "same conv": (lambda x: L.conv2d(x, 2, 3, padding="SAME"), lambda *x: F.conv2d(*x, padding="same"), IMAGE),
    "uneven conv": (
        lambda x: L.conv2d(x, 2, 3, padding=[0, 1, 2, 0]),
        lambda x, w, b: F.conv2d(F.pad(x, (2, 0, 0, 1)), w, b),
        IMAGE,
    ),
    "stride of 1": (lambda x: L.pool2d(x, 2), lambda x: F.max_pool2d(x, 2, 1), IMAGE),
    "ceil": (lambda x: pooled(x, "max", ceil_mode=True), lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGE),
    "exclusive": (lambda x: pooled(x, "avg"), lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), IMAGE),
    "inclusive": (lambda x: pooled(x, "avg", exclusive=False), lambda x: F.avg_pool2d(x, 3, 2, 1), IMAGE),
    "global max": (lambda x: L.pool2d(x, global_pooling=True), lambda x: x.amax((2, 3), True), IMAGE),
    "global mean": (lambda x: pooled(x, "avg", global_pooling=True), lambda x: x.mean((2, 3), True), IMAGE),
    "batch norm": (L.batch_norm, batch_norm, IMAGE),
    "batch norm of rows": (L.batch_norm, batch_norm, ROWS),
    "channels last": (
        lambda x: L.batch_norm(x, data_layout="NHWC"),
        lambda x, *rest: batch_norm(x.movedim(-1, 1), *rest).movedim(1, -1),
        IMAGE,
    ),
    "cross entropy": (
        lambda x, y: L.cross_entropy(L.softmax(x), y),
        lambda x, y: F.cross_entropy(x, y[:, 0], reduction="none")[:, None],
        ROWS,
        LABELS,
    ),
    "from logits": (
        L.softmax_with_cross_entropy,
        lambda x, y: F.cross_entropy(x, y[:, 0], reduction="none")[:, None],
        ROWS,
        LABELS,
    ),
    "on an axis": (
        lambda x, y: L.softmax_with_cross_entropy(x, y, axis=1),
        lambda x, y: F.cross_entropy(x, y[:, 0], reduction="none")[:, None],
        (2, 5, 2),
        IDS.reshape(2, 1, 2),
    ),
    "soft labels": (
        lambda x, y: L.cross_entropy(L.softmax(x), y, True) + L.softmax_with_cross_entropy(x, y, True),
        lambda x, y: -2 * (y * x.log_softmax(-1)).sum(-1, True),
        ROWS,
        ROWS,
    ),
    "square error": (L.square_error_cost, lambda x, y: (x - y) ** 2, ROWS, ROWS),
    "mean": (L.mean, lambda x: x.mean()[None], CUBE),
    "sum of all": (L.reduce_sum, lambda x: x.sum()[None], CUBE),
    "reductions": (
        lambda x: L.reduce_mean(x, [0, -1], True) * L.reduce_max(x, 1, True) + L.reduce_min(x),
        lambda x: x.mean((0, 2), True) * x.amax(1, True) + x.min(),
        CUBE,
    ),
    "lined up": (lambda x, y: L.elementwise_sub(x, y, axis=0), lambda x, y: x - y[..., None], CUBE, (2, 3)),
    "trailing ones": (
        lambda x, y: L.elementwise_mul(x, y, axis=2, act="relu"),
        lambda x, y: (x * y[:, 0]).relu(),
        CUBE,
        (4, 1),
    ),
    "divide": (L.elementwise_div, torch.divide, CUBE, (3, 1)),
    "reshape": (lambda x: L.reshape(x, [0, -1, 2]), lambda x: x.reshape(2, 6, 2), CUBE),
    "fixed reshape": (lambda x: L.reshape(x, [8, 3]), lambda x: x.reshape(8, 3), CUBE),
    "split": (lambda x: L.concat(L.split(x, [1, -1, 1])[:0:-1], -1), lambda x: x[..., [3, 1, 2]], CUBE),
    "halves": (lambda x: L.sums([*L.split(x, 2, 0), x]), lambda x: x[0] + x[1] + x, CUBE),
    "transpose": (
        lambda x: L.softmax(L.transpose(x, [2, 0, 1]), axis=0),
        lambda x: x.permute(2, 0, 1).softmax(0),
        CUBE,
    ),
    "matmul": (lambda x, y: L.matmul(x, y, True, True, 0.5), lambda x, y: x.mT @ y.mT / 2, CUBE, (2, 5, 3)),
    "dot": (L.matmul, lambda x, y: (x @ y)[None], (3,), (3,)),
    "mul": (lambda x, y: L.mul(x, y, 2, 2), lambda x, y: x @ y.reshape(4, 3), CUBE, (2, 2, 3)),
    "scale": (lambda x: L.scale(x, 2, 3) * L.scale(x, 2, 3, False), lambda x: (2 * x + 3) * 2 * (x + 3), ROWS),
    "unary": (
        lambda x: L.sigmoid(x) + L.log(L.sqrt(L.abs(x))) * L.exp(L.clip(x, -1, 0.5)) + L.square(x) * L.sign(x),
        lambda x: x.sigmoid() + x.abs().sqrt().log() * x.clip(-1, 0.5).exp() + x * x * x.sign(),
        ROWS,
    ),
    "python": (
        lambda x: (1 - x) / 3 + 2 / x * -x * x + x**2 + 2**x * (x > 0).astype("float32") + np.float32(2) * x,
        lambda x: (1 - x) / 3 + 2 / x * -x * x + x**2 + 2**x * (x > 0) + 2 * x,
        ROWS,
    ),
    "constants": (
        lambda x: (
            L.cast(L.cast(L.assign(x), "float64") * L.fill_constant([3], "float64", 2), "float32")
            + L.assign(np.float32([1, 2, 3]))
        ),
        lambda x: x * 2 + torch.tensor([1, 2, 3]),
        ROWS,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_and_its_gradients_match_pytorch(name):
    ours, theirs, *inputs = CASES[name]
    feed = {f"x{i}": floats(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(inputs)}
    variables = [declared(*each) for each in feed.items()]
    result = ours(*variables)
    parameters = fluid.default_main_program().all_parameters()
    grads = fluid.gradients(L.tanh(result), variables + parameters)
    exe = start()
    for parameter in parameters:
        fluid.global_scope().var(parameter.name).get_tensor().set(floats(*parameter.shape, seed=7) / 3)
    twins = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in (*feed.values(), *map(value, parameters))]
    expected = theirs(*twins)
    expected.tanh().sum().backward()

    assert [grad is None for grad in grads] == [twin.grad is None for twin in twins]
    actual = exe.run(feed=feed, fetch_list=[result, *filter(None, grads)])
    for array, twin in zip(actual, [expected, *(x.grad for x in twins if x.grad is not None)], strict=True):
        np.testing.assert_allclose(array, twin.detach().numpy(), rtol=1e-4, atol=2e-5, strict=True)
    assert all(size in (-1, found) for size, found in zip(result.shape, actual[0].shape, strict=True))


def test_accuracy_counts_labels_among_the_highest():
    feed = {"x": np.float32([[1, 2, 3], [3, 2, 1], [5, 5, 0], [5, 5, 0]]), "y": np.array([[2], [1], [0], [1]])}
    x, y = (declared(*each) for each in feed.items())
    assert np.array(start().run(None, feed, [L.accuracy(x, y), L.accuracy(x, y, k=2)])).tolist() == [[0.5], [1]]


@pytest.mark.parametrize("bad", [-1, 5])
@pytest.mark.parametrize("layer", [lambda x, y: L.embedding(y, [5, 2]), L.cross_entropy, L.accuracy])
def test_an_id_out_of_range_is_an_error(layer, bad):
    feed = {"x": np.ones((1, 5), "f4"), "y": np.array([[bad]])}
    result = layer(*(declared(*each) for each in feed.items()))
    with pytest.raises(ha.InputError, match="out of range"):
        start().run(None, feed, [result])


@pytest.mark.parametrize("label", [np.array([[0], [1]]), np.float32([[1, 0], [0, 1]])])
def test_a_label_with_no_chance_costs_paddles_cap_and_spoils_no_gradient(label):
    feed = {"x": np.float32([[-200, 200], [0, 0]]), "y": label}
    x, y = declared("x", feed["x"]), L.data("y", label.shape[1:], dtype=label.dtype)
    losses = L.cross_entropy(L.softmax(x), y, soft_label=label.dtype.kind == "f")
    actual, gradient = start().run(None, feed, [losses, *fluid.gradients(losses, x)])
    np.testing.assert_allclose(actual, [[1e20], [np.log(2)]], rtol=1e-6)
    np.testing.assert_array_equal(gradient, [[0, 0], [0.5, -0.5]])


def test_batch_statistics_move_in_training_only():
    feed = {"x": np.float32([[0], [4]])}
    x = declared("x", feed["x"])
    y = L.batch_norm(x, moving_mean_name="mean", moving_variance_name="variance", epsilon=0)
    exe = start()
    assert exe.run(None, feed, [y])[0].tolist() == [[-1], [1]]
    for _ in range(2):
        tested, *statistics = exe.run(fluid.default_main_program().clone(True), feed, [y, "mean", "variance"])
        np.testing.assert_allclose(statistics, [[0.2], [1.3]], rtol=1e-6)
        np.testing.assert_allclose(tested, (feed["x"] - 0.2) / 1.3**0.5, rtol=1e-6)


@pytest.mark.parametrize(("kind", "kept", "tested"), [("downgrade_in_infer", 1, 0.75), ("upscale_in_train", 4 / 3, 1)])
def test_dropout_scales_as_fluid_does(kind, kept, tested):
    feed = {"x": np.ones((1, 2000), "f4")}
    fluid.default_main_program().random_seed = 3
    x = declared("x", feed["x"])
    y, other = (L.dropout(x, 0.25, dropout_implementation=kind) for _ in range(2))
    exe = fluid.Executor()
    first, second = (exe.run(None, feed, [y, other]) for _ in range(2))
    assert set(first[0].flat) == {0, np.float32(kept)}
    assert 0.2 < np.mean(first[0] == 0) < 0.3
    assert (first[0] != second[0]).any() and (first[0] != first[1]).any()
    np.testing.assert_array_equal(start().run(None, feed, [y])[0], first[0])
    assert set(exe.run(fluid.default_main_program().clone(True), feed, [y])[0].flat) == {tested}


I = fluid.initializer  # noqa: E741


@pytest.mark.parametrize(
    ("initializer", "mean", "deviation", "bound"),
    [
        (None, 0, (2 / 900) ** 0.5, (6 / 900) ** 0.5),
        (I.Constant(2), 2, 0, 0),
        (I.Uniform(1, 3), 2, 3**-0.5, 1),
        (I.Normal(1, 2), 1, 2, 12),
        (I.TruncatedNormal(1, 2), 1, 2 * 0.8796, 4),
        (I.Xavier(False, fan_out=20), 0, (2 / 380) ** 0.5, 1),
        (I.MSRA(), 0, (2 / 360) ** 0.5, (6 / 360) ** 0.5),
    ],
)
def test_initializers_have_their_distributions(initializer, mean, deviation, bound):
    parameter = L.create_parameter([60, 40, 3, 3], "float32", attr=initializer)
    start()
    assert abs(value(parameter).mean() - mean) <= deviation / 30
    assert value(parameter).std() == pytest.approx(deviation, rel=0.02)
    assert abs(value(parameter) - mean).max() <= bound * 1.00001


def test_a_seed_repeats_the_weights_and_keeps_layers_apart():
    x = L.data("x", [8, 5, 5])
    L.conv2d(x, 64, 3, param_attr="unseeded")
    fluid.default_startup_program().random_seed = 5
    L.conv2d(x, 64, 3, param_attr="first"), L.conv2d(x, 64, 3, param_attr="second")
    runs = []
    for _ in range(2):
        start()
        runs.append([value(name) for name in ("unseeded", "first", "second")])
    assert [np.array_equal(*pair) for pair in zip(*runs, strict=True)] == [False, True, True]
    assert not np.array_equal(*runs[0][1:])
    assert runs[0][0].std() == pytest.approx((2 / 72) ** 0.5, rel=0.05)


def test_a_name_shares_a_parameter_and_the_first_initializer_wins():
    x = L.data("x", [1])
    y = L.fc(x, 1, 1, starting_as([[2]], name="w"), False) + L.fc(x, 1, 1, starting_as([[9]], name="w"), False)
    [(_, grad)] = fluid.backward.append_backward(L.mean(y))
    assert [each.item() for each in start().run(None, {"x": np.float32([[3]])}, [y, grad])] == [12, 6]
    with pytest.raises(ValueError, match=r"w: float32\[1,1\].*w: float32\[1,2\]"):
        L.fc(x, 2, param_attr="w")
