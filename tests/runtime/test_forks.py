"""A fork while another thread is in the middle of what Holdall does only once."""

import pytest
from confinement import python

FORKING = """
import os, signal, sys, threading
import numpy as np
import holdall as ha

file_name, function, resumes = sys.argv[1:]
first, second = ha.nn.Linear(4, 4096), ha.nn.Linear(4096, 2)
model = ha.capture(lambda x: second(ha.tanh(first(x))), ha.TensorType(np.float32, ("batch", 4)))
feed, reached, forked = {"x": np.ones((64, 4), np.float32)}, threading.Event(), threading.Event()

def work():
    ha.compile(model, budget="min", threads=1)(feed)
    trainer = ha.Trainer(model, threads=1)
    return trainer.evaluate([{**feed, "labels": np.zeros(64, int)}])["loss"]

def pause(frame, event, _):
    if frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file_name) and not reached.is_set():
        reached.set()
        forked.wait(0.2 if resumes == "soon" else None)

def other():
    sys.settrace(pause)
    work()

thread = threading.Thread(target=other)
thread.start()
assert reached.wait(60)
if (child := os.fork()) == 0:
    signal.alarm(30)
    print(work(), flush=True)
    os._exit(0)
forked.set()
thread.join()
assert os.waitpid(child, 0)[1] == 0
print(work())
"""


@pytest.mark.parametrize(
    ("file_name", "function", "resumes"),
    [
        ("plan/search.py", "<module>", "soon"),
        ("plan/recompute.py", "<module>", "after the fork"),
        ("train/evaluation.py", "<module>", "soon"),
        ("train/training.py", "ranks", "after the fork"),  # A cached property, which has a lock in Python 3.11.
    ],
)
def test_the_child_does_the_same_work(file_name, function, resumes):
    in_child, in_parent = python([], "-c", FORKING, file_name, function, resumes).split()
    assert in_child == in_parent
