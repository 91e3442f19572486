"""Array files: .npy, .npz and .safetensors. Opening one reads only its headers, and nothing is ever unpickled."""

from __future__ import annotations

import io
import itertools
import math
import os
import stat
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from holdall.base.errors import InputError, ModelError, first_line
from holdall.io import file_signatures, safetensors
from holdall.io.atomic import atomic_write
from holdall.io.payloads import Payload
from holdall.io.spool import Spool
from holdall.ir.types import FLOAT32, Array, DType, ValueType, show_shape
from holdall.ir.weights import CHUNK_BYTES, FileWeight, OpenFile

_NPY_MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 10_000  # The limit of NumPy.
_MOST_DEFLATION = 1032  # The limit of that method.
MOST_ARRAYS = 10_000  # In one file. Opening each takes time, and memory that no budget has planned.
_MOST_INDEX_BYTES = 2 << 20  # Of an archive's list of members: room for so many names of 130 characters.
_BLOCK_ROWS = 1 << 14  # So many rows are gathered at a time, so that their bookkeeping stays small.
_WINDOW_BYTES = 64 << 10  # The rows that lie in one such stretch of a file are fetched by one read.
# What the standard readers raise for bytes that they cannot parse.
_PARSE_ERRORS = (
    *(ValueError, TypeError, LookupError, EOFError, OSError, RuntimeError, SyntaxError, OverflowError),
    *(struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ModelError as error:  # It names the file and the way out already.
        raise InputError(str(error)) from None
    except _PARSE_ERRORS as error:
        raise InputError(f"{where} is damaged or cut short ({first_line(error)}); make or copy it again") from error


class _Stored(NamedTuple):
    """How an array lies in its file."""

    dtype: DType
    shape: tuple[int, ...]
    fortran: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ArraySource:
    """An array that stays in its file. `dtype` is in this machine's byte order, and bfloat16 is read as float32."""

    def __init__(
        self,
        where: str,
        stored: _Stored,
        place: tuple[OpenFile, int] | None,
        stream: Callable[[], Iterable[bytes]] | None = None,
        scratch_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        """Describes an array that lies at `place` unless compressed. `stream` gives its bytes, and checks them."""
        if stored.dtype.hasobject:
            raise InputError(
                f"{where} holds Python objects, which are never unpickled; save numbers, padded to one length"
            )
        if stored.dtype.subdtype or stored.dtype.itemsize == 0:
            raise ValueError(f"no array has the element type {stored.dtype}")
        self.dtype: DType = FLOAT32 if stored.dtype == safetensors.BFLOAT16 else stored.dtype.newbyteorder("=")
        self.shape = stored.shape
        np.empty(self.shape, self.dtype if 0 in self.shape else [])  # Raises for a shape that no array can have.
        self._where, self._stored, self._place, self._stream = where, stored, place, stream
        self._scratch_dir = scratch_dir
        self._by_example: tuple[OpenFile, int] | None = None

    @classmethod
    def in_file(cls, file: OpenFile, dtype: DType, shape: tuple[int, ...]) -> ArraySource:
        """The array whose numbers are all that a file holds."""
        return cls(repr(file.path), _Stored(dtype, shape), (file, 0))

    def full_like(self, number: int) -> ArraySource:
        """An array of one number, with this one's type and shape."""
        stored, item = _Stored(self.dtype, self.shape), np.array(number, self.dtype).tobytes()

        def stream() -> Iterator[bytes]:
            return (item * (min(_WINDOW_BYTES, left) // len(item)) for left in range(stored.nbytes, 0, -_WINDOW_BYTES))

        return ArraySource(self._where, stored, None, stream, self._scratch_dir)

    def read(self) -> Array:
        """The whole array."""
        raw, done = np.empty(self._stored.nbytes, np.uint8), 0
        for chunk in self.chunks():
            raw[done : done + len(chunk)] = np.frombuffer(chunk, np.uint8)
            done += len(chunk)
        return self._converted(
            np.ndarray(self.shape, self._stored.dtype, raw, order="F" if self._stored.fortran else "C")
        )

    def chunks(self) -> Iterator[bytes | memoryview]:
        """The bytes as they are stored. Each chunk is valid until the next is asked for."""
        with _reading(self._where):
            if self._stream:
                yield from self._stream()
            elif self._place:
                yield from FileWeight(*self._place, ValueType(np.dtype(np.uint8), (self._stored.nbytes,))).chunks()

    def rows(self, indices: Sequence[int] | Array) -> Array:
        """The examples at these positions of the first axis. Nothing else becomes resident."""
        if not self.shape or (len(indices) and not 0 <= np.min(indices) <= np.max(indices) < self.shape[0]):
            raise InputError(f"{self._where} has shape {show_shape(self.shape)}, which lacks the rows asked for")
        rows = np.empty((len(indices), *self.shape[1:]), self.dtype)
        if rows.size:
            is_as_stored = self.dtype == self._stored.dtype and not self._stored.fortran
            step = _BLOCK_ROWS if is_as_stored else min(max(CHUNK_BYTES // rows[:1].nbytes, 1), _BLOCK_ROWS)
            for start in range(0, len(rows), step):
                block, positions = rows[start : start + step], np.asarray(indices[start : start + step], np.int64)
                if is_as_stored:
                    self._gather(positions, block.reshape(len(block), -1).view(np.uint8))
                else:
                    block[:] = self._converted_rows(positions)
        return rows

    def _converted_rows(self, positions: Array) -> Array:
        example = self.shape[1:]
        raw = np.empty((len(positions), math.prod(example) * self._stored.dtype.itemsize), np.uint8)
        self._gather(positions, raw)
        if not self._stored.fortran:
            return self._converted(np.ndarray((len(positions), *example), self._stored.dtype, raw))
        columns = np.ndarray((*example, len(positions)), self._stored.dtype, raw, order="F")
        return self._converted(np.moveaxis(columns, -1, 0))

    def _gather(self, positions: Array, raw: Array) -> None:
        """Fills each row of a uint8 matrix with the example at its position."""
        file, start = self._by_example = self._by_example or self._laid_out()
        row_bytes, order = raw.shape[1], positions.argsort(kind="stable")
        ascending = positions[order]
        windows = ascending // max(_WINDOW_BYTES // row_bytes, 1)
        ends = [*(np.flatnonzero(windows[1:] != windows[:-1]) + 1).tolist(), len(order)]
        with _reading(self._where):
            for begin, end in itertools.pairwise([0, *ends]):
                first, last = int(ascending[begin]), int(ascending[end - 1])
                if first == last:
                    file.read_into(row := raw[order[begin]], start + first * row_bytes)
                    for index in order[begin + 1 : end]:
                        raw[index] = row
                else:
                    window = np.empty((last + 1 - first, row_bytes), np.uint8)
                    file.read_into(window.reshape(-1), start + first * row_bytes)
                    for part in range(begin, end, len(window)):  # A row may be asked for many times.
                        chosen = slice(part, min(part + len(window), end))
                        raw[order[chosen]] = window[ascending[chosen] - first]

    def _converted(self, array: Array) -> Array:
        if array.dtype == safetensors.BFLOAT16:
            bits = array["upper_half"].astype(np.uint32)
            bits <<= 16
            return bits.view(FLOAT32)
        return np.asarray(array, self.dtype, order="C")

    def _laid_out(self) -> tuple[OpenFile, int]:
        """A place where each example's bytes are together, which may take a temporary copy."""
        file, start = self._place or (self._spooled(self._inflated()), 0)
        if not self._stored.fortran:
            return file, start
        matrix = ValueType(self._stored.dtype, (math.prod(self.shape[1:]), self.shape[0]))
        return self._spooled(Payload(FileWeight(file, start, matrix), transposed=True).runs()), 0

    def _inflated(self) -> Iterator[tuple[int, Array]]:
        assert self._stream is not None
        with _reading(self._where):
            for index, chunk in enumerate(self._stream()):
                yield index * CHUNK_BYTES, np.frombuffer(chunk, np.uint8)

    def _spooled(self, runs: Iterable[tuple[int, Array]]) -> OpenFile:
        return Spool(self._where, self._scratch_dir).write_runs(runs)


def open_arrays(
    path: str | os.PathLike[str], scratch_dir: str | os.PathLike[str] | None = None
) -> Mapping[str, ArraySource]:
    """The arrays of a file, by name; that of a .npy file is "". Rows that must be unpacked go to `scratch_dir`."""
    where = repr(os.fspath(path))
    try:
        file = OpenFile(path)
    except OSError as error:
        raise InputError(f"cannot open {where}: {error.strerror}") from None
    if not stat.S_ISREG(file.watch().st_mode):
        raise InputError(f"{where} is a folder, a pipe or a device; name a .npz, .npy or .safetensors file")
    with _reading(where):
        head = os.pread(file.descriptor, 9, 0)
        if head.startswith(_NPY_MAGIC):
            with open(file.descriptor, "rb", closefd=False) as stream:
                stored = _npy_header(stream, file.size)
                return {"": ArraySource(where, stored, (file, stream.tell()), scratch_dir=scratch_dir)}
        if safetensors.is_safetensors(file):
            return _safetensors(file, where)
        if head.startswith(b"PK") and (sources := _npz(file, _archive(file, where), where, scratch_dir)):
            return sources
    verdict = "an archive with no NumPy arrays" if head.startswith(b"PK") else "no .npz, .npy or .safetensors file"
    raise InputError(f"{where} {file_signatures.what_it_is(file, verdict, 'write the arrays with np.savez')}")


def _too_many(where: str, found: str) -> InputError:
    return InputError(
        f"{where} has {found}, and a file may hold at most {MOST_ARRAYS:,} arrays; "
        "stack the examples along the first axis of one array for each input (np.stack)"
    )


def _archive(file: OpenFile, where: str) -> zipfile.ZipFile:
    class Bounded(io.BufferedReader):
        """A reader that refuses a huge list of members, which `zipfile` would read whole and make objects of."""

        def read(self, size: int | None = -1, /) -> bytes:
            if size is not None and size > _MOST_INDEX_BYTES:
                raise _too_many(where, f"a list of members of {size:,} bytes (the limit is {_MOST_INDEX_BYTES:,})")
            return super().read(size)

    return zipfile.ZipFile(Bounded(io.FileIO(file.descriptor, closefd=False)))


def _npy_header(stream: IO[bytes], total_bytes: int) -> _Stored:
    formats = np.lib.format
    first_version = formats.read_magic(stream) == (1, 0)
    prefix = stream.read(2 if first_version else 4)
    if (length := int.from_bytes(prefix, "little")) > _MOST_HEADER_BYTES:
        raise ValueError(f"its header claims {length} bytes")
    read_header = formats.read_array_header_1_0 if first_version else formats.read_array_header_2_0
    shape, fortran, dtype = read_header(io.BytesIO(prefix + stream.read(length)))
    stored = _Stored(dtype, shape, fortran)
    if not dtype.hasobject and (held := total_bytes - stream.tell()) != stored.nbytes:
        raise ValueError(f"{dtype}{show_shape(shape)} takes {stored.nbytes} bytes, but there are {held}")
    return stored


def _npz(
    file: OpenFile, archive: zipfile.ZipFile, where: str, scratch_dir: str | os.PathLike[str] | None
) -> dict[str, ArraySource]:
    def source(name: str, member: zipfile.ZipInfo) -> ArraySource:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # The others unpack without bound.
            raise InputError(f"{name!r} in {where} is not compressed as NumPy does it; use np.savez_compressed")
        if member.file_size > _MOST_DEFLATION * file.size:
            raise ValueError(f"{name!r} claims {member.file_size} bytes")
        with archive.open(member) as content:
            stored, header_bytes = _npy_header(content, member.file_size), content.tell()

        def stream() -> Iterator[bytes]:
            file.require(member.header_offset + member.compress_size)  # This also keeps the archive's file open.
            with archive.open(member) as content:
                content.read(header_bytes)
                yield from iter(lambda: content.read(CHUNK_BYTES), b"")
                if content.tell() != member.file_size:
                    raise EOFError("its numbers end early")
            file.require_unchanged()

        name_bytes, extra_bytes = struct.unpack("<HH", os.pread(file.descriptor, 4, member.header_offset + 26))
        start = member.header_offset + 30 + name_bytes + extra_bytes + header_bytes
        place = (file, start) if member.compress_type == zipfile.ZIP_STORED else None
        if place:
            file.require(start + stored.nbytes)
        return ArraySource(f"{name!r} in {where}", stored, place, stream, scratch_dir)

    members = {
        member.filename.removesuffix(".npy"): member
        for member in archive.infolist()
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/")
    }
    if len(members) > MOST_ARRAYS:
        raise _too_many(where, f"{len(members):,} arrays")
    return {name: source(name, member) for name, member in members.items()}


def _safetensors(file: OpenFile, where: str) -> dict[str, ArraySource]:
    if (count := safetensors.tensor_count(file)) > MOST_ARRAYS:
        raise _too_many(where, f"{count:,} arrays")
    sources = {}
    for name, (code, dtype, shape, offset) in safetensors.read_header(file)[1].items():
        if dtype is None:
            raise InputError(f"{name!r} in {where} has the element type {code!r}; save it as float32")
        sources[name] = ArraySource(f"{name!r} in {where}", _Stored(dtype, shape), (file, offset))
    return sources


def save_arrays(path: str | os.PathLike[str], arrays: Mapping[str, Array | ArraySource]) -> None:
    """Writes the kind of file that the suffix names, or else .npz. A .npy file takes one array.

    An `ArraySource` must come from `in_file`.
    """
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".npy" and len(arrays) != 1:
        raise InputError(f"{os.fspath(path)!r} can hold one array, but there are {len(arrays)}; name a .npz file")
    with atomic_write(path) as file:
        if suffix == ".npy":
            _write_npy(file, *arrays.values())
        elif suffix == ".safetensors":
            _write_safetensors(file, arrays)
        else:
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                        _write_npy(member, array)


def _write_numbers(file: IO[bytes], array: Array | ArraySource) -> None:
    if isinstance(array, ArraySource):
        file.writelines(array.chunks())
        return
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for chunk in np.nditer(array, flags, order="C", buffersize=CHUNK_BYTES // array.itemsize):
        file.write(np.asarray(chunk).tobytes())


def _write_npy(file: IO[bytes], array: Array | ArraySource) -> None:
    header = {"descr": np.lib.format.dtype_to_descr(array.dtype), "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(file, header)
    _write_numbers(file, array)


def _write_safetensors(file: IO[bytes], arrays: Mapping[str, Array | ArraySource]) -> None:
    names = sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize)  # So that each is aligned, with no padding.
    for name, array in arrays.items():
        if array.dtype not in safetensors.CODES:
            raise InputError(f"a .safetensors file cannot hold {name!r}, which is {array.dtype}; name a .npz file")
    file.write(safetensors.header_bytes({name: (arrays[name].dtype, arrays[name].shape) for name in names}, {}))
    for name in names:
        _write_numbers(file, arrays[name])
