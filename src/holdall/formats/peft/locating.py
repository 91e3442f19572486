"""Finds an adapter by its name, and the base model that it names."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from holdall.base.errors import InputError, ModelError
from holdall.formats.gguf import is_gguf, names_gguf
from holdall.formats.locations import HubName, Location, at_revision, hub_name, locate_on_disk
from holdall.formats.peft import ADAPTER_CONFIG, ADAPTER_FILES
from holdall.formats.peft.reader import PeftAdapter
from holdall.ir.weights import open_model_file

if TYPE_CHECKING:
    from holdall.formats.gguf.adapters import GgufAdapter


def open_adapter(name: str | os.PathLike[str]) -> PeftAdapter | GgufAdapter:
    """Opens the adapter of a folder, a GGUF file or a hub name, and downloads it if need be."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"adapter is the name of a PEFT or GGUF adapter, but got a {type(name).__name__}")
    path = os.fspath(name)
    if on_hub := hub_name(name):
        path = _fetched(on_hub._replace(file=on_hub.file or ADAPTER_CONFIG)).path
    if names_gguf(path) or (os.path.isfile(path) and is_gguf(open_model_file(path))):
        from holdall.formats.gguf.adapters import GgufAdapter

        return GgufAdapter(open_model_file(path))
    folder = (os.path.dirname(path) or os.curdir) if os.path.basename(path) in ADAPTER_FILES else path
    if not os.path.isfile(os.path.join(folder, ADAPTER_CONFIG)):
        problem = f"has no {ADAPTER_CONFIG}" if os.path.isdir(folder) else "is no folder"
        raise ModelError(f"the adapter {os.fspath(name)!r} {problem}; name a PEFT adapter's folder, or a .gguf file")
    return PeftAdapter(folder)


def pinned(model: str | os.PathLike[str], adapter: PeftAdapter | GgufAdapter) -> str | os.PathLike[str]:
    """A model's name, at the revision that the adapter was made for if it is the adapter's base and names none."""
    if not isinstance(adapter, PeftAdapter):
        return model
    on_hub = hub_name(model)
    is_base = on_hub and not on_hub.revision and on_hub.repository == adapter.config["base_model_name_or_path"]
    return at_revision(str(model), adapter.config["revision"]) if is_base else model


def locate_base(adapter: PeftAdapter) -> tuple[Location, str | HubName]:
    """Finds the model that an adapter was made for, and gives its name too. As in PEFT, a path wins over the hub."""
    name, way_out = adapter.config["base_model_name_or_path"], f"name the model, and add --adapter {adapter.folder}"
    if not name:
        raise ModelError(f"{adapter.config.path!r} names no base model; {way_out}")
    is_old_name = re.fullmatch(r"(?a)\w[\w.-]*", name) and not os.path.lexists(name)  # Such as gpt2, with no owner.
    on_hub = HubName(name) if is_old_name else hub_name(name)
    try:
        if on_hub:
            return _fetched(on_hub._replace(revision=adapter.config["revision"] or on_hub.revision)), on_hub
        if not os.path.exists(name):
            raise ModelError(f"there is no {name[:200]!r} here")
        return locate_on_disk(name), name
    except ModelError as error:
        raise ModelError(f"the adapter's base model cannot be opened: {error}; if it has moved, {way_out}") from None


def _fetched(name: HubName) -> Location:
    from holdall.formats.downloads import fetch_model

    return fetch_model(name)
