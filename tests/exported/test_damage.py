import os
import random
import shutil

import numpy as np
import pytest
import small_models as small
from exported_library import BAD_MODEL, Failure, Network

import holdall as ha
from holdall import _native
from holdall.formats.exported import HEADER

FEED = {"input_ids": small.tokens(2, 5)}


@pytest.fixture
def folder(tmp_path):
    ha.export(small.language_model(vocabulary=700, width=64), tmp_path / "out", shape={"input_ids": (2, 5)}, threads=2)
    return tmp_path / "out"


def assert_refused(folder, message):
    with pytest.raises(Failure, match=message) as failure:
        Network(folder)
    assert failure.value.status == BAD_MODEL and "\n" not in str(failure.value)


def damaged(raw, rng):
    at, count = rng.randrange(len(raw)), rng.choice([1, 8, 64, 4096])
    other = rng.randrange(len(raw))
    return rng.choice(
        [
            raw[:at] + bytes([raw[at] ^ 1 << rng.randrange(8)]) + raw[at + 1 :],
            (raw[:at] + rng.choice([rng.randbytes(count), bytes(count)]) + raw[at + count :])[: len(raw)],
            (raw[:at] + raw[other : other + count] + raw[at + count :])[: len(raw)],
            raw[at:] + raw[:at],
            raw[:at],
            raw + bytes(count),
        ]
    )


@pytest.mark.parametrize("name", ["plans", "weights"])
def test_any_damage_is_refused(folder, name):
    path, rng = folder / "model" / name, random.Random(0)
    raw = path.read_bytes()
    for changed in filter(raw.__ne__, (damaged(raw, rng) for _ in range(300))):
        path.write_bytes(changed)
        assert_refused(folder, name)
    path.unlink()
    assert_refused(folder, "cannot open")
    os.mkfifo(path)
    assert_refused(folder, "no regular file")


def test_the_weights_of_another_model_of_the_same_size_are_refused(folder):
    weights = small.variables({name: -x for name, x in small.language_weights(700, 64).items()})
    other = ha.capture(lambda input_ids: small.language_logits(ha, weights, input_ids), FEED["input_ids"])
    ha.export(other, folder.with_name("other"))
    shutil.copy(folder.with_name("other") / "model/weights", folder / "model")
    assert_refused(folder, "from another export")


def reseal(folder, change, version=1):
    """Changes the plans, and gives them the checksum that they then have."""
    path = folder / "model/plans"
    body = change(path.read_bytes()[HEADER.size :])
    path.write_bytes(HEADER.pack(b"HOLDPLAN", version, HEADER.size + len(body), _native.checksum(body, 0)) + body)


def test_a_folder_for_another_library_or_processor_is_refused(folder):
    for name in _native.available_isas():
        reseal(folder, lambda body, name=name: body.replace(name.encode(), name.upper().encode()))
    assert_refused(folder, "was planned for")
    reseal(folder, lambda body: body.replace(_native.BUILD_ID.encode(), b"0" * len(_native.BUILD_ID)))
    assert_refused(folder, "another build")
    reseal(folder, bytes, version=2)
    assert_refused(folder, "has format 2")


def test_a_plan_is_verified_though_its_checksum_is_right(folder):
    arena = np.int64([Network(folder).plan(0).arena_bytes, 0, 1, 0])
    reseal(folder, lambda body: body.replace(arena.tobytes(), (arena * [1, 1, 0, 1]).tobytes()))
    assert_refused(folder, "fails verification.*a read-only space is written")


def test_weights_that_are_cut_short_in_use_get_an_error_and_replaced_ones_none(folder):
    network = Network(folder)
    before = network(FEED)
    ha.export(small.classifier(2), folder)
    np.testing.assert_array_equal(network(FEED)["logits"], before["logits"])
    network = Network(folder)
    os.truncate(folder / "model/weights", 0)
    with pytest.raises(Failure, match="changed while in use"):
        network(small.labelled(2))
