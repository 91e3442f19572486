"""The one path from texts to a model's inputs, for training and for use alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from holdall.api.model import Model, with_metadata
from holdall.base.errors import InputError
from holdall.data.examples import BatchType
from holdall.data.request import Request
from holdall.data.text.tokenizer import Encoded, Tokenizer
from holdall.data.text.tokenizer_process import for_reading
from holdall.description import describe
from holdall.description.family import with_mask
from holdall.description.pipeline import required_prompt
from holdall.description.signature import LABELS, MASKS, PAIRED, takes_text, text_feed, token_input
from holdall.description.tuning import tuning_of, with_tuning
from holdall.formats.transformers import companions
from holdall.io.spool import Spool
from holdall.ir.types import INT64, Array, TensorType, show_types
from holdall.ops.functional import IGNORED_LABEL

DEFAULT_LENGTH = 512
_ANY_LENGTH = 1 << 24  # More than a line of a file can hold.
_BYTES_FOR_EACH_BYTE = 400  # While a text is encoded, if each of its bytes is a token.
_BYTES_FOR_EACH_ROW = 500  # Its lists and strings, when they are empty.
_BYTES_FOR_EACH_TOKEN = 48  # In the lists that a batch is made from.
_CHARACTERS_FOR_EACH_TOKEN = 16  # Far more than any tokenizer averages, so what lies beyond would be cut anyway.
_LEAST_CHARACTERS = 2048
_MOST_STRETCH = 8  # For a text that is mostly blanks.


class TokenInputs:
    """Makes a model's inputs from texts and tokens. Close its tokenizer once the data is read."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None = None) -> None:
        self._model = model = request.model
        if not takes_text(model):
            expected = show_types(model.inputs)
            raise InputError(f"{request.path!r} is text, but the model takes {expected}; give it arrays in a .npz file")
        self.tokenizer = tokenizer or (for_reading if request.is_training else Tokenizer)(model)
        self._tuned_tokenizer: Spool | None = None
        try:
            self._settle(request)
        except BaseException:
            self.tokenizer.close()
            raise

    def _settle(self, request: Request) -> None:
        """Checks the tokenizer and the length against the model, and chooses how to cut and pad."""
        model, described = request.model, describe(request.model)
        if self.tokenizer.size > (rows := described.vocabulary_size or self.tokenizer.size):
            raise InputError(
                f"{self.tokenizer.where} has {self.tokenizer.size:,} tokens, but the model has only {rows:,}; "
                "name the model's own with --tokenizer"
            )
        (batch, fixed), asked = model.inputs[str(token_input(model.graph))].shape, request.max_length
        self.fixed_length = fixed if isinstance(fixed, int) else None
        self.has_mask, self.pads_left = any(name in model.inputs for name in MASKS), described.pads_left
        limit, declared = described.longest_input, described.declared_length
        if asked and asked > (most := limit or declared or asked):
            raise InputError(f"--max-length is {asked}, but the model takes at most {most} tokens")
        if asked and asked < (least := len(self.tokenizer.encode_example(["", ""], None).tokens) + 2):
            raise InputError(f"--max-length is {asked}, but an example needs at least {least} tokens")
        keeps_task = request.loss in PAIRED if described.gives_embeddings else request.loss == "bce"
        self._embedding = described.embedding_settings if keeps_task or not request.is_training else None
        self.prompt = self._embedding.prompt if self._embedding else ""
        if request.prompt_name is not None:
            self.prompt = required_prompt(model.metadata, request.prompt_name)
        tuned = described.tuning.max_length
        usual = min(DEFAULT_LENGTH, declared or DEFAULT_LENGTH)
        if self._embedding:
            usual = self._embedding.max_length or declared or usual
        self.max_length = asked or self.fixed_length or min(tuned or usual, limit or tuned or usual)
        self._chat_length = None if asked or self.fixed_length else limit or declared or _ANY_LENGTH
        # Padding changes what such a model computes, so it gets none unless it was tuned with some or is told to.
        sees_padding = self.pads_left if self.has_mask else not (asked or tuned)
        takes_any_text = not self.fixed_length and (batch == 1 or isinstance(batch, str))
        self.is_unpadded = sees_padding and takes_any_text and (request.keeps_head or not request.is_training)

    def add_mask(self, request: Request) -> None:
        """Makes a mask too, if the model takes one once it has a new head."""
        self._model = with_mask(self._model)
        self._settle(replace(request, model=self._model))

    def follow_chats(self) -> bool:
        """Lets examples be as long as the model can read, and says so, unless their length is given."""
        self.max_length = self._chat_length or self.max_length
        return self._chat_length is not None

    def keep_tokenizer(self) -> None:
        """Brings the tokenizer into this process, for data that is tokenized only as its batches are read."""
        self.tokenizer.close()
        if type(self.tokenizer) is not Tokenizer:
            self.tokenizer = Tokenizer(self._model)

    def prepared(self, texts: Sequence[str]) -> list[str]:
        """The texts with the prompt and in the letter case that an embedding model declares."""
        if not self._embedding:
            return list(texts)
        prompted = [self.prompt + texts[0], *texts[1:]]
        return [text.lower() for text in prompted] if self._embedding.is_lowered else prompted

    def shortened(self, text: str, cuts_left: bool) -> str:
        """A text without what lies far beyond the tokens that the model takes."""
        tokenizer, length = self.tokenizer, self.max_length
        usual = max(length * _CHARACTERS_FOR_EACH_TOKEN, _LEAST_CHARACTERS)
        for count in (usual, _MOST_STRETCH * usual):
            kept = text[-count:] if cuts_left else text[:count]
            # Each word is a token or more, so counting words spares most texts the tokenizer.
            if len(kept) == len(text) or len(kept.split(None, length + 1)) > length + 1:
                break
            if len(tokenizer.encode(kept, special=False)) > length:
                break
        return kept

    def prepare_record(self, scratch_dir: str | None, *, continued: bool) -> None:
        """Puts aside the tuned model's tokenizer.json, if it needs its own, while the tokenizer is at hand."""
        if continued and not self.tokenizer.is_preset:
            return
        # A language model goes on to read prompts of any length.
        length, padded = None if continued else self.max_length, self.fixed_length if self.has_mask else self.max_length
        self._tuned_tokenizer = Spool("the tokenizer", scratch_dir)
        self._tuned_tokenizer.append(self.tokenizer.as_json(length, padded, self.pads_left).encode())

    def recorded_in(self, model: Model, columns: Sequence[str], *, continued: bool) -> Model:
        """A model that is to be tuned on these inputs, with what its users need to make the same ones."""
        if (spool := self._tuned_tokenizer) is None:
            return model
        model = with_metadata(model, {companions.TOKENIZER: lambda: spool.read(0, spool.nbytes).decode()})
        record = tuning_of(model)._replace(text_columns=tuple(columns), max_length=self.max_length)
        return model if continued else with_tuning(model, record)

    def sole_length(self, longest: int, *, continued: bool = False) -> list[int]:
        """The one length that batches are planned for, unless they may be padded to any."""
        if self.is_unpadded and not continued:
            return [max(longest, 1)]
        sees_padding = not (self.has_mask or continued)  # So it always gets the same.
        return [self.max_length] if self.fixed_length or sees_padding else []

    def _width(self, length: int) -> int:
        """The width of a batch whose longest example may have this length."""
        return self.fixed_length or length

    def reading_bytes(self, text_bytes: int) -> int:
        """The memory that encoding a text of up to this size takes."""
        return self.tokenizer.cache_bytes + _BYTES_FOR_EACH_BYTE * text_bytes + _BYTES_FOR_EACH_TOKEN * self.max_length

    def row_bytes(self, length: int, text_bytes: int = 0) -> int:
        """The memory that an example of so many tokens takes, with its text, until its batch is whole."""
        return _BYTES_FOR_EACH_ROW + _BYTES_FOR_EACH_TOKEN * length + text_bytes

    def type(self, size: int, length: int, *, continued: bool = False) -> BatchType:
        shape = (size, self._width(length))
        types = {name: TensorType(each.dtype, shape) for name, each in self._model.inputs.items()}
        return types | ({LABELS: TensorType(INT64, shape)} if continued else {})

    def batch(self, examples: Sequence[Encoded], length: int, *, continued: bool = False) -> dict[str, Array]:
        """The examples, padded to one length. With `continued`, each token is also its own label."""
        shape = (len(examples), self._width(length))
        tokens, types, mask = (
            np.full(shape, self.tokenizer.pad_id, INT64),
            np.zeros(shape, INT64),
            np.zeros(shape, bool),
        )
        for row, each in enumerate(examples):
            start = shape[1] - len(each.tokens) if self.pads_left else 0
            span = row, slice(start, start + len(each.tokens))
            tokens[span], types[span], mask[span] = each.tokens, each.types or 0, True
        batch = text_feed(self._model, tokens, mask, types)
        return batch | ({LABELS: np.where(mask, tokens, IGNORED_LABEL)} if continued else {})
