"""What a command gives back to be printed."""

from typing import Any, NamedTuple


class Result(NamedTuple):
    """What a command prints: `figures` with --json, and `lines` without it."""

    figures: dict[str, Any]
    lines: list[str]
    is_summary: bool = False  # The work is in a file, so the command has succeeded even if nobody reads this.
    failure: str | None = None  # Part of the work has failed, though there is a result for the rest.
