"""Files from the Hugging Face hub, in its usual cache.

Its client stays in a process of its own, which ends before the model is opened: once imported, it would take its
share of the budget for the whole run.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from holdall.errors import HoldallError, ModelError, first_line
from holdall.extras import require
from holdall.formats import companions
from holdall.formats.locations import choose_model

CHECKPOINT_FILES = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from holdall.formats.hub import _answer; _answer(sys.argv[1])"


def fetch_model(repository: str, file: str | None) -> tuple[str, str]:
    """The folder that holds a model, its weights and its companions, and the model's path inside it."""
    folder, inside = _ask(repository=repository, file=file, needs_model=True)
    return folder, inside


def fetch_companions(repository: str) -> str:
    """A folder with the repository's tokenizer and configuration."""
    return str(_ask(repository=repository, file=None, needs_model=False)[0])


def fetch_checkpoint(repository: str) -> str:
    """A folder with the companions, and with the weights in Transformers' safetensors files if there are any."""
    return str(_ask(repository=repository, file=None, needs_model=False, patterns=CHECKPOINT_FILES)[0])


def _ask(**request: object) -> Any:
    # Xet's transfers buffer far more than plain ones, and a container counts the child's memory too.
    environment = {"HF_HUB_DISABLE_XET": "1", **os.environ}
    if not os.isatty(2):  # A log would keep every state of a progress bar.
        environment.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    command = [sys.executable, "-c", _CHILD, json.dumps(request), *sys.path]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=environment)
    if done.returncode:
        raise HoldallError(f"the download of {request['repository']!r} ended with status {done.returncode}; try again")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise (ModelError if answer["is_bad_input"] else HoldallError)(answer["error"])
    return answer["found"]


def _answer(request: str) -> None:
    try:
        print(json.dumps({"found": _fetch(**json.loads(request))}))
    except HoldallError as error:
        print(json.dumps({"error": str(error), "is_bad_input": isinstance(error, ModelError)}))
    except KeyboardInterrupt:
        sys.exit(1)


def _fetch(repository: str, file: str | None, needs_model: bool, patterns: Collection[str] = ()) -> tuple[str, str]:
    try:
        hub = require("huggingface_hub", "hub", f"{repository!r} is no file or folder here, and looking on the hub")
    except HoldallError as error:  # It may well be a mistyped path.
        raise ModelError(str(error)) from None
    try:
        files, cached = hub.list_repo_files(repository), None
    except Exception as error:  # Which errors the client raises depends on its version and its transport.
        try:
            cached = Path(hub.snapshot_download(repository, local_files_only=True, allow_patterns=[]))
        except Exception:
            problem = f"{repository!r} is no file or folder here, and the hub did not give it ({_reason(error)})"
            raise ModelError(f"{problem}; check the name and the connection") from None
        files = [path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file()]
    if file is not None and file not in files:
        raise ModelError(f"{repository!r} has no file {file!r}; check the name")
    model = file or (choose_model(repository, files) if needs_model else "")
    try:
        return str(
            cached or hub.snapshot_download(repository, allow_patterns=[*_wanted(model, files), *patterns])
        ), model
    except Exception as error:
        raise HoldallError(f"cannot download {repository!r}: {_reason(error)}") from None


def _wanted(model: str, files: Collection[str]) -> list[str]:
    """Exporters call the weights model.onnx.data or model.onnx_data, and number them if there are several."""
    small = {os.path.join(folder, name) for folder in ("", os.path.dirname(model)) for name in companions.NAMES}
    return [name for name in files if name in small or (model and name.startswith(model))]


def _reason(error: Exception) -> str:
    return first_line(error) or type(error).__name__
