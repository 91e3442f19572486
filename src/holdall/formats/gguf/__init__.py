"""GGUF, the format of llama.cpp and Ollama, and how its files are told."""

import os
import re

from holdall.base.errors import InputError
from holdall.ir.weights import OpenFile

MAGIC = b"GGUF"
# The values of `quantize`, and the encoding that each gives most tensors.
MIXES = {"f16": "float16", "bf16": "bfloat16", "q8_0": "q8_0", "q4_0": "q4_0", "q4_k_m": "q4_k"}
_PART = r"(.*)-(\d{5})-of-(\d{5})(\.(?i:gguf))"


def names_gguf(path: str) -> bool:
    return path.lower().endswith(".gguf")


def require_quantize(quantize: object, path: str | None) -> None:
    """Refuses a `quantize` that is unknown, or that is given for an output which is no GGUF file."""
    if quantize is not None and str(quantize).lower() not in MIXES:
        raise InputError(f"there is no quantization {quantize!r:.60}; choose from {', '.join(MIXES)}")
    if quantize is not None and not (path and names_gguf(path)):
        raise InputError("--quantize is for GGUF; end the output's name in .gguf, or leave it out")


def is_gguf(file: OpenFile) -> bool:
    return os.pread(file.descriptor, len(MAGIC), 0) == MAGIC


def part_names(path: str) -> list[str]:
    """The names of all the parts of the file that this name is a part of, which for most is itself."""
    match = re.fullmatch(_PART, path, re.DOTALL)
    numbers = range(1, int(match[3]) + 1) if match else ()
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in numbers if match] or [path]
