"""ONNX Runtime's quantisers find every weight of a converted model, which still has PyTorch's names and layouts."""

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx_harness import assert_agrees, assert_close, floats, run, run_peer, trainable
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from safetensors.torch import load_file
from torch import nn

import holdall as ha
from holdall.ir import weights

WORDS, WIDTH, MATRICES = 70, 32, 15
TOKENS = np.random.default_rng(0).integers(WORDS, size=(3, 7))
FEED = {"input_ids": TOKENS}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A module with a tied embedding, its model, and that model's file."""
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, tie_word_embeddings=True, use_cache=False, **sizes)
    module, folder = transformers.LlamaForCausalLM(config), tmp_path_factory.mktemp("llama")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        model = ha.from_torch(module, {"input_ids": torch.from_numpy(TOKENS)})
    model.save(folder / "model.onnx")
    return module, model, folder / "model.onnx"


def dynamic(source, target):
    quantization.quantize_dynamic(source, target, reduce_range=True)  # Or the peer saturates on AVX2.


def blockwise(source, target):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def count(path, op_type):
    return sum(node.op_type == op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("through_hold", [False, True])
@pytest.mark.parametrize(("quantize", "op_type"), [(dynamic, "MatMulInteger"), (blockwise, "MatMulNBits")])
def test_every_matrix_is_quantised_and_the_result_opens(llama, tmp_path, quantize, op_type, through_hold):
    _, model, path = llama
    if through_hold:
        model.with_graph(model.graph).save(tmp_path / "model.hold")
        ha.load(tmp_path / "model.hold").save(path := tmp_path / "model.onnx")
    quantize(path, tmp_path / "small.onnx")
    assert count(tmp_path / "small.onnx", op_type) == MATRICES
    small = ha.load(tmp_path / "small.onnx")
    assert_agrees(small, tmp_path / "small.onnx", FEED, 2e-2)
    small.save(tmp_path / "small.hold")
    assert_close(run(ha.load(tmp_path / "small.hold"), FEED), run(small, FEED), 0)
    if quantize is blockwise:
        trainer = ha.Trainer(small, "causal_lm")
        assert trainer.step(FEED) > trainer.step(FEED)


def test_the_file_keeps_the_names_and_layouts_of_the_module(llama, tmp_path, monkeypatch):
    module, model, path = llama
    monkeypatch.setattr(weights, "BAND_BYTES", 700)
    onnx.checker.check_model(path)
    loaded = ha.load(path)
    assert (list(loaded.weights), trainable(loaded)) == (list(model.weights), trainable(model))
    np.testing.assert_equal(dict(loaded.weights), dict(model.weights))
    loaded.save(tmp_path / "state.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "state.safetensors"), dict(module.state_dict()), rtol=0, atol=0)
    assert_agrees(loaded, path, FEED)
    for options in ({}, {"budget": "min"}, {"optimize": False}):
        assert_close(ha.compile(loaded, **options)(FEED), run(model, FEED), 0)


@pytest.mark.parametrize("options", [{}, {"lora": 2, "budget": "min"}])
def test_the_file_trains_as_the_model_that_wrote_it(llama, tmp_path, options):
    _, model, path = llama
    first, second = (ha.Trainer(each, "causal_lm", **options) for each in (model, ha.load(path)))
    assert [first.step(FEED) for _ in range(2)] == [second.step(FEED) for _ in range(2)]
    second.model.save(tmp_path / "tuned.onnx")
    np.testing.assert_equal(dict(ha.load(tmp_path / "tuned.onnx").weights), dict(first.model.weights))
    assert_close(run_peer(tmp_path / "tuned.onnx", FEED), run(first.model, FEED))


def test_layers_on_rows_and_a_new_head_are_found_too(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    module = nn.Sequential(nn.Linear(32, 64), nn.Dropout(), nn.Linear(64, 32, bias=False), nn.Tanh(), nn.Linear(32, 2))
    ha.from_torch(module, torch.ones(2, 32)).save(tmp_path / "model.onnx")
    headed = ha.Trainer(ha.load(tmp_path / "model.onnx"), "cross_entropy", classes=5).model
    headed.save(tmp_path / "headed.onnx")
    assert ha.load(tmp_path / "headed.onnx").weights["4.weight"].shape == (5, 32)
    for name in ("model.onnx", "headed.onnx"):
        blockwise(tmp_path / name, tmp_path / "small.onnx")
        assert count(tmp_path / "small.onnx", "MatMulNBits") == 3
        assert_agrees(ha.load(tmp_path / "small.onnx"), tmp_path / "small.onnx", {"input": floats(3, 32)}, 1e-4)


def test_a_wide_weight_with_an_adapter_is_saved_in_few_reads(tmp_path, monkeypatch):
    weight = ha.Variable(floats(900, 800), name="weight")
    ha.capture(lambda x: ha.tanh(x @ weight.T), floats(1, 800)).save(tmp_path / "model.onnx")
    trainer = ha.Trainer(ha.load(tmp_path / "model.onnx"), "mse", lora=2)
    trainer.step({"x": floats(1, 800), "labels": floats(1, 900)})
    reads, read_into = [], weights.TransposedWeight.read_into
    monkeypatch.setattr(weights.TransposedWeight, "read_into", lambda *args: reads.append(read_into(*args)))
    trainer.model.save(tmp_path / "tuned.onnx")
    assert len(reads) < 50
    np.testing.assert_array_equal(ha.load(tmp_path / "tuned.onnx").weights["weight"], trainer.model.weights["weight"])
