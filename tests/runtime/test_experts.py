"""Products by chosen experts, against NumPy: in every encoding, with the same bits and inside the budget."""

import ctypes
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from block_weights import decoded, random_blocks, rounded
from exported_library import Network

import holdall as ha
from holdall.ir.blocks import BLOCKS
from holdall.ir.encodings import EncodedWeight, nearest_bits
from holdall.ir.encodings import decoded as widened
from holdall.ir.stacks import joined
from holdall.ir.types import ValueType
from holdall.ir.weights import FileWeight, OpenFile
from holdall.ops.experts import expert_linear

EXPERTS, HEIGHT, WIDTH, CHOICES = 7, 150, 512, 2  # The height is that of a band.
PAIRS = [("q4_k", "q6_k"), ("q8_0", "q4_0"), ("q4_1", "q5_0"), ("q5_1", "q5_k"), (None, "bfloat16"), ("float16",) * 2]


def band(encoding, seed):
    """A matrix as it is stored, and its numbers."""
    if encoding in BLOCKS:
        return (raw := random_blocks(encoding, HEIGHT, WIDTH, seed)), decoded(raw, encoding)
    numbers = np.random.default_rng(seed).standard_normal((HEIGHT, WIDTH), "f4") / 8
    return ((bits := nearest_bits(numbers, encoding)), widened(bits, encoding)) if encoding else (numbers, numbers)


def stack_in(path, encodings):
    """A stack whose bands lie backwards in a file, off any alignment, and the numbers of each band of each expert."""
    kinds = [*encodings] * EXPERTS
    raws, numbers = zip(*map(band, kinds, range(len(kinds))), strict=True)
    path.write_bytes(b"".join(b"." + each.tobytes() for each in raws[::-1]))
    file, parts, offset = OpenFile(path), [], path.stat().st_size
    for encoding, raw in zip(kinds, raws, strict=True):
        stored, offset = FileWeight(file, offset - raw.nbytes, ValueType(raw.dtype, raw.shape)), offset - raw.nbytes - 1
        parts.append(EncodedWeight(stored, encoding) if encoding else stored)
    return joined(parts, (EXPERTS, 2 * HEIGHT)), np.reshape(numbers, (EXPERTS, 2, HEIGHT, WIDTH))


def there_and_back(stack):
    variable = ha.Variable(np.zeros(stack.type.shape, "f4"), name="stack")

    def products(x, chosen):
        y = expert_linear(x, variable, chosen)
        return {"y": y, "back": expert_linear(y, variable, chosen, backwards=True)}

    types = ha.TensorType(np.dtype("f4"), ("n", CHOICES, WIDTH)), ha.TensorType(np.dtype("i8"), ("n", CHOICES))
    return replace(ha.capture(products, *types), store={"stack": stack})


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    chosen = np.minimum(rng.integers(0, 2 * EXPERTS, (count, CHOICES)), EXPERTS - 1)  # The last gets many.
    return {"x": rng.standard_normal((count, CHOICES, WIDTH), "f4"), "chosen": chosen}


@pytest.mark.parametrize("encodings", PAIRS)
def test_each_row_meets_its_own_expert_with_the_same_bits_alone_and_at_any_budget(tmp_path, isa, encodings):
    (stack, numbers), feed = stack_in(tmp_path / "stack", encodings), rows(90)
    model = there_and_back(stack)
    outputs = ha.compile(model, threads=1)(feed)
    for expert, matrices in enumerate(numbers.astype(float)):
        x, y, back = (each[feed["chosen"] == expert] for each in (feed["x"], outputs["y"], outputs["back"]))
        inputs = (rounded(x) if each in BLOCKS else x for each in encodings)
        np.testing.assert_allclose(y, np.hstack([*map(np.inner, inputs, matrices)]), atol=2e-5)
        np.testing.assert_allclose(back, y @ matrices.reshape(-1, WIDTH), atol=1e-4)
    least = ha.compile(model, budget="min", threads=3)
    for part in (slice(None), slice(5, 6), slice(0)):
        for name, each in least({key: array[part] for key, array in feed.items()}).items():
            assert each.tobytes() == outputs[name][part].tobytes()


def test_a_choice_that_names_no_expert_gives_zeros(tmp_path):
    run, feed = ha.compile(there_and_back(stack_in(tmp_path / "stack", PAIRS[0])[0])), rows(3)
    feed["chosen"] = np.array([[-1, EXPERTS], [2**63 - 1, -(2**63)], [0, 2**32]])
    for each in run(feed).values():
        assert each.any(-1).tolist() == [[False, False], [False, False], [True, False]]


def test_any_sizes_and_views_give_the_products_of_numpy():
    rng = np.random.default_rng(0)
    for _ in range(60):
        count, height, width, *leading = rng.choice([0, 1, 2, 5, 17], rng.integers(4, 6))
        backwards = rng.random() < 0.5
        stack = rng.standard_normal((width, height, count), "f4").T
        x = rng.standard_normal((*leading, height if backwards else width), "f4")
        chosen = rng.integers(-1, count + 1, leading)
        matrices = np.concatenate([stack, np.zeros((1, height, width), "f4")])[chosen]
        expected = np.einsum("...n,...nk->...k" if backwards else "...k,...nk->...n", x, matrices[..., ::-1, :])
        actual = expert_linear(x, ha.constant(stack)[:, ::-1], chosen, backwards=backwards)
        np.testing.assert_allclose(actual.numpy(), expected, atol=1e-4)


def mapped_offsets(path):
    """The stretches of a file that this process has mapped, by the system's own account."""
    lines = (x.split() for x in Path("/proc/self/maps").read_text().splitlines() if x.endswith(str(path)))
    bounds = ([int(each, 16) for each in (*span.split("-"), offset)] for span, _, offset, *_ in lines)
    return [range(offset, offset + end - start) for start, end, offset in bounds]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_only_the_chosen_are_mapped_and_the_last_used_stay(tmp_path):
    stack, _ = stack_in(path := tmp_path / "stack", PAIRS[-1])
    model, parts, feed = there_and_back(stack), stack.stored.parts, rows(1)
    shapes, expert_bytes = {name: each.shape for name, each in feed.items()}, 2 * parts[0].nbytes
    free_bytes = ha.compile(model, threads=1).plan(shapes).peak_bytes
    run = ha.compile(model, budget=(budget := free_bytes - 4 * expert_bytes), threads=1)
    assert run.plan(shapes).peak_bytes <= budget
    for chosen, kept in [([5, 5], {5}), ([0, 3], {0, 3, 5}), ([5, 3], {0, 3, 5}), ([1, 3], {1, 3, 5})]:
        run({**feed, "chosen": np.array([chosen])})
        spans = mapped_offsets(path)
        middles = (each.offset + each.nbytes // 2 for each in parts)
        assert {index // 2 for index, at in enumerate(middles) if any(at in span for span in spans)} == kept


def is_cached(weight):
    """Whether the page cache has the first page of a weight that starts on one."""
    mapped, flag = weight.mapped(), ctypes.c_ubyte()
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(1), ctypes.byref(flag)) == 0
    return bool(flag.value & 1)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs Linux")
def test_the_disk_does_not_read_ahead_from_the_weights_that_lie_among_experts(tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(4 << 20))
    file, matrix = OpenFile(path), ValueType(np.dtype("f4"), (16, WIDTH))
    parts = [FileWeight(file, at, matrix) for at in range(0, file.size, 16 * WIDTH * 4)]
    os.fsync(file.descriptor)
    os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    if any(map(is_cached, parts)):
        pytest.skip("this folder's files stay in memory")
    stack, offsets = (ha.Variable(np.zeros(x, "f4"), name=f"rank{len(x)}") for x in ((8, 16, WIDTH), (16, WIDTH)))
    types = ha.TensorType(np.dtype("f4"), (16, WIDTH)), ha.TensorType(np.dtype("i8"), (16,))
    model = ha.capture(lambda x, chosen: expert_linear(x + offsets, stack, chosen), *types)
    model = replace(model, store={"rank3": joined(parts[:8], (8, 16)), "rank2": parts[8]})
    ha.compile(model, budget="8MiB")({"x": np.ones((16, WIDTH), "f4"), "chosen": np.zeros(16, "i8")})
    assert [index for index, each in enumerate(parts) if is_cached(each)] == [0, 8]


def test_an_export_and_a_hold_file_give_the_same_bits(tmp_path):
    model, feed = there_and_back(stack_in(tmp_path / "stack", ("q4_k", "q4_k"))[0]), rows(9)
    expected = ha.compile(model)(feed)
    model.save(tmp_path / "model.hold")
    ha.export(model, tmp_path / "exported", shape={name: each.shape for name, each in feed.items()}, budget="min")
    exported, stored = Network(tmp_path / "exported")(feed), ha.compile(ha.load(tmp_path / "model.hold"))(feed)
    assert all(exported[name].tobytes() == each.tobytes() for name, each in expected.items())
    assert stored["y"].tobytes() == expected["y"].tobytes()
    np.testing.assert_allclose(stored["back"], expected["back"], atol=1e-4)  # Its sum no longer restarts at a band.


@pytest.mark.parametrize("shape", [(8, 40), (2, 300)])
def test_a_stack_trains_with_the_same_bits_at_any_budget(spill_dir, shape):
    rng = np.random.default_rng(0)
    first, second = (rng.standard_normal(sides, "f4") / 16 for sides in ((5, 520, 70), (5, 70, 520)))
    x, chosen = rng.standard_normal((*shape, 3, 70), "f4"), rng.integers(0, 4, (*shape, 3))
    up, down = ha.Variable(first, name="up"), ha.Variable(second, name="down")
    model = ha.capture(lambda x, chosen: expert_linear(expert_linear(x, up, chosen), down, chosen), x, chosen)
    results = []
    for options in ({"threads": 1}, {"budget": "min", "threads": 3}, {"budget": "min", "spill": False}):
        squares = lambda outputs, batch: ha.sum(ha.square(*outputs.values())) / 2  # noqa: E731
        with closing(ha.Trainer(model, squares, ha.optim.SGD(lr=1), spill_dir=spill_dir, **options)) as trainer:
            trainer.step({"x": x, "chosen": chosen})
            results.append(dict(trainer.model.weights))
    assert all(each[name].tobytes() == results[0][name].tobytes() for each in results for name in each)
    for expert in range(5):
        own = x[chosen == expert].astype(float)
        y = (hidden := own @ first[expert].T) @ second[expert].T
        np.testing.assert_allclose(results[0]["down"][expert], second[expert] - y.T @ hidden, atol=2e-3)
        np.testing.assert_allclose(results[0]["up"][expert], first[expert] - (y @ second[expert]).T @ own, atol=2e-3)
