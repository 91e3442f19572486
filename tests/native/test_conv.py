from dataclasses import dataclass

import numpy as np
import pytest
import torch
from kernel_harness import run_kernel

pytestmark = pytest.mark.usefixtures("isa")


def channels_last(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def scattered(array):
    return np.repeat(array[:, ::-1, :, ::-1], 2, axis=3)[:, ::-1, :, ::-2]


def normal(shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@dataclass(frozen=True)
class Conv:
    channels: int
    outputs: int
    size: tuple[int, int]
    window: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)  # Top, left, bottom, right.
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    images: int = 3

    def operands(self, dtype=np.float32):
        """x, w and the gradient of y."""
        x = normal((self.images, self.channels, *self.size), dtype)
        w = normal((self.outputs, self.channels // self.groups, *self.window), dtype)
        return channels_last(x), w, channels_last(normal(self.reference(torch.tensor(x), torch.tensor(w)).shape, dtype))

    def reference(self, x, w):
        top, left, bottom, right = self.pads
        padded = torch.nn.functional.pad(x, (left, right, top, bottom))
        return torch.nn.functional.conv2d(padded, w, None, self.stride, 0, self.dilation, self.groups)

    def run(self, kernel, inputs, like, *, relu=False, part=..., **options):
        attrs = [*self.stride, *self.pads[:2], *self.dilation, self.groups, relu]
        return run_kernel(kernel, inputs, [channels_last(like)[part]], attrs, **options)[0]

    def run_all(self, x, w, g, **options):
        return [
            self.run("conv", [x, w], g, **options),
            self.run("conv_input_grad", [g, w], x, **options),
            self.run("conv_weight_grad", [x, g], w, **options),
        ]


CASES = {
    "pointwise": Conv(270, 70, (5, 7), (1, 1)),
    "pointwise strided": Conv(32, 19, (7, 8), (1, 1), stride=(2, 2)),
    "pointwise padded": Conv(5, 3, (4, 4), (1, 1), pads=(0, 0, 1, 2)),
    "3x3": Conv(48, 80, (17, 18), (3, 3), pads=(1, 1, 1, 1)),
    "3x3 deep": Conv(133, 37, (7, 5), (3, 3), pads=(1, 1, 1, 1)),
    "3x3 unevenly padded": Conv(16, 70, (6, 9), (3, 3), pads=(3, 0, 0, 2)),
    "3x3 shallow": Conv(15, 12, (9, 8), (3, 3), pads=(1, 1, 1, 1)),
    "3x3 small": Conv(48, 40, (3, 20), (3, 3), pads=(1, 1, 1, 1)),
    "3x3 strided": Conv(37, 41, (9, 10), (3, 3), stride=(2, 2), pads=(1, 1, 1, 1)),
    "stem": Conv(3, 24, (21, 19), (7, 7), stride=(2, 2), pads=(3, 3, 3, 3)),
    "patches": Conv(3, 10, (32, 35), (16, 16), stride=(16, 16)),
    "many taps": Conv(2, 5, (20, 21), (18, 19), pads=(1, 2, 0, 0)),
    "5x5": Conv(20, 17, (8, 6), (5, 5), pads=(2, 2, 2, 2)),
    "dilated": Conv(9, 6, (13, 14), (3, 2), stride=(2, 3), pads=(4, 0, 1, 3), dilation=(2, 2)),
    "one row": Conv(16, 8, (1, 50), (1, 5), stride=(1, 2), pads=(0, 7, 0, 7)),
    "one column": Conv(6, 4, (9, 1), (3, 1), pads=(1, 0, 1, 0)),
    "grouped": Conv(12, 21, (6, 7), (3, 3), pads=(1, 1, 1, 1), groups=3),
    "depthwise": Conv(115, 115, (18, 17), (3, 3), pads=(1, 1, 1, 1), groups=115),
    "depthwise strided": Conv(7, 7, (9, 8), (5, 1), stride=(2, 2), pads=(2, 0, 1, 1), dilation=(1, 2), groups=7),
    "depthwise doubled": Conv(21, 42, (9, 17), (3, 3), pads=(1, 1, 1, 1), groups=21),
    "groups of four": Conv(44, 44, (7, 16), (3, 3), stride=(1, 2), pads=(1, 2, 0, 1), groups=11),
    "groups of three by four": Conv(15, 20, (5, 14), (2, 5), dilation=(2, 1), groups=5),
    "groups of four by two": Conv(20, 10, (3, 9), (1, 1), groups=5),
    "groups of five by one": Conv(55, 11, (6, 15), (3, 3), stride=(2, 1), groups=11),
    "groups of eight": Conv(24, 24, (6, 13), (3, 3), pads=(1, 1, 1, 1), groups=3),
    "seven groups of eight": Conv(56, 56, (5, 9), (3, 2), stride=(1, 2), pads=(1, 1, 0, 1), groups=7),
    "groups of sixteen": Conv(112, 112, (4, 7), (3, 3), pads=(1, 1, 1, 1), groups=7, images=2),
    "depthwise multiplied": Conv(4, 12, (6, 5), (3, 3), groups=4),
}
each_case = pytest.mark.parametrize("conv", CASES.values(), ids=CASES)


def assert_same_bits(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert one.tobytes() == other.tobytes()


@each_case
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_all_three_match_torch(conv, dtype):
    x, w, g = conv.operands(dtype)
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, w)]
    y = conv.reference(*leaves)
    expected = [y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(g, dtype=torch.float64))]
    tolerance = 2000 * np.finfo(dtype).eps
    for actual, wanted in zip(conv.run_all(x, w, g, skew=1), expected, strict=True):
        np.testing.assert_allclose(actual, wanted.numpy(), rtol=tolerance, atol=tolerance)


@each_case
def test_strides_and_threads_change_no_bit(conv):
    operands = conv.operands()
    expected = conv.run_all(*operands, workers=1)
    for workers, layout in [(2, np.ascontiguousarray), (3, channels_last), (2, scattered)]:
        assert_same_bits(conv.run_all(*map(layout, operands), workers=workers, skew=2), expected)


@each_case
def test_pieces_of_the_batch_change_no_bit(conv):
    x, w, g = conv.operands()
    y, dx, dw = conv.run_all(x, w, g)
    y_head, dx_head, dw_head = conv.run_all(x[:1], w, g[:1], last=False)
    dw_rest = conv.run("conv_weight_grad", [x[1:], g[1:]], dw_head, first=False)
    assert_same_bits([y_head, dx_head, dw_rest], [y[:1], dx[:1], dw])


@pytest.mark.parametrize("name", [name for name, conv in CASES.items() if conv.groups == 1])
@pytest.mark.parametrize("strip", [slice(0, 1), slice(1, 19), slice(2, None)], ids=str)
def test_strips_of_channels_change_no_bit(name, strip):
    conv, channels = CASES[name], np.s_[:, strip]
    x, w, g = conv.operands()
    y, dx, dw = conv.run_all(x, w, g)
    pieces = [
        conv.run("conv", [x, w[strip], g[channels]], g, part=channels),
        conv.run("conv_input_grad", [g, w[channels], x[channels]], x, part=channels),
        conv.run("conv_weight_grad", [x, g[channels]], w, part=strip),
    ]
    assert_same_bits(pieces, [(y + g)[channels], (dx + x)[channels], dw[strip]])


@each_case
@pytest.mark.parametrize("layout", [channels_last, np.ascontiguousarray])
def test_the_epilogue_changes_no_bit(conv, layout):
    x, w, g = conv.operands()
    for kernel, source, residual in [("conv", x, g), ("conv_input_grad", g, x)]:
        bias = np.broadcast_to(normal((residual.shape[1], 1, 1)), residual.shape)
        fused = conv.run(kernel, [source, w, bias, layout(residual)], residual, relu=True)
        assert_same_bits([fused], [np.maximum(conv.run(kernel, [source, w], residual) + bias + residual, 0)])


@pytest.mark.parametrize("seed", range(40))
def test_small_groups_of_any_shape_match_torch(seed):
    groups, inputs, outputs, *sizes = np.random.default_rng(seed).integers(1, [12, 6, 4, 5, 5, 3, 3, 3]).tolist()
    window, stride, pad = tuple(sizes[:2]), tuple(sizes[2:4]), sizes[4] - 1
    channels = groups * inputs, groups * 2 ** (outputs - 1)
    test_all_three_match_torch(Conv(*channels, (5, 16), window, stride, (pad,) * 4, groups=groups), np.float32)


@pytest.mark.parametrize("name", ["3x3", "3x3 shallow"])
def test_a_nan_reaches_only_the_windows_that_hold_it(name):
    x, w, g = CASES[name].operands()
    x[1, 2, 3, 4] = np.nan
    reached = np.zeros(g.shape, bool)
    reached[1, :, 2:5, 3:6] = True
    np.testing.assert_array_equal(np.isnan(CASES[name].run("conv", [x, w], g)), reached)


@pytest.mark.parametrize(
    ("images", "channels", "outputs", "groups"),
    [(0, 4, 5, 1), (2, 0, 5, 1), (2, 4, 0, 1), (0, 4, 4, 4), (0, 16, 16, 1), (2, 16, 0, 1)],
)
def test_empty_sums_are_zero(images, channels, outputs, groups):
    conv = Conv(channels, outputs, (6, 6), (3, 3), groups=groups)
    shapes = (images, channels, 6, 6), (outputs, channels // groups, 3, 3), (images, outputs, 4, 4)
    for result in conv.run_all(*(np.ones(shape, np.float32) for shape in shapes)):
        assert not result.any()
