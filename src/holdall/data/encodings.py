"""Which encoding a text file has: the one that it declares, or UTF-8, or the one that chardet finds.

chardet stays in a process of its own, since once imported it would take 35 MiB of the budget for the whole run.
"""

from __future__ import annotations

import codecs
import io
import re
import subprocess
import sys
from typing import BinaryIO

from holdall.base.errors import HoldallError, InputError

_SAMPLE_BYTES = 1 << 16
# The mark of UTF-32 begins with that of UTF-16, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_BETWEEN_PHRASES = re.compile(rb'[\t\n\r,;"]+')  # No encoding has one of these bytes inside a longer character.
# It imports nothing of Holdall's, since a container counts the child's memory too, and NumPy would nearly double that.
_CHILD = """
import sys
sys.path[:] = sys.argv[1:]
from chardet import EncodingEra, detect
sample = sys.stdin.buffer.read()
print(detect(sample, encoding_era=EncodingEra.MODERN_WEB, max_bytes=len(sample), compat_names=False)["encoding"] or "")
"""


def encoding_of(file: BinaryIO, path: str, given: str | None) -> str:
    """Python's name for an open file's codec. A byte-order mark is left in the text that it decodes."""
    given = None if given is None else _codec(given)
    head = file.read(_SAMPLE_BYTES)
    if declared := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        if not declared.startswith(given or ""):
            raise InputError(f"{path!r} says that it is {declared}, not {given}; leave out --encoding")
        return declared
    if given:
        return f"{given}-le" if given in ("utf-16", "utf-32") else given
    if head.count(b"\0") >= max(head.count(b"\n"), 2):  # UTF-16 has a zero byte in each line break.
        return _detected(path, head)
    file.seek(0)
    phrases = _phrases_beyond_ascii(file)
    # chardet takes a few labels that repeat for no language at all, so it gets each once.
    return (
        "utf-8" if _is_mostly_utf8(b"\n".join(phrases)) else _detected(path, b"\n".join(dict.fromkeys(phrases)) + b"\n")
    )


def _codec(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)  # Unlike a lookup, this refuses such codecs as base64.
    except (LookupError, ValueError):
        raise InputError(f"--encoding {name!r} is unknown; give a name such as utf-8, cp1252 or gbk") from None
    return codecs.lookup(name).name.removesuffix("-sig")


def _phrases_beyond_ascii(file: BinaryIO) -> list[bytes]:
    """The first of them, however far down. Only these tell encodings apart, and English would drown them out."""
    found, nbytes = list[bytes](), 0
    while nbytes < _SAMPLE_BYTES and (chunk := file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES)):
        if not chunk.isascii():
            phrases = [each for each in _BETWEEN_PHRASES.split(chunk) if not each.isascii()]
            found += phrases
            nbytes += sum(map(len, phrases))
    return found


def _is_mostly_utf8(sample: bytes) -> bool:
    """Whether a file is UTF-8 but for a few stray bytes, which are damage to be named by their line."""
    text = sample.decode(errors="ignore")
    return len(sample) - len(text.encode()) <= len(text) - len(text.encode("ascii", "ignore"))


def _detected(path: str, sample: bytes) -> str:
    done = subprocess.run([sys.executable, "-c", _CHILD, *sys.path], input=sample, capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise HoldallError(
            f"{path!r} is not UTF-8, and telling its encoding needs chardet, which failed ({reason[:200]}); "
            'run `pip install ".[text]"` in Holdall\'s source folder, or give --encoding'
        )
    if not (name := done.stdout.decode().strip()):
        raise InputError(f"{path!r} is no text in any usual encoding; save it as UTF-8, or give --encoding")
    return codecs.lookup(name).name
