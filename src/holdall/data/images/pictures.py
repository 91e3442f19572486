"""Decoding one picture, and the memory that takes."""

from __future__ import annotations

import math
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from holdall.base.errors import InputError, first_line
from holdall.base.extras import require
from holdall.data.images import jpeg_strips
from holdall.data.images.augmentation import Augmentation, Box
from holdall.data.images.picture_modes import flattened, has_no_declared_white, is_flat, white_level
from holdall.data.images.preprocessor import Preprocessor, Size
from holdall.ir.types import Array

T = TypeVar("T")

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Some of Pillow's others start programs.
_JPEG = ("JPEG", "MPO")  # The second is what Pillow calls a camera's JPEG with a preview in it.
_JPEG_END = b"\xff\xd9"
_TAIL_BYTES = 4096
_MOST_WHOLE_PIXELS = 1 << 21  # A larger JPEG is shrunk as it is decoded.
_RIBBON = 100  # Pillow resizes a picture that is so many times as high as wide in another order.
_SAMPLING_FILTERS = (0, 4)  # Nearest and box, whose results depend on just where each pixel lies.
_MOST_RESIZED_PIXELS = 1 << 28
_MOST_TRIAL_BYTES = 16 << 20  # Inspecting comes before the budget is checked, so it decodes no more unasked.
_PIXEL_BYTES = 4
_DECODER_BYTES = 3 << 20
_WHOLE_COPIES = {"WEBP": 4, "TIFF": 2}  # What these decoders hold at once. The others fill the picture row by row.
_ORIENTATION = 0x0112
_TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # From EXIF's orientation to Pillow's transposition.
_SIDEWAYS = (2, 4, 5, 6)


class BadPicture(InputError):
    """A file that cannot be used as a picture."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"cannot read {path!r}: {reason}; replace or remove it")
        self.path, self.reason = path, reason


class Inspection(NamedTuple):
    size: Size  # After resizing and cropping.
    decoding_bytes: int
    checksum: int  # Of the file's size and its last bytes.


class _Decoding(NamedTuple):
    resized: Size  # Upright.
    transposition: int | None  # What sets the picture upright.
    box: Box | None = None  # The part to resize before turning: a random crop, or what a first pass has left.
    is_in_strips: bool = False


class Pictures:
    """Checks and decodes picture files for one preprocessor."""

    def __init__(self, preprocessor: Preprocessor, channels: int) -> None:
        self._library = require("PIL.Image", "images", "reading images")
        self._preprocessor, self._mode = preprocessor, "RGB" if channels == 3 else "L"

    @contextmanager
    def _opened(self, path: str) -> Iterator[Any]:
        if os.path.exists(path) and not os.path.isfile(path):  # Opening a pipe would wait for ever.
            raise BadPicture(path, "it is no regular file")
        try:
            with warnings.catch_warnings(action="ignore"), self._library.open(path, formats=_FORMATS) as picture:
                yield picture
        except MemoryError:
            raise
        except self._library.UnidentifiedImageError:
            raise BadPicture(path, "it is damaged, or no JPEG, PNG, BMP, GIF, TIFF, WebP or PNM picture") from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise BadPicture(path, getattr(error, "strerror", None) or first_line(error)) from None

    def is_picture(self, path: str) -> bool:
        """Whether a file begins as a picture, whatever its name."""
        try:
            with self._opened(path):
                return True
        except BadPicture:
            return False

    def _prepare(self, picture: Any) -> _Decoding:
        """Decides how to decode a picture."""
        # A PNG's own method would decode all of it, to look for EXIF data at the end. Pillow turns a TIFF itself.
        turn = None if picture.format == "TIFF" else _TURNS.get(self._library.Image.getexif(picture).get(_ORIENTATION))
        resized = self._preprocessor.resized_size(_turned(picture.size, turn))
        if not 0 < math.prod(resized) <= _MOST_RESIZED_PIXELS:
            raise ValueError(
                f"it is {picture.width}x{picture.height}, and would be resized to {resized[0]}x{resized[1]}"
            )
        is_photo = picture.format in _JPEG and picture.mode == "RGB" and math.prod(picture.size) > _MOST_WHOLE_PIXELS
        is_smooth = self._preprocessor.resample not in _SAMPLING_FILTERS and not self._preprocessor.resizes_floats
        is_ribbon = max(picture.size) > _RIBBON * min(picture.size)
        return _Decoding(resized, turn, is_in_strips=is_photo and is_smooth and not is_ribbon)

    def inspect(self, path: str, is_thorough: bool = False) -> Inspection:
        """Measures a picture, and looks for damage where that takes little memory, or everywhere if it is thorough."""
        with self._opened(path) as picture, open(path, "rb") as file:
            nbytes = file.seek(0, os.SEEK_END)
            tail = os.pread(file.fileno(), _TAIL_BYTES, max(nbytes - _TAIL_BYTES, 0))
            if picture.format == "PNG" and b"eXIf" in tail and "exif" not in picture.info:
                picture.load()
            kind, whole, decoding = picture.format, math.prod(picture.size), self._prepare(picture)
            if has_no_declared_white(picture):
                white_level(picture)
            held = _coefficient_bytes(picture) + (nbytes * 2 if kind in _WHOLE_COPIES else 0)
            share = 1.0
            if kind in _JPEG and (is_thorough or _JPEG_END not in tail or held + whole // 16 <= _MOST_TRIAL_BYTES):
                share = self._tried_small(path, decoding)
            decoding_bytes = _DECODER_BYTES + held + _PIXEL_BYTES * self._most_pixels(picture, decoding, share)
            if kind not in _JPEG and (is_thorough or (kind != "PNG" and decoding_bytes <= _MOST_TRIAL_BYTES)):
                picture.load()
        if kind == "PNG":  # Its checksums cover every byte, and the decoder does not look at them.
            with self._opened(path) as picture:
                picture.verify()
        return Inspection(self._preprocessor.cropped or decoding.resized, decoding_bytes, zlib.crc32(tail, nbytes))

    def _tried_small(self, path: str, decoding: _Decoding) -> float:
        """Decodes a JPEG at an eighth of its size, and gives the share of its rows that are in memory together."""
        with self._opened(path) as picture:
            picture.draft(None, (1, 1))
            if decoding.is_in_strips:
                return jpeg_strips.share_at_once(picture)
            picture.load()
            return 1.0

    def _most_pixels(self, picture: Any, decoding: _Decoding, share: float) -> int:
        """How many `read` holds at once, in all its copies."""
        turn, narrowed = decoding.transposition, _first_pass(picture.size, decoding)
        if decoding.is_in_strips:
            resizing = jpeg_strips.most_pixels(picture.size, narrowed, share)
        elif is_flat(picture, "L") and picture.format not in _WHOLE_COPIES and not self._preprocessor.resizes_floats:
            resizing = (1 + (turn is not None)) * math.prod(picture.size) // _PIXEL_BYTES
        else:
            copies = _WHOLE_COPIES.get(picture.format, 1) + (not is_flat(picture, self._mode)) + (turn is not None)
            resizing = (copies + 2 * self._preprocessor.resizes_floats) * math.prod(picture.size)
        resizing += max(math.prod(narrowed), _turned(decoding.resized, turn)[0] * picture.height)
        resizing += 2 * math.prod(decoding.resized)
        cropped = math.prod(self._preprocessor.cropped or decoding.resized)
        floats = 3 * (cropped + math.prod(self._preprocessor.padded or (0,)))  # Three to a pixel.
        if self._preprocessor.resizes_floats:
            return int(resizing + 2 * cropped + floats)
        return int(2 * cropped + max(resizing, floats))

    def read(self, path: str, augmentation: Augmentation | None = None) -> Array:
        """The model's input for a picture, as [height, width, channels]."""
        levels = self._levels(path, augmentation)
        return self._preprocessor.finished(levels[:, ::-1] if augmentation and augmentation.is_flipped else levels)

    def _levels(self, path: str, augmentation: Augmentation | None) -> Array:
        """A picture's levels at the model's size. The whole picture is freed before those become floats."""
        with self._opened(path) as opened:
            if opened.format == "PNG":
                opened.load()  # For EXIF data at its end.
            decoding = self._prepare(opened)
            if decoding.is_in_strips:
                picture, decoding = self._in_strips(opened, self._cropping(opened, decoding, augmentation))
            else:
                opened.load()
                picture = opened if is_flat(opened, "L") else flattened(opened, self._mode)  # Grey is spread last.
                decoding = self._cropping(picture, decoding, augmentation)
            if self._preprocessor.resizes_floats:
                bands = (picture.getchannel(band).convert("F") for band in picture.getbands())
                return np.dstack([self._resized_and_cropped(band, decoding) for band in bands])
            return np.atleast_3d(self._resized_and_cropped(picture, decoding))

    def _in_strips(self, picture: Any, decoding: _Decoding) -> tuple[Any, _Decoding]:
        """Takes the first of a resizing's two passes while decoding, and gives what is left to do."""
        left, top, right, bottom = decoding.box or (0, 0, *picture.size)
        size = _first_pass(picture.size, decoding)
        narrowed = jpeg_strips.shrunk(picture, self._mode, size, self._preprocessor.resample, (left, right))
        return narrowed, decoding._replace(box=(0, top, size[0], bottom) if decoding.box else (0, 0, *size))

    def _cropping(self, picture: Any, decoding: _Decoding, augmentation: Augmentation | None) -> _Decoding:
        """Resizes a random crop straight to the model's size, with the proportions that the whole picture would get."""
        if not augmentation:
            return decoding
        (width, height), turn = decoding.resized, decoding.transposition
        most = self._preprocessor.cropped or (width, height)
        size = min(width, most[0]), min(height, most[1])
        seen = _turned((size[0] / width, size[1] / height), turn)
        return _Decoding(size, turn, augmentation.window(picture.size, seen))

    def _resized_and_cropped(self, picture: Any, decoding: _Decoding) -> Array:
        (size, turn, box, _), resample = decoding, self._preprocessor.resample
        if box:  # Turning last saves a copy, but on its side a picture would get the two passes in the other order.
            picture = picture.resize(_turned(size, turn), resample, box)
        picture = picture if turn is None else picture.transpose(turn)
        picture = picture if picture.size == size else picture.resize(size, resample)
        return np.asarray(picture.crop(self._preprocessor.crop_box(size)))


def _turned(size: tuple[T, T], transposition: int | None) -> tuple[T, T]:
    return size[::-1] if transposition in _SIDEWAYS else size


def _first_pass(size: Size, decoding: _Decoding) -> Size:
    """A picture's size after Pillow's first pass, which runs across it: upright, or as it is stored for a crop."""
    resized = _turned(decoding.resized, decoding.transposition)
    return (size[0], resized[1]) if decoding.transposition in _SIDEWAYS and not decoding.box else (resized[0], size[1])


def _coefficient_bytes(picture: Any) -> int:
    """The memory for a progressive JPEG's coefficients, at two bytes a sample."""
    if not picture.info.get("progressive"):
        return 0
    samples = [across * down for _, across, down, _ in picture.layer]
    return int(2 * (picture.width + 32) * (picture.height + 32) * sum(samples) // max(samples))
