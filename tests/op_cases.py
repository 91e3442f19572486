"""Every op function, beside the same computation in PyTorch. Each is called on float64 inputs of the listed shapes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import holdall as ha
from holdall.ops.attention import attend_positions
from holdall.ops.rotary import rotated
from holdall.ops.tensor import as_tensor


class Case(NamedTuple):
    name: str
    ours: Callable
    theirs: Callable
    shapes: tuple
    positive: bool

    def arrays(self, dtype="float64"):
        random = np.random.default_rng(len(self.name))
        draws = [random.normal(size=shape) for shape in self.shapes]
        return [np.asarray(abs(each) + 0.3 if self.positive else each, dtype) for each in draws]


CASES = []


def case(name, ours, theirs, *shape_lists, positive=False):
    for shapes in shape_lists:
        label = f"{name}{list(map(list, shapes))}".replace(" ", "")
        CASES.append(Case(label, ours, theirs or ours, shapes, positive))


ONE = [[()], [(2, 3)], [(0, 3)]]
TWO = [[(), ()], [(3, 4), (1, 4)], [(3, 1), (2, 1, 4)], [(), (2, 3)], [(0, 3), (3,)], [(2, 1), (0,)]]
CUBE = [(2, 3, 4)]

for name in ("negative", "abs", "sign", "floor", "ceil", "round", "relu", "exp", "sin", "cos", "tanh", "sigmoid"):
    case(name, getattr(ha, name), getattr(torch, name), *ONE)
for name in ("erf", "square", "zeros_like", "ones_like"):
    case(name, getattr(ha, name), getattr(torch, name), *ONE)
for name in ("sqrt", "log"):
    case(name, getattr(ha, name), getattr(torch, name), *ONE, positive=True)
for name in ("gelu", "silu", "leaky_relu"):
    case(name, getattr(ha, name), getattr(F, name), *ONE)
for name in ("add", "subtract", "multiply", "maximum", "minimum"):
    case(name, getattr(ha, name), getattr(torch, name), *TWO)
case("divide", ha.divide, torch.divide, *TWO, positive=True)
case("power", ha.power, torch.pow, *TWO, positive=True)
case("powers", lambda x: x**2 + x**3 + x**0.5 + x**-1.5 + 2**x + x**0 + x**1, None, *ONE, positive=True)
case("numbers", lambda x: (1 - x) / 3 + 2 / x - 0.1 * abs(-x), None, *ONE, positive=True)
case("gelu_tanh", lambda x: ha.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh"), *ONE)
case("clip", lambda x: ha.clip(x, -0.5, 0.4), lambda x: x.clip(-0.5, 0.4), *ONE)
case("clip_tensor", lambda x, y: ha.clip(x, max=y), lambda x, y: x.clip(max=y), *TWO)
case("where", lambda x, y: ha.where(x > y, x, y * y), lambda x, y: torch.where(x > y, x, y * y), *TWO)
case("add_n", lambda x, y: ha.add_n([x, y, x]), lambda x, y: x + y + x, *TWO)
case(
    "list",
    lambda x, y: ha.exp([[x, 1], [y, x]]),
    lambda x, y: torch.stack([x, x**0, y, x]).reshape(2, 2).exp(),
    [(), ()],
)
case("mse_loss", ha.mse_loss, F.mse_loss, [(2, 3), (2, 3)])

for axis in (None, 0, -1, (0, 2), ()):
    for keep in (False, True):
        for name, peer in [("sum", torch.sum), ("mean", torch.mean), ("max", torch.amax), ("min", torch.amin)]:
            case(
                f"{name}:{axis}:{keep}",
                lambda x, name=name, axis=axis, keep=keep: getattr(ha, name)(x, axis, keep),
                lambda x, peer=peer, axis=axis, keep=keep: (
                    x if axis == () else peer(x, axis or (axis == 0 and (0,)) or (), keep)
                ),
                CUBE,
            )
case("sum_empty", lambda x: x.sum(1), None, [(2, 0)], [(0, 2)])
case("sum_all", ha.sum, torch.sum, *ONE)
case("max_empty", lambda x: ha.max(x, 1), lambda x: x.amax(1), [(0, 2)])
case("cumsum", lambda x: ha.cumsum(x, 0), lambda x: x.cumsum(0), CUBE, [(0, 2)], [(2, 0)])
case("cumsum_flat", ha.cumsum, lambda x: x.reshape(-1).cumsum(0), *ONE)
for axis in (0, -1):
    for name in ("softmax", "log_softmax", "logsumexp"):
        ours, peer = getattr(ha, name), getattr(torch, name)
        case(f"{name}:{axis}", lambda x, f=ours, i=axis: f(x, i), lambda x, f=peer, i=axis: f(x, i), CUBE, [(2, 0, 3)])
case("softmax_of_none", ha.softmax, lambda x: x.softmax(-1), [(2, 0)])
case(
    "layer_norm",
    lambda x, w, b: ha.layer_norm(x, w.shape, w, b),
    lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    [(2, 5), (5,), (5,)],
    [(2, 2, 3), (2, 3), (2, 3)],
    [(0, 3), (3,), (3,)],
)
case(
    "rms_norm",
    lambda x, w: ha.rms_norm(x, w.shape, w, 1e-3),
    lambda x, w: F.rms_norm(x, w.shape, w, 1e-3),
    [(2, 5), (5,)],
    [(0, 3), (3,)],
)
LABELS = np.array([[1, -100, 3], [0, 2, 2]])
for reduction in ("mean", "sum", "none"):
    case(
        f"cross_entropy:{reduction}",
        lambda x, how=reduction: ha.cross_entropy(x, LABELS, reduction=how),
        lambda x, how=reduction: F.cross_entropy(x.movedim(-1, 1), torch.tensor(LABELS), reduction=how),
        CUBE,
    )
case("cross_entropy_empty", lambda x: ha.cross_entropy(x, LABELS[0, :0], reduction="sum"), torch.sum, [(0, 4)])

case(
    "matmul",
    ha.matmul,
    torch.matmul,
    [(2, 3), (3, 4)],
    [(3,), (3,)],
    [(3,), (3, 2)],
    [(2, 3), (3,)],
    [(2, 2, 3), (3, 2)],
    [(3,), (2, 3, 2)],
    [(2, 1, 2, 3), (3, 3, 1)],
    [(2, 3), (2, 3, 2)],
    [(2, 2, 3), (3,)],
    [(0, 3), (3, 2)],
    [(2, 0), (0, 3)],
    [(0, 2, 3), (1, 3, 2)],
    [(2, 0, 3), (3, 2)],
)
case("matmul_views", lambda a, b: a.T[::2] @ b.T, None, [(3, 4), (2, 3)])
case("linear", ha.linear, F.linear, [(2, 2, 3), (4, 3), (4,)], [(3,), (2, 3)])

case("reshape", lambda x: x.reshape(4, -1), None, CUBE)
case("reshape_copy", lambda x: x.T.reshape(-1), None, [(2, 3)], [(0, 3)])
case("transpose", lambda x: ha.transpose(x, (2, 0, 1)), lambda x: x.permute(2, 0, 1), CUBE, [(2, 0, 1)])
case("swapaxes", lambda x: ha.swapaxes(x, 0, -1), lambda x: x.swapaxes(0, -1), CUBE)
case("broadcast_to", lambda x: ha.broadcast_to(x, (2, 3, 4)), lambda x: x.expand(2, 3, 4), [()], [(3, 1)])
case("broadcast_to_none", lambda x: ha.broadcast_to(x, (0, 2)), lambda x: x.expand(0, 2), [(1, 2)])
case("expand_dims", lambda x: ha.expand_dims(x, (-1, 0)), lambda x: x[None, ..., None], *ONE)
case("squeeze", ha.squeeze, torch.squeeze, [(1, 2, 1)])
case("split", lambda x: math.prod(ha.split(x, 2, -1)), lambda x: math.prod(x.chunk(2, -1)), CUBE, [(0, 2)])
case("split_at", lambda x: ha.split(x, [1, 1, 3], 2)[2], lambda x: x[..., 1:3], CUBE)
case(
    "concatenate",
    lambda *x: ha.concatenate(x, 1),
    lambda *x: torch.cat(x, 1),
    [(2, 1), (2, 0), (2, 3)],
    [(0, 1), (0, 2)],
)
case("stack", lambda *x: ha.stack(x, -1), lambda *x: torch.stack(x, -1), [(2,), (2,)], [(), ()], [(0,), (0,)])
case("slices", lambda x: x[1, None, ::2, 1:], None, CUBE)
case("empty_slice", lambda x: x[:, 2:1], None, CUBE)
case("reversed", lambda x: x[::-1, :, ::-2], lambda x: x.flip(0, 2)[..., ::2], CUBE)
case("picked", lambda x: x[[1, 1, 0], :, [-1, 3, 0]], None, CUBE)
ROWS = np.array([[2, 0], [2, -1]])
case("take", lambda x: ha.take(x, ROWS, 1), lambda x: x[:, ROWS], CUBE, [(0, 3)])
case("take_flat", lambda x: ha.take(x, ROWS), lambda x: x.reshape(-1)[ROWS], CUBE)
case("take_none", lambda x: ha.take(x, ROWS[:0], 0), lambda x: x[ROWS[:0]], CUBE, [(0, 3)])
case("embedding", lambda x: ha.embedding(ROWS, x), lambda x: x[ROWS], [(4, 3)])
case("take_along_axis", lambda x: ha.take_along_axis(x, ROWS), lambda x: x.gather(1, torch.tensor(ROWS % 3)), [(2, 3)])

for options, shapes in [
    ({}, [(2, 2, 4, 3), (3, 2, 2, 2), (3,)]),
    ({"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}, [(1, 2, 5, 4), (2, 2, 2, 3)]),
    ({"groups": 2, "stride": 3}, [(1, 4, 4, 5), (2, 2, 2, 1)]),
    ({"groups": 3, "padding": 1}, [(2, 3, 3, 3), (3, 1, 3, 3)]),
    ({}, [(0, 2, 3, 3), (2, 2, 2, 2), (2,)]),
]:
    case("conv2d", lambda *x, o=options: ha.conv2d(*x, **o), lambda *x, o=options: F.conv2d(*x, **o), shapes)
for name, arguments in [
    ("max_pool2d", (2,)),
    ("max_pool2d", (3, 2, 1)),
    ("max_pool2d", ((2, 3), 1, 0, (2, 1))),
    ("avg_pool2d", (2,)),
    ("avg_pool2d", (3, (2, 1), 1)),
]:
    ours, peer = getattr(ha, name), getattr(F, name)
    case(
        f"{name}{arguments}",
        lambda x, f=ours, a=arguments: f(x, *a),
        lambda x, f=peer, a=arguments: f(x, *a),
        [(2, 2, 5, 4)],
        [(0, 2, 4, 4)],
    )

attention, peer_attention = ha.scaled_dot_product_attention, F.scaled_dot_product_attention
HEADS = [(2, 2, 3, 2), (2, 2, 4, 2), (2, 2, 4, 3)]
VISIBLE = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]], bool)
case(
    "attention",
    attention,
    peer_attention,
    HEADS,
    [*HEADS, (2, 1, 3, 4)],
    [*HEADS, (1, 4)],
    [(3, 2), (4, 2), (4, 2)],
    [(2, 2, 3, 2), (2, 1, 4, 2), (2, 1, 4, 3)],
    [(0, 2, 3, 2), (0, 2, 4, 2), (0, 2, 4, 3)],
    [(1, 0, 2), (1, 4, 2), (1, 4, 3)],
    [(1, 3, 2), (1, 0, 2), (1, 0, 3)],
)
case(
    "causal",
    lambda *x: attention(*x, is_causal=True, scale=0.3),
    lambda *x: peer_attention(*x, is_causal=True, scale=0.3),
    HEADS,
)
REAL_KEYS = np.array([[1, 1, 0, 1], [0, 0, 1, 1]], bool)
DISTANCES = np.arange(1, 4)[:, None] - np.arange(4)
for name, limits, seen in [
    ("shared_heads", {"causal": False}, DISTANCES < 9),
    ("causal_window", {"causal": True, "window": 2}, (DISTANCES >= 0) & (DISTANCES < 2)),
    ("two_sided_window", {"causal": False, "window": 2}, abs(DISTANCES) < 2),
    ("real_keys", {"causal": True, "real_keys": ha.constant(REAL_KEYS)}, (DISTANCES >= 0) & REAL_KEYS[:, None, None]),
]:
    case(
        name,
        lambda *x, limits=limits: attend_positions(*map(as_tensor, x), scale=0.3, **limits),
        lambda *x, seen=seen: peer_attention(*x, torch.tensor(seen), scale=0.3, enable_gqa=True),
        [(2, 4, 3, 2), *HEADS[1:]],
    )


def peer_rotated(x, cos, sin, interleaved):
    pairs = x[..., :4].unflatten(-1, (2, 2))
    turned = torch.complex(*pairs.unbind(-1 if interleaved else -2)) * torch.complex(cos, sin)[:, None, :, :2]
    return torch.cat([torch.stack([turned.real, turned.imag], -1 if interleaved else -2).flatten(-2), x[..., 4:]], -1)


for interleaved in (False, True):
    case(
        f"rotated_{interleaved}",
        lambda *x, interleaved=interleaved: rotated(*map(as_tensor, x), 4, interleaved),
        lambda *x, interleaved=interleaved: peer_rotated(*x, interleaved),
        [(2, 2, 3, 4), (1, 3, 2), (1, 3, 2)],
        [(2, 1, 2, 5), (2, 2, 3), (2, 2, 3)],
    )
case("masked", lambda *x: attention(*x, VISIBLE), lambda *x: peer_attention(*x, torch.tensor(VISIBLE)), HEADS)
