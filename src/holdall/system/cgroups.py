"""Finding and reading the control groups that limit this process, in version 1 or 2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def read_words(path: Path) -> list[list[str]]:
    """The words of each line, or nothing if the file cannot be read."""
    try:
        return [line.split() for line in path.read_text(errors="replace").splitlines()]
    except OSError:
        return []


def read_numbers(path: Path) -> list[int]:
    """The numbers on the first line, or none where it says that there is no limit (`max` or -1)."""
    words = next(iter(read_words(path)), [])
    return [*map(int, words)] if all(map(str.isdecimal, words)) else []


def read_table(path: Path) -> dict[str, int]:
    """Reads a file whose lines each start with a name and a number."""
    return {line[0].rstrip(":"): int(line[1]) for line in read_words(path) if len(line) > 1 and line[1].isdecimal()}


def folders(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of all that can be seen above it, since each may set a limit."""
    memberships = [" ".join(words).split(":", 2) for words in read_words(root / "proc/self/cgroup")]
    for words in read_words(root / "proc/self/mountinfo"):
        if len(words) < 10 or words[-3] not in ("cgroup", "cgroup2"):
            continue
        listed_as = controller if words[-3] == "cgroup" else ""
        if listed_as and listed_as not in words[-1].split(","):
            continue
        mounted, top = words[3], root / words[4].lstrip("/")
        for fields in memberships:
            if len(fields) == 3 and listed_as in fields[1].split(","):
                group = PurePosixPath(fields[2])
                parts = group.relative_to(mounted).parts if group.is_relative_to(mounted) else ()
                yield from (top.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))
