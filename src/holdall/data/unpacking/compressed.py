"""Text that is compressed with gzip, bzip2, xz or Zstandard."""

from __future__ import annotations

import sys

from holdall.base.errors import InputError, first_line
from holdall.base.extras import require
from holdall.data.suffixes import COMPRESSIONS
from holdall.io.spool import Spool

_CHUNK_BYTES = 1 << 16


def decompress(path: str, suffix: str, spool: Spool) -> None:
    """Appends what a file holds to a spool. `suffix` tells the compression."""
    module = COMPRESSIONS[suffix]
    if module == "zstd":
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    with require(module, "tables", f"reading {suffix} files").open(path) as file:
        while True:
            try:
                chunk = file.read(_CHUNK_BYTES)
            except MemoryError:
                raise
            except Exception as error:  # Each library has its own kinds.
                raise InputError(
                    f"{path!r} is damaged, cut short or no {suffix} file ({first_line(error)}); "
                    f"copy it again, or if it is not compressed take {suffix} off its name"
                ) from None
            if not chunk:
                return
            spool.append(chunk)
