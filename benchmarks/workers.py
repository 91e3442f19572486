"""What is measured other than through the `holdall` command. Each runs in a process of its own, and prints JSON.

    python benchmarks/workers.py WORKER '{"argument": ...}'

A worker imports its engine itself, so that no other engine is in its peak.
"""

import functools
import json
import mmap
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zoo

DISK_CHUNK_BYTES, DISK_CHUNKS = 8 << 20, 128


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
    elif mode == "micro-batched":
        pieces = [{name: array[row : row + 1] for name, array in batch.items()} for row in range(sizes[0])]

    def step():
        for piece in pieces:
            (zoo.pytorch_loss(module, piece) / len(pieces)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"step_seconds": [timed(step) for _ in range(repeat)]}


def _checkpoint_blocks(module):
    """Transformers' own switch works only in training mode, which would turn dropout on, and not for ResNet."""
    from torch.utils.checkpoint import checkpoint
    from transformers import GradientCheckpointingLayer
    from transformers.models.resnet.modeling_resnet import ResNetBottleNeckLayer, ResNetEmbeddings

    for block in module.modules():
        if isinstance(block, GradientCheckpointingLayer | ResNetBottleNeckLayer | ResNetEmbeddings):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def onnx_runtime(model, sizes, repeat, threads):
    import onnxruntime

    options, feed = onnxruntime.SessionOptions(), zoo.feed(model, *sizes)
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(zoo.model_path(model), options, providers=["CPUExecutionProvider"])
    return {"step_seconds": [timed(lambda: session.run(None, feed)) for _ in range(repeat)]}


def new_shapes(model, shapes, threads):
    """For each shape but the first, which loads the weights: how much longer the first call takes than a repeat."""
    import holdall as ha

    run, extra_seconds = ha.compile(ha.load(zoo.model_path(model)), threads=threads), []
    for sizes in shapes:
        first, *repeats = (timed(functools.partial(run, zoo.feed(model, *sizes))) for _ in range(4))
        extra_seconds.append(first - float(np.median(repeats)))
    return {"extra_seconds": extra_seconds[1:]}


def disk(folder):
    """Bytes a second, in large sequential transfers that bypass the page cache, to room that is already reserved."""
    chunk, total = mmap.mmap(-1, DISK_CHUNK_BYTES), DISK_CHUNK_BYTES * DISK_CHUNKS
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


WORKERS = {worker.__name__: worker for worker in (pytorch, onnx_runtime, new_shapes, disk)}

if __name__ == "__main__":
    figures = WORKERS[sys.argv[1]](**json.loads(sys.argv[2]))
    kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    print(json.dumps(figures | {"measured_process_bytes": int(kibibytes) * 1024}))
