"""`torch.compile(backend="holdall")` at a third of eager PyTorch's activation peak, beside PyTorch's own ways.

The models are Transformers' at their published sizes, with random weights, in training mode. Nothing is downloaded.
"""

import argparse
import contextlib
import gc
import statistics
import sys
import time

import torch
import transformers
from tensor_bytes import activation_peak

MIB = 1 << 20
SLOWEST_RATIO, SLOWEST_COMPILE_SECONDS, LARGEST_ERROR = 1.35, 30, 1e-4


def text(model, rows, length, labels):
    tokens = torch.randint(model.config.vocab_size, (rows, length))
    return model, {"input_ids": tokens, "labels": tokens if labels is None else torch.randint(labels, (rows,))}


def images(model, count):
    return model, {"pixel_values": torch.randn(count, 3, 224, 224), "labels": torch.randint(2, (count,))}


WORKLOADS = {
    "distilbert 16x128": lambda: text(
        transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig()), 16, 128, labels=2
    ),
    "resnet50 16": lambda: images(transformers.ResNetForImageClassification(transformers.ResNetConfig()), 16),
    "gpt2 8x1024": lambda: text(transformers.GPT2LMHeadModel(transformers.GPT2Config()), 8, 1024, labels=None),
    "vit 64": lambda: images(transformers.ViTForImageClassification(transformers.ViTConfig()), 64),
    "resnet50 128": lambda: images(transformers.ResNetForImageClassification(transformers.ResNetConfig()), 128),
}
DEFAULT_WORKLOADS = {"cpu": ("distilbert 16x128", "resnet50 16"), "cuda": ("gpt2 8x1024", "vit 64")}


class Engine:
    """One way to take a forward and backward pass, with its figures."""

    def __init__(self, name, module, call, batch, device, setting=contextlib.nullcontext):
        self.name, self.module, self.call, self.batch, self.device = name, module, call, batch, device
        self.setting, self.seconds = setting, []
        self.first_seconds, self.first_bytes = self.timed()
        self.timed()
        self.peak = activation_peak(self.step, module.parameters(), device)
        self.gradients = [each.grad.cpu() for each in module.parameters()]

    def step(self):
        torch.manual_seed(0)
        with self.setting():
            outputs = self.call(**self.batch)
        outputs.loss.backward()  # The outputs are still held, as they are in most training loops.

    def timed(self):
        """A step's seconds and, on CUDA, `max_memory_allocated` over what was there before and the gradients."""
        self.module.zero_grad()
        gc.collect()
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        torch.get_device_module(self.device).synchronize()
        start = time.perf_counter()
        self.step()
        torch.get_device_module(self.device).synchronize()
        seconds = time.perf_counter() - start
        return (
            seconds,
            torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() if self.device == "cuda" else 0,
        )

    def error_from(self, other):
        scale = max(each.abs().max() for each in other.gradients)
        return float(max((a - b).abs().max() for a, b in zip(self.gradients, other.gradients, strict=True)) / scale)


def both(*settings):
    @contextlib.contextmanager
    def setting():
        with contextlib.ExitStack() as stack:
            for each in settings:
                stack.enter_context(each())
            yield

    return setting


def peers(module, batch, device, precision):
    @contextlib.contextmanager
    def checkpointed():
        module.gradient_checkpointing_enable({"use_reentrant": False})
        yield
        module.gradient_checkpointing_disable()

    if module.supports_gradient_checkpointing:
        yield Engine("checkpointing", module, module, batch, device, both(precision, checkpointed))
    ratio = both(precision, lambda: torch._functorch.config.patch(activation_memory_budget=1 / 3))
    yield Engine("activation_memory_budget=1/3", module, torch.compile(module), batch, device, ratio)


def compare(name, options):
    torch.manual_seed(0)
    torch.compiler.reset()
    device = options.device
    module, batch = WORKLOADS[name]()
    module, batch = module.to(device).train(), {key: each.to(device) for key, each in batch.items()}

    def precision():
        return torch.autocast(device, torch.bfloat16, enabled=options.autocast)

    eager = Engine("eager", module, module, batch, device, precision)
    budget = eager.peak // 3
    ours = []
    for spill in (True, False) if device == "cuda" else (True,):
        compiled = torch.compile(module, backend="holdall", options={"budget": budget, "spill": spill})
        ours.append(Engine("holdall" + ", spill=False" * (not spill), module, compiled, batch, device, precision))
    engines = [eager, *ours, *(peers(module, batch, device, precision) if options.peers else ())]
    for index in range(options.rounds):
        for engine in engines[:: -1 if index % 2 else 1]:
            seconds, engine.allocated = engine.timed()
            engine.seconds.append(seconds)

    met = True
    for engine in engines:
        seconds, error = statistics.median(engine.seconds), engine.error_from(eager)
        ratio = statistics.median(a / b for a, b in zip(engine.seconds, eager.seconds, strict=True))
        compiling = max(engine.first_seconds - seconds, 0) if engine is not eager else 0
        allocated = max(engine.allocated, engine.first_bytes * (engine in ours))
        cells = f"{budget / MIB:,.0f}", f"{engine.peak / MIB:,.0f}", f"{allocated / MIB:,.0f}" if allocated else ""
        print("|", name, "|", engine.name, "|", " | ".join(cells), end=" ")
        print(f"| {seconds * 1000:,.0f} | {ratio:.2f} | {compiling:.0f} | {error:.1g} |", flush=True)
        if engine is ours[0]:
            met = max(engine.peak, allocated) <= budget and ratio <= SLOWEST_RATIO
            met &= compiling < SLOWEST_COMPILE_SECONDS and (options.autocast or error <= LARGEST_ERROR)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--device", choices=DEFAULT_WORKLOADS, default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--autocast", action="store_true", help="compute in bfloat16")
    parser.add_argument("--peers", action="store_true", help="also checkpointing, and Inductor's memory budget")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("skipped: PyTorch finds no CUDA device")
        return 0
    transformers.logging.set_verbosity_error()
    print("| workload | engine | budget MiB | peak MiB | allocated MiB | step ms | over eager | compile s | error |")
    print("|---" * 9 + "|")
    met = [compare(name, options) for name in options.workloads or DEFAULT_WORKLOADS[options.device]]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
