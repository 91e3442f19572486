"""What happens to a row that cannot be used: it stops the command, or it is left out and counted."""

from __future__ import annotations

from holdall.errors import InputError, abridged

_SHOWN_LINES = 10


class LineError(InputError):
    """A problem with one line of a file, or with the row that begins there."""

    def __init__(self, path: str, line: int, problem: str) -> None:
        super().__init__(f"{path!r}, line {line}: {problem}")
        self.line, self.problem = line, problem


class BadRows:
    """The tally of a file's bad rows. As a context around the work on one row, it takes that row's `LineError`."""

    def __init__(self, skip: bool) -> None:
        self._skips, self.count = skip, 0
        self._first: list[LineError] = []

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
        self.count += 1
        if len(self._first) <= _SHOWN_LINES:
            self._first.append(error.with_traceback(None))

    def notes(self) -> list[str]:
        if not self.count:
            return []
        lines, first = abridged([str(each.line) for each in self._first], _SHOWN_LINES), self._first[0]
        reason = first.problem.partition("; ")[0]
        return [f"left out {self.count:,} bad row(s), at line(s) {lines}; at line {first.line}, {reason}"]
