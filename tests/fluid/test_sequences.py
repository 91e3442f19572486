"""Sequences of one level: the layers beside PyTorch on each sequence alone, and their way through programs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fluid_harness import bits, start, value
from onnx_harness import floats

import holdall as ha
import holdall.fluid as fluid
from holdall.compiler.compiler import CACHED_PLANS
from holdall.fluid import layers as L

# With empty sequences, as many rows as sequences, one row, and none.
LENGTHS = [[3, 1, 0, 6, 2, 0], [0, 2], [1], [0, 0]]
POOLS = {
    "sum": lambda x: x.sum(0),
    "average": lambda x: x.mean(0),
    "sqrt": lambda x: x.sum(0) / len(x) ** 0.5,
    "MAX": lambda x: x.amax(0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
}


def assert_agrees(layer, on_one_sequence, row_shape):
    """Compares results and all gradients. PyTorch's function takes a sequence and the parameters, and gives rows."""
    x = L.data("x", row_shape, lod_level=1, stop_gradient=False)
    y, parameters = layer(x), fluid.default_main_program().all_parameters()
    fetches, exe = [y, *fluid.gradients(L.tanh(y), [x, *parameters])], start()
    for lengths in LENGTHS:
        rows = floats(sum(lengths), *row_shape)
        leaves = [torch.tensor(each, requires_grad=True) for each in (rows, *map(value, parameters))]
        expected = torch.cat([on_one_sequence(each, *leaves[1:]) for each in leaves[0].split(lengths)])
        gradients = torch.autograd.grad(expected.tanh().sum(), leaves)
        actual = exe.run(feed={"x": fluid.create_lod_tensor(rows, [lengths])}, fetch_list=fetches)
        for ours, theirs in zip(actual, [expected.detach(), *gradients], strict=True):
            np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-5, strict=True)


@pytest.mark.parametrize("kind", POOLS)
def test_a_pool_is_pytorchs(kind):
    assert_agrees(
        lambda x: L.sequence_pool(x, kind, pad_value=0.5),
        lambda x: (POOLS[kind](x) if len(x) else x.sum(0) + 0.5)[None],
        (2, 3),
    )


@pytest.mark.parametrize(("size", "first"), [(3, None), (4, None), (1, None), (2, 1), (2, -3)])
def test_a_convolution_is_pytorchs(size, first):
    def convolved(x, weight, bias):
        skipped = 8 + (-(size // 2) if first is None else first)
        kernel = weight.reshape(size, 3, 5).permute(2, 1, 0)
        return F.conv1d(F.pad(x.T, (8, 8)), kernel, bias).T[skipped : skipped + len(x)]

    assert_agrees(lambda x: L.sequence_conv(x, 5, size, padding_start=first), convolved, (3,))


def classifier():
    """Two inputs of sequences, each with its own lengths. The second passes through a layer that knows of none."""
    main = fluid.default_main_program()
    main.random_seed = fluid.default_startup_program().random_seed = 1
    words, tags = fluid.data("words", [None], "int64", lod_level=1), L.data("tags", [1], dtype="int64", lod_level=1)
    label = L.data("label", [1], dtype="int64")
    by_words = fluid.nets.sequence_conv_pool(fluid.embedding(words, [20, 32]), 64, 3, act="tanh")
    by_tags = L.sequence_pool(L.fc(L.embedding(tags, [5, 4]), 6, act="relu") * 2, "sqrt")
    chances = L.fc([by_words, by_tags], 2, act="softmax")
    loss = L.mean(L.cross_entropy(chances, label))
    fluid.optimizer.Adam(0.02).minimize(loss)
    return main, fluid.DataFeeder([words, tags, label]), chances, loss


def samples(seed, count=8, longest=9):
    rng = np.random.default_rng(seed)
    return [
        (rng.integers(10, size=rng.integers(1, longest)) + 10 * (i % 2), [*range(rng.integers(5))], i % 2)
        for i in range(count)
    ]


def test_sequences_train_with_the_same_bits_in_clones_and_budgets():
    main, feeder, chances, loss = classifier()
    feeds = [feeder.feed(samples(seed, longest=300)) for seed in range(4)]
    shared, small = main.clone(), fluid.Program.parse_from_string(main.serialize_to_string())
    fluid.memory_optimize(shared, level=1)
    fluid.memory_optimize(small, budget="min")
    histories = []
    for program in (main, shared.clone(), small):
        exe = start()
        histories.append([exe.run(program, feed, [loss, chances]) for feed in feeds])
    assert histories[0][-1][0] < histories[0][0][0]
    assert [*map(bits, histories[0])] == [*map(bits, histories[1])] == [*map(bits, histories[2])]
    assert exe.plan(small, feeds[0], [loss]).peak_bytes < exe.plan(shared, feeds[0], [loss]).peak_bytes


def test_new_total_lengths_share_one_graph_and_keep_few_plans():
    main, feeder, _, loss = classifier()
    exe = start()
    for total in range(3, 3 + 2 * CACHED_PLANS):
        exe.run(main, feeder.feed([([1] * total, [], 0), ([2], [1], 1)]), [loss])
    _, step = exe._steps.values()
    assert len(step.session._executables) == CACHED_PLANS


def test_a_saved_model_takes_sequences_also_outside_fluid(tmp_path):
    main, feeder, chances, _ = classifier()
    exe, feed = start(), feeder.feed(batch := samples(0))
    expected = exe.run(main.clone(for_test=True), feed, [chances])
    fluid.io.save_inference_model(tmp_path, ["words", "tags"], chances, exe)
    with fluid.scope_guard(fluid.Scope()):
        program, names, targets = fluid.io.load_inference_model(tmp_path, exe)
        columns = dict(zip(names, [*zip(*batch, strict=True)][:2], strict=True))
        given = {name: fluid.create_lod_tensor([*x], [[*map(len, x)]]) for name, x in columns.items()}
        assert bits(exe.run(program, given, targets)) == bits(expected)
    arrays = {name: np.array(feed[name]) for name in names}
    arrays |= {f"{name}@LENGTHS": np.array([*map(len, x)]) for name, x in columns.items()}
    compiled = ha.compile(ha.load(tmp_path))
    assert bits(compiled(arrays).values()) == bits(expected)
    for change in (-1, 1):
        with pytest.raises(ha.InputError, match="out of range"):
            compiled(arrays | {"words@LENGTHS": arrays["words@LENGTHS"] + change})


def test_results_keep_the_lengths_of_the_sequences_that_they_come_from():
    x, other = L.data("x", [2], lod_level=1), L.data("other", [2], lod_level=1)
    steps = L.dropout(L.concat([L.fc(x, 3), x], axis=1), 0.0)
    branched = L.cond(L.mean(x) > 9, lambda: L.sequence_last_step(-steps), lambda: L.sequence_first_step(steps))
    results = [steps, L.relu(other), branched, L.mean(steps), L.sequence_pool(other, "sum")]
    assert [each.lod_level for each in results] == [1, 1, 0, 0, 0]
    feed = {"x": fluid.create_lod_tensor(floats(5, 2), [[2, 3]]), "other": fluid.LoDTensor()}
    feed["other"].set_lod([[0, 4, 5]])
    feed["other"].set(floats(5, 2))
    tensors = start().run(None, feed, results, return_numpy=False)
    assert [each.recursive_sequence_lengths() for each in tensors] == [[[2, 3]], [[4, 1]], [], [], []]
    assert tensors[0].lod() == [[0, 2, 5]]
    np.testing.assert_array_equal(tensors[2], np.array(tensors[0])[[0, 2]])


def test_a_label_for_each_step_may_be_sequences_or_plain_rows():
    x, tags = L.data("x", [2], lod_level=1), L.data("tags", [1], dtype="int64", lod_level=1)
    chances = L.softmax(L.sequence_conv(x, 3))
    losses = [L.cross_entropy(chances, each) for each in (tags, L.data("rows", [1], dtype="int64"))]
    ids = fluid.create_random_int_lodtensor([[2, 3]], [1], fluid.CPUPlace(), low=1, high=2)
    feed = {"x": fluid.create_lod_tensor(floats(5, 2), [[2, 3]]), "tags": ids, "rows": ids}
    p, *actual = start().run(None, feed, [chances, *losses])
    np.testing.assert_allclose(actual, [-np.log(np.take_along_axis(p, np.array(ids), 1))] * 2, rtol=1e-5)


def unchecked(lengths):
    tensor = fluid.create_lod_tensor(floats(3, 2), [])
    tensor.set_recursive_sequence_lengths(lengths)
    return tensor


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: fluid.create_lod_tensor(np.ones(3), [[1, 1]]), r"shape \[3\], but its lengths add up to 2"),
        (lambda x: fluid.create_lod_tensor(np.ones(3), [[1, 1], [1, 2]]), "one level"),
        (lambda x: fluid.create_lod_tensor(np.ones(3), [1, 2]), r"such as \[\[2, 3\]\]"),
        (lambda x: fluid.create_lod_tensor(np.ones(3), [[4, -1]]), "from 0 on"),
        (lambda x: fluid.create_lod_tensor([[1], [2, 3]], [[2, 1]]), r"have the lengths \[\[1, 2\]\]"),
        (lambda x: fluid.LoDTensor().set_lod([[2, 3]]), "start at 0"),
        (lambda x: fluid.DataFeeder([x]).feed([(3,)]), "each sequence is a list"),
        (lambda x: fluid.DataFeeder([x]).feed([([[1, 2, 3]],)]), "do not fit"),
        (lambda x: L.sequence_pool(x, "median"), "one of average"),
        (lambda x: L.sequence_pool(x.astype("int64"), "max"), "only floats"),
        (lambda x: L.sequence_conv(x, 2, filter_stride=2), "filter_stride of 1"),
        (lambda x: L.sequence_conv(L.reshape(x, [0, 1, 2]), 2), "takes .rows, width."),
        (lambda x: fluid.nets.img_conv_group(x, [2, 2], 2, conv_padding=[1]), r"2 convolution.s., but the list \[1\]"),
        (lambda x: start().run(None, {"x": floats(3, 2)}, L.sequence_pool(x, "sum")), "'x' has no lengths"),
        (lambda x: start().run(None, {"x": unchecked([[2]])}, L.sequence_pool(x, "sum")), "'x' has the shape"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ha.InputError, match=message):
        mistake(L.data("x", [2], lod_level=1))
