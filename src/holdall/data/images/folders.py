"""Pictures as examples: a folder with a folder for each class, or, to be run, any folder or one file."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from holdall import _native
from holdall.api.model import Model, with_metadata
from holdall.base.errors import InputError
from holdall.data import suffixes
from holdall.data.examples import BatchType, Examples, Origin, digest
from holdall.data.images.augmentation import Augmentation
from holdall.data.images.pictures import BadPicture, Pictures
from holdall.data.images.preprocessor import Size
from holdall.data.images.preprocessor_config import USE_ARRAYS, declares_preprocessor, read_preprocessor, usual_settings
from holdall.data.labels import Labels
from holdall.data.request import Request
from holdall.data.text.records import Records
from holdall.description.signature import LABELS
from holdall.formats.dispatch import family_of
from holdall.formats.transformers.companions import PREPROCESSOR
from holdall.ir.types import FLOAT32, Array, TensorType, show_types

_LITTER = ("thumbs.db", "desktop.ini", "__macosx")
# A picture that cannot be read is a bad row. Taken for litter, it could make a whole class vanish.
_PICTURE_SUFFIXES = (
    *suffixes.IMAGES,
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".j2k", ".svg", ".psd", ".tga", ".pcx", ".qoi", ".exr", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)
_LARGE_BYTES = 8 << 20
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


class ImageExamples(Examples):
    """The pictures of a folder or one file, decoded as their batch is read."""

    can_augment = True

    def __init__(self, request: Request) -> None:
        is_folder = os.path.isdir(request.path)
        self._root = request.path if is_folder else os.path.dirname(request.path)
        self._skipped, self._first_skipped = 0, ""
        self._skips_bad, self._bad, self._first_bad = request.skip_bad_rows, 0, ""
        source = self._fit_model(request)
        self._records, self._checksum = Records(repr(request.path), request.scratch_dir), 0
        names = self._walk("", ()) if is_folder else [os.path.basename(request.path)]
        self._labels = self._add_classes(request, names) if request.is_training else None
        for name in () if request.is_training else names:
            self._add(name)
        if not self._records.count or not self._size:
            wanted = "a folder of pictures for each class" if request.is_training else "pictures"
            found = f"only {self._bad:,} bad one(s), such as {self._first_bad}" if self._bad else "none"
            raise InputError(f"{request.path!r} should hold {wanted} ({', '.join(suffixes.IMAGES)}), but has {found}")
        sides = self._size[::-1]
        self._shape = (*sides, self._channels) if self._is_channels_last else (self._channels, *sides)
        self.count, self.notes = self._records.count, [source]
        if self._skipped:
            kind = "no pictures" + ", or in no class's folder" * request.is_training
            self.notes.append(f"leaving out {self._skipped:,} file(s) that are {kind}, such as {self._first_skipped}")
        if self._bad:
            self.notes.append(f"left out {self._bad:,} bad picture(s), such as {self._first_bad}")
        if self._labels:
            self._adopt(self._labels)

    def _fit_model(self, request: Request) -> str:
        inputs = request.model.inputs
        self._name, (dtype, shape) = next(iter(inputs.items()), ("", TensorType(FLOAT32, ())))
        if len(inputs) != 1 or dtype.kind != "f" or len(shape) != 4:
            expected = show_types(inputs)
            kind = "a folder, which should hold pictures" if os.path.isdir(request.path) else "a picture"
            raise InputError(f"{request.path!r} is {kind}, but the model takes {expected}; name a file of such data")
        self._is_channels_last = shape[1] not in (1, 3) and shape[3] in (1, 3)
        height, width, channels = shape[1:] if self._is_channels_last else (*shape[2:], shape[1])
        if isinstance(channels, int) and channels not in (1, 3):
            raise InputError(f"the model takes {channels} channels, but pictures have 1 or 3; give it a .npz file")
        self._channels = 1 if channels == 1 else 3
        self._fixed = width, height
        fixed = (width, height) if isinstance(width, int) and isinstance(height, int) else None
        model, self._chosen = request.model, {}
        # Training teaches a model the steps that it is given. Any other job would be wrong with a guess.
        is_taught = request.is_training and not request.keeps_head and family_of(model.source) is None
        if is_taught and not declares_preprocessor(model.metadata):
            self._chosen = {PREPROCESSOR: json.dumps(usual_settings(self._channels, fixed))}
        files = model.metadata.changed(self._chosen)
        self._preprocessor, source, self._size_keys = read_preprocessor(files, self._channels, fixed)
        self._pictures = Pictures(self._preprocessor, self._channels)
        self._size: Size | None = None
        if not self._chosen:
            return source
        usual = "ImageNet's crop and colours" if self._channels == 3 else "grey from 0 to 1"
        return f"preprocessor: the model has no {PREPROCESSOR}, so it is trained on {usual}, and saved with that file"

    def recorded_in(self, model: Model) -> Model:
        return with_metadata(model, self._chosen)

    def _walk(self, folder: str, above: Sequence[str]) -> Iterator[str]:
        """Paths from the root, in the same order on every system. `above` keeps a link from leading round and round."""
        real = os.path.realpath(os.path.join(self._root, folder))
        try:
            names = [] if real in above else sorted(os.listdir(real))
        except OSError as error:
            raise InputError(f"cannot read {os.path.join(self._root, folder)!r}: {error.strerror}") from None
        for name in names:
            path = os.path.join(folder, name)
            if name.startswith(".") or name.lower() in _LITTER:
                continue
            if os.path.isdir(os.path.join(real, name)):
                yield from self._walk(path, [*above, real])
            elif name.lower().endswith(_PICTURE_SUFFIXES) or self._pictures.is_picture(os.path.join(real, name)):
                yield path
            else:
                self._skip(path)

    def _skip(self, name: str) -> None:
        self._skipped, self._first_skipped = self._skipped + 1, self._first_skipped or name

    def _add(self, name: str) -> bool:
        """Checks a picture and records it. Returns whether it is used."""
        path = os.path.join(self._root, name)
        try:
            inspection = self._pictures.inspect(path, is_thorough=self._skips_bad)
        except BadPicture as error:
            if not self._skips_bad:
                raise InputError(f"{error} (--skip-bad-rows leaves such pictures out)") from None
            self._bad, self._first_bad = self._bad + 1, self._first_bad or f"{name}: {error.reason}"
            return False
        self._require_size(path, inspection.size)
        self._records.append([name])
        self._checksum = zlib.crc32(inspection.checksum.to_bytes(4), self._checksum)
        self.reading_bytes = max(self.reading_bytes, inspection.decoding_bytes)
        return True

    def _require_size(self, path: str, size: Size) -> None:
        """Refuses a picture that comes out at another size than the first, since a batch has only one."""
        padded = self._preprocessor.padded
        result = padded or size
        self._size = self._size or result
        if size[0] > result[0] or size[1] > result[1]:
            problem = f"it is to be padded to {result[0]}x{result[1]}"
        elif any(isinstance(side, int) and side != own for side, own in zip(self._fixed, result, strict=True)):
            problem, size = f"the model takes {self._fixed[0]}x{self._fixed[1]}", result
        elif result != self._size:
            problem = f"those before it become {self._size[0]}x{self._size[1]}, and all need one size"
        else:
            return
        raise InputError(
            f"{path!r} becomes {size[0]}x{size[1]} pixels with {self._size_keys}, but {problem}; "
            f'give the file a "size" with a height and a width, make the pictures alike, or {USE_ARRAYS}'
        )

    def _add_classes(self, request: Request, names: Iterable[str]) -> Labels:
        labels = Labels(request, "folder", lambda _, problem: InputError(f"in {request.path!r}, {problem}"))
        for name in names:
            label, *inside = name.split(os.sep)
            if label.lower() in _SPLITS and len(inside) > 1:
                raise InputError(
                    f"{request.path!r} holds the parts of a data set, not its classes; "
                    f"name the one to train on, such as {os.path.join(request.path, 'train')!r}"
                )
            if not inside:
                self._skip(name)
            elif self._add(name):
                labels.add(label, 0)
        return labels

    def types(self, size: int) -> list[BatchType]:
        labels = {LABELS: self._labels.type(size)} if self._labels else {}
        return [{self._name: TensorType(FLOAT32, (size, *self._shape)), **labels}]

    def read(self, rows: Sequence[int]) -> dict[str, Array]:
        return self._read(rows, [None] * len(rows))

    def augmented(self, rows: Sequence[int], seed: str) -> dict[str, Array]:
        return self._read(rows, [Augmentation.drawn(f"{seed} {row}") for row in rows])

    def _read(self, rows: Sequence[int], augmentations: Sequence[Augmentation | None]) -> dict[str, Array]:
        names, batch = [self._records[row][0] for row in rows], np.empty((len(rows), *self._shape), FLOAT32)
        for target, name, augmentation in zip(batch, names, augmentations, strict=True):
            pixels = self._pictures.read(path := os.path.join(self._root, name), augmentation)
            if self.reading_bytes > _LARGE_BYTES:  # Or the next one may be put beside the hole that this one has left.
                _native.trim_heap()
            if pixels.shape[1::-1] != self._size:
                raise BadPicture(path, "its size has changed since it was checked")
            target[:] = pixels if self._is_channels_last else pixels.transpose(2, 0, 1)
        return {self._name: batch} | ({LABELS: self._encoded(rows)} if self._labels else {})

    def _encoded(self, rows: Sequence[int]) -> Array:
        assert self._labels
        return self._labels.encode([self._records[row][0].split(os.sep)[0] for row in rows])

    def labels(self, rows: Sequence[int]) -> Array:
        return self._encoded(rows).reshape(-1)

    def origin(self, row: int) -> Origin:
        path = os.path.join(self._root, self._records[row][0])
        return Origin("file", path, path)

    def fingerprint(self) -> str:
        steps = self._preprocessor, *self._preprocessor.rare_steps
        return digest(self._records.checksums, self._checksum, *steps, self.loss, self.class_names)
