"""What happens to a row that cannot be used: it stops the command, or it is left out and counted."""

from __future__ import annotations

from holdall.base.errors import InputError, abridged

_SHOWN_LINES = 10
_SKIPPED = "left out {} bad row(s)"


class LineError(InputError):
    """A problem with one line of a file, or with the row that begins there."""

    def __init__(self, path: str, line: int, problem: str, unit: str = "line") -> None:
        super().__init__(f"{path!r}, {unit} {line}: {problem}")
        self.line, self.problem = line, problem


class BadRows:
    """The count of a file's bad rows. As a context around the work on one row, it takes that row's `LineError`."""

    def __init__(self, skip: bool, unit: str = "line") -> None:
        self._skips, self.unit = skip, unit
        self.clear()

    def clear(self) -> None:
        """Forgets all rows, so that the file can be read again."""
        self._first_problem = ""
        self._tallies: dict[str, tuple[int, list[int]]] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, LineError):
            return False
        self.add(error)
        return True

    def add(self, error: LineError) -> None:
        if not self._skips:
            raise InputError(f"{error} (--skip-bad-rows leaves such rows out)") from None
        self._first_problem = self._first_problem or f"at {self.unit} {error.line}, {error.problem.rsplit('; ', 1)[0]}"
        self.remark(error.line, _SKIPPED)

    def remark(self, line: int, what: str) -> None:
        """Counts a row that stops nothing, but that the user should hear of. `what` has {} for the count."""
        count, lines = self._tallies.get(what, (0, []))
        self._tallies[what] = count + 1, lines if count > _SHOWN_LINES else [*lines, line]

    def skipped(self) -> str | None:
        """The note on the bad rows, if there were any."""
        return f"{self._note(_SKIPPED)}: {self._first_problem}" if _SKIPPED in self._tallies else None

    def notes(self) -> list[str]:
        return [*filter(None, [self.skipped()]), *(self._note(what) for what in self._tallies if what != _SKIPPED)]

    def _note(self, what: str) -> str:
        count, lines = self._tallies[what]
        places = abridged(list(map(str, lines)), _SHOWN_LINES)
        return f"{what.format(f'{count:,}')} ({self.unit}{'s' * (count > 1)} {places})"
