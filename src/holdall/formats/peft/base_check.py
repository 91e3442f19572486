"""A checksum by which an adapter notices that another model has taken the place of its base on this disk."""

import os
import zlib
from collections.abc import Sequence

from holdall.ir.weights import OpenFile

BASE_KEY = "holdall.base"  # In the metadata of the adapter's weights.
_PIECES, _PIECE_BYTES = 1024, 1024


def base_checksum(files: Sequence[OpenFile]) -> str:
    """Sums pieces from all over a model's files of weights, since reading gigabytes would delay every command."""
    checksum = 0
    for file in (each for each in files if not each.path.endswith(".json")):
        for start in range(0, file.size, max(file.size // _PIECES, _PIECE_BYTES)):
            checksum = zlib.crc32(os.pread(file.descriptor, _PIECE_BYTES, start), checksum)
    return f"{checksum:08x}"
