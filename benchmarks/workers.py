"""What is measured other than by the `holdall` command alone. Each runs in a process of its own, and prints JSON.

    python benchmarks/workers.py WORKER '{"argument": ...}'

A worker imports its engine itself, so that no other engine is in its peak.
"""

import ctypes
import functools
import json
import mmap
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zoo

DISK_CHUNK_BYTES, DISK_CHUNKS = 8 << 20, 128
FMA_ITERATIONS = 20_000_000


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def pytorch(model, sizes, mode, rate, repeat, threads):
    import torch

    torch.set_num_threads(threads)
    module, batch = zoo.pytorch_model(model), zoo.training_batch(model, *sizes)
    optimizer, pieces = torch.optim.AdamW(module.parameters(), lr=rate), [batch]
    if mode == "checkpointed":
        _checkpoint_blocks(module)
    elif mode == "compiled":
        module = torch.compile(module)
    elif mode == "micro-batched":
        pieces = [{name: array[row : row + 1] for name, array in batch.items()} for row in range(sizes[0])]

    def step():
        for piece in pieces:
            (zoo.pytorch_loss(module, piece) / len(pieces)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"step_seconds": [timed(step) for _ in range(repeat)]}


def peft(model, sizes, rank, repeat, threads):
    """Steps of AdamW in float32, with adapters on every linear layer but the last."""
    import torch
    import transformers
    from peft import LoraConfig, get_peft_model

    torch.set_num_threads(threads)
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    module = get_peft_model(base, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in module.parameters() if each.requires_grad], lr=5e-5, fused=True)
    tokens = torch.from_numpy(np.random.default_rng(0).integers(1000, size=sizes))  # Every table has those.

    def step():
        module(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"step_seconds": [timed(step) for _ in range(repeat)]}


def command(words, scratch, until):
    """The figures of a `holdall` command, and the seconds before its first step or before a line that begins `until`.

    It runs in a folder of its own, so that what it saves is in the way of no later command.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as folder, tempfile.TemporaryFile("w+") as out:
        started, seconds, line = time.perf_counter(), None, ""
        argv = [sys.executable, "-m", "holdall", *words, "--json"]
        with subprocess.Popen(argv, cwd=folder, stdout=out, stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr:
                if seconds is None and re.match(until or r"step +1/", line):
                    seconds = time.perf_counter() - started
                    if until:
                        process.kill()
                        return {"start_seconds": seconds}
        if process.returncode:
            sys.exit(line.strip() or f"exit status {process.returncode}")
        out.seek(0)
        figures = json.load(out)
    return figures | ({"start_seconds": seconds - figures["step_seconds"][0]} if seconds else {})


def _checkpoint_blocks(module):
    """Transformers' own switch works only in training mode, which would turn dropout on, and not for ResNet."""
    from torch.utils.checkpoint import checkpoint
    from transformers import GradientCheckpointingLayer
    from transformers.models.resnet.modeling_resnet import ResNetBottleNeckLayer, ResNetEmbeddings

    for block in module.modules():
        if isinstance(block, GradientCheckpointingLayer | ResNetBottleNeckLayer | ResNetEmbeddings):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def _holdall(path, threads):
    import holdall as ha

    return ha.compile(ha.load(path), threads=threads)


def _onnx_runtime(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return functools.partial(onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run, None)


def _openvino(path, threads):
    sys.modules["openvino_telemetry"] = None  # Without that package, it reports nothing to its makers.
    import openvino

    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return functools.partial(request.infer, share_inputs=True, share_outputs=True)


ENGINES = {"Holdall": _holdall, "ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}


def infer(engine, path, model, sizes, repeat, threads):
    run, feed = ENGINES[engine](path, threads), zoo.feed(model, *sizes)
    seconds = [timed(lambda: run(feed))]
    figures = {"step_seconds": seconds, "first_result_seconds": process_age()}
    seconds += [timed(lambda: run(feed)) for _ in range(1, repeat)]
    if engine == "Holdall":
        figures["flops"] = run.plan({name: array.shape for name, array in feed.items()}).flops
    return figures


def _holdall_decoder(path, threads, prompt, count):
    import holdall as ha
    from holdall.generate.decoding import open_decoder
    from holdall.runtime import Options

    decoder = open_decoder(ha.load(path), Options(threads=threads))
    decoder.start(prompt, count)
    while True:
        decoder.append(token := int(decoder.logits().argmax()))
        yield token


def _onnx_runtime_decoder(path, threads, prompt, count):
    run, tokens, seen = _onnx_runtime(path, threads), prompt, 0
    ports = [each for each in run.func.__self__.get_inputs() if each.name.startswith("past_key_values")]
    past = [np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in ports]
    while True:
        positions, seen = np.arange(seen, seen + len(tokens)), seen + len(tokens)
        feed = {zoo.TOKENS: [tokens], zoo.MASK: np.ones((1, seen), np.int64), "position_ids": positions[None]}
        logits, *past = run(feed | {port.name: each for port, each in zip(ports, past, strict=True)})
        tokens = [int(logits[0, -1].argmax())]
        yield tokens[0]


def decode(engine, path, model, sizes, repeat, threads):
    """Greedily, on the model's key-value cache. The first step reads the prompt."""
    decoder = _holdall_decoder if engine == "Holdall" else _onnx_runtime_decoder
    tokens = decoder(path, threads, zoo.feed(model, *sizes)[zoo.TOKENS][0].tolist(), repeat)
    return {"step_seconds": [timed(tokens.__next__) for _ in range(repeat)]}


def process_age():
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def fma_peak(folder, threads):
    """Flops a second, of the best of a few short bursts on all threads at once."""
    import subprocess
    from concurrent.futures import ThreadPoolExecutor

    source, library = Path(__file__).with_name("fma_peak.c"), Path(folder, "fma_peak.so")
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    burst = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_long)(("multiply_add", ctypes.CDLL(library)))
    with ThreadPoolExecutor(threads) as pool:
        seconds = min(timed(lambda: list(pool.map(burst, [FMA_ITERATIONS] * threads))) for _ in range(20))
    return {"flops_rate": threads * burst(1) * FMA_ITERATIONS / seconds}


def new_shapes(model, shapes, threads):
    """For each shape but the first, which loads the weights: how much longer the first call takes than a repeat."""
    run, extra_seconds = _holdall(zoo.model_path(model), threads), []
    for sizes in shapes:
        first, *repeats = (timed(functools.partial(run, zoo.feed(model, *sizes))) for _ in range(4))
        extra_seconds.append(first - float(np.median(repeats)))
    return {"extra_seconds": extra_seconds[1:]}


def disk(folder):
    """Bytes a second, in large sequential transfers that bypass the page cache, to room that is already reserved."""
    chunk, total = mmap.mmap(-1, DISK_CHUNK_BYTES, mmap.MAP_PRIVATE), DISK_CHUNK_BYTES * DISK_CHUNKS
    chunk.madvise(mmap.MADV_HUGEPAGE)  # As the arena is. Small pages can halve a virtual disk's rate.
    chunk.write(os.urandom(DISK_CHUNK_BYTES))
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        descriptor = os.open(file.name, os.O_RDWR | os.O_DIRECT)
        os.posix_fallocate(descriptor, 0, total)

        def rate(transfer):
            return total / timed(lambda: [transfer(descriptor, [chunk], at) for at in range(0, total, len(chunk))])

        rate(os.pwritev)  # Like a first step, this pays for touching new blocks.
        rates = {"write_rate": rate(os.pwritev), "read_rate": rate(os.preadv)}
        os.close(descriptor)
    return rates


def main(workers):
    figures = {each.__name__: each for each in workers}[sys.argv[1]](**json.loads(sys.argv[2]))
    kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    print(json.dumps({"measured_process_bytes": int(kibibytes) * 1024} | figures))


if __name__ == "__main__":
    main([pytorch, peft, command, infer, decode, fma_peak, new_shapes, disk])
