"""Runs fuzzers in a child process, so that a crash or a hang is reported with its seed and the search goes on."""

import argparse
import faulthandler
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from fuzz.targets import TARGETS

SANITIZED = "ASAN_OPTIONS" in os.environ
PATIENCE_SECONDS = 120 if SANITIZED else 20  # Of processor time, for one case.
MOST_BYTES = 3 << 30  # The sanitizer reserves terabytes, and is given a limit of its own.
FINDINGS = Path("build/fuzz")


def work(target, folder, seed, accepted, last_seed, deadline):
    """Ends at the first finding, and leaves its seed in `seed`."""
    if not SANITIZED:
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)  # Shows where it hangs, and then ends the process.
    while seed.value < last_seed and time.monotonic() < deadline:
        for path in folder.iterdir():
            path.unlink()
        signal.setitimer(signal.ITIMER_PROF, PATIENCE_SECONDS)
        faulthandler.dump_traceback_later(10 * PATIENCE_SECONDS, exit=True)  # A deadlock takes no processor time.
        try:
            accepted.value += target.case(random.Random(seed.value), folder)
        except Exception:
            traceback.print_exc()
            sys.exit(1)
        seed.value += 1


def fuzz(name, first_seed, cases, seconds):
    """Returns the number of findings."""
    target, context, findings = TARGETS[name], multiprocessing.get_context("fork"), 0
    target.prepare()
    seed, accepted, deadline = context.RawValue("q", first_seed), context.RawValue("q"), time.monotonic() + seconds
    FINDINGS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FINDINGS) as folder:
        while seed.value < first_seed + cases and time.monotonic() < deadline:
            child = context.Process(
                target=work, args=(target, Path(folder), seed, accepted, first_seed + cases, deadline)
            )
            child.start()
            child.join()
            if child.exitcode:
                kept = shutil.copytree(folder, FINDINGS / f"{name}-{seed.value}", dirs_exist_ok=True)
                again = f"scripts/fuzz {name} --seed {seed.value} --cases 1"
                print(f"FOUND: exit status {child.exitcode}, with its files in {kept}; repeat it with `{again}`\n")
                findings += 1
                seed.value += 1
    print(
        f"{name}: {seed.value - first_seed} cases from seed {first_seed}, {accepted.value} accepted, {findings} found"
    )
    return findings


def main():
    parser = argparse.ArgumentParser(prog="scripts/fuzz")
    parser.add_argument("name", nargs="?", choices=TARGETS, help="default: each in turn")
    parser.add_argument("--seconds", type=float, default=600, help="for each fuzzer (default: 600)")
    parser.add_argument("--seed", type=int, default=random.randrange(2**40), help="of the first case (default: any)")
    parser.add_argument("--cases", type=int, default=2**40, help="stop after so many")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    names = [arguments.name] if arguments.name else TARGETS
    return int(sum(fuzz(name, arguments.seed, arguments.cases, arguments.seconds) for name in names) > 0)


if __name__ == "__main__":
    sys.exit(main())
