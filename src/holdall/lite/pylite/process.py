"""Lite's functions on the whole process."""

from __future__ import annotations

from typing import Any, NoReturn

from holdall.lite.pylite.config import refuse_encryption
from holdall.lite.pylite.enums import LiteDeviceType, is_cpu
from holdall.lite.pylite.records import Path, writing

version = "1.9999.0"  # What MegEngine calls its main branch, whose names these are.


def set_log_level(level: int) -> None:
    """Does nothing, since Holdall logs nothing at any level."""


def decryption_func(func: Any) -> NoReturn:
    """Refuses, since there is no encryption."""
    refuse_encryption("decryption_func")


class LiteGlobal:
    """Functions on the whole process. Holdall chooses no kernel by timing it, so it has no cache of choices."""

    @staticmethod
    def get_device_count(device_type: LiteDeviceType) -> int:
        """1 for the CPU, and 0 for any other device."""
        return int(is_cpu(device_type))

    @staticmethod
    def try_coalesce_all_free_memory() -> None:
        """Does nothing, since memory that a network frees goes back to the system at once."""

    @staticmethod
    def set_persistent_cache(path: Path, always_sync: bool = False) -> None:
        """Does nothing: it only tunes MegEngine."""

    @staticmethod
    def dump_persistent_cache(path: Path) -> None:
        """Makes an empty file, unless there is one of that name."""
        with writing(path):
            open(path, "ab").close()

    @staticmethod
    def register_decryption_and_key(decryption_name: str, *key: Any, **named: Any) -> NoReturn:
        """Refuses, since there is no encryption."""
        refuse_encryption(decryption_name)

    update_decryption_key = register_decryption_and_key
