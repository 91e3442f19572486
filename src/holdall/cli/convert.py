"""`holdall convert`: a model from one file format to another, or from Transformers."""

import os
from argparse import Namespace
from pathlib import Path

from holdall.api.model import Model, load
from holdall.base.errors import InputError
from holdall.base.units import format_size
from holdall.cli.result import Result
from holdall.formats.locations import MODEL_SUFFIXES
from holdall.io.atomic import require_room
from holdall.jobs.files import embedded_lines
from holdall.report.terminal import say
from holdall.torch.checkpoints import PretrainedFiles, find_checkpoint
from holdall.torch.exporting import reopened, require_exporter


def main(arguments: Namespace) -> Result:
    output = arguments.output
    suffix = os.path.splitext(output)[1].lower()
    if suffix not in (*MODEL_SUFFIXES, ".safetensors"):
        known = " or ".join(MODEL_SUFFIXES)
        raise InputError(f"cannot tell which format {output!r} is to have; end its name in {known}, or in .safetensors")
    checkpoint = find_checkpoint(arguments.model, arguments.task)
    model = _from_transformers(checkpoint, output) if checkpoint else load(arguments.model)
    model.save(output)
    lines = [f"saved {output} ({format_size(os.path.getsize(output))})"]
    if suffix != ".safetensors":
        lines += embedded_lines(checkpoint.metadata if checkpoint else model.metadata)
    if suffix == ".hold":
        lines += [f"it runs at sizes where {condition}" for condition in model.graph.assumptions]
    return Result({"weight_bytes": sum(model.store[name].nbytes for name in model.weights)}, lines)


def _from_transformers(checkpoint: PretrainedFiles, output: str) -> Model:
    if Path(output).exists() and any(map(Path(output).samefile, checkpoint.files)):
        raise InputError(f"the output {output!r} would replace the model's own weights; give it another name")
    require_room(output, checkpoint.float_bytes)
    say(
        f"converting for {checkpoint.task} runs PyTorch and takes about {format_size(checkpoint.converting_bytes)} of "
        "memory; if that is too much, convert on another machine and copy the file, which needs no PyTorch"
    )
    require_exporter("converting a Transformers model", "transformers")
    from holdall.torch.pretrained import exported

    return reopened(exported(checkpoint, say), "the converted model")
