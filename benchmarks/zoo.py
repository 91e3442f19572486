"""The pretrained models of the benchmarks and tests: their ONNX files, their PyTorch originals, and seeded batches.

    python benchmarks/zoo.py [NAME ...]

makes the files in `$HOLDALL_MODELS` (default: `models/`). A name that ends in `-legacy` uses the TorchScript exporter.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from served import SERVED

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

PIXELS, TOKENS, MASK, SEGMENTS, LABELS = "pixel_values", "input_ids", "attention_mask", "token_type_ids", "labels"
IMAGES, SENTENCES, LANGUAGE = "ImageClassification", "SequenceClassification", "CausalLM"


class Source(NamedTuple):
    repository: str | None  # None for a network with seeded weights.
    task: str | None  # None where the repository has an ONNX file already.
    inputs: tuple[str, ...]


SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SOURCES = {
    "resnet50": Source("microsoft/resnet-50", IMAGES, (PIXELS,)),
    "distilbert": Source(SST2, SENTENCES, (TOKENS, MASK)),
    "distilgpt2": Source("distilbert/distilgpt2", LANGUAGE, (TOKENS,)),
    "vit": Source("google/vit-base-patch16-224", IMAGES, (PIXELS,)),
    "smollm2": Source("HuggingFaceTB/SmolLM2-135M-Instruct", LANGUAGE, (TOKENS,)),
    "minilm": Source("Xenova/all-MiniLM-L6-v2", None, (TOKENS, MASK, SEGMENTS)),
    "mobilenetv2": Source(None, IMAGES, (PIXELS,)),
    "distilbert-legacy": Source(SST2, SENTENCES, (TOKENS, MASK)),
    # Without a mask, Transformers calls an operator that this exporter lacks.
    "distilgpt2-legacy": Source("distilbert/distilgpt2", LANGUAGE, (TOKENS, MASK)),
}


def takes_images(name):
    return SOURCES[name].task == IMAGES


def loss_name(name):
    return "causal_lm" if SOURCES[name].task == LANGUAGE else "cross_entropy"


def feed(name, examples, length=None, *, padded=False):
    """Inputs of the model. `length` counts tokens; with `padded`, each example is three shorter than the one before."""
    rng = np.random.default_rng(0)
    if takes_images(name):
        return {PIXELS: rng.standard_normal((examples, 3, 224, 224), np.float32)}
    tokens = rng.integers(1000, 30000, (examples, length))
    arrays = {TOKENS: tokens, MASK: _mask(examples, length, padded), SEGMENTS: np.zeros_like(tokens)}
    return {key: arrays[key] for key in SOURCES[name].inputs}


def training_batch(name, examples, length=None, *, padded=False):
    batch = feed(name, examples, length, padded=padded)
    if SOURCES[name].task == LANGUAGE:
        return batch | {LABELS: np.where(_mask(examples, length, padded), batch[TOKENS], -100)}
    return batch | {LABELS: np.arange(examples) % 2}


def _mask(examples, length, padded):
    lengths = length - np.arange(examples) * (3 if padded else 0)
    return (np.arange(length) < lengths[:, None]).astype(np.int64)


def pytorch_model(name):
    """In float32, with dropout off and BatchNorm on its stored statistics, as in the exported file."""
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    repository, task, _ = SOURCES[name]
    if repository is None:
        return _seeded_mobilenet()
    model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(repository, dtype=torch.float32)
    model.config.use_cache = False
    return model.eval()


def _seeded_mobilenet():
    """Its norms take their statistics from one batch, so that activations have the sizes of a trained network's."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)
    model = transformers.MobileNetV2ForImageClassification(config)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model.eval()


def pytorch_loss(model, batch):
    import torch

    return model(**{key: torch.from_numpy(array) for key, array in batch.items()}).loss


def model_path(name):
    if name in SERVED:
        return _made(name, SERVED[name].make)
    return _made(name, partial(_export if SOURCES[name].task else _download, name))


def converted_path(name):
    """As `holdall convert` writes it, which gives a language model its key-value cache."""
    command = [sys.executable, "-m", "holdall", "convert", SOURCES[name].repository]
    return _made(f"{name}-converted", lambda path: subprocess.run([*command, path], stdout=sys.__stderr__, check=True))


def _made(name, write):
    """Makes the file if it is missing. Its folder appears only once it is complete."""
    folder = Path(os.environ.get("HOLDALL_MODELS") or Path(__file__).resolve().parents[1] / "models", name).absolute()
    if not folder.exists():
        print(f"making {folder}", file=sys.stderr)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, contextlib.redirect_stdout(sys.stderr):
            unfinished = Path(scratch, name)
            unfinished.mkdir()
            write(unfinished / "model.onnx")
            unfinished.rename(folder)
    return folder / "model.onnx"


def _download(name, path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(SOURCES[name].repository, "onnx/model.onnx"), path)


def _export(name, path):
    import torch

    example = feed(name, 2, 16, padded=True)  # A mask of all ones would be traced away.

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = pytorch_model(name)

        def forward(self, first, mask=None):
            return self.model(**dict(zip(example, (first, mask), strict=False))).logits

    axes = {0: "batch"} if takes_images(name) else {0: "batch", 1: "sequence"}
    if name.endswith("-legacy"):
        output_axes = axes if SOURCES[name].task == LANGUAGE else {0: "batch"}
        settings = {"dynamo": False, "dynamic_axes": dict.fromkeys(example, axes) | {"logits": output_axes}}
    else:
        settings = {"dynamic_shapes": (axes,) * len(example), "verbose": False}
    arguments = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(Logits().eval(), arguments, path, input_names=list(example), output_names=["logits"], **settings)


if __name__ == "__main__":
    names = [*SOURCES, *SERVED]
    if unknown := [name for name in sys.argv[1:] if name not in names]:
        sys.exit(f"there is no model {unknown[0]!r}; choose from {', '.join(names)}")
    for name in sys.argv[1:] or names:
        print(model_path(name))
