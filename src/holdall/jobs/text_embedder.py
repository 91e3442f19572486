"""`TextEmbedder`: an encoder that stays open, and embeds one text at a time as `predict` does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from holdall.api.model import Model, compile_session
from holdall.base.uses import Use
from holdall.data.request import Request
from holdall.data.text.lengths import LENGTH_STEP
from holdall.data.text.tokenizer import Encoded
from holdall.data.text.tokens import TokenInputs
from holdall.description.embedding import EMBEDDINGS, Embedder
from holdall.description.padding import with_pad_token
from holdall.ir.types import Array
from holdall.jobs.data import as_fed
from holdall.jobs.memory import Inputs, fit_budget, shapes_of
from holdall.jobs.sessions import reserve_disk
from holdall.jobs.settings import Resources
from holdall.runtime.session import PLANNING_BYTES


class TextEmbedder:
    """Embeds texts inside a budget. Each is padded by its own length alone, so its vector depends on no other.

    Args:
        uses: What else the process will hold, given the most tokens in a text.
    """

    def __init__(
        self, model: Model, resources: Resources, max_length: int | None, uses: Callable[[int], Sequence[Use]]
    ) -> None:
        model = as_fed(model, ())
        self.inputs = inputs = TokenInputs(Request("the input", model, False, max_length=max_length))
        embedder = Embedder(with_pad_token(model, inputs.tokenizer.pad_id))
        self._rows = rows if isinstance(rows := next(iter(model.inputs.values())).shape[0], int) else 1
        self._lengths = [inputs.max_length]
        while (
            inputs.has_mask and not (inputs.fixed_length or inputs.is_unpadded) and self._lengths[-1] > 2 * LENGTH_STEP
        ):
            self._lengths.append(-(-self._lengths[-1] // 2))
        types = [inputs.type(self._rows, each) for each in self._lengths]
        self.width = embedder.width(shapes_of(types[0]))
        self._session = compile_session(embedder.model, resources.options)
        try:
            self.fit = fit_budget(
                resources,
                self._session,
                types,
                inputs.tokenizer.cache_bytes + PLANNING_BYTES * inputs.is_unpadded,
                uses=uses(inputs.max_length),
                inputs=Inputs(f"a text of {inputs.max_length:,} tokens", "lower --max-length"),
            )
            self._session.counts_plans |= inputs.is_unpadded  # Each length is then planned when it is met.
            reserve_disk(self.fit, "text")
        except BaseException:
            self.close()
            raise

    def embed(self, example: Encoded) -> Array:
        """The vector of a text that has at most `inputs.max_length` tokens."""
        count = max(len(example.tokens), 1)
        length = count if self.inputs.is_unpadded else min(each for each in self._lengths if each >= count)
        feed = self.inputs.batch([example] * self._rows, length)
        vector: Array = self._session.run(feed)[EMBEDDINGS][0]
        return vector

    def close(self) -> None:
        self._session.close()
