"""Decoding on a cache that is planned state: its bits, its plans and its memory."""

import sys
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import product

import gguf
import numpy as np
import pytest
import torch
from small_families import DECODERS, assert_close, saved, tokens

import holdall as ha
from holdall import _native
from holdall.compiler.compiler import Compiler
from holdall.generate.batch import Turns
from holdall.generate.decoding import open_batch, open_decoder
from holdall.ir.encodings import EncodedWeight
from holdall.ir.types import ValueType
from holdall.ir.weights import FileWeight, OpenFile
from holdall.jobs.memory import shapes_of
from holdall.runtime import Options, streaming

LONG = {"max_position_embeddings": 400}
WIDE = {"hidden_size": 64, "intermediate_size": 1024, **LONG}


def in_blocks(model, path):
    """The model with its matrices in a file, as the `gguf` package quantises them to Q4_0."""
    matrices = {name: each.array() for name, each in model.store.items() if each.type.rank == 2}
    blocks = {name: gguf.quantize(each, gguf.GGMLQuantizationType.Q4_0) for name, each in matrices.items()}
    path.write_bytes(b"".join(each.tobytes() for each in blocks.values()))
    file, store, offset = OpenFile(path), dict(model.store), 0
    for name, each in blocks.items():
        store[name] = EncodedWeight(FileWeight(file, offset, ValueType(each.dtype, each.shape)), "q4_0")
        offset += each.nbytes
    return replace(model, store=store)


def decoded(model, text, prompt_length, chunk=256, cache_dtype=None, **options):
    """The logits after the prompt and after each later token, and the plans."""
    with closing(open_decoder(model, Options(**options), cache_dtype)) as decoder:
        decoder.chunk_tokens = chunk
        feeds = decoder.start(text[:prompt_length], len(text) - prompt_length + 1)
        plans, logits = [decoder.session.plan(shapes_of(each)) for each in feeds], [decoder.logits()]
        for token in text[prompt_length:]:
            decoder.append(token)
            logits.append(decoder.logits())
    return np.array(logits), plans


@pytest.mark.parametrize(
    ("family", "weights"),
    [*product(["llama", "gemma3_text"], ["float32", "bfloat16", "float16", "q4_0"]), ("qwen3_5_text", "bfloat16")],
)
def test_logits_have_the_same_bits_however_a_text_is_cut_planned_and_shared(tmp_path, spill_dir, family, weights):
    saved(tmp_path / "model", family, dtype=getattr(torch, weights, torch.float32), **WIDE)
    model, rng = ha.load(tmp_path / "model"), np.random.default_rng(len(family + weights))
    model = in_blocks(model, tmp_path / "blocks") if weights == "q4_0" else model
    text, cache = tokens(290).tolist(), {"cache_dtype": "float16"} if weights == "float16" else {}
    alone, [free, *_] = decoded(model, text, 1, threads=1, **cache)
    if weights in ("float32", "bfloat16"):
        assert alone.tobytes() == ha.compile(model)({"input_ids": [text]})["logits"].tobytes()
    for budget, spill in [(None, True), ("min", True), ("min", False), (free.peak_bytes * 9 // 10, True)]:
        length, chunk = int(rng.integers(200, 280)), rng.choice([7, 33, 256]) if budget in (None, "min") else 3
        options = {"budget": budget, "spill": spill, "spill_dir": spill_dir, "threads": rng.integers(1, 4)}
        logits, plans = decoded(model, text, length, int(chunk), **cache, **options)
        assert logits.tobytes() == alone[length - 1 :].tobytes()
        assert (plans[0].read_bytes > 0) == (budget is not None)
        assert plans[0].written_bytes <= plans[0].spill_bytes // 4  # A token does not write the cache back.
        assert budget != "min" or (plans[0].spill_bytes > 0) == spill


@pytest.mark.parametrize("family", DECODERS)
def test_a_prompt_in_chunks_has_the_logits_of_transformers(tmp_path, family):
    reference, text = saved(tmp_path, family), tokens(1, 60)
    expected = reference(torch.from_numpy(text)).logits[0, 49:]
    assert_close(decoded(ha.load(tmp_path), text[0].tolist(), 50, chunk=16)[0], expected)


def test_a_long_prompt_has_the_long_rotation_throughout(tmp_path):
    scaling = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.1, 2.5, 4.0, 9.0]}
    reference, text = (
        saved(tmp_path, "phi3", original_max_position_embeddings=9, rope_parameters=scaling),
        tokens(1, 14),
    )
    expected = reference(torch.from_numpy(text)).logits[0, 11:]
    assert_close(decoded(ha.load(tmp_path), text[0].tolist(), 12, chunk=4)[0], expected)


def test_a_quantised_model_has_a_cache_of_float16_unless_it_is_asked_not_to(tmp_path):
    saved(tmp_path / "model", "llama", **WIDE)
    model, text = in_blocks(ha.load(tmp_path / "model"), tmp_path / "blocks"), tokens(64).tolist()
    (usual, plans), (half, _), (whole, wider) = (decoded(model, text, 60, 256, x) for x in (None, "float16", "float32"))
    assert usual.tobytes() == half.tobytes() != whole.tobytes()
    assert wider[0].weight_bytes - plans[0].weight_bytes == 2 * 64 * 2 * 32 * 2  # Layers, positions, parts and width.
    assert wider[0].peak_bytes - plans[0].peak_bytes == wider[0].weight_bytes - plans[0].weight_bytes
    np.testing.assert_allclose(half, whole, atol=0.1 * np.abs(whole).max())


def test_a_sliding_window_holds_no_more_for_a_longer_text(tmp_path):
    saved(tmp_path, "mistral", **LONG)
    [short, _], [long, _] = (decoded(ha.load(tmp_path), tokens(n).tolist(), n - 1)[1] for n in (64, 390))
    assert short.weight_bytes == long.weight_bytes


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_token_verifies_nothing_and_takes_no_more_python_in_a_deeper_model(tmp_path, spill_dir, monkeypatch, budget):
    def lines_for_a_token(depth):
        saved(tmp_path / str(depth), "llama", num_hidden_layers=depth)
        decoder, events = open_decoder(ha.load(tmp_path / str(depth)), Options(budget, spill_dir=spill_dir)), []
        decoder.start([3, 4], 40)
        for _ in range(2):
            decoder.append(int(decoder.logits().argmax()))

        def trace(frame, event, argument):
            events.append(event)
            return trace

        with monkeypatch.context() as patch:
            patch.delattr(_native, "Program")
            before = sys.gettrace()
            sys.settrace(trace)
            try:
                decoder.logits()
            finally:
                sys.settrace(before)
        return len(events)

    assert lines_for_a_token(1) == lines_for_a_token(5)


@pytest.mark.parametrize("budget", [None, "min"])
def test_texts_of_other_lengths_follow_each_other_in_one_session(tmp_path, spill_dir, budget):
    reference = saved(tmp_path, "qwen2", **LONG)
    decoder, sessions = open_decoder(ha.load(tmp_path), Options(budget, spill_dir=spill_dir)), set()
    for length in (5, 300, 1, 40):
        text = tokens(1, length, seed=length)
        decoder.start(text[0].tolist(), 1)
        assert_close(decoder.logits(), reference(torch.from_numpy(text)).logits[0, -1])
        sessions.add(decoder.session)
    assert len(sessions) == 1


@pytest.mark.parametrize("is_cached", [True, False])
def test_weights_bypass_a_page_cache_that_cannot_hold_them(tmp_path, spill_dir, monkeypatch, is_cached):
    saved(tmp_path, "llama", **WIDE)
    model, text = ha.load(tmp_path), tokens(290).tolist()
    expected, _ = decoded(model, text, 286)
    monkeypatch.setattr(streaming, "auto_budget", lambda: 1000)
    monkeypatch.setattr(streaming, "_is_cached", lambda weight: is_cached)
    logits, [least, _] = decoded(model, text, 286, budget="min", spill_dir=spill_dir)
    assert least.origin.compiler.settings.direct_io != is_cached
    assert least.written_bytes <= least.spill_bytes // 4 > 0
    assert logits.tobytes() == expected.tobytes()


def test_the_least_budget_works_and_so_does_each_above_it(tmp_path, spill_dir):
    saved(tmp_path, "llama", **WIDE)
    model, text = ha.load(tmp_path), tokens(300).tolist()
    expected, plans = decoded(model, text, 298)
    least = max(each.peak_bytes for each in decoded(model, text, 298, budget="min", spill_dir=spill_dir)[1])
    for budget in np.geomspace(least, max(each.peak_bytes for each in plans), 6).round().astype(int).tolist():
        logits, planned = decoded(model, text, 298, budget=budget, spill_dir=spill_dir)
        assert max(each.peak_bytes for each in planned) <= budget
        assert logits.tobytes() == expected.tobytes()


def test_a_cache_that_exceeds_the_budget_leaves_the_memory_to_the_weights(tmp_path, spill_dir):
    saved(tmp_path, "llama", num_hidden_layers=8, **WIDE)
    model = ha.load(tmp_path)
    with closing(open_decoder(model, Options("24MiB", spill_dir=spill_dir))) as decoder:
        batch = open_batch(decoder, 64, 384)
        cache_bytes = sum(decoder.session.weights.current[x].nbytes for x in decoder.session.weights.changing)
        for feed in batch.feeds:
            plan = batch.session.plan(shapes_of(feed))
            assert plan.read_bytes == plan.spill_bytes == cache_bytes > 24 << 20


@dataclass(eq=False)
class Text:
    """A continuation whose tokens are known beforehand."""

    whole: list
    prompt: list
    tokens: list = field(default_factory=list)

    @property
    def most(self):
        return len(self.whole) - len(self.prompt)


def alone(model, texts):
    """For each text, the logits after each of its tokens."""
    return [decoded(model, each, 1, threads=1)[0] for each in texts]


def advance(batch, expected):
    for text, logits in batch.step():
        position = len(text.prompt) + len(text.tokens)
        assert logits.tobytes() == expected[text][position - 1].tobytes()
        text.tokens.append(text.whole[position])


@pytest.mark.parametrize(
    ("family", "size", "budget"),
    [
        *(("llama", 7, None), ("llama", 3, "min"), ("gemma3_text", 3, None), ("mistral", 1, None), ("gpt2", 2, None)),
        *(("qwen3_5_text", 7, None), ("lfm2", 2, None), ("qwen3_moe", 3, None)),
    ],
)
def test_texts_that_come_and_go_have_the_bits_of_each_alone(tmp_path, spill_dir, monkeypatch, family, size, budget):
    saved(tmp_path / "model", family, **({"n_positions": 400} if family == "gpt2" else WIDE))
    model, rng = ha.load(tmp_path / "model"), np.random.default_rng(size)
    model = in_blocks(model, tmp_path / "blocks") if size == 7 else model
    first = tokens(400).tolist()
    wholes = [first, *(first[:shared] + tokens(400 - shared, seed=shared).tolist() for shared in (20, 100, 340))]
    logits, expected, busy, reused, most_at_once = alone(model, wholes), {}, [], 0, 0
    with closing(open_decoder(model, Options(budget, threads=2, spill_dir=spill_dir))) as decoder:
        batch = open_batch(decoder, size, 399)
        for feed in batch.feeds:
            batch.session.plan(shapes_of(feed))
        monkeypatch.delattr(Compiler, "executable")
        for _ in range(100 if budget else 300):
            if batch.has_room and rng.random() < 0.8:
                which, length = rng.integers(len(wholes)), rng.choice([1, rng.integers(1, 400), rng.integers(330, 400)])
                busy.append(text := Text(wholes[which], wholes[which][:length]))
                expected[text], reused = logits[which], reused + batch.join(text)
            advance(batch, expected)
            most_at_once = max(most_at_once, len(busy))
            for text in [each for each in busy if len(each.tokens) == each.most or rng.random() < 0.3 / size]:
                batch.leave(text)
                busy.remove(text)
    assert most_at_once == size
    assert reused > 500


def test_a_prompt_is_read_from_where_it_differs(tmp_path):
    saved(tmp_path, "llama", **WIDE)
    whole = tokens(200).tolist()
    batch = open_batch(open_decoder(ha.load(tmp_path), Options()), 2, 199)
    first, second = Text(whole, whole[:70]), Text(whole, whole[:90])
    assert batch.join(first) == 0
    while not list(batch.step()):
        assert not batch.has_room
    assert batch.join(second) == 64  # Whole pages, since the first goes on in its last.
    batch.leave(second)
    batch.leave(first)
    assert batch.join(Text(whole, whole[:90])) == 70


def test_a_prompt_goes_on_from_the_last_state_that_was_saved_in_its_beginning(tmp_path):
    saved(tmp_path, "qwen3_5_text", **LONG)
    model, first = ha.load(tmp_path), tokens(300).tolist()
    rewritten, second, third = (first[:n] + tokens(300 - n, seed=n).tolist() for n in (185, 70, 75))
    batch = open_batch(open_decoder(model, Options()), 1, 299)

    def cached(whole, length):
        text, [logits] = Text(whole[: length + 3], whole[:length]), alone(model, [whole[: length + 3]])
        count = batch.join(text)
        while len(text.tokens) < text.most:
            advance(batch, {text: logits})
        batch.leave(text)
        return count

    assert [cached(first, 190), cached(first, 200)] == [0, 192]  # From its end.
    assert cached(rewritten, 250) == 190 - 64
    assert [cached(second, 200), cached(third, 200), cached(second, 90)] == [0, 64, 64]  # From where two parted.


def test_a_token_of_eight_texts_reads_the_weights_once(tmp_path):
    saved(tmp_path, "llama", **WIDE)
    batch = open_batch(open_decoder(ha.load(tmp_path), Options("min", spill=False)), 8, 32)
    read = {feed["tokens"].shape: batch.session.plan(shapes_of(feed)).read_bytes for feed in batch.feeds[:4:3]}
    assert 0 < read[8, 1] <= 1.1 * read[1, 1]


def test_texts_that_may_outgrow_the_short_rotation_take_turns(tmp_path):
    scaling = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.1, 2.5, 4.0, 9.0]}
    saved(tmp_path, "phi3", original_max_position_embeddings=9, rope_parameters=scaling)
    model, whole = ha.load(tmp_path), tokens(14).tolist()
    [logits], decoder = alone(model, [whole]), open_decoder(model, Options())
    for room in (9, 13):
        batch, text = open_batch(decoder, 2, room), Text(whole[: room + 1], whole[:5])
        assert isinstance(batch, Turns) == (room > 9)
        batch.join(text)
        while len(text.tokens) < text.most:
            advance(batch, {text: logits})
