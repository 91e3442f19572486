"""Several texts on one paged cache: they share each pass over the weights, and the pages of a common beginning."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from holdall.generate.batch import Batch
from holdall.generate.continuation import Continuation
from holdall.generate.decoder import LOGITS, TOKENS
from holdall.generate.paged import NEW_ROW, OLD_ROW, START, PagedDecoder
from holdall.generate.saved_states import SavedStates
from holdall.ir.types import INT64, Array
from holdall.ops.cache import PAGE_KEYS, page_count
from holdall.ops.states import NO_ROW

SHORTEST_CHUNK = 16
REWIND_TOKENS = 256  # A sliding window keeps so many more, so that a text can go on from a little before its end.
TAIL_TOKENS = 64  # A state is saved so far before a prompt's end, which a chat's template may rewrite in the next turn.


class _Slot:
    """The room for one text. What its last text left in the cache stays until the next one comes."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.tokens: list[int] = []  # Those that the cache has.
        self.pages: list[int] = []  # Their pages, in the layers that keep every position.
        self.furthest = 0  # The most tokens that it has had, which says what a sliding window has overwritten.
        self.state = NO_ROW  # The row with the layers' states after those tokens.


class PagedBatch(Batch):
    """Up to `texts` texts, of each of which the model reads no more than `room` tokens.

    A run reads either a chunk of one prompt or the last token of each text, in one of a few shapes. A chunk that is too
    long begins early, and stores again the bits that are there. A row that is not needed is at position -1.

    A state cannot go back. So in a model with states no chunk begins early but a text's first, and a prompt goes on
    from the last state that was saved in its beginning: at a text's end, before a prompt's, or where two parted.
    """

    def __init__(self, decoder: PagedDecoder, texts: int, room: int) -> None:
        state_rows = 2 * texts + 1  # For each text its own and an earlier one, and one for a beginning that they share.
        self._counts = decoder.open_cache(texts, room, REWIND_TOKENS, state_rows)
        self._states = SavedStates(state_rows) if decoder.has_states else None
        self._row_inputs, self._marks = decoder.row_inputs, list[int]()  # Where the prompt's states are to be saved.
        self.session, self._whole = decoder.session, page_count(room, None)
        # These tables go round pages that are their slot's own.
        self._rings = {name: x for name, x in decoder.windows.items() if x and self._counts[name] < self._whole}
        self._users = np.zeros(texts * self._whole, np.int32)  # How many slots have each page.
        self._idle, self._busy = [*map(_Slot, range(texts))], dict[Continuation, _Slot]()  # The longest idle first.
        self._reading: tuple[Continuation, list[int]] | None = None  # With the lengths of the chunks that are left.
        self._read_tokens = 0  # Of prompts, since the texts last had a token.
        self._heights = _ladder(1, texts, 2)
        self._lengths = _ladder(1 if self._states else SHORTEST_CHUNK, min(decoder.chunk_tokens, room), 4)
        shapes = dict.fromkeys([*((x, 1) for x in self._heights[::-1]), *((1, x) for x in self._lengths[::-1])])
        self.feeds = [decoder.feed_types(*shape, self._counts) for shape in shapes]

    @property
    def has_room(self) -> bool:
        return bool(self._idle) and not self._reading  # The next prompt may begin as this one does.

    def join(self, text: Continuation) -> int:
        known = text.prompt[:-1]  # The last token is read for its logits.
        slots = [*self._idle, *(() if self._rings else self._busy.values())]
        kept, source = max(((_common_length(x.tokens, known), x) for x in slots), key=lambda pair: pair[0])
        parting = kept - kept % PAGE_KEYS if kept < len(source.tokens) else 0
        goes_on = source in self._idle and kept > 0 and (bool(self._rings) or 2 * kept >= len(source.tokens))
        slot = source if goes_on else self._idle[0]
        if kept % PAGE_KEYS and (slot is not source or self._users[source.pages[kept // PAGE_KEYS]] > 1):
            kept -= kept % PAGE_KEYS  # Only a page that is its own can take further keys.
        kept, state = self._states.latest(known[:kept]) if self._states else (kept, NO_ROW)
        self._marks = sorted({parting, len(text.prompt) - TAIL_TOKENS}) if self._states else []
        if not self._still_has_windows(source, len(text.prompt) - sum(self._chunks(kept, len(text.prompt)))):
            kept, state = 0, NO_ROW
        pages = source.pages[: page_count(kept, None)]
        self._users[slot.pages] -= 1
        self._users[pages] += 1
        slot.tokens, slot.pages, slot.furthest = text.prompt[:kept], pages, source.furthest if kept else 0
        self._idle.remove(slot)
        self._busy[text], self._reading, slot.state = slot, (text, self._chunks(kept, len(text.prompt))), state
        if self._states:
            self._states.keep_beginnings([each.tokens for each in (*self._idle, *self._busy.values())])
        return kept

    def leave(self, text: Continuation) -> None:
        self._idle.append(slot := self._busy.pop(text))
        if self._states:
            self._states.save(slot.state, slot.tokens)
        if self._reading and self._reading[0] is text:
            self._reading = None

    def step(self) -> Iterator[tuple[Continuation, Array]]:
        writing = [each for each in self._busy if each.tokens]
        if self._reading and (not writing or self._read_tokens < self._lengths[-1]):
            text, chunks = self._reading
            length = chunks.pop()
            end, self._read_tokens = len(text.prompt) - sum(chunks), (self._read_tokens + length) * bool(writing)
            slot = self._busy[text]
            logits = self._run([(slot, text.prompt[len(slot.tokens) : end])], 1, length)
            if self._states and end in self._marks:
                self._states.save(slot.state, slot.tokens)
            if not chunks:
                self._reading = None
                yield text, logits[0]
        elif writing:
            self._read_tokens, height = 0, next(each for each in self._heights if each >= len(writing))
            logits = self._run([(self._busy[each], each.tokens[-1:]) for each in writing], height, 1)
            yield from zip(writing, logits, strict=False)

    def _chunks(self, start: int, end: int) -> list[int]:
        """The lengths of the runs that read a stretch of a prompt, the last one first. One ends at each mark."""
        spans = [*pairwise([start, *(each for each in self._marks if start < each < end), end])]
        return [x for low, high in spans[::-1] for x in self._covering(high - low, not (self._states and low))]

    def _covering(self, count: int, may_begin_early: bool) -> list[int]:
        """The lengths of the runs that read so many tokens. Only the first run may be too long."""
        chunks: list[int] = []
        for length in self._lengths[::-1]:
            whole, count = divmod(count, length)
            if may_begin_early and count > (length * 3 // 4 if length > self._lengths[0] else 0):
                return [*chunks, *[length] * (whole + 1)]
            chunks += [length] * whole
        return chunks

    def _still_has_windows(self, slot: _Slot, start: int) -> bool:
        """Whether the keys that a position sees in sliding windows have not been overwritten by later ones."""
        return all(
            max(start - window + 1, 0) >= slot.furthest - self._counts[name] * PAGE_KEYS
            for name, window in self._rings.items()
        )

    def _run(self, rows: Sequence[tuple[_Slot, list[int]]], height: int, length: int) -> Array:
        """Adds tokens to each slot, and gives a row of logits for each."""
        widths = {TOKENS: length, **self._counts}
        feed: dict[str, Array] = {name: np.zeros((height, width), INT64) for name, width in widths.items()}
        feed |= {name: np.full(height, -length if name == START else NO_ROW, INT64) for name in self._row_inputs}
        for row, (slot, new) in enumerate(rows):
            slot.tokens += new
            slot.furthest, tokens = max(slot.furthest, len(slot.tokens)), slot.tokens[-length:]
            while len(slot.pages) * PAGE_KEYS < len(slot.tokens):
                slot.pages.append(int(self._users.argmin()))  # The first that is free, so that few are ever touched.
                self._users[slot.pages[-1]] = 1
            feed[TOKENS][row, -len(tokens) :], feed[START][row] = tokens, len(slot.tokens) - length
            if self._states:
                feed[OLD_ROW][row], slot.state = slot.state, self._states.next_row(slot.state)
                feed[NEW_ROW][row] = slot.state
            for name, count in self._counts.items():
                pages = range(slot.number * count, (slot.number + 1) * count) if name in self._rings else slot.pages
                feed[name][row, : len(pages)] = pages
        return self.session.run(feed)[LOGITS].reshape(height, -1)


def _ladder(least: int, most: int, ratio: int) -> list[int]:
    """Sizes that rise by a ratio, and end with `most`."""
    return [*(size for power in range(most.bit_length()) if (size := least * ratio**power) < most), most]


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (at for at, (x, y) in enumerate(zip(first, second, strict=False)) if x != y)
    return next(differing, min(len(first), len(second)))
