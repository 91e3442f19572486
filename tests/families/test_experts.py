"""Mixtures of experts: the forms of their files and of their adapters, against Transformers and PEFT."""

from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import onnxruntime
import peft
import pytest
import torch
import transformers
from families.test_decoding import decoded
from safetensors.numpy import load_file, save_file
from small_families import assert_close, change_config, saved, tokens
from small_gguf import stored, with_adapter, written

import holdall as ha
from holdall.ir.stacks import in_files
from holdall.jobs.data import open_model
from holdall.jobs.settings import Resources

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FEED = {"input_ids": tokens(2, 9)}
SPARSE = {"mlp_only_layers": []}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def logits(model, **options):
    return ha.compile(model, **options)(FEED)["logits"]


def their_logits(module):
    return module.eval()(torch.from_numpy(FEED["input_ids"])).logits


def opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def trained(model, steps=1, **settings):
    with closing(ha.Trainer(model, "causal_lm", ha.optim.AdamW(lr=3e-3), **settings)) as trainer:
        return [trainer.step(FEED) for _ in range(steps)], trainer.model


def test_both_forms_of_a_folder_give_the_same_bits_and_are_written_as_they_came():
    settings = {"norm_topk_prob": False, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 4}
    reference = saved("apart", "qwen3_moe", **SPARSE, **settings)
    reference.save_pretrained("stacked", save_original_format=False)
    assert_close(expected := logits(ha.load("stacked")), their_logits(reference))
    np.testing.assert_array_equal(logits(ha.load("apart"), budget="min"), expected)
    for folder, name in (("apart", "10.up_proj.weight"), ("stacked", "gate_up_proj")):
        (tuned := trained(ha.load(folder))[1]).save(f"{folder}-tuned")
        before, after = (load_file(f"{each}/model.safetensors") for each in (folder, f"{folder}-tuned"))
        assert before.keys() == after.keys() and f"model.layers.1.mlp.experts.{name}" in after
        assert_close(logits(tuned), their_logits(opened(f"{folder}-tuned")))
    ha.load("apart").save("model.onnx")
    assert_close(onnxruntime.InferenceSession("model.onnx").run(["logits"], FEED)[0], their_logits(reference))


def test_the_keys_of_published_configurations_are_known_and_a_lost_expert_is_named():
    reference, folder = saved("folder", "qwen3_moe"), Path("folder")
    coder = {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0, "max_window_layers": 28}
    change_config(folder, num_local_experts=..., num_experts=11, rope_scaling=None, **coder)
    assert_close(logits(ha.load(folder)), their_logits(reference))
    change_config(folder, num_experts_per_tok=12)
    with pytest.raises(ha.ModelError, match="num_experts_per_tok to 12, which must be a whole number from 1 to 11"):
        ha.load(folder)
    change_config(folder, num_experts_per_tok=3)
    tensors = load_file(path := folder / "model.safetensors")
    del tensors["model.layers.0.mlp.experts.4.up_proj.weight"]
    save_file(tensors, path)
    with pytest.raises(ha.ModelError, match=r"lack 'model\.layers\.0\.mlp\.experts\.4\.up_proj\.weight'"):
        ha.load(folder)


def test_qwen35_as_it_is_published_keeps_its_tower_and_its_layer_for_drafts():
    reference = saved("folder", "qwen3_5_moe", "ForImageTextToText")
    parts = (f"mtp.layers.0.mlp.experts.{index}.{x}_proj.weight" for index in range(2) for x in ("gate", "up", "down"))
    tensors = load_file("folder/model.safetensors") | {x: np.ones((4, 4), "f4") for x in ("mtp.fc.weight", *parts)}
    save_file(tensors, "folder/model.safetensors")
    assert_close(logits(model := ha.load("folder")), their_logits(reference))
    (tuned := trained(model, lora=2)[1]).save("adapter")
    tuned.save("merged", merge=True)
    assert load_file("merged/model.safetensors").keys() == tensors.keys()
    ours = logits(tuned)
    for base in (reference, opened("folder")):
        assert_close(ours, their_logits(peft.PeftModel.from_pretrained(base, "adapter")))


def test_a_loss_that_balances_the_experts_is_refused_by_name():
    saved("folder", "qwen3_moe", output_router_logits=True)
    model = ha.load("folder")
    with pytest.raises(ha.ModelError, match=r"sets output_router_logits.*set it to false"):
        trained(model, lora=2)


@pytest.mark.parametrize("targets", [[*STACKS, "mlp.gate.weight"], STACKS[:1], STACKS[1:]])
def test_training_goes_on_from_an_adapter_as_in_peft(spill_dir, targets):
    settings = {"target_modules": ["q_proj"], "target_parameters": targets, "rank_pattern": {targets[-1]: 2}}
    module = with_adapter(saved("folder", "qwen3_moe"), "peft", alpha_pattern={targets[0]: 3}, **settings)
    model, ids = ha.load("folder", adapter="peft"), torch.from_numpy(FEED["input_ids"])
    spooled = open_model("folder", None, Resources(budget="min", spill_dir=spill_dir), "peft")
    np.testing.assert_array_equal(logits(spooled), logits(model))
    assert in_files(spooled.store[f"model.layers.0.{targets[0]}"].left)
    optimizer, expected = torch.optim.AdamW([x for x in module.parameters() if x.requires_grad], lr=3e-3), []
    for _ in range(3):
        (loss := module(ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    losses, tuned = trained(model, 3)
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)
    assert len(targets) == 1 or trained(model, 3, budget="min", spill_dir=spill_dir)[0] == losses
    tuned.save("ours")
    assert_close(logits(tuned), their_logits(peft.PeftModel.from_pretrained(opened("folder"), "ours")))


def test_an_adapter_from_before_transformers_5_has_layers_for_each_expert():
    reference, rng, tensors = saved("folder", "qwen3_moe", **SPARSE), np.random.default_rng(0), {}
    for name, weight in load_file("folder/model.safetensors").items():
        for letter, shape in (("A", (2, weight.shape[-1])), ("B", (len(weight), 2))) if ".experts." in name else ():
            tensors[f"base_model.model.{name[:-6]}lora_{letter}.weight"] = rng.standard_normal(shape, "f4") / 8
    peft.LoraConfig(r=2, lora_alpha=5, target_modules=["gate_proj", "up_proj", "down_proj"]).save_pretrained("peft")
    save_file(tensors, "peft/adapter_model.safetensors")
    plain, expected = their_logits(reference), their_logits(peft.PeftModel.from_pretrained(reference, "peft"))
    assert (expected - plain).abs().max() > 0.01
    assert_close(logits(ha.load("folder", adapter="peft")), expected)


def test_an_adapter_and_a_merged_model_go_through_gguf():
    written(Path("base.gguf"), reference := saved("folder", "qwen3_moe", **SPARSE))
    expected = their_logits(with_adapter(reference, "peft", target_modules=["q_proj"], target_parameters=STACKS))
    (adapted := ha.load("base.gguf", adapter="peft")).save("adapter.gguf", merge=False)
    assert stored("adapter.gguf")["blk.1.ffn_up_exps.weight.lora_b"][1].shape == (11, 20, 4)
    adapted.save("merged.gguf")
    assert stored("merged.gguf").keys() == stored("base.gguf").keys()
    ha.load("folder", adapter="adapter.gguf").save("again", merge=False)
    assert load_file("again/adapter_model.safetensors").keys() == load_file("peft/adapter_model.safetensors").keys()
    for model in (adapted, ha.load("merged.gguf"), ha.load("folder", adapter="again")):
        assert_close(logits(model), expected)


def test_blocks_decode_with_the_same_bits_in_a_prompt_or_alone_and_train(spill_dir):
    def in_another_type(writer):
        entry = writer.tensors[0].pop(name := "blk.1.ffn_up_exps.weight")
        blocks = gguf.quantize(gguf.dequantize(entry.tensor, entry.dtype), gguf.GGMLQuantizationType.Q8_0)
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)

    reference = saved("folder", "qwen3_moe", moe_intermediate_size=64, **SPARSE)
    model, text = ha.load(written(Path("base.gguf"), reference, "Q5_0", in_another_type)), tokens(30).tolist()
    assert np.corrcoef(logits(model).ravel(), their_logits(reference).detach().ravel())[0, 1] > 0.9
    alone, _ = decoded(model, text, 1, threads=1)
    np.testing.assert_array_equal(decoded(model, text, 26, 7, budget="min", spill_dir=spill_dir)[0], alone[25:])
    losses, tuned = trained(model, 3, lora=2)
    assert losses[2] < losses[0] and trained(model, 3, lora=2, budget="min", spill_dir=spill_dir)[0] == losses
    model.save("copy.gguf")
    assert Path("copy.gguf").read_bytes() == Path("base.gguf").read_bytes()
    tuned.save("adapter.gguf")
    np.testing.assert_array_equal(logits(ha.load("base.gguf", adapter="adapter.gguf")), logits(tuned))
