"""Shrinking a large colour JPEG as its rows are decoded, so that the whole picture is never in memory."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable
from typing import Any, BinaryIO

from holdall.data.images.picture_modes import flattened
from holdall.data.images.preprocessor import Size

_PIXEL_BYTES = 4  # Pillow sets the fourth to 255, which shows how far the decoder has come.
_READ_BYTES = 4096
_STRIP_ROWS = 32
_REACH = 3  # Of the widest filter, to either side, in pixels of the smaller picture.


class _WatchedFile:
    """A file that is read in small pieces, with a call before each."""

    def __init__(self, file: BinaryIO, call: Callable[[], None]) -> None:
        self._file, self._call = file, call
        self.seek, self.close = file.seek, file.close

    def read(self, nbytes: int) -> bytes:
        self._call()
        return self._file.read(min(nbytes, _READ_BYTES))


def _decode(picture: Any, take: Callable[[Any, int], int]) -> None:
    """Decodes into pages that are given back on the way.

    `take` gets the picture and the count of its finished rows, and answers with the first row that it still needs.
    """
    from PIL import Image

    row_bytes, height, finished = _PIXEL_BYTES * picture.width, picture.height, 0
    pages = mmap.mmap(-1, row_bytes * height, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    canvas = Image.frombuffer("RGBX", picture.size, pages, "raw", "RGBX", 0, 1)  # type: ignore[arg-type]

    def advance() -> None:
        nonlocal finished
        before = finished
        while finished < height and pages[finished * row_bytes + _PIXEL_BYTES - 1]:
            finished += 1
        if finished > before and (used_pages := take(canvas, finished) * row_bytes // mmap.PAGESIZE):
            pages.madvise(mmap.MADV_DONTNEED, 0, used_pages * mmap.PAGESIZE)

    picture.im, picture.fp = canvas.im, _WatchedFile(picture.fp, advance)
    picture.load()
    take(picture, height)  # Not the canvas, which would be black if Pillow had chosen memory of its own.


def share_at_once(picture: Any) -> float:
    """Decodes a picture, and gives the largest share of its rows that came together.

    It is 1 for a progressive file, and large for one whose data ends early.
    """
    most = last = 0

    def take(_: Any, finished: int) -> int:
        nonlocal most, last
        most, last = max(most, finished - last), finished
        return finished

    _decode(picture, take)
    return float(most / picture.height)


def most_pixels(whole: Size, size: Size, share: float) -> int:
    """How many `shrunk` holds at once beside its result, where that share of the rows comes together."""
    strip = _STRIP_ROWS + (2 * _REACH + 1) * math.ceil(whole[1] / size[1]) + 2
    return whole[0] * (min(math.ceil(share * whole[1]) + strip, whole[1]) + 2 * min(strip, whole[1]))


def shrunk(picture: Any, mode: str, size: Size, resample: int, sides: tuple[float, float]) -> Any:
    """Decodes a picture, with what lies between a left and a right side resized to a width, or else to a height."""
    from PIL import Image

    result, (width, height), done = Image.new(mode, size), picture.size, 0
    scale = height / size[1]
    reach, rows = (_REACH * max(scale, 1) if scale != 1 else 0), math.ceil(_STRIP_ROWS / scale)

    def take(canvas: Any, finished: int) -> int:
        nonlocal done
        while True:
            end = min(done + rows, size[1])
            top, bottom = max(int(done * scale - reach), 0), min(math.ceil(end * scale + reach), height)
            if end == done or bottom > finished:
                return top
            strip = flattened(canvas.crop((0, top, width, bottom)).convert("RGB"), mode)
            box = sides[0], done * scale - top, sides[1], min(end * scale, height) - top
            strip = strip.resize((size[0], end - done), resample, box)
            result.paste(strip, (0, done))
            done = end

    _decode(picture, take)
    return result
