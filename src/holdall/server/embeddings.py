"""`/v1/embeddings`: a vector for each text, sent as it is made."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from functools import partial

import numpy as np

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.data.text.tokenizer import Encoded
from holdall.jobs.settings import Resources
from holdall.jobs.text_embedder import TextEmbedder
from holdall.server import limits
from holdall.server.errors import ApiError, too_long
from holdall.server.exchange import JSON, Exchange
from holdall.server.fields import parsed
from holdall.server.limits import Limits


class Embeddings:
    """Serves an encoder. The budget is settled here, for the worst load."""

    def __init__(
        self, model: Model, resources: Resources, names: Sequence[str], requests: int, max_length: int | None
    ) -> None:
        self.embedder = TextEmbedder(model, resources, max_length, lambda n: Limits.for_embeddings(requests, n).uses())
        self.limits, self._names = Limits.for_embeddings(requests, self.embedder.inputs.max_length), names

    async def embed(self, exchange: Exchange) -> None:
        body = await exchange.body(self.limits.body_bytes)
        texts, as_numbers, count = await exchange.computed(partial(self._asked, body))
        del body
        for index, text in enumerate(texts):
            row = await exchange.computed(partial(self._row, index, text, as_numbers))
            if not index:
                await exchange.begin(JSON)
            await exchange.write(("," if index else '{"object":"list","data":[') + row)
        rest = {"model": self._names[0], "usage": {"prompt_tokens": count, "total_tokens": count}}
        await exchange.write(f"],{json.dumps(rest)[1:]}", is_last=True)

    def _asked(self, body: bytearray) -> tuple[list[bytes], bool, int]:
        """The texts, in UTF-8 since that is no larger than the body, whether to send numbers, and the tokens in all."""
        fields = parsed(body, self.limits.values, self._names)
        given, as_numbers = fields.required("input"), fields.choice("encoding_format", ["float", "base64"]) != "base64"
        fields.finish(["user"], {"dimensions": self.embedder.width})
        texts = [given] if isinstance(given, str) else given
        if not isinstance(texts, list) or not all(isinstance(each, str) and each for each in texts):
            raise fields.error("input", "must be a text or an array of texts, none empty; tokens are not taken")
        if not 0 < len(texts) <= limits.MOST_INPUTS:
            raise fields.error("input", f"must hold from 1 to {limits.MOST_INPUTS:,} texts")
        count = sum(len(self._encoded(index, text).tokens) for index, text in enumerate(texts))
        return [each.encode() for each in texts], as_numbers, count

    def _encoded(self, index: int, text: str) -> Encoded:
        inputs, param = self.embedder.inputs, f"input[{index}]"
        (text,) = inputs.prepared([text])
        try:
            self.limits.require_short(inputs.tokenizer, param, text)
            example = inputs.tokenizer.encode_example([text], None)
        except InputError as error:
            raise ApiError(str(error), param) from None
        if len(example.tokens) > self.limits.tokens:
            raise too_long(param, f"{len(example.tokens):,} tokens", f"{self.limits.tokens:,}")
        return example

    def _row(self, index: int, text: bytes, as_numbers: bool) -> str:
        vector = self.embedder.embed(self._encoded(index, text.decode()))
        if not np.isfinite(vector).all():
            raise ApiError("the model's output is not finite for this text", f"input[{index}]", status=500)
        written = vector.tolist() if as_numbers else base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return json.dumps({"object": "embedding", "index": index, "embedding": written}, separators=(",", ":"))
