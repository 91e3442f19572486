"""Seeded nodes at the edges of the specification of reshapes and resizes, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_harness import Fixed, assert_close, assert_node_agrees, floats, loaded, one_node, run, run_peer
from onnxruntime.capi import onnxruntime_pybind11_state as peer

SEEDS = 80
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def shape_of(rng, least_rank=0):
    return [pick(rng, 0, 1, 1, 2, 3, 4) for _ in range(rng.integers(least_rank, 4))]


def setting(rng, entries, dtype="i8"):
    """Stored in the file, or fed."""
    return pick(rng, Fixed, np.asarray)(np.array(entries, dtype))


def reshape(rng):
    shape = shape_of(rng)
    sizes = [*rng.permutation(shape)] if rng.random() < 0.4 else [*shape]
    if len(sizes) > 1 and rng.random() < 0.5:
        sizes[-2:] = [sizes[-2] * sizes[-1]]
    sizes = [0 if size == old and rng.random() < 0.4 else size for size, old in zip(sizes, shape, strict=False)]
    if sizes and rng.random() < 0.6:
        sizes[rng.integers(len(sizes))] = -1
    return "Reshape", shape, [setting(rng, sizes)], {"allowzero": pick(rng, 0, 1)}


def squeeze(rng):
    shape = shape_of(rng)
    axes = [axis - pick(rng, 0, len(shape)) for axis, size in enumerate(shape) if size == 1] * pick(rng, 0, 1, 2)
    return "Squeeze", shape, [setting(rng, axes)], {}


def slicing(rng):
    shape, bounds = shape_of(rng, 1), (*range(-5, 6), 2**31 - 1, 2**63 - 1, -(2**63))
    starts, ends = (setting(rng, [pick(rng, *bounds) for _ in shape]) for _ in range(2))
    steps = np.int64([pick(rng, 1, 2, -1, -2, 2**63 - 1) for _ in shape])
    return "Slice", shape, [starts, ends, Fixed(rng.permutation(len(shape))), Fixed(steps)], {}


def concat(rng):
    shape = shape_of(rng, 1)
    return "Concat", shape, [floats(pick(rng, 0, 2), *shape[1:])], {"axis": pick(rng, 0, -len(shape))}


def scales(rng):
    return setting(rng, [1, 1, *(pick(rng, 0.5, 0.6, 0.7, 1, 1.05, 1.1, 1.5, 2, 2.3) for _ in "hw")], "f4")


def resize(rng):
    shape, mode = [pick(rng, 0, 1, 1), 2, *rng.integers(2, 11, 2).tolist()], pick(rng, "nearest", "linear", "cubic")
    origin = pick(rng, "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    options = {"nearest_mode": pick(rng, *ROUNDINGS)} if mode == "nearest" else {"antialias": pick(rng, 0, 1)}
    target = pick(rng, [scales(rng)], [None, setting(rng, [*shape[:2], *rng.integers(1, 15, 2)])])
    return "Resize", shape, [None, *target], {"mode": mode, "coordinate_transformation_mode": origin, **options}


def resize_of_opset_10(rng):
    shape = [1, 2, *rng.integers(2, 9, 2).tolist()]
    return "Resize", shape, [scales(rng)], {"mode": pick(rng, "nearest", "linear"), "opset": 10}


@pytest.mark.parametrize("draw", [reshape, squeeze, slicing, concat, resize, resize_of_opset_10])
def test_what_onnx_runtime_takes_gives_its_results(tmp_path, draw):
    compared = 0
    for seed in range(SEEDS):
        rng = np.random.default_rng(seed)
        op, shape, others, options = draw(rng)
        proto, feed = one_node(
            op, floats(*shape), *others, free="abcd"[: pick(rng, 0, 1, len(shape))][: len(shape)], **options
        )
        onnx.save(proto, tmp_path / "peer.onnx")
        try:
            expected = run_peer(tmp_path / "peer.onnx", feed)
        except (peer.Fail, peer.InvalidArgument, peer.RuntimeException):
            continue
        print(seed, shape, others, options)
        assert_close(run(loaded(tmp_path, proto), feed), expected, 1e-4)
        compared += 1
    assert compared > SEEDS * 0.7


def test_a_tie_that_rounding_has_moved_is_still_a_tie(tmp_path):
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}
    assert_node_agrees(tmp_path, "Resize", floats(7), None, None, Fixed(np.int64([2])), **options)


@pytest.mark.parametrize(
    ("roi", "sizes", "options"),
    [
        (None, [6], {"axes": [-1], "keep_aspect_ratio_policy": "not_larger"}),
        (np.float32([0, 0.5, 1, 1]), [3, 4], {"coordinate_transformation_mode": "tf_crop_and_resize"}),
    ],
)
def test_the_specification_counts_where_onnx_runtime_ignores_a_setting(tmp_path, roi, sizes, options):
    proto, feed = one_node("Resize", floats(3, 4), roi, None, Fixed(np.int64(sizes)), mode="linear", **options)
    expected = ReferenceEvaluator(proto).run(None, feed)[0]
    assert_close(run(loaded(tmp_path, proto), feed), {"out0": expected})
