"""Under limits that the system enforces: dirty pages, and what `auto` comes to."""

import json
import shlex
import sys

import numpy as np
import pytest
from confinement import after, joining, memory_group, mounting, overlay, python
from loopback import MPIEXEC, mpiexec

import holdall as ha
from holdall.base.units import MIB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's limits")

WRITING = """
import sys
from pathlib import Path
import numpy as np
from holdall.system import cgroups
from holdall import _native
from holdall.io.atomic import atomic_write
from holdall.io.spool import Spool
from holdall.runtime.spill import SpillFile

kind, folder, stat = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
chunk, most = np.ones(1 << 20, np.uint8), 0

def watched():
    global most
    for index in range(96):
        yield index << 20
        counts = cgroups.read_table(stat)
        most = max(most, counts["dirty"] + counts["writeback"])

if kind == "spill":
    file = SpillFile(folder, _native.Disk(False, 16 << 20), False)
    file.reserve(96 << 20)
    for offset in watched():
        file.move(chunk, offset, writes=True)
elif kind == "spool":
    spool = Spool("the data", folder)
    for _ in watched():
        spool.append_array(chunk)
else:
    with atomic_write(folder / "saved") as file:
        for _ in watched():
            file.write(chunk)
print(most)
"""


@pytest.mark.parametrize("kind", ["spill", "spool", "save"])
def test_few_pages_are_dirty_on_overlayfs(kind, spill_dir):
    mount, merged = overlay(spill_dir)
    with memory_group(None) as group:
        most = int(python(mounting(mount, joining(group)), "-c", WRITING, kind, merged, group / "memory.stat"))
    assert MIB < most <= 17 * MIB


def test_data_is_not_unpacked_into_memory_beyond_a_stated_size(tmp_path):
    code = (
        "import sys, holdall as ha\nfrom holdall.io.spool import Spool\n"
        "spool = Spool('the data', sys.argv[1])\n"
        "try:\n    for _ in range(200): spool.append(bytes(1 << 20))\n"
        "except ha.SpillError as error:\n    print(error)"
    )
    mount = f"mount -t tmpfs tmpfs {shlex.quote(str(tmp_path))}"
    with memory_group(128 * MIB) as group:
        assert "is memory and not a disk" in python(mounting(mount, joining(group)), "-c", code, tmp_path)


def wide_model():
    """On 4,096 rows its fastest plan takes 512 MiB."""
    first, second = ha.nn.Linear(4, 1 << 15), ha.nn.Linear(1 << 15, 2)
    return ha.capture(lambda x: second(ha.tanh(first(x))), ha.TensorType(np.float32, ("batch", 4)))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("wide"), np.random.default_rng(0).standard_normal((4096, 4), np.float32)
    wide_model().save(folder / "wide.hold")
    np.save(folder / "x.npy", x)
    return folder / "wide.hold", folder / "x.npy"


def auto_run(prefix, files, *flags):
    figures = json.loads(python(prefix, "-m", "holdall", "run", files[0], "--input", files[1], "--json", *flags))
    assert figures["plain_bytes"] > 512 * MIB
    return figures


@pytest.mark.parametrize(("flag", "threads"), [("-v", 2), ("-d", 2), ("-v", 16)])
def test_auto_stays_inside_ulimit(files, flag, threads):
    figures = auto_run(after(f"ulimit {flag} {500 << 10}"), files, "--threads", threads)
    assert figures["measured_process_bytes"] < 500 * MIB


def test_a_training_spills_where_no_thread_can_start(spill_dir):
    code = (
        "import sys, holdall as ha, small_models as small\n"
        "model, batch = small.language_model(vocabulary=3000, width=64), {'input_ids': small.tokens(2, 5)}\n"
        "trainer = ha.Trainer(model, 'causal_lm', budget='min', threads=2, spill_dir=sys.argv[1])\n"
        "assert trainer.plan({'input_ids': (2, 5)}).written_bytes\n"
        "print(trainer.step(batch), trainer.step(batch))"
    )
    no_stack_fits = after(f"ulimit -s {1 << 20}", f"ulimit -v {800 << 10}")
    assert python(no_stack_fits, "-c", code, spill_dir) == python([], "-c", code, spill_dir)


def test_auto_sees_the_limit_of_a_parent_that_the_container_hides(files, tmp_path):
    with memory_group(256 * MIB) as parent, memory_group(None, parent) as group:
        top = next(each for each in group.parents if each.is_mount())
        # As in a container, only the process's own group is mounted.
        prefix = mounting(joining(group), f"mount --bind {group} {tmp_path}", f"umount {top}")
        assert auto_run(prefix, files)["process_bytes"] <= 256 * MIB


TWO_MODELS = """
import sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import holdall as ha

model, feed = ha.load(sys.argv[1]), {"x": np.load(sys.argv[2])[: int(sys.argv[3])]}
first = ha.compile(model, budget="auto", threads=1)
expected = first(feed)["output"]
alone = first.plan({"x": feed["x"].shape}).peak_bytes
second = ha.compile(model, budget="auto", threads=1)
for outputs in [second(feed), *ThreadPoolExecutor(2).map(lambda each: each(feed), [first, second])]:
    assert (outputs["output"] == expected).all()
print(alone, sum(each.plan({"x": feed["x"].shape}).peak_bytes for each in (first, second)))
"""


def test_two_models_of_one_process_share_auto(files):
    with memory_group(300 * MIB) as group:
        alone, together = map(int, python(after(joining(group)), "-c", TWO_MODELS, *files, 1600).split())
    assert alone > 200 * MIB
    assert together < 280 * MIB


RANK = """
import sys
import holdall as ha
from holdall.rewrite import RewriterConfig

config = RewriterConfig(auto_parallel={"enable": True})
trainer = ha.Trainer(ha.load(sys.argv[1]), budget="auto", threads=1, rewriter=config)
sys.stdout.write(f"{trainer.plan(dict(x=(1600, 4))).peak_bytes} ")
"""


@pytest.mark.skipif(MPIEXEC is None, reason="needs the mpi extra")
def test_the_ranks_of_one_machine_share_auto(files):
    with memory_group(700 * MIB) as group:
        peaks = python([*after(joining(group)), *mpiexec(2)], "-c", RANK, files[0]).split()
    assert len(peaks) == 2
    assert sum(map(int, peaks)) < 700 * MIB
