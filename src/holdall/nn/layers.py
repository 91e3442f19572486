"""The layers. Each holds its variables and calls op functions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from holdall import ops
from holdall.base.errors import InputError
from holdall.base.settings import plain_settings
from holdall.nn.initial import checked_sizes, filled, normal, uniform
from holdall.nn.module import Module
from holdall.ops.functional import checked_probability
from holdall.ops.normalization import batch_normalized, running_statistics
from holdall.ops.storage import numbers
from holdall.ops.tensor import Tensor, TensorLike, Variable, as_shape, as_tensor, checked_number
from holdall.ops.windows import Pair, pair


class Linear(Module):
    """A fully connected layer: x @ weight.T + bias."""

    @plain_settings
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        checked_sizes("Linear", in_features=in_features, out_features=out_features)
        self.weight = uniform((out_features, in_features), in_features**-0.5)
        self.bias = uniform((out_features,), in_features**-0.5) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class Conv2d(Module):
    """A convolution of [batch, channels, height, width]."""

    @plain_settings
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        kernel, *_ = map(pair, (kernel_size, stride, padding, dilation))
        checked_sizes("Conv2d", in_channels=in_channels, out_channels=out_channels, groups=groups, kernel=min(kernel))
        if in_channels % groups or out_channels % groups:
            raise InputError(f"Conv2d: {in_channels} and {out_channels} channels do not divide into {groups} groups")
        shape = (out_channels, in_channels // groups, *kernel)
        bound = math.prod(shape[1:]) ** -0.5
        self.weight = uniform(shape, bound)
        self.bias = uniform((out_channels,), bound) if bias else None
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups

    def forward(self, x: TensorLike) -> Tensor:
        return ops.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Embedding(Module):
    """A table with a row for each index."""

    @plain_settings
    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        checked_sizes("Embedding", num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.weight = normal((num_embeddings, embedding_dim))

    def forward(self, indices: TensorLike) -> Tensor:
        return ops.embedding(indices, self.weight)


class LayerNorm(Module):
    """Normalizes the trailing `normalized_shape` to zero mean and unit variance, then scales and shifts."""

    @plain_settings
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape, self.eps = tuple(numbers(as_shape(normalized_shape))), eps
        checked_sizes("LayerNorm", normalized_shape=min(self.normalized_shape, default=0))
        self.weight = filled(self.normalized_shape, 1) if elementwise_affine else None
        self.bias = filled(self.normalized_shape, 0) if elementwise_affine and bias else None

    def forward(self, x: TensorLike) -> Tensor:
        return ops.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class BatchNorm2d(Module):
    """Normalizes each channel: by the batch's mean and variance in training, and else by the running ones."""

    @plain_settings
    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True) -> None:
        checked_sizes("BatchNorm2d", num_features=num_features)
        self.eps, self.momentum = eps, checked_number("BatchNorm2d: momentum", momentum)
        self.weight = filled((num_features,), 1) if affine else None
        self.bias = filled((num_features,), 0) if affine else None
        self.running_mean = filled((num_features,), 0, trainable=False)
        self.running_var = filled((num_features,), 1, trainable=False)
        self.num_batches_tracked = Variable(0)

    def forward(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        if x.ndim != 4 or x.shape[1:2] != self.running_mean.shape:
            raise InputError(f"BatchNorm2d needs [batch,{self.running_mean.shape[0]},height,width], but got {x.type}")
        running = None if self.training else (self.running_mean, self.running_var)
        y, *found = batch_normalized(x, 1, running, self.weight, self.bias, self.eps)
        if self.training:
            own = self.running_mean, self.running_var
            moved = running_statistics(x, [*map(as_tensor, own)], found, self.momentum, "call .eval()")
            for variable, value in zip(own, moved, strict=True):
                variable.assign(value)
            self.num_batches_tracked.assign_add(1)
        return y


class Dropout(Module):
    """In training, zeroes each entry with probability `p` and scales the others to keep the mean."""

    @plain_settings
    def __init__(self, p: float = 0.5) -> None:
        self.p = checked_probability(p)

    def forward(self, x: TensorLike) -> Tensor:
        return ops.dropout(x, self.p, self.training)


class MultiheadAttention(Module):
    """Attention over [..., positions, embed_dim], with the weights of PyTorch's layer of this name.

    It returns the result alone, and its mask is that of `scaled_dot_product_attention`: true where a query may look.
    """

    @plain_settings
    def __init__(self, embed_dim: int, num_heads: int, *, bias: bool = True) -> None:
        checked_sizes("MultiheadAttention", embed_dim=embed_dim, num_heads=num_heads)
        if embed_dim % num_heads:
            raise InputError(f"MultiheadAttention: {embed_dim} features do not divide into {num_heads} heads")
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.in_proj_weight = uniform((3 * embed_dim, embed_dim), math.sqrt(1.5 / embed_dim))
        self.in_proj_bias = filled((3 * embed_dim,), 0) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias=False)
        self.out_proj.bias = filled((embed_dim,), 0) if bias else None

    def forward(
        self,
        query: TensorLike,
        key: TensorLike | None = None,
        value: TensorLike | None = None,
        *,
        attn_mask: TensorLike | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Attends from the query to the key, which defaults to the query. The value defaults to the key."""
        key = query if key is None else key
        value = key if value is None else value
        if query is key is value:
            projected = ops.split(ops.linear(query, self.in_proj_weight, self.in_proj_bias), 3, -1)
        else:
            biases = [None] * 3 if self.in_proj_bias is None else ops.split(self.in_proj_bias, 3)
            projected = [*map(ops.linear, (query, key, value), ops.split(self.in_proj_weight, 3), biases)]
        queries, keys, values = map(self._heads, projected)
        attended = ops.scaled_dot_product_attention(queries, keys, values, attn_mask, is_causal=is_causal)
        joined = ops.swapaxes(attended, -2, -3)
        result: Tensor = self.out_proj(ops.reshape(joined, (*joined.shape[:-2], self.embed_dim)))
        return result

    def _heads(self, x: Tensor) -> Tensor:
        if x.ndim < 2:
            raise InputError(f"MultiheadAttention needs [..., positions, {self.embed_dim}], but got {x.type}")
        return ops.swapaxes(ops.reshape(x, (*x.shape[:-1], self.num_heads, self.embed_dim // self.num_heads)), -2, -3)
