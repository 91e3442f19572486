"""What `gguf_models.py` runs, each in a process of its own, as `workers.py` does."""

import contextlib
import ctypes
import json
import mmap
import os
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from workers import main, process_age, timed

HOLDALL, LLAMA_CPP = "Holdall", "llama.cpp"
FIRST_PROMPT, FIRST_TOKENS = "The sky is blue because the air", 7
BANDWIDTH_BYTES, READ_BYTES = 1 << 30, 8 << 20
LIMITED_SECONDS = 60
TOGETHER = 8


def _llama(path, threads, length, repacks=True, **settings):
    """By default llama.cpp copies some types of weights into another order. `Llama` has no argument for that."""
    from llama_cpp import Llama, llama_cpp

    usual = llama_cpp.llama_model_default_params()
    usual.use_extra_bufts &= repacks
    llama_cpp.llama_model_default_params = lambda: usual
    return Llama(path, n_ctx=length, n_threads=threads, n_threads_batch=threads, verbose=False, **settings)


def generate(engine, path, prompt, tokens, count, threads, settings):
    """Greedy steps, of which the first reads the prompt. A short text comes first, to load the weights."""
    if engine == HOLDALL:
        import holdall as ha

        with ha.TextGenerator(path, threads=threads, **settings) as generator:
            generator.generate(FIRST_PROMPT, max_new_tokens=1)
            start_seconds, figures = process_age(), generator.generate(prompt, max_new_tokens=count).figures
        assert figures["prompt_tokens"] == tokens
        return {"start_seconds": start_seconds} | figures
    model = _llama(path, threads, len(tokens) + count, **settings)
    model.eval(tokens[:FIRST_TOKENS])
    start_seconds = process_age()
    model.reset()
    seconds, given = [], tokens
    for _ in range(count):
        seconds.append(timed(partial(model.eval, given)))
        given = [int(np.ctypeslib.as_array(model._ctx.get_logits_ith(-1), (model.n_vocab(),)).argmax())]
    return {"start_seconds": start_seconds, "step_seconds": seconds}


def _holdall_steps(path, prompts, count, threads):
    from holdall.generate.sampling import Sampling
    from holdall.jobs.language_model import LanguageModel
    from holdall.jobs.settings import Resources

    model, longest = LanguageModel(path, Resources(threads=threads)), len(prompts[0]) + count
    batch, _ = model.batch(TOGETHER, longest, "")

    def step():
        for text, logits in batch.step():
            text.advance(logits)

    for prompt in prompts:
        batch.join(text := model.continuation(prompt, count, Sampling(temperature=0), longest))
        while not text.tokens:
            step()
    return step


def _llama_steps(path, prompts, count, threads):
    """`Llama` has one sequence, so the context and the batches are made here."""
    from llama_cpp import llama_cpp

    usual = llama_cpp.llama_context_default_params()
    usual.n_seq_max = len(prompts)
    llama_cpp.llama_context_default_params = lambda: usual
    model, texts = _llama(path, threads, len(prompts) * (len(prompts[0]) + count)), [[*each] for each in prompts]

    def run(numbers, length):
        batch = model._batch.batch
        places = [(number, at) for number in numbers for at in range(len(texts[number]))[-length:]]
        for row, (number, at) in enumerate(places):
            batch.token[row], batch.pos[row], batch.logits[row] = texts[number][at], at, at == len(texts[number]) - 1
            batch.seq_id[row][0], batch.n_seq_id[row], batch.n_tokens = number, 1, row + 1
        model._ctx.decode(model._batch)
        for index, number in enumerate(numbers, 1):
            logits = np.ctypeslib.as_array(model._ctx.get_logits_ith(index * length - 1), (model.n_vocab(),))
            texts[number].append(int(logits.argmax()))

    for number, prompt in enumerate(prompts):
        run([number], len(prompt))
    return partial(run, range(len(prompts)), 1)


def together(engine, path, texts, rows, count, threads):
    """Greedy steps that each give a token to the first `rows` texts of an array file, whose prompts have been read."""
    steps = _holdall_steps if engine == HOLDALL else _llama_steps
    step = steps(path, np.load(texts)[:rows].tolist(), count + 2 * TOGETHER, threads)
    return {"step_seconds": [timed(step) for _ in range(count)]}


def perplexity(engine, path, texts, threads):
    """Over every token but the first of each text in an array file."""
    texts, losses = np.load(texts), []
    if engine == HOLDALL:
        import holdall as ha

        run = ha.compile(ha.load(path), threads=threads)
    else:
        model = _llama(path, threads, texts.shape[1], logits_all=True)
    for text in texts:
        if engine == HOLDALL:
            logits = run({"input_ids": text[None]})["logits"][0]
        else:
            model.reset()
            model.eval(text.tolist())
            logits = model.scores
        for row, token in zip(logits, text[1:], strict=False):
            losses.append(np.log(np.exp(row - row.max()).sum(dtype=float)) + row.max() - row[token])
    return {"perplexity": float(np.exp(np.mean(losses)))}


def peft_loss(path, data, held_out, rank, rate, threads):
    """The held-out loss after a step of AdamW on each row, on the file's weights in float32."""
    import torch
    import transformers
    from peft import LoraConfig, get_peft_model

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        Path(path).parent, gguf_file=Path(path).name, dtype="float32"
    )
    module = get_peft_model(base, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in module.parameters() if each.requires_grad], lr=rate)

    def loss(tokens):
        return module(input_ids=tokens, labels=tokens, use_cache=False).loss

    for row in torch.from_numpy(np.load(data)):
        loss(row[None]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return {"loss": float(np.mean([loss(row[None]) for row in torch.from_numpy(np.load(held_out))]))}


def convert(source, path, budget):
    """The command's time and peak. Its own process is the only child, so the system's count is of that alone."""
    Path(path).unlink(missing_ok=True)
    argv = [sys.executable, "-m", "holdall", "convert", source, path, "--quantize", "q4_k_m", "--budget", budget]
    seconds = timed(partial(subprocess.run, argv, stdout=sys.stderr, check=True))
    return {"seconds": seconds, "measured_process_bytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10}


def bandwidth(threads):
    """Bytes a second, of the best of a few passes in which all threads search memory for a byte that it lacks."""
    from concurrent.futures import ThreadPoolExecutor

    memory, share = mmap.mmap(-1, BANDWIDTH_BYTES, mmap.MAP_PRIVATE), BANDWIDTH_BYTES // threads
    memory.madvise(mmap.MADV_HUGEPAGE)
    (array := np.frombuffer(memory, np.uint8)).fill(1)
    search = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t)(
        ("memchr", ctypes.CDLL(None))
    )
    starts = [array.ctypes.data + share * index for index in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        seconds = min(
            timed(lambda: list(pool.map(search, starts, [0] * threads, [share] * threads))) for _ in range(10)
        )
    return {"read_rate": share * threads / seconds}


def reading(path, passes):
    """Bytes a second, of the fastest pass in which one thread reads a file."""
    chunk = mmap.mmap(-1, READ_BYTES, mmap.MAP_PRIVATE)
    chunk.madvise(mmap.MADV_HUGEPAGE)
    with open(path, "rb") as file:
        starts = range(0, size := os.path.getsize(path), READ_BYTES)
        seconds = min(timed(lambda: [os.preadv(file.fileno(), [chunk], at) for at in starts]) for _ in range(passes))
    return {"read_rate": size / seconds}


@contextlib.contextmanager
def _memory_group(limit_bytes):
    from holdall.system import cgroups

    own = [each for each in cgroups.folders("memory", cgroups.ROOT) if (each / "memory.limit_in_bytes").exists()]
    if not own or not os.access(own[-1], os.W_OK):
        sys.exit("it needs to make a memory cgroup of version 1")
    (group := own[-1] / f"holdall-benchmark-{os.getpid()}").mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(limit_bytes))
        yield group
    finally:
        group.rmdir()


def limited(arguments, path, limit_bytes, seconds=LIMITED_SECONDS):
    """Another job's figures in a memory cgroup, or how it `ended`. The file starts outside the page cache.

    The system's own counts of the job's peak and of what it read from the disk are added.
    """
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with _memory_group(limit_bytes) as group:
        argv = ["sh", "-ec", 'echo $$ > "$0"; exec "$@"', group / "cgroup.procs", sys.executable, *arguments]
        try:
            done = subprocess.run(argv, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            return {"ended": f"unfinished after {seconds} s"}
    if done.returncode:
        return {
            "ended": f"killed by signal {-done.returncode}" if done.returncode < 0 else done.stderr.splitlines()[-1]
        }
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    counted = {"disk_bytes": usage.ru_inblock * 512, "resident_bytes": usage.ru_maxrss << 10}
    return {"ended": None} | counted | json.loads(done.stdout)


if __name__ == "__main__":
    main([generate, together, perplexity, peft_loss, convert, bandwidth, reading, limited])
