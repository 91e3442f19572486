import numpy as np
import pytest

import holdall as ha
from holdall import _native
from holdall.eager.eviction import Evictor

ROWS, WIDTH = 512, 32
LAYER_BYTES = ROWS * WIDTH * 4
LAYERS = {
    "dense": lambda y, w: ha.tanh(y @ w),
    "residual": lambda y, w: y + ha.tanh(y @ w),
    "spine that no gradient reads": lambda y, w: ha.tanh(y) * 0.1 + y,
    "dropout and norm": lambda y, w: ha.layer_norm(ha.dropout(ha.gelu(y @ w), 0.1), WIDTH),
    "views": lambda y, w: ha.concatenate([ha.sin(half[::-1]) for half in ha.split(y @ w.T, 2, 1)], 1),
}


@pytest.fixture
def inputs(held):
    random = np.random.default_rng(0)
    return [ha.Variable(random.normal(size=(rows, WIDTH)) * WIDTH**-0.5, "float32") for rows in (ROWS, WIDTH)]


def train(layer, inputs, room, depth=100, **options):
    """The gradients' bytes, and the most that was held on top of the inputs."""
    ha.nn.manual_seed(0)
    _native.reset_peak_bytes()
    start = ha.memory_stats().live_bytes
    with ha.GradientTape(budget=room and start + room, **options) as tape:
        y = inputs[0]
        for _ in range(depth):
            y = layer(y, inputs[1])
        y = ha.sum(y * y)
    grads = tape.gradient(y, inputs, unconnected_gradients="zero")
    return [grad.numpy().tobytes() for grad in grads], ha.memory_stats().peak_bytes - start


@pytest.fixture
def refills(monkeypatch):
    calls, refill = [], Evictor._refill
    monkeypatch.setattr(Evictor, "_refill", lambda self, cell: calls.append(cell.serial) or refill(self, cell))
    return calls


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_quarter_of_the_peak_gives_the_same_bits_for_about_one_more_forward_pass(layer, inputs, refills, held):
    before = held()
    expected, free_peak = train(layer, inputs, None)
    grads, peak = train(layer, inputs, free_peak // 4)
    assert (grads, held()) == (expected, before)
    assert peak <= free_peak // 4
    assert len(refills) <= 1.25 * len(set(refills))


def random_program(seed, inputs, room):
    """Branches, dead ends and several results to an op. Returns the bytes of gradients and of tensors kept aside."""
    random, (x, w) = np.random.default_rng(seed), inputs
    steps = [
        lambda a, b: a * b,
        lambda a, b: ha.tanh(a + b @ w),
        lambda a, b: ha.layer_norm(a, WIDTH) - ha.stop_gradient(b),
        lambda a, b: ha.where(a > b, a[::-1], ha.sin(b)),
        lambda a, b: ha.softmax(a.T.reshape(ROWS, WIDTH)) + b.mean(0),
        lambda a, b: ha.recompute_grad(ha.cos)(a),
    ]
    with ha.GradientTape(budget=room and ha.memory_stats().live_bytes + room, persistent=seed % 2) as tape:
        pool = [x, x, x, x]
        for _ in range(60):
            first, second, replaced = random.integers(len(pool), size=3)
            pool[replaced] = steps[random.integers(len(steps))](pool[first], pool[second])
        loss = ha.sum(pool[0] * pool[1])
    grads = tape.gradient(loss, inputs, unconnected_gradients="zero")
    return [each.numpy().tobytes() for each in (*grads, *pool)]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_keep_the_budget_and_the_bits(seed, inputs, held):
    before, expected, room = held(), random_program(seed, inputs, None), (14 + seed) * LAYER_BYTES
    _native.reset_peak_bytes()
    assert random_program(seed, inputs, room) == expected
    assert ha.memory_stats().peak_bytes <= ha.memory_stats().live_bytes + room
    assert held() == before


def scratch_bytes(left, right):
    """A product's, which depends on the instruction set and the threads."""
    _native.reset_peak_bytes()
    start = ha.memory_stats().live_bytes
    result = left @ right
    return ha.memory_stats().peak_bytes - start - result.numpy().nbytes


def test_a_tight_budget_and_a_persistent_tape(inputs):
    expected, _ = train(LAYERS["dense"], inputs, None, 40)
    x, weight = inputs
    room = 4 * LAYER_BYTES + 3 * weight.numpy().nbytes + max(scratch_bytes(x, weight), scratch_bytes(x.T, x))
    grads, peak = train(LAYERS["dense"], inputs, room, 40, persistent=True)
    assert grads == expected
    assert peak <= room


def test_the_free_peak_needs_no_recomputing(inputs, refills):
    _, free_peak = train(LAYERS["dense"], inputs, None, 20)
    train(LAYERS["dense"], inputs, free_peak, 20)
    assert refills == []


def test_refuses_when_nothing_can_go_and_frees_all(inputs, held):
    before = held()
    with pytest.raises(ha.BudgetError, match="budget is") as caught:
        train(LAYERS["dense"], inputs, LAYER_BYTES + 100)
    assert caught.value.minimum_bytes > ha.memory_stats().live_bytes
    del caught
    assert held() == before
    assert ha.sum(ha.exp(ha.zeros(10 * LAYER_BYTES))) == 10 * LAYER_BYTES


def test_tensors_that_the_user_holds_are_evicted_and_come_back(inputs, held):
    def states(budget):
        with ha.GradientTape(budget=budget) as tape:
            kept = [inputs[0] * 1]
            exported = np.asarray(kept[0])
            kept += (ha.sin(kept[-1]) for _ in range(30))
            loss = ha.sum(kept[-1])
        tape.gradient(loss, inputs[0])
        assert (exported == inputs[0].numpy()).all()
        return kept

    expected, before = [state.numpy() for state in states(None)], held()
    budget = ha.memory_stats().live_bytes + 8 * LAYER_BYTES
    _native.reset_peak_bytes()
    kept = states(budget)
    with ha.GradientTape(budget=budget + 2 * LAYER_BYTES):
        assert float(ha.max(abs(kept[1] - kept[1]))) == 0
    assert ha.memory_stats().peak_bytes <= budget + 2 * LAYER_BYTES
    assert all((state.numpy() == array).all() for state, array in zip(kept[::-1], expected[::-1], strict=True))
    del kept
    assert held() == before


def test_a_long_chain_is_restored_without_recursion(held):
    x = ha.Variable(np.zeros(256, "float32"))
    with ha.GradientTape(budget=ha.memory_stats().live_bytes + 40_000):
        y = x
        for _ in range(20_000):
            y = -y
        y = y + 1
        ballast = [ha.constant(np.zeros(1000, "float32")) for _ in range(9)]
        ballast.append(ha.constant(np.zeros(800, "float32")))
        del ballast
        assert float(ha.sum(y)) == 256
    del x, y
    assert held() == (0, 0)


def test_second_derivatives_under_a_budget(inputs):
    def curvature(room):
        with ha.GradientTape(budget=room and ha.memory_stats().live_bytes + room) as outer:
            with ha.GradientTape() as inner:
                y = inputs[0]
                for _ in range(10):
                    y = LAYERS["dense"](y, inputs[1])
            slope = ha.sum(inner.gradient(y, inputs[0]) ** 2)
        return outer.gradient(slope, inputs[1]).numpy().tobytes()

    assert curvature(22 * LAYER_BYTES) == curvature(None)


def test_bad_budgets_are_named():
    for budget, message in [("min", "no smallest budget"), ("512", "did you mean 512MiB"), (-1, "a size is")]:
        with pytest.raises(ha.InputError, match=message):
            ha.GradientTape(budget=budget)
    with ha.GradientTape(budget="auto"), pytest.raises(ha.InputError, match="one budget covers"):
        ha.GradientTape(budget="1GiB").__enter__()
