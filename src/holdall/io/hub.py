"""The client of the Hugging Face hub, which lists a repository's files and downloads them to the usual cache.

Its client stays in a process of its own, which ends before the model is opened: once imported, it would take its
share of the budget for the whole run.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from holdall.base.errors import HoldallError, ModelError, first_line
from holdall.base.extras import require

_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:]; from holdall.io.hub import _answer; from {} import {} as work; "
    "_answer(work, sys.argv[1])"
)


def in_own_process(work: Callable[..., Any], asked_for: str, *arguments: Any) -> Any:
    """Calls a module's function, which may use a `Repository`, in a child. The arguments and result pass as JSON."""
    # Xet's transfers buffer far more than plain ones, and a container counts the child's memory too.
    environment = {"HF_HUB_DISABLE_XET": "1", **os.environ}
    if not os.isatty(2):  # A log would keep every state of a progress bar.
        environment.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    command = [sys.executable, "-c", _CHILD.format(work.__module__, work.__name__), json.dumps(arguments), *sys.path]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=environment)
    if done.returncode:
        raise HoldallError(f"the download of {asked_for!r} ended with status {done.returncode}; try again")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise (ModelError if answer["is_bad_input"] else HoldallError)(answer["error"])
    return answer["result"]


def _answer(work: Callable[..., Any], arguments: str) -> None:
    try:
        print(json.dumps({"result": work(*json.loads(arguments))}))
    except HoldallError as error:
        print(json.dumps({"error": str(error), "is_bad_input": isinstance(error, ModelError)}))
    except KeyboardInterrupt:
        sys.exit(1)


class Repository:
    """A repository of the hub at a branch, tag or commit. `asked_for` is the user's name for it, for errors."""

    def __init__(self, name: str, revision: str | None, asked_for: str) -> None:
        self._name, self._revision, self._asked_for = name, revision, asked_for
        self._unknown = f"{asked_for!r} is no file or folder here, and"
        try:
            self._client = require("huggingface_hub", "hub", f"{self._unknown} looking on the hub")
        except HoldallError as error:  # It may well be a mistyped path.
            raise ModelError(str(error)) from None

    def files(self) -> list[str]:
        """Asks the hub for the paths of its files. Any failure raises ModelError."""
        try:
            return list(self._client.list_repo_files(self._name, revision=self._revision))
        except Exception as error:  # Which errors the client raises depends on its version and its transport.
            problem = f"{self._unknown} the hub did not give it ({_reason(error)})"
            raise self._refusal(error) or ModelError(f"{problem}; check the name and the connection") from None

    def download(self, patterns: Iterable[str], commit: str | None = None, *, is_large: bool) -> Path:
        """Downloads the files that match, and returns their folder in the cache, whose name is its commit."""
        if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
            utils = self._client.utils
            (utils.enable_progress_bars if is_large else utils.disable_progress_bars)()
        try:
            return self._snapshot(commit or self._revision, patterns)
        except Exception as error:
            raise self._refusal(error) or HoldallError(
                f"cannot download {self._asked_for!r}: {_reason(error)}"
            ) from None

    def cached(self, patterns: Iterable[str] = ()) -> Path | None:
        """Finds the folder of an earlier download, unless that was cut short before some file that matches."""
        try:
            return self._snapshot(self._revision, patterns, local_files_only=True)
        except Exception:
            return None

    def _snapshot(self, revision: str | None, patterns: Iterable[str], **options: bool) -> Path:
        return Path(
            self._client.snapshot_download(self._name, revision=revision, allow_patterns=[*patterns], **options)
        )

    def _refusal(self, error: BaseException) -> ModelError | None:
        """Says what to do about an answer by which the hub denies access. Any other failure gives None."""
        from huggingface_hub import constants, errors

        name, log_in = self._name, "run `hf auth login`, or set HF_TOKEN to a token that may read it"
        if isinstance(error, errors.GatedRepoError):
            page = f"{constants.ENDPOINT}/{name}"
            return ModelError(f"{name!r} is gated; accept its terms or ask for access at {page}, then {log_in}")
        if isinstance(error, errors.RevisionNotFoundError):
            return ModelError(f"{name!r} has no revision {self._revision!r}; name a branch, a tag or a commit")
        if isinstance(error, errors.RepositoryNotFoundError):
            return ModelError(
                f"{self._unknown} the hub did not give it; check the name, and if the repository is private, {log_in}"
            )
        if isinstance(error, errors.HfHubHTTPError) and (status := error.response.status_code) in (401, 403):
            return ModelError(f"the hub denies access to {name!r} (status {status}); {log_in}")
        return self._refusal(error.__cause__) if error.__cause__ else None


def _reason(error: Exception) -> str:
    return first_line(error) or type(error).__name__
