import tracemalloc

import numpy as np
import pytest
import small_data

from holdall.data.arrays import ArrayExamples
from holdall.data.batches import Batches
from holdall.data.order import Permutation
from holdall.io.arrays import open_arrays


def numbered(count, name="numbers.npz", save=np.savez):
    save(name, x=np.arange(count, dtype=np.float32)[:, None], labels=np.arange(count))
    return ArrayExamples(open_arrays(name), "cross_entropy")


@pytest.mark.parametrize("count", [1, 2, 7, 64, 65, 1000])
def test_a_permutation_has_each_place_once(count):
    assert sorted(Permutation(count, "seed")) == list(range(count))


def test_the_order_is_the_one_that_checkpoints_were_written_with():
    assert list(Permutation(200_000, "0 0").take(range(150_000))[::30_000]) == [165658, 157511, 121847, 6285, 52278]


@pytest.mark.parametrize("count", [1, 13, 64, 65, 5000, 2**40 + 1])
def test_many_places_at_once_give_what_each_gives_alone(count):
    order, places = Permutation(count, "seed"), range(0, count, max(count // 4500, 1))
    assert list(order.take(places)) == [order[place] for place in places]
    with pytest.raises(IndexError):
        order.take([count - 1], 1)


def test_each_example_is_as_likely_in_each_place():
    counts = np.zeros((5, 5))
    for seed in range(500):
        counts[range(5), list(Permutation(5, str(seed)))] += 1
    assert np.square(counts - 100).sum() / 100 < 50  # Chi-squared with 16 degrees of freedom passes 50 once in 40,000.


def test_each_epoch_has_every_example_in_a_new_order():
    batches = Batches(numbered(21), 4, seed=3)
    epochs = [[row for step in range(at, at + 6) for row in batches.read(step)["labels"]] for at in (6, 0)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(21))
    assert epochs[0] != epochs[1]
    assert [each["x"].shape for each in batches.types(6)] == [(4, 1), (1, 1)]
    assert len(batches.types(5)) == 1


def test_the_ranks_share_each_batch():
    batches = Batches(numbered(9), 4, seed=0)
    for step in range(3):
        shares = [batches.share(rank, 3).read(step)["labels"] for rank in range(3)]
        assert {share.shape for share in shares} == {(2,)}
        assert sorted(label for share in shares for label in share if label != -100) == sorted(batches.rows(step))


def test_the_parts_of_a_split_are_apart():
    kept, held = (part.read(range(part.count))["labels"].tolist() for part in numbered(50).split(0.2))
    assert (len(held), sorted(kept + held)) == (10, list(range(50)))
    assert max(held) > 20


def test_a_fingerprint_follows_the_content_and_not_the_file(labelled):
    same = numbered(9, "other.npz", np.savez_compressed)
    assert same.fingerprint() == numbered(9).fingerprint() != numbered(10).fingerprint()
    assert Batches(same, 4, 0).fingerprint() != Batches(same, 4, 1).fingerprint()
    first = labelled(small_data.write_table("a.csv")).fingerprint()
    assert labelled(small_data.write_table("b.tsv", delimiter="\t", encoding="utf-16")).fingerprint() == first
    assert labelled("a.csv", max_length=8).fingerprint() != first
    assert labelled(small_data.write_table("a.csv", [*small_data.REVIEWS[:4], ("x", "pos")])).fingerprint() != first


def test_reading_holds_no_more_than_was_announced(labelled):
    rows = [("good film " * 30, ("neg", "pos")[row % 2]) for row in range(2000)]
    for examples in (labelled(small_data.write_table("long.csv", rows)), numbered(100_000).split(0.1)[0]):
        batches = Batches(examples, examples.count, seed=0)
        batches.read(0)
        tracemalloc.start()
        batch = batches.read(1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        announced = batches.reading_bytes - examples.reading_bytes + sum(each.nbytes for each in batch.values())
        assert peak_bytes <= announced + (2 << 20)  # The blocks of rows are among a run's fixed buffers.


def test_texts_come_in_a_few_announced_shapes(labelled):
    lengths = np.random.default_rng(0).geometric(1 / 40, 203)
    rows = [("good " * length, ("neg", "pos")[length % 2]) for length in lengths]
    batches = Batches(labelled(small_data.write_table("many.csv", rows)), 4, seed=0)
    shapes = [each["input_ids"].shape for each in batches.types(batches.per_epoch)]
    assert 1 < len(shapes) <= 4
    assert shapes == sorted(shapes, reverse=True)
    read = [batches.read(step) for step in range(batches.per_epoch)]
    assert {batch["input_ids"].shape for batch in read} <= set(shapes)
    assert sum(batch["attention_mask"][batch["labels"] != -100].sum() for batch in read) == (lengths + 2).sum()
