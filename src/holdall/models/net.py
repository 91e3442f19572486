"""What a family is written with: the inputs of a text, and layers whose weights are known by name."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

from holdall import ops
from holdall.base.errors import InputError
from holdall.ir.primitive import same_shape
from holdall.ir.sizes import Dim, Shape
from holdall.ir.types import FLOAT32, INT64, DType, ValueType
from holdall.models.config import Config
from holdall.models.names import BATCH_COUNT, MASK, PAST, POSITIONS, PRESENT, SEGMENTS, TOKENS
from holdall.ops.builder import GraphBuilder
from holdall.ops.normalization import batch_normalized, running_statistics
from holdall.ops.tensor import Tensor
from holdall.ops.windows import Pair

_TANH_GELU = partial(ops.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), _TANH_GELU),
    **dict.fromkeys(("silu", "swish"), ops.silu),
    "gelu": ops.gelu,
    "relu": ops.relu,
}


def weight_dtype(name: str) -> DType:
    """The type that a family's graph gives the weight of this name."""
    return INT64 if name.endswith(BATCH_COUNT) else FLOAT32


class Supply(Protocol):
    """The weights that a format has for a family."""

    def require(self, name: str, shape: tuple[int, ...], is_for_classes: bool) -> None:
        """Raises ModelError unless the model can have this weight."""

    def has(self, name: str) -> bool:
        """Whether the files hold this weight."""

    def ties(self, name: str, first: str) -> bool:
        """Makes `name` a further name of the weight `first`, unless the files hold other numbers for it."""


class Call:
    """The inputs of one call of a model, and the cache that it gives back."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self.inputs = inputs
        self.presents: dict[str, Tensor] = {}
        self.cache_shapes: dict[str, tuple[Dim, Dim]] = {}  # The heads and features of each entry.
        self.state_shapes: dict[str, Shape] = {}  # For one text.


class Text(Call):
    """A call on tokens, with what stands in for the inputs that are left out.

    Attributes:
        tokens: [batch, length].
        is_real: False for padding, over the past and the new tokens, or None if there is no mask.
        positions: [batch or 1, length].
    """

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__(inputs)
        self.tokens = inputs[TOKENS]
        batch, length = self.tokens.shape
        past = next((x.shape[2] for name, x in inputs.items() if name.startswith(PAST)), 0)
        for name in inputs.keys() & {POSITIONS, SEGMENTS, *([MASK] if past == 0 else [])}:
            if not same_shape(inputs[name].shape, self.tokens.shape):
                raise InputError(f"{name} is {inputs[name].type}, but needs the shape of {TOKENS}, {self.tokens.type}")
        self.is_real = None
        if MASK in inputs:
            # With a cache, the mask's length is a size of its own, which is not known to be the sum of the others.
            mask = inputs[MASK] if past == 0 else ops.take(inputs[MASK], ops.arange(past + length), 1)
            self.is_real = ops.not_equal(mask.reshape(batch, past + length), 0)
        self.positions = inputs[POSITIONS] if POSITIONS in inputs else ops.arange(past, past + length)[None]

    def with_past(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """A layer's keys and values [batch, heads, length, features], after those of the cache if there is one."""
        joined = []
        for part, new in (("key", key), ("value", value)):
            name = f"{PAST}.{layer}.{part}"
            self.cache_shapes[name] = new.shape[1], new.shape[3]
            if name in self.inputs:
                new = self.presents[f"{PRESENT}.{layer}.{part}"] = ops.concatenate([self.inputs[name], new], 2)
            joined.append(new)
        return joined

    def state(self, name: str, *shape: Dim) -> Tensor | None:
        """A layer's state [batch, *shape] before the tokens, if that is an input. Otherwise it counts as zeros."""
        self.state_shapes[name] = shape
        return self.inputs.get(name)

    def leave_state(self, name: str, state: Tensor) -> None:
        """Makes an output of what that input has become after the tokens."""
        self.presents[name.replace("past", PRESENT)] = state

    def without_padding(self, x: Tensor) -> Tensor:
        """[batch, length, width] with zeros where the mask has padding, or a position is below 0."""
        if self.is_real is not None:
            length = self.tokens.shape[1]
            x = ops.where(self.is_real[:, self.is_real.shape[1] - length :, None], x, 0)
        return ops.where(self.positions[..., None] >= 0, x, 0) if POSITIONS in self.inputs else x


class Net:
    """A module of the model that is being built. Its layers name their weights as PyTorch's `state_dict` does."""

    def __init__(self, builder: GraphBuilder, config: Config, supply: Supply, is_training: bool, body: str) -> None:
        self.config, self.is_training = config, is_training
        self._builder, self._supply, self._body, self._path = builder, supply, body, ""

    def at(self, module: str) -> Net:
        """The module of this name inside this one."""
        return self._moved(f"{self._path}{module}.")

    @property
    def body(self) -> Net:
        """The module that holds the model's body."""
        return self._moved(self._body)

    def _moved(self, path: str) -> Net:
        moved = copy.copy(self)
        moved._path = path
        return moved

    def has(self, name: str) -> bool:
        """Whether the model's files hold a weight."""
        return self._supply.has(self._path + name)

    def weight(self, name: str, *shape: Dim, is_for_classes: bool = False, trains: bool = True) -> Tensor:
        """The weight of this name and shape. One that never `trains` is what PyTorch calls a buffer."""
        name = self._path + name
        if name in self._builder.parameters:
            return Tensor(self._builder.parameters[name].value)
        self._supply.require(name, tuple(map(int, shape)), is_for_classes)  # type: ignore[arg-type]
        return self._builder.parameter(name, ValueType(weight_dtype(name), shape), trains)

    def linear(self, name: str, x: Tensor, width: Dim, bias: bool = True, is_for_classes: bool = False) -> Tensor:
        """A linear layer, whose weight has a row for each output."""
        matrix = self.weight(f"{name}.weight", width, x.shape[-1], is_for_classes=is_for_classes)
        added = self.weight(f"{name}.bias", width, is_for_classes=is_for_classes) if bias else None
        with ops.name_scope(self._path + name):
            return ops.linear(x, matrix, added)

    def convolution(
        self,
        name: str,
        x: Tensor,
        width: int,
        kernel: tuple[int, int],
        stride: Pair,
        padding: int = 0,
        bias: bool = False,
    ) -> Tensor:
        """A convolution of [batch, channels, height, width] that gives `width` channels."""
        weight = self.weight(f"{name}.weight", width, x.shape[1], *kernel)
        added = self.weight(f"{name}.bias", width) if bias else None
        with ops.name_scope(self._path + name):
            return ops.conv2d(x, weight, added, stride, padding)

    def classifier(self, name: str, x: Tensor, bias: bool = True) -> Tensor:
        """The linear layer with an output for each class, which new classes replace."""
        classes = len(self.config.section("id2label")) or self.config.count("num_labels", 2)
        return self.linear(name, x, classes, bias, is_for_classes=True)

    def unembedding(self, name: str, x: Tensor, table: str) -> Tensor:
        """Logits over the vocabulary, with no bias. If the model ties them, the weight is the body's `table`."""
        shape, own = (self.config.count("vocab_size"), x.shape[-1]), f"{name}.weight"
        is_tied = self.config.flag("tie_word_embeddings")
        is_tied = is_tied and self._supply.ties(self._path + own, f"{self._body}{table}.weight")
        with ops.name_scope(self._path + name):
            return ops.linear(x, self.body.weight(f"{table}.weight", *shape) if is_tied else self.weight(own, *shape))

    def embedding(self, name: str, indices: Tensor, rows: int, width: int, padding: int | None = None) -> Tensor:
        """The rows of a table. As in PyTorch, looking up the row `padding` gives it no gradient."""
        with ops.name_scope(self._path + name):
            found = ops.embedding(indices, self.weight(f"{name}.weight", rows, width))
            if padding is None or not self.is_training:
                return found
            return ops.where(ops.equal(indices, padding % rows)[..., None], ops.stop_gradient(found), found)

    def rms_norm(self, name: str, x: Tensor, eps: float, offset: float = 0) -> Tensor:
        """An RMS norm, which multiplies by its weight plus `offset`."""
        weight = self.weight(f"{name}.weight", x.shape[-1])
        with ops.name_scope(self._path + name):
            return ops.rms_norm(x, x.shape[-1], weight + offset if offset else weight, eps)

    def layer_norm(self, name: str, x: Tensor, eps: float, bias: bool = True) -> Tensor:
        """A layer norm."""
        weight = self.weight(f"{name}.weight", x.shape[-1])
        added = self.weight(f"{name}.bias", x.shape[-1]) if bias else None
        with ops.name_scope(self._path + name):
            return ops.layer_norm(x, x.shape[-1], weight, added, eps)

    def batch_norm(self, name: str, x: Tensor, eps: float = 1e-5, momentum: float = 0.1) -> Tensor:
        """A batch norm. As in PyTorch, it trains on the batch's statistics and moves its own, even if it is frozen."""
        own = self.at(name)
        weight, bias = own.weight("weight", x.shape[1]), own.weight("bias", x.shape[1])
        mean, variance = (own.weight(part, x.shape[1], trains=False) for part in ("running_mean", "running_var"))
        count = own.weight(BATCH_COUNT, trains=False) if own.has(BATCH_COUNT) else None
        with ops.name_scope(own.scope()):
            if not self.is_training:
                return batch_normalized(x, 1, (mean, variance), weight, bias, eps)[0]
            y, *found = batch_normalized(x, 1, None, weight, bias, eps)
            mean, variance = running_statistics(x, (mean, variance), found, momentum, "give it larger batches")
            moved = {"running_mean": mean, "running_var": variance} | (
                {} if count is None else {BATCH_COUNT: count + 1}
            )
        self._builder.updates.update({own._path + part: each for part, each in moved.items()})
        return y

    def activation(self, key: str, x: Tensor) -> Tensor:
        """The activation function that a key of the configuration names."""
        with ops.name_scope(f"{self._path}activation"):
            return ACTIVATIONS[self.config.choice(key, ACTIVATIONS)](x)

    def dropout(self, x: Tensor, *keys: str) -> Tensor:
        """Dropout while training, at the rate of the first of these keys that is not null."""
        return ops.dropout(x, self.config.rate(*keys), self.is_training)

    def scope(self) -> str:
        """The module's name."""
        return self._path.removesuffix(".")
