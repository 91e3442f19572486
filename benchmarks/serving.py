"""Memory and time of serving, one case to a process: python benchmarks/serving.py CASE MODEL [--requests N]

replicas  what each further network costs at 1x128
shapes    500 random batches and lengths under a budget: the time against ONNX Runtime, and the memory throughout
fixed     1x128 again and again, in turn with ONNX Runtime
threads   8 threads, with networks made and dropped meanwhile
service   4 gunicorn workers of examples/embedding_service.py under load; needs --tokenizer
"""

import argparse
import functools
import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from holdall import lite, ort

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
MIB = 1 << 20


def mebibytes(field, process="self"):
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def text_feed(names, rng, batch, length):
    feed = {name: np.full((batch, length), "mask" in name, np.int64) for name in names}
    return feed | {"input_ids": rng.integers(1000, 20000, (batch, length))}


def answer(network, feed):
    for name, array in feed.items():
        network.get_io_tensor(name).set_data_by_copy(array)
    network.forward()
    network.wait()
    return network.get_output_tensor(0).to_numpy()


def sharing(source):
    network = lite.Network()
    lite.Runtime.shared_weight_with_network(network, source)
    return network


def first_network(arguments):
    network = lite.Network(lite.Config(budget=arguments.budget))
    network.load_model(arguments.model)
    return network


def replicas(arguments):
    networks, costs = [first_network(arguments)], []
    feed = text_feed(networks[0].get_all_input_name(), np.random.default_rng(0), 1, 128)
    answer(networks[0], feed)
    for _ in range(8):
        before = mebibytes("Rss")
        networks.append(sharing(networks[-1]))
        answer(networks[-1], feed)
        costs.append(round(mebibytes("Rss") - before, 2))
    return {"each_further_network_mib": costs}


def timed_answer(session, feed):
    """Seconds, the resident size while the outputs are held, and each example's first vector."""
    started = time.perf_counter()
    outputs = session.run(None, feed)
    return time.perf_counter() - started, mebibytes("Rss"), outputs[0][:, 0].astype(float).ravel()


@functools.cache
def peer_session(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or its threads would spin through our turn.
    return onnxruntime.InferenceSession(model, options)


def peer_answer(model, feed):
    return timed_answer(peer_session(model), feed)


def against_peer(arguments, sizes, budget, peer_every):
    """Holdall answers every request. ONNX Runtime, in a process of its own, answers a sample spread evenly by size."""
    ours = ort.InferenceSession(arguments.model, ort.SessionOptions(budget=budget, intra_op_num_threads=2))
    rng, names = np.random.default_rng(0), [each.name for each in ours.get_inputs()]
    sample = set(np.argsort(np.prod(sizes, axis=1), kind="stable")[peer_every // 2 :: peer_every].tolist())
    seconds, resident, pairs, cosine = [], [], [], 1.0
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
        warm_up = text_feed(names, rng, 1, 8)
        peer.submit(peer_answer, arguments.model, warm_up).result()
        before = mebibytes("Rss")
        ours.run(None, warm_up)
        for index, size in enumerate(sizes):
            feed = text_feed(names, rng, *size)
            taken, held, vectors = timed_answer(ours, feed)
            seconds.append(taken)
            resident.append(held - before)
            if index in sample:
                peer_taken, peer_held, expected = peer.submit(peer_answer, arguments.model, feed).result()
                pairs.append((taken, peer_taken))
                cosine = min(cosine, (vectors * expected).sum() / np.sqrt((vectors**2).sum() * (expected**2).sum()))
    total, peak = np.sum(pairs, 0), re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return {
        "requests": len(sizes),
        "total_seconds": round(sum(seconds), 2),
        "compared_requests": len(pairs),
        "compared_seconds": total.round(2).tolist(),
        "total_ratio": round(total[0] / total[1], 3),
        "median_ratio": round(float(np.median([a / b for a, b in pairs])), 3),
        "least_cosine": cosine,
        "budget": budget,
        "peak_growth_mib": round(int(peak) / 1024 - before, 1),
        "most_growth_in_each_fifth_mib": [round(part.max(), 1) for part in np.array_split(np.array(resident), 5)],
        "peer_resident_mib": round(peer_held),
    }


def shapes(arguments):
    sizes = np.random.default_rng(1).integers((1, 4), (33, 257), (arguments.requests or 500, 2)).tolist()
    return against_peer(arguments, sizes, arguments.budget or "160MiB", arguments.peer_every)


def fixed(arguments):
    return against_peer(arguments, [(1, 128)] * (arguments.requests or 100), arguments.budget, 1)


def threads(arguments):
    source, rng = first_network(arguments), np.random.default_rng(0)
    feeds = [text_feed(source.get_all_input_name(), rng, 1, length) for length in range(2, 6)]
    expected = [answer(source, feed) for feed in feeds]

    def client(count):
        wrong, network = 0, source
        for index in range(count):
            network = sharing(network) if index % 25 == 0 else network
            wrong += answer(network, feeds[index % len(feeds)]).tobytes() != expected[index % len(feeds)].tobytes()
        return wrong

    wrong, resident = 0, []
    with ThreadPoolExecutor(8) as pool:
        for _ in range(5):
            wrong += sum(pool.map(client, [(arguments.requests or 10_000) // 40] * 8))
            resident.append(round(mebibytes("Rss"), 1))
    return {"wrong": wrong, "resident_after_each_fifth_mib": resident}


def service(arguments):
    application = f"embedding_service:service({arguments.model!r}, {arguments.tokenizer!r})"
    examples = str(Path(__file__).parents[1] / "examples")
    opener, rng = urllib.request.build_opener(urllib.request.ProxyHandler({})), np.random.default_rng(0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = ["gunicorn", "--workers", "4", "--bind", f"fd://{descriptor}", "--pythonpath", examples, application]
        server = subprocess.Popen([sys.executable, "-m", *command], pass_fds=[descriptor])

    def request(size):
        texts = [" ".join(["a few more words"] * size[1])] * size[0]
        with opener.open(address, json.dumps({"texts": texts}).encode(), timeout=120) as response:
            assert len(json.load(response)["embeddings"]) == len(texts)
        processes = [server.pid, *Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()]
        return [sum(mebibytes(field, each) for each in processes) * MIB / 1e6 for field in ("Pss", "Rss")]

    try:
        with ThreadPoolExecutor(8) as pool:
            sizes = rng.integers(1, (9, 33), (arguments.requests or 400, 2)).tolist()
            shared, unshared = np.max(list(pool.map(request, sizes)), 0)
    finally:
        server.terminate()
        server.wait()
    return {"most_summed_pss_mb": round(shared), "most_summed_rss_mb": round(unshared)}


if __name__ == "__main__":
    cases = {case.__name__: case for case in (replicas, shapes, fixed, threads, service)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int)
    parser.add_argument("--budget")
    parser.add_argument("--peer-every", type=int, default=5, metavar="N", help="of `shapes`; 1 gives the peer all")
    parser.add_argument("--tokenizer")
    given = parser.parse_args()
    print(json.dumps(cases[given.case](given)))
