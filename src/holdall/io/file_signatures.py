"""Files that arrive in place of the one that was wanted, told by their first bytes."""

from __future__ import annotations

import os
import re

from holdall.ir.weights import OpenFile

_HEAD_BYTES = 512

# What a download or a clone leaves where it failed. No weights start so by chance.
_STAND_INS = {
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to fetch the real file",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[ >]|\?xml )": "a web page; download the raw file instead",
    rb'\{\s*"(error|message)"|Entry not found|404:? Not Found|Invalid username or password|Access to model ': (
        "a server's error message; check the address and your access, and download it again"
    ),
}
_FORMATS = {
    rb"(?s)PK\x03\x04.{26}[^\0]*data\.pkl": "a PyTorch checkpoint, which is a pickle and is never opened",
    rb"\x80[\x02-\x05]": "a pickle, such as a PyTorch checkpoint, and is never opened",
    rb"(?s)PK\x03\x04.{26}[^\0]*\.npy": "a .npz file of arrays",
    rb"PK\x03\x04": "a zip archive",
    rb"\x93NUMPY": "a .npy array",
    rb"\x1f\x8b": "compressed with gzip",
    rb"(?s).{257}ustar": "a tar archive",
    rb"\x89HDF": "an HDF5 file",
    rb"GGUF": "a GGUF model",
    rb"(?s).{4}TFL3": "a TensorFlow Lite model",
    rb"(?s).{4}ORTM": "a model in ONNX Runtime's own format",
    rb"(?s)MGB[CS]|mgb(000|test0)|packed_model|.{4}mg(b1|v2)": "a MegEngine model, such as a .mge file",
    rb"\s*<[!a-zA-Z]": "a web page",
    rb'\s*\{\s*"': "JSON text",
}


def _first_match(file: OpenFile, kinds: dict[bytes, str]) -> str | None:
    head = os.pread(file.descriptor, _HEAD_BYTES, 0)
    return next((kind for pattern, kind in kinds.items() if re.match(pattern, head)), None)


def stand_in(file: OpenFile) -> str | None:
    """What the file is, and how to get the real one, if a download or a clone went wrong."""
    return _first_match(file, _STAND_INS)


def what_it_is(file: OpenFile, verdict: str, remedy: str) -> str:
    """The rest of a sentence that starts with the file's name, for one that is not what was wanted.

    `verdict` says so, as in "not an ONNX model".
    """
    if file.size == 0:
        return "is empty; make or copy it again"
    if kind := stand_in(file):
        return f"is {verdict}: it is {kind}"
    kind = _first_match(file, _FORMATS)
    return f"is {verdict}: it is {kind}; {remedy}" if kind else f"is {verdict}; {remedy}"
