"""Many clients on one `holdall serve`, some of which leave midway: its memory, and its replies against `generate`'s.

The server runs on loopback, and the clients are OpenAI's own. The exit status is 1 if a target is missed.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import openai
from measuring import markdown_table, positive

import holdall as ha
from holdall.base.units import MIB, parse_size

TOPICS = ("rain", "bread", "bridges", "the moon", "owls", "chess", "salt", "trains")
QUESTIONS = ("Tell me about {}.", "Write a line on {}.", "Why do people like {}?", "Give three facts about {}.")
CHATS = [[{"role": "user", "content": question.format(topic)}] for topic in TOPICS for question in QUESTIONS]
LEAVING_SHARE = 0.1
FLAT_BYTES = 4 * MIB  # How much the last quarter of the requests may exceed the second.


def resident_bytes(process_id, key="VmRSS"):
    """Of a process and its children."""
    folder = Path(f"/proc/{process_id}")
    try:
        children = [each for path in folder.glob("task/*/children") for each in path.read_text().split()]
        own = re.search(rf"{key}:\s*(\d+)", (folder / "status").read_text())
    except OSError:
        return 0
    return (int(own[1]) << 10 if own else 0) + sum(resident_bytes(each, key) for each in children)


def outcome(client, number, expected, tokens):
    """Makes one request, whole or streamed, and tells how it went."""
    generator = random.Random(number)
    which, streams, leaves = (
        generator.randrange(len(CHATS)),
        generator.random() < 0.5,
        generator.random() < LEAVING_SHARE,
    )
    asked = {"model": "", "messages": CHATS[which], "temperature": 0, "max_tokens": 500 if leaves else tokens}
    if streams:
        with client.chat.completions.create(**asked, stream=True) as stream:
            text = ""
            for chunk in stream:
                text += chunk.choices[0].delta.content or ""
                if leaves and text:
                    return "left"
    elif leaves:
        with suppress(openai.APITimeoutError):
            client.chat.completions.create(**asked, timeout=0.1)
        return "left"
    else:
        text = client.chat.completions.create(**asked).choices[0].message.content
    return "equal" if text == expected[which] else "different"


def load(server, options, expected):
    """The count of each outcome, the resident size after each request, and the requests that are left in hand."""
    url = next((found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line))), None)
    if url is None:
        sys.exit("the server did not start; run `holdall serve` with the same model and budget to see why")
    threading.Thread(target=lambda: sys.stderr.writelines(server.stderr), daemon=True).start()
    sizes, direct = [], openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct) as client:

        def request(number):
            found = outcome(client, number, expected, options.tokens)
            sizes.append(resident_bytes(server.pid))
            return found

        with ThreadPoolExecutor(options.clients) as pool:
            outcomes = Counter(pool.map(request, range(options.requests)))
        time.sleep(1)
        return outcomes, sizes, direct.get(url.removesuffix("v1") + "health").json()["requests"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a chat model, such as SmolLM2-135M-Instruct in Q4_0")
    parser.add_argument("--budget", default="400MiB", help="default: %(default)s")
    for name, default in (("clients", 8), ("requests", 1000), ("tokens", 8), ("threads", 2)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    options = parser.parse_args()
    with ha.TextGenerator(options.model, threads=options.threads) as writer:
        expected = [writer.generate(each, max_new_tokens=options.tokens, temperature=0).text for each in CHATS]
    flags = ["--port", "0", "--budget", options.budget, "--threads", str(options.threads), "--json"]
    command = [sys.executable, "-m", "holdall", "serve", options.model, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            outcomes, sizes, in_hand = load(server, options, expected)
            peak = resident_bytes(server.pid, "VmHWM")
        finally:
            server.terminate()
        planned = json.load(server.stdout)["process_bytes"]
    quarters = [max(sizes[len(sizes) * at // 4 : len(sizes) * (at + 1) // 4], default=0) for at in range(4)]
    rows = [
        ["replies equal to `generate`'s", f"{outcomes['equal']} of {outcomes['equal'] + outcomes['different']}"],
        ["clients that left midway; requests in hand afterwards", f"{outcomes['left']}; {in_hand}"],
        ["peak, with the template's process", f"{peak / MIB:.1f} MiB"],
        ["planned for the worst load", f"{planned / MIB:.1f} MiB"],
        ["the most resident in each quarter of the requests", ", ".join(f"{x / MIB:.1f}" for x in quarters) + " MiB"],
    ]
    print(markdown_table(["measure", "figure"], rows))
    is_kept = peak <= parse_size(options.budget) and quarters[3] <= quarters[1] + FLAT_BYTES
    return int(not is_kept or bool(outcomes["different"] or in_hand or server.returncode))


if __name__ == "__main__":
    sys.exit(main())
