import gc
import random
import signal

import numpy as np
import pytest

import holdall as ha


def test_one_ctrl_c_ends_a_loop_wherever_it_lands():
    """Python drops an exception that is raised in a finalizer, and NumPy one that is raised while it probes."""

    def for_ever(x):
        return ha.while_loop(lambda z: ha.sum(z) >= 0, lambda z: [ha.concatenate([z, x])], [x])[0]

    run = ha.compile(ha.capture(for_ever, ha.TensorType("float32", ("n",))), threads=1)
    generator, signals = random.Random(0), []
    gc.collect()  # Or the finalizers of other tests' objects would run in the loop.

    def interrupt(*_):
        signals.append(None)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for _ in range(40):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, generator.uniform(0.02, 0.04), 0.5)
                run({"x": np.ones(1, np.float32)})
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert len(signals) == 40
