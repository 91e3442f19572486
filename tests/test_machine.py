import os
import subprocess
import sys

import numpy as np
import pytest

import holdall as ha
from holdall import _native
from holdall.base.units import MIB, format_size, parse_size
from holdall.system.limits import auto_budget
from holdall.system.threads import default_threads

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job",
    "proc/self/mountinfo": "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw",
    "proc/meminfo": f"MemTotal: {16 << 20} kB\nMemAvailable: {8 << 20} kB",
    "sys/fs/cgroup/pod/job/memory.max": "max",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
}
VERSION_1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
    "proc/self/mountinfo": "40 30 0:30 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    "41 30 0:31 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct",
    "proc/meminfo": VERSION_2["proc/meminfo"],
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
}
LIMITED_2 = VERSION_2 | {
    "sys/fs/cgroup/pod/memory.max": f"{500 * MIB}",
    "sys/fs/cgroup/pod/memory.current": f"{300 * MIB}",
    "sys/fs/cgroup/pod/memory.stat": f"anon {100 * MIB}\nactive_file {50 * MIB}\ninactive_file {150 * MIB}",
    "sys/fs/cgroup/pod/cpu.max": "250000 100000",
}
LIMITED_1 = VERSION_1 | {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{500 * MIB}",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{300 * MIB}",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {200 * MIB}",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
}
INHERITED_1 = LIMITED_1 | {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": VERSION_1["sys/fs/cgroup/memory/memory.limit_in_bytes"],
    "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {500 * MIB}\ntotal_inactive_file {200 * MIB}",
}


@pytest.mark.parametrize(
    ("files", "budget_mib", "threads"),
    [(VERSION_2, 7782, 8), (VERSION_1, 7782, 8), (LIMITED_2, 380, 3), (LIMITED_1, 380, 3), (INHERITED_1, 380, 3)],
)
def test_reads_the_limits_of_a_container(files, budget_mib, threads, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert auto_budget(tmp_path) // MIB == budget_mib
    assert default_threads(tmp_path) == threads


def test_a_system_that_states_no_limits_still_gets_a_budget(tmp_path):
    assert auto_budget(tmp_path) > 0
    assert default_threads(tmp_path) >= 1


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("300MiB", 300 << 20),
        ("512mi", 512 << 20),
        (" 1.5 GiB", 3 << 29),
        ("2g", 2 * 10**9),
        ("512 MB", 512 * 10**6),
        ("64Ki", 65536),
        ("100B", 100),
        ("536870912", 1 << 29),
        (512, 512),
        (np.int64(7), 7),
    ],
)
def test_parses_sizes(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize("bad", ["", "lots", "-1MiB", "1e9", "3iB", "1.GB", -1, 1.5, True, None])
def test_refuses_what_is_no_size(bad):
    with pytest.raises(ha.InputError, match="size"):
        parse_size(bad)


def test_suggests_a_unit():
    with pytest.raises(ha.InputError, match="did you mean 512MiB"):
        parse_size("512")


def test_a_printed_size_is_never_smaller():
    assert [format_size(count) for count in (0, 1023, 1536, 300 << 20)] == ["0 B", "1023 B", "1.5 KiB", "300 MiB"]
    for count in map(int, 2 ** np.random.default_rng(0).uniform(0, 45, 500)):
        assert count <= parse_size(format_size(count)) <= count * 1.1


@pytest.mark.parametrize("name", [_native.available_isas()[0], "mmx"])
def test_the_environment_chooses_the_instruction_set(name):
    command = [sys.executable, "-c", "import holdall; holdall.ones(2) + 1; print(holdall._native.current_isa())"]
    result = subprocess.run(command, env=os.environ | {"HOLDALL_ISA": name}, capture_output=True, text=True)
    assert "HOLDALL_ISA is 'mmx'" in result.stderr if name == "mmx" else result.stdout == f"{name}\n"
