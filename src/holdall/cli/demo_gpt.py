"""The demo's model and text: a small GPT over the words of Python's own reference pages."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from holdall import nn, ops
from holdall.base.errors import HoldallError
from holdall.ir.types import Array
from holdall.ops.tensor import Tensor

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 2048, 64, 128, 4, 3
RARE = 0  # Stands for every word that is outside the vocabulary.
TEMPERATURE = 0.7


class Block(nn.Module):
    def __init__(self) -> None:
        self.attention_norm, self.attention = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, HEADS)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        for last in (self.attention.out_proj, self.down):  # A block starts by passing the words through.
            for weight in last.parameters():
                weight.assign(ops.zeros_like(weight))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), is_causal=True)
        return ops.add(x, self.down(ops.gelu(self.up(self.mlp_norm(x)))))


class GPT(nn.Module):
    def __init__(self) -> None:
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        for table in (self.words.weight, self.positions.weight):
            table.assign(table * 0.05)
        self.blocks = [Block() for _ in range(LAYERS)]
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.words(input_ids) + self.positions(ops.arange(input_ids.shape[1]))
        for block in self.blocks:
            x = block(x)
        return ops.linear(self.norm(x), self.words.weight)


class Passages:
    def __init__(self) -> None:
        try:
            from pydoc_data.topics import topics
        except ImportError:
            raise HoldallError("the demo reads pydoc_data, which this Python was installed without") from None
        lines = [line for page in topics.values() for line in page.splitlines() if _is_prose(line)]
        counts = Counter(_words(lines))
        self.words = ["?", *(word for word, _ in counts.most_common(VOCABULARY - 1))]
        self._numbers = {word: number for number, word in enumerate(self.words)}
        self.tokens = self._encoded(lines)
        self._random = np.random.default_rng(0)

    def _encoded(self, lines: Iterable[str]) -> Array:
        return np.fromiter((self._numbers.get(word, RARE) for word in _words(lines)), np.int64)

    def passages(self, count: int) -> Array:
        starts = self._random.integers(len(self.tokens) - CONTEXT, size=(count, 1))
        return np.take(self.tokens, starts + np.arange(CONTEXT))

    def continuation(self, prompt: str, logits_of: Callable[[Array], Array]) -> str:
        """Samples words until the context is full. The model is causal, so the empty places do not matter."""
        start = self._encoded([prompt])
        tokens = np.pad(start, (0, CONTEXT - len(start)))
        for place in range(len(start), CONTEXT):
            logits = logits_of(tokens)[place - 1, 1 : len(self.words)]
            tokens[place] = 1 + np.argmax(logits / TEMPERATURE + self._random.gumbel(size=len(logits)))
        return re.sub(r" ([.,:;)])|(\() ", r"\1\2", " ".join(self.words[token] for token in tokens))


def _is_prose(line: str) -> bool:
    """Whether a line is no code, grammar, table or rule under a heading."""
    return not re.search(r"\||>>>|::=|[-=*~]{3}|^ {7}", line)


def _words(lines: Iterable[str]) -> Iterable[str]:
    return (word for line in lines for word in re.findall(r'"[^"\s]+"|[\w-]+|[.,:;()]', line))
