"""Decoding one picture, and the memory that takes."""

from __future__ import annotations

import math
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from holdall.data.preprocessor import Preprocessor, Size
from holdall.errors import InputError
from holdall.extras import require
from holdall.ir.types import Array

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP")  # Some of Pillow's others start programs.
_END_MARKS = {"JPEG": b"\xff\xd9", "PNG": b"IEND"}
_TAIL_BYTES = 4096
_DRAFT_MARGIN = 2  # A JPEG is decoded at no less than this many times the size that it is resized to.
_PIXEL_BYTES = 4
_DECODER_BYTES = 3 << 20
_WHOLE_COPIES = {"WEBP": 4, "TIFF": 2}  # What these decoders hold at once. The others fill the picture row by row.
_ORIENTATION = 0x0112
_TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # From EXIF's orientation to Pillow's transposition.
_SIDEWAYS = (2, 4, 5, 6)


class Survey(NamedTuple):
    decoding_bytes: int
    checksum: int  # Of the file's size and its last bytes.


class Pictures:
    def __init__(self, preprocessor: Preprocessor, channels: int) -> None:
        self._library = require("PIL.Image", "images", "reading images")
        self._preprocessor, self._mode = preprocessor, "RGB" if channels == 3 else "L"

    @contextmanager
    def _opened(self, path: str) -> Iterator[Any]:
        try:
            with warnings.catch_warnings(action="ignore"), self._library.open(path, formats=_FORMATS) as picture:
                yield picture
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds.
            reason = "it is damaged, or no picture" if "cannot identify" in str(error) else str(error)[:200]
            raise InputError(f"cannot read {path!r}: {reason}; replace or remove it") from None

    def _drafted(self, picture: Any) -> tuple[Size, int | None]:
        """The size to resize to, and the turn that then sets it upright. A large JPEG is told to decode smaller."""
        # Asking a PNG that has shown no EXIF would decode all of it.
        has_exif = "exif" in picture.info
        turn = _TURNS.get(picture.getexif().get(_ORIENTATION)) if has_exif and picture.format != "TIFF" else None
        order = -1 if turn in _SIDEWAYS else 1
        width, height = self._preprocessor.resized_size(picture.size[::order])[::order]
        picture.draft(None, (width * _DRAFT_MARGIN, height * _DRAFT_MARGIN))
        return (width, height), turn

    def survey(self, path: str) -> Survey:
        """Reads only the two ends of the file, unless the last looks cut short."""
        with self._opened(path) as picture, open(path, "rb") as file:
            nbytes = file.seek(0, os.SEEK_END)
            tail = os.pread(file.fileno(), _TAIL_BYTES, max(nbytes - _TAIL_BYTES, 0))
            coefficients = _coefficient_bytes(picture)
            size, _ = self._drafted(picture)
            copies = _WHOLE_COPIES.get(picture.format, 1) + (picture.mode != self._mode)
            pixels = copies * math.prod(picture.size) + size[0] * picture.size[1] + 3 * math.prod(size)
            held = nbytes * 2 if picture.format in _WHOLE_COPIES else 0
            if picture.format in _END_MARKS and _END_MARKS[picture.format] not in tail:
                (picture.verify if picture.format == "PNG" else picture.load)()
        return Survey(_DECODER_BYTES + coefficients + held + _PIXEL_BYTES * pixels, zlib.crc32(tail, nbytes))

    def read(self, path: str) -> Array:
        """As [height, width, channels]."""
        with self._opened(path) as opened:
            size, turn = self._drafted(opened)
            picture = opened.point(lambda level: level / 257) if opened.mode.startswith("I;16") else opened
            picture = picture if picture.mode == self._mode else picture.convert(self._mode)
            picture = picture.resize(size, self._preprocessor.resample)
            picture = picture if turn is None else picture.transpose(turn)
            pixels = np.asarray(picture.crop(self._preprocessor.crop_box(picture.size)))
        return self._preprocessor.scaled(np.atleast_3d(pixels))


def _coefficient_bytes(picture: Any) -> int:
    """A progressive JPEG keeps two bytes for each sample of the full picture, however small it is decoded."""
    if not picture.info.get("progressive"):
        return 0
    samples = [across * down for _, across, down, _ in picture.layer]
    return int(2 * (picture.width + 32) * (picture.height + 32) * sum(samples) // max(samples))
