import signal
from pathlib import Path

import numpy as np
import pytest

from holdall.io.buffer_csv import read_buffers
from holdall.plan.pack import FULL_EFFORT, QUICK_EFFORT, pack

PUBLIC_INSTANCES = Path(__file__).resolve().parents[3] / "shared" / "data" / "packing"
SMALL_EFFORT = 1_000_000

# Every moment has 4 bytes live, but no arena under 5 holds them.
UNREACHABLE_BOUND = [(0, 1, 2), (0, 2, 2), (1, 3, 1), (1, 4, 1), (2, 4, 1), (2, 3, 1), (3, 5, 2), (4, 5, 2)]


def columns(rows):
    return tuple(np.array(rows, dtype=np.int64).T)


def checked_pack(lower, upper, sizes, **options):
    packing = pack(lower, upper, sizes, **options)
    starts, ends = packing.offsets, packing.offsets + sizes
    assert starts.min() >= 0
    assert ends.max() == packing.arena_bytes
    most_live = 0
    for moment in np.unique(lower):
        live = np.flatnonzero((lower <= moment) & (moment < upper) & (sizes > 0))
        live = live[np.argsort(starts[live])]
        assert np.all(ends[live[:-1]] <= starts[live[1:]]), f"buffers overlap at time {moment}"
        most_live = max(most_live, sizes[live].sum())
    assert packing.max_live_bytes == most_live
    return packing


def fits_by_brute_force(rows, capacity, placed=()):
    if not rows:
        return True
    lower, upper, size = rows[0]
    taken = [(start, end) for begin, finish, start, end in placed if begin < upper and lower < finish]
    return any(
        fits_by_brute_force(rows[1:], capacity, (*placed, (lower, upper, offset, offset + size)))
        for offset in range(capacity - size + 1)
        if all(offset + size <= start or end <= offset for start, end in taken)
    )


def random_buffers(rng, count):
    lower = rng.integers(-count, count, count)
    return lower, lower + rng.integers(0, count, count), 64 * rng.integers(0, 50, count)


def always_full(rng, moments, live_bytes):
    """Rows with the same bytes live at every moment. Often no arena that small holds them."""
    rows = []
    for moment in range(moments):
        while free := live_bytes - sum(size for _, upper, size in rows[-3 * live_bytes :] if upper > moment):
            rows.append((moment, moment + int(rng.integers(1, 4)), int(rng.integers(1, min(free, 4) + 1))))
    return rows


def cut_rectangle(rng, pieces, side):
    """Cut a square into pinwheels of five, which no straight cut separates."""
    rows = [(0, side, side)]
    while len(rows) < pieces:
        rows.sort(key=lambda row: min(row[1] - row[0], row[2]))
        lower, upper, size = rows.pop()
        early, late = np.sort(rng.choice(np.arange(lower + 1, upper), 2, replace=False))
        low, high = np.sort(rng.choice(np.arange(1, size), 2, replace=False))
        rows += [(lower, late, low), (late, upper, high), (early, upper, size - high), (lower, early, size - low)]
        rows.append((early, late, high - low))
    return rng.permutation(rows)


def training_step(rng, layers):
    """Activations that die in nearly the reverse of their order of birth, among short temporaries."""
    layer = np.arange(layers)
    born = rng.integers(0, 4 * layers, 4 * layers)
    lower = np.concatenate([layer, born])
    upper = np.concatenate([4 * layers - 3 * layer + rng.integers(0, 9, layers), born + rng.geometric(0.2, born.size)])
    return lower, upper, 4096 * rng.choice([1, 16, 48, 64, 256], lower.size)


def public_instance(name):
    if not (PUBLIC_INSTANCES / name).exists():
        pytest.skip("the public packing instances are not beside this checkout")
    table = read_buffers(PUBLIC_INSTANCES / name)
    return table.lower, table.upper, table.sizes


@pytest.mark.parametrize("effort", [0, SMALL_EFFORT])
def test_random_buffers_never_overlap_and_stay_aligned(effort):
    rng = np.random.default_rng(0)
    for count in range(1, 150):
        buffers = random_buffers(rng, count)
        packing = checked_pack(*buffers, effort=effort)
        assert not np.any(packing.offsets % 64)
        assert packing.arena_bytes <= pack(*buffers).arena_bytes


def test_tiny_instances_are_packed_optimally():
    rng = np.random.default_rng(1)
    above_bound = better_than_greedy = 0
    for _ in range(3000):
        rows = always_full(rng, moments=int(rng.integers(4, 9)), live_bytes=int(rng.integers(4, 8)))
        packing = checked_pack(*columns(rows), effort=QUICK_EFFORT)
        better_than_greedy += packing.arena_bytes < pack(*columns(rows)).arena_bytes
        if packing.arena_bytes > packing.max_live_bytes:
            above_bound += 1
            assert not fits_by_brute_force(rows, packing.arena_bytes - 1), rows
    assert above_bound > 0
    assert better_than_greedy > 0


@pytest.mark.parametrize("seed", range(10))
def test_a_cut_rectangle_is_put_back_together(seed):
    buffers = columns(cut_rectangle(np.random.default_rng(seed), pieces=80, side=1000))
    assert pack(*buffers).arena_bytes > 1000
    assert checked_pack(*buffers, effort=QUICK_EFFORT).arena_bytes == 1000


def test_many_hard_stages_over_a_resident_buffer_reach_the_bound():
    rng = np.random.default_rng(2)
    stages = [cut_rectangle(rng, pieces=40, side=1000) + np.array([1000, 1000, 0]) * stage for stage in range(50)]
    buffers = columns(np.concatenate([*stages, [(0, 50_000, 7)]]))
    assert checked_pack(*buffers, effort=QUICK_EFFORT).arena_bytes == 1007


@pytest.mark.parametrize("layers", [40, 200, 1000])
def test_training_steps_come_within_a_percent(layers):
    packing = checked_pack(*training_step(np.random.default_rng(layers), layers), effort=QUICK_EFFORT)
    assert packing.arena_bytes <= 1.01 * packing.max_live_bytes


def test_a_long_chain_does_not_exhaust_the_stack():
    # Each link overlaps the next, so the search has to place them all in one descent.
    links = np.arange(100_000)
    sizes = np.random.default_rng(3).integers(1, 100, links.size)
    packing = pack(links, links + 2, sizes, effort=FULL_EFFORT)
    assert packing.arena_bytes == packing.max_live_bytes < pack(links, links + 2, sizes).arena_bytes


def test_the_same_input_gives_the_same_offsets():
    buffers = columns(always_full(np.random.default_rng(4), moments=300, live_bytes=20))
    first, second = (pack(*buffers, effort=10 * SMALL_EFFORT) for _ in range(2))
    np.testing.assert_array_equal(first.offsets, second.offsets)


def test_a_capacity_that_greedy_meets_needs_no_search():
    buffers = columns(cut_rectangle(np.random.default_rng(5), pieces=80, side=1000))
    packing = pack(*buffers, capacity=10**30, effort=FULL_EFFORT)
    np.testing.assert_array_equal(packing.offsets, pack(*buffers).offsets)


@pytest.mark.parametrize("capacity", [None, -1, 3, 4])
def test_an_impossible_goal_gives_the_nearest_miss(capacity):
    packing = checked_pack(*columns(UNREACHABLE_BOUND), capacity=capacity, effort=10**30)
    assert (packing.max_live_bytes, packing.arena_bytes) == (4, 5)


def test_nothing_to_pack():
    packing = pack([], [], [], effort=SMALL_EFFORT)
    assert (packing.offsets.tolist(), packing.arena_bytes, packing.max_live_bytes) == ([], 0, 0)
    assert pack([0, 0], [1, 1], [0, 0], effort=SMALL_EFFORT).arena_bytes == 0


def test_the_extremes_of_int64():
    most = 2**63 - 1
    assert pack([-most - 1, 0], [most, 1], [most - 1, 1], effort=SMALL_EFFORT).arena_bytes == most
    lower, upper, sizes = columns(UNREACHABLE_BOUND)
    unit = most // sizes.sum()
    assert checked_pack(lower, upper, sizes * unit, effort=SMALL_EFFORT).arena_bytes == 5 * unit


@pytest.mark.parametrize(
    ("lower", "upper", "sizes", "message"),
    [
        ([0, 0], [1, 1], [2**62, 2**62], "add up to more"),
        ([0], [1], [2**63], "fit in 64"),
        ([0], [1], [2**70], "fit in 64"),
        ([0], [1], [1.5], "integers"),
        ([[0]], [[1]], [[1]], "flat"),
        ([0], [1], [-1], "negative size"),
        ([1], [0], [1], "ends before it starts"),
        ([0, 0], [1], [1], "same length"),
    ],
)
def test_bad_input_is_refused(lower, upper, sizes, message):
    with pytest.raises(ValueError, match=message):
        pack(lower, upper, sizes)


def test_a_signal_interrupts_the_search():
    lower, upper, sizes = columns(always_full(np.random.default_rng(6), moments=5000, live_bytes=20))
    sizes = sizes * 1000 + np.arange(sizes.size) % 7  # Far too irregular to solve before the timer fires.
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            pack(lower, upper, sizes, effort=FULL_EFFORT)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.parametrize("letter", "ACDEGIK")
def test_tight_public_instances_fit_forwards_and_backwards(letter):
    capacity = 1048576
    lower, upper, sizes = public_instance(f"{letter}.{capacity}.csv")
    order = np.random.default_rng(7).permutation(sizes.size)
    for buffers in (lower, upper, sizes), (-upper[order], -lower[order], sizes[order]):
        assert checked_pack(*buffers, capacity=capacity, effort=FULL_EFFORT).arena_bytes <= capacity


@pytest.mark.parametrize("name", ["resnet50.csv", "pangu_2.6B.csv", "S_1.csv"])
def test_public_traces_come_within_a_percent(name):
    buffers = public_instance(name)
    capacity = pack(*buffers).max_live_bytes * 101 // 100
    assert checked_pack(*buffers, capacity=capacity, effort=FULL_EFFORT).arena_bytes <= capacity
