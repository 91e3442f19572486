"""Files from the Hugging Face hub, in its usual cache.

Its client stays in a process of its own, which ends before the model is opened: once imported, it would take its
share of the budget for the whole run.
"""

from __future__ import annotations

import glob
import json
import os
import posixpath
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from holdall.base.errors import HoldallError, ModelError, first_line
from holdall.base.extras import require
from holdall.formats.locations import HubName, choose_model, companion_folders
from holdall.formats.transformers import companions

CHECKPOINT_FILES = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from holdall.io.hub import _answer; _answer(sys.argv[1])"


class Snapshot(NamedTuple):
    """The files of one commit of a repository, in the cache."""

    folder: str
    model: str  # Its path inside the folder, if one was asked for.
    commit: str


def fetch_model(name: HubName) -> Snapshot:
    """Downloads a model, the files that it keeps its weights in, and its companions."""
    return _ask(name, needs_model=True)


def fetch_companions(name: HubName) -> str:
    """A folder with the repository's tokenizer and configuration: those at its top, or those beside the named file."""
    return os.path.join(_ask(name, needs_model=False).folder, posixpath.dirname(name.file or ""))


def fetch_checkpoint(name: HubName) -> str:
    """A folder with the companions, and with the weights in Transformers' safetensors files if there are any."""
    return _ask(name, needs_model=False, patterns=CHECKPOINT_FILES).folder


def _ask(name: HubName, needs_model: bool, patterns: Collection[str] = ()) -> Snapshot:
    # Xet's transfers buffer far more than plain ones, and a container counts the child's memory too.
    environment = {"HF_HUB_DISABLE_XET": "1", **os.environ}
    if not os.isatty(2):  # A log would keep every state of a progress bar.
        environment.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    command = [sys.executable, "-c", _CHILD, json.dumps([name, needs_model, patterns]), *sys.path]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=environment)
    if done.returncode:
        raise HoldallError(f"the download of {str(name)!r} ended with status {done.returncode}; try again")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise (ModelError if answer["is_bad_input"] else HoldallError)(answer["error"])
    return Snapshot(*answer["found"])


def _answer(request: str) -> None:
    name, needs_model, patterns = json.loads(request)
    try:
        print(json.dumps({"found": _fetch(HubName(*name), needs_model, patterns)}))
    except HoldallError as error:
        print(json.dumps({"error": str(error), "is_bad_input": isinstance(error, ModelError)}))
    except KeyboardInterrupt:
        sys.exit(1)


def _fetch(name: HubName, needs_model: bool, patterns: Collection[str]) -> Snapshot:
    try:
        hub = require("huggingface_hub", "hub", f"{str(name)!r} is no file or folder here, and looking on the hub")
    except HoldallError as error:  # It may well be a mistyped path.
        raise ModelError(str(error)) from None
    try:
        files = hub.list_repo_files(name.repository, revision=name.revision)
    except Exception as error:  # Which errors the client raises depends on its version and its transport.
        if snapshot := _cached(hub, name, needs_model):
            return snapshot
        problem = f"{str(name)!r} is no file or folder here, and the hub did not give it ({_reason(error)})"
        raise _refusal(name, error) or ModelError(f"{problem}; check the name and the connection") from None
    model = _model_among(files, name, needs_model)
    wanted = [file for file in files if file == model or _is_companion(file, model or name.file or "")]
    folder = _download(hub, name, name.revision, [*map(glob.escape, wanted), *patterns])
    if model and (weights := _weight_files(folder, model)):
        if absent := sorted(weights.difference(files)):
            raise ModelError(f"{str(name)!r} lacks {absent[0]!r}, which holds weights of {model!r}; name another model")
        # By the commit, so that a push in between cannot give the graph another model's weights.
        _download(hub, name, folder.name, [*map(glob.escape, weights)])
    return Snapshot(str(folder), model, folder.name)


def _model_among(files: Collection[str], name: HubName, needs_model: bool) -> str:
    place = str(name._replace(file=None))
    if name.file is not None and name.file not in files:
        raise ModelError(f"{place!r} has no file {name.file!r}; check the name")
    return (name.file or choose_model(place, files)) if needs_model else ""


def _is_companion(file: str, model: str) -> bool:
    starts = [posixpath.join(folder, "") for folder in companion_folders(model)]
    return any(file.startswith(start) and companions.is_companion(file.removeprefix(start)) for start in starts)


def _download(hub: ModuleType, name: HubName, revision: str | None, patterns: list[str]) -> Path:
    """The snapshot's folder, whose name is its commit."""
    try:
        return Path(hub.snapshot_download(name.repository, revision=revision, allow_patterns=patterns))
    except Exception as error:
        raise _refusal(name, error) or HoldallError(f"cannot download {str(name)!r}: {_reason(error)}") from None


def _cached(hub: ModuleType, name: HubName, needs_model: bool) -> Snapshot | None:
    """What an earlier download left in the cache, or None if that is not all that is needed."""

    def holding(patterns: list[str]) -> Path:
        found = hub.snapshot_download(
            name.repository, revision=name.revision, allow_patterns=patterns, local_files_only=True
        )
        return Path(found)

    try:
        folder = holding([])
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        model = _model_among(files, name, needs_model)
        # The client remembers what the commit has, and raises if a download that was cut short left one of these out.
        places = map(glob.escape, companion_folders(model))
        holding([posixpath.join(place, each) for place in places for each in companions.NAMES])
    except Exception:
        return None
    return Snapshot(str(folder), model, folder.name)


def _weight_files(folder: Path, model: str) -> set[str]:
    """The paths in the repository of the files that an ONNX file declares as its external data."""
    from holdall.formats.onnx.file import OnnxFile
    from holdall.formats.onnx.schema import as_dict, pb, tensors
    from holdall.formats.onnx.wire import SAME_FILE
    from holdall.io.safetensors import is_safetensors
    from holdall.ir.weights import open_model_file

    if is_safetensors(open_model_file(str(folder / model))):
        return set()
    external = (
        each for each in tensors(OnnxFile(folder / model).parse()) if each.data_location == pb.TensorProto.EXTERNAL
    )
    declared = {as_dict(tensor.external_data).get("location") for tensor in external}
    paths = {posixpath.normpath(each) for each in declared if isinstance(each, str) and each != SAME_FILE}
    # One that leads out of the model's folder is not fetched, and is refused when the model is opened.
    return {posixpath.join(posixpath.dirname(model), path) for path in paths if path.split("/")[0] not in ("", "..")}


def _refusal(name: HubName, error: BaseException) -> ModelError | None:
    """What to do about an answer by which the hub denies access, or None for any other failure."""
    from huggingface_hub import constants, errors

    log_in = "run `hf auth login`, or set HF_TOKEN to a token that may read it"
    if isinstance(error, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{name.repository}"
        return ModelError(f"{name.repository!r} is gated; accept its terms or ask for access at {page}, then {log_in}")
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{name.repository!r} has no revision {name.revision!r}; name a branch, a tag or a commit")
    if isinstance(error, errors.RepositoryNotFoundError):
        return ModelError(
            f"{str(name)!r} is no file or folder here, and the hub did not give it; check the name, and if the "
            f"repository is private, {log_in}"
        )
    if isinstance(error, errors.HfHubHTTPError) and (status := error.response.status_code) in (401, 403):
        return ModelError(f"the hub denies access to {name.repository!r} (status {status}); {log_in}")
    return _refusal(name, error.__cause__) if error.__cause__ else None


def _reason(error: Exception) -> str:
    return first_line(error) or type(error).__name__
