"""GGUF, the format of llama.cpp and Ollama, and how its files are told."""

import os
import re

from holdall.ir.weights import OpenFile

MAGIC = b"GGUF"
_PART = r"(.*)-(\d{5})-of-(\d{5})(\.(?i:gguf))"


def is_gguf(file: OpenFile) -> bool:
    return os.pread(file.descriptor, len(MAGIC), 0) == MAGIC


def part_names(path: str) -> list[str]:
    """The names of all the parts of the file that this name is a part of, which for most is itself."""
    match = re.fullmatch(_PART, path, re.DOTALL)
    numbers = range(1, int(match[3]) + 1) if match else ()
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in numbers if match] or [path]
