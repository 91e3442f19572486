"""`holdall convert`: a model from one format to another. Only a family that Holdall lacks goes through PyTorch."""

import os
from argparse import Namespace
from pathlib import Path

from holdall.api.model import Model, load, load_located, with_adapter
from holdall.base.errors import InputError, abridged
from holdall.base.units import format_size
from holdall.cli.result import Result
from holdall.formats.gguf import require_quantize
from holdall.formats.locations import Location, hub_name
from holdall.formats.peft.locating import open_adapter, pinned
from holdall.io.atomic import require_room
from holdall.jobs.conversion import headed_for, require_budget, require_format, write_converted
from holdall.jobs.files import embedded_lines
from holdall.report.terminal import say
from holdall.system.limits import peak_resident_bytes
from holdall.torch.checkpoints import PretrainedFiles, find_checkpoint

_SHOWN_NAMES = 4


def main(arguments: Namespace) -> Result:
    output, task, budget = arguments.output, arguments.task, arguments.budget
    require_quantize(arguments.quantize, output)
    adapter = None if arguments.adapter is None else open_adapter(arguments.adapter)
    name = str(pinned(arguments.model, adapter)) if adapter else arguments.model
    checkpoint = find_checkpoint(name, task)
    needs_pytorch = checkpoint is not None and not checkpoint.has_family(task)
    if checkpoint is None:
        model = load(name)
    elif needs_pytorch:
        model, budget = _through_pytorch(checkpoint, output, budget), "min"
    else:
        _require_apart(checkpoint, output)
        revision = os.path.basename(checkpoint.folder) if hub_name(name) else None
        model = load_located(Location(checkpoint.folder, (checkpoint.folder,), revision), name)
    model, fresh = headed_for(with_adapter(model, adapter) if adapter else model, task)
    if fresh:
        listed = abridged(fresh, _SHOWN_NAMES)
        say(f"{len(fresh)} weights are new and random ({listed}), so train the model before you use it")
    model = write_converted(model, output, budget, arguments.quantize)
    files = [each for each in Path(output).rglob("*") if each.is_file()] or [Path(output)]
    lines = [f"saved {output} ({format_size(sum(map(os.path.getsize, files)))})"]
    if output.lower().endswith((".hold", ".onnx")):
        lines += embedded_lines(checkpoint.metadata if checkpoint and needs_pytorch else model.metadata)
    if output.lower().endswith(".hold"):
        lines += [f"it runs at sizes where {condition}" for condition in model.graph.assumptions]
    weight_bytes = sum(model.store[name].nbytes for name in model.weights)
    return Result({"weight_bytes": weight_bytes, "measured_process_bytes": peak_resident_bytes()}, lines)


def _require_apart(checkpoint: PretrainedFiles, output: str) -> None:
    if Path(output).exists() and any(map(Path(output).samefile, checkpoint.files)):
        raise InputError(f"the output {output!r} would replace the model's own weights; give it another name")


def _through_pytorch(checkpoint: PretrainedFiles, output: str, budget: int | str) -> Model:
    from holdall.torch.exporting import reopened, require_exporter

    require_format(None, output)
    _require_apart(checkpoint, output)
    require_room(output, checkpoint.float_bytes)
    require_budget(budget, checkpoint.converting_bytes, "this model, which has to go through PyTorch")
    say(
        f"converting for {checkpoint.task} runs PyTorch and takes about {format_size(checkpoint.converting_bytes)} of "
        "memory; if that is too much, convert on another machine and copy the file, which needs no PyTorch"
    )
    require_exporter("converting a Transformers model", "transformers")
    from holdall.torch.pretrained import exported

    return reopened(exported(checkpoint, say), "the converted model")
