"""When checkpoints are due, on a clock that the test moves."""

import numpy as np
import pytest

from holdall.train.keeper import LEAST_SECONDS, SAVES_APART, Pace


@pytest.mark.parametrize("save_seconds", [0.01, 1, 7, 400])
def test_saves_take_at_most_5_percent_of_the_time_and_come_as_often_as_that_allows(save_seconds):
    rng, now, saves = np.random.default_rng(0), [0.0], []
    pace = Pace(int(save_seconds * 50e6), lambda: now[0])

    def save():
        saves.append(save_seconds * rng.uniform(0.9, 1.1))
        now[0] += saves[-1]

    while now[0] < 100_000:
        now[0] += 2
        if pace.is_due:
            pace.timed(save)
            assert sum(saves) <= 0.05 * now[0]
    assert now[0] / len(saves) <= 1.25 * max(LEAST_SECONDS, SAVES_APART * save_seconds)
