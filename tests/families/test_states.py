"""Families whose layers keep a state: their padding, their files, their plans, and decoding that cannot go back."""

from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
import peft
import pytest
import torch
import transformers
from small_families import assert_close, change_config, saved, tensors, tokens
from small_gguf import stored, with_adapter, written

import holdall as ha
from holdall.generate.decoding import open_decoder
from holdall.generate.exported import ExportedDecoder
from holdall.jobs.conversion import write_converted
from holdall.ops.interpreter import apply, apply_all
from holdall.ops.recurrent import DeltaRule, ShortConv
from holdall.runtime import Options

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
FEED = {"input_ids": tokens(2, 9)}


def logits(model, feed=FEED):
    return ha.compile(model)(feed)["logits"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_text", {"linear_value_head_dim": 5, "linear_conv_kernel_dim": 1, "attention_bias": True}),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 2}),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_ffn_dim_multiplier": 1.3}),
    ],
)
def test_padding_before_a_text_leaves_no_state(tmp_path, family, settings):
    reference, mask = saved(tmp_path, family, **settings), (np.arange(9) >= np.array([[0], [4]])).astype(np.int64)
    model, expected = ha.load(tmp_path), reference(torch.from_numpy(tokens(2, 9)[1:, 4:]), use_cache=False).logits[0]
    assert_close(logits(model, FEED | {"attention_mask": mask})[1, 4:], expected)
    with closing(open_decoder(model, Options())) as decoder:
        decoder.chunk_tokens = 3
        decoder.start(tokens(2, 9)[1, 4:].tolist(), 1)
        assert_close(decoder.logits(), expected[-1])


def test_the_keys_of_published_configurations(tmp_path):
    reference = saved(tmp_path, "lfm2")
    sizes = dict.fromkeys(("block_dim", "conv_dim", "conv_dim_out"), 32) | {"num_heads": 4, "block_norm_eps": 1e-5}
    flags = ("block_use_swiglu", "block_use_xavier_init", "conv_use_xavier_init", "use_pos_enc", "tie_embedding")
    older = {"block_ff_dim": 48, "intermediate_size": 7, "layer_types": ..., "full_attn_idxs": [1], "rope_theta": 1e6}
    change_config(tmp_path, model_name="LiquidAI/LFM2.5-1.2B-Thinking", unsloth_fixed=True, unsloth_version="2026.4.4")
    change_config(tmp_path, **sizes, **dict.fromkeys(flags, True), **older, rope_parameters=..., block_out_init_scale=1)
    assert_close(logits(ha.load(tmp_path)), reference(**tensors(FEED)).logits)

    reference = saved(tmp_path, "qwen3_5")
    own = {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": [], "mamba_ssm_dtype": "float32"}
    own |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "full_attention_interval": 2}
    text = reference.config.text_config.to_dict() | own | {"layer_types": None}
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    change_config(tmp_path, text_config=text)
    assert_close(logits(ha.load(tmp_path)), reference(**tensors(FEED)).logits)


def test_an_adapter_serves_qwen_with_and_without_its_vision_tower(tmp_path):
    whole = saved(tmp_path / "whole", "qwen3_5")
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    text.save_pretrained(tmp_path / "text")
    patterns = {"target_modules": r"model\.layers.*_proj(_z)?", "rank_pattern": {"model.layers.0.mlp.up_proj": 2}}
    expected = with_adapter(text, tmp_path / "theirs", **patterns)(**tensors(FEED)).logits
    assert_close(logits(model := ha.load(tmp_path / "whole", adapter=tmp_path / "theirs")), expected)
    model.save(tmp_path / "ours", merge=False)
    assert_close(logits(ha.load(tmp_path / "text", adapter=tmp_path / "ours")), expected)
    for base in (whole, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")):
        assert_close(logits(model), peft.PeftModel.from_pretrained(base, tmp_path / "ours")(**tensors(FEED)).logits)


def test_gguf_may_join_projections_and_have_a_layer_for_drafts(tmp_path):
    def change(writer):
        writer.add_block_count(3)
        writer.add_uint32("qwen35.nextn_predict_layers", 1)
        writer.add_tensor("blk.2.nextn.enorm.weight", np.ones(32, np.float32))
        for joined, *parts in (("attn_qkv_gate", "attn_qkv", "attn_gate"), ("ssm_beta_alpha", "ssm_beta", "ssm_alpha")):
            arrays = [writer.tensors[0].pop(f"blk.0.{part}.weight").tensor for part in parts]
            writer.add_tensor(f"blk.0.{joined}.weight", np.concatenate(arrays))

    reference = saved(tmp_path / "folder", "qwen3_5_text")
    model = ha.load(written(tmp_path / "model.gguf", reference, change=change))
    assert_close(logits(model), reference(**tensors(FEED)).logits)
    model.save(tmp_path / "again.gguf")
    assert {"blk.2.nextn.enorm.weight", "blk.0.attn_gate.weight"} < stored(tmp_path / "again.gguf").keys()


@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_5_text", "a.hold"), ("qwen3_5_text", "a.onnx"), ("lfm2", "a.onnx")]
)
def test_a_converted_file_has_the_states_as_inputs_and_outputs(tmp_path, family, name):
    reference, text = saved(tmp_path / "folder", family), tokens(1, 9)
    expected = reference(torch.from_numpy(text)).logits[0]
    write_converted(ha.load(tmp_path / "folder"), str(tmp_path / name), "auto")
    with closing(open_decoder(model := ha.load(tmp_path / name), Options())) as decoder:
        assert isinstance(decoder, ExportedDecoder)
        for length in (6, 2):
            decoder.start(text[0, :length].tolist(), 3)
            for position in range(length, length + 3):
                assert_close(decoder.logits(), expected[position - 1])
                decoder.append(int(text[0, position]))
    feed = {"input_ids": text, "attention_mask": np.ones_like(text)}
    with closing(ha.Trainer(model, "causal_lm")) as trainer:
        loss = reference(**tensors(feed), labels=torch.from_numpy(text)).loss.item()
        assert trainer.step(feed) == pytest.approx(loss, abs=1e-4)
    if name.endswith(".onnx"):
        sizes = {"batch": 1, "past_sequence": 0}
        past = {x: np.zeros([sizes.get(n, n) for n in y.shape], "f4") for x, y in model.inputs.items() if "past" in x}
        feed |= past | {"position_ids": np.arange(9)[None]}
        assert_close(onnxruntime.InferenceSession(tmp_path / name).run(["logits"], feed)[0][0], expected)


def test_the_planner_cuts_linear_attention_into_chunks_that_change_no_bit(spill_dir):
    def attend(x):
        spread = ha.tanh(x * ha.arange(64).astype("float32")).reshape(1, x.shape[1], 1, 64) / 8
        gate = ha.sigmoid(x[..., None])
        read = apply_all(DeltaRule(), spread, spread, spread[:, :, None], -gate, gate, ha.zeros((1, 1, 1, 64, 64)))[1]
        return ha.sum(read, -1)

    model = ha.capture(attend, ha.TensorType("float32", (1, "length", 1)))
    x = np.random.default_rng(0).standard_normal((1, 20000, 1), np.float32)
    small = ha.compile(model, budget=x.nbytes * 16, spill=False)  # A quarter of the keys.
    assert [*map(bytes, small({"x": x}).values())] == [*map(bytes, ha.compile(model)({"x": x}).values())]


def with_gradient(x, taps):
    with ha.GradientTape() as tape:
        tape.watch(x)
        keys = ha.tanh(apply(ShortConv(), x, taps)).reshape(1, x.shape[1], 1, 3) / 2
        gate, state = ha.sigmoid(keys[..., :1]), ha.ones((1, 1, 1, 3, 3))
        read = apply_all(DeltaRule(), keys, keys, keys[:, :, None], -gate, gate, state)[1]
        total = ha.sum(read)
    return {"read": read, "gradient": tape.gradient(total, x)}


def test_a_file_of_vocabulary_3_still_has_the_delta_rule_and_its_gradient():
    rng = np.random.default_rng(0)
    feed = {"x": rng.standard_normal((1, 5, 3), np.float32), "taps": rng.standard_normal((3, 2), np.float32)}
    results = ha.compile(ha.load(Path(__file__).parents[1] / "formats/version-3-states.hold"))(feed)
    for name, expected in with_gradient(*map(ha.constant, feed.values())).items():
        np.testing.assert_allclose(results[name], expected.numpy(), atol=1e-5)
