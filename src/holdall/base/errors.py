"""Every error that Holdall raises on purpose, and what keeps their messages to one short line."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """The text as one line with no control codes, whatever a file's names hold."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def first_line(error: BaseException, most: int = 200) -> str:
    """The start of another library's message, which may run to pages."""
    return str(error).strip().partition("\n")[0][:most]


def abridged(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + ", ..." * (len(names) > most)


class HoldallError(Exception):
    """The base of Holdall's errors."""

    def __str__(self) -> str:
        return printable(super().__str__())


class BudgetError(HoldallError):
    """Raised when no plan fits the budget. `minimum_bytes` is a budget that works."""

    def __init__(self, message: str, minimum_bytes: int = 0) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes
        self._thread_bytes = 0  # How much of that is the scratch of the threads after the first.


class ModelError(HoldallError):
    """Raised when a model file is damaged, unreadable or unsupported."""


class InputError(HoldallError, ValueError):
    """Raised when a feed, a data file or an argument does not fit."""


class StateError(HoldallError, RuntimeError):
    """Raised when a tape or a variable cannot do what is asked, or no longer can."""


class SpillError(HoldallError):
    """Raised when the spill file cannot be made, written or read."""


class DivergedError(HoldallError):
    """Raised when the loss is not finite. The step that met it changed no weight."""
