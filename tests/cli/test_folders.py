"""The folders that `train` and `convert` write for a model that came as safetensors, and what they never replace."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import small_data
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from small_families import assert_close, saved, tensors, tokens

import holdall as ha
from holdall.description.tuning import tuning_of
from holdall.formats.transformers import rounding, writer
from holdall.io import folders
from holdall.ir.encodings import encoded
from holdall.ir.weights import HeldWeight

TRAIN = "train llama --data prose.txt --max-length 16 --batch-size 2 --steps 2"
MODULES = {"": "Transformer", "1_Pooling": "Pooling"}
FEED = {"input_ids": tokens(2, 7)}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=small_data.TEMPLATE)
    for family, head in (("llama", None), ("bert", "ForMaskedLM")):
        saved(folder / family, family, head, dtype=torch.bfloat16, vocab_size=256, dropout=True)
        tokenizer.save_pretrained(folder / family)
    (folder / "llama/tokenizer.model").write_bytes(b"\xff For other programs.")
    return folder


@pytest.fixture(autouse=True)
def _models(workplace, bases):
    shutil.copytree(bases, ".", dirs_exist_ok=True)
    Path("prose.txt").write_text(small_data.PROSE * 2)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def stored_types(folder):
    return {each.dtype for each in load_file(f"{folder}/model.safetensors").values()}


def assert_transformers_agrees(folder, head="ForCausalLM"):
    auto = getattr(transformers, f"AutoModel{head}")
    module, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    assert_close(next(iter(ha.compile(ha.load(folder))(FEED).values())), module(**tensors(FEED))[0])


def test_lora_writes_an_adapter_by_default_and_every_command_takes_it(command):
    assert "saved llama-tuned;" in command(f"{TRAIN} --lora 2 --lr 0.05").out
    assert {"adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"} <= {*contents("llama-tuned")}
    assert "exists already" in command(f"{TRAIN} --lora 2").err
    assert command(f"{TRAIN} --lora 2 --lr 0.05 --merge --output merged/").status == 0
    assert command("convert llama-tuned again").status == 0
    assert contents("again") == contents("merged")
    assert sorted(name for name in os.listdir() if name.startswith((".", "merged", "llama-"))) == [
        "llama-tuned",
        "merged",
    ]
    names = ("llama-tuned", "llama --adapter llama-tuned", "merged", "llama")
    losses = [command(f"eval {name} --data prose.txt --max-length 16 --json").figures["loss"] for name in names]
    assert losses[0] == losses[1] == pytest.approx(losses[2], rel=3e-3)
    assert losses[0] < losses[3] - 0.05
    module = transformers.AutoModelForCausalLM.from_pretrained("llama-tuned", dtype=torch.float32)
    figures = command("generate llama-tuned --prompt The --max-new-tokens 6 --budget min --json").figures
    expected = module.generate(torch.tensor([figures["prompt_tokens"]]), max_new_tokens=6, do_sample=False)
    assert figures["tokens"] == expected[0, 3:].tolist()
    np.savez("feed.npz", **FEED)
    assert command("run llama --adapter llama-tuned --input feed.npz --output logits.npy").status == 0
    assert_close(np.load("logits.npy"), module(**tensors(FEED)).logits)
    further = command("train llama-tuned --data prose.txt --max-length 16 --steps 1")
    assert "through adapters of rank 2" in further.err
    config = json.loads(Path("llama-tuned-tuned/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == os.path.abspath("llama")


@pytest.mark.parametrize("flags", ["", " --lora 2 --merge"])
def test_what_rounding_would_lose_is_written_in_float32(command, flags):
    slight, large = (command(f"{TRAIN}{flags} --lr {rate} --output {rate}") for rate in ("1e-5", "5e-2"))
    assert (stored_types("1e-5"), stored_types("5e-2")) == ({torch.float32}, {torch.bfloat16})
    assert ("is in float32, since rounding" in slight.err, "float32" in large.err) == (True, False)
    assert transformers.AutoModelForCausalLM.from_pretrained("1e-5").dtype == torch.float32
    assert transformers.AutoTokenizer.from_pretrained("5e-2").chat_template == small_data.TEMPLATE
    for name in ("generation_config.json", "tokenizer.model"):
        assert contents("5e-2")[name] == contents("llama")[name]
    assert_transformers_agrees("1e-5")


@pytest.mark.parametrize(("ours", "theirs"), [("bfloat16", torch.bfloat16), ("float16", torch.float16)])
def test_rounding_is_that_of_pytorch(ours, theirs):
    bits = np.random.default_rng(0).integers(1 << 32, size=200_000, dtype=np.uint32)
    bits[::2] &= 0xFFFF8000  # Half of these are ties.
    numbers = bits.view(np.float32)[np.isfinite(bits.view(np.float32))]
    weight, piece = encoded(HeldWeight(numbers), ours).stored, np.empty(200_001, np.uint8)
    weight.read_into(piece, 3)
    expected = torch.from_numpy(numbers).to(theirs).view(torch.int16).numpy().tobytes()
    assert (weight.array().tobytes(), piece.tobytes()) == (expected, expected[3:200_004])


def test_a_weight_that_would_overflow_loses_all():
    before, after = (HeldWeight(np.float32([each])) for each in (1, 1e5))
    assert rounding.lost_share([(before, after, "float16")]) == np.inf


@pytest.mark.parametrize("flags", ["", " --lora 2"])
def test_the_classes_and_the_record_of_tuning_survive(command, flags):
    small_data.write_table("reviews.csv", header=("review", "label"))
    line = "train bert --data reviews.csv --text-column review --max-length 12 --steps 2 --lr 1e-6"
    assert command(line + flags).status == 0
    assert command("convert bert-tuned whole").status == 0
    for name in ("bert-tuned", "whole"):
        assert tuning_of(ha.load(name))[2:] == (("review",), 12)
        rows = command(f"run {name} --input reviews.csv --json").figures["predictions"]
        assert {row["label"] for row in rows} <= {label for _, label in small_data.REVIEWS}
    assert_transformers_agrees("whole", "ForSequenceClassification")


def test_shards_unread_tensors_and_module_files_are_carried_over(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 20_000)
    saved("gemma", "gemma3", dtype=torch.bfloat16)
    ha.finetune("gemma", FEED, steps=1, output="tuned")
    before = load_file("gemma/model.safetensors")
    after = {name: x for path in Path("tuned").glob("model-0*") for name, x in load_file(path).items()}
    assert after.keys() == before.keys()
    assert [name for name in before if "vision" in name and not torch.equal(before[name], after[name])] == []
    assert_transformers_agrees("tuned")
    ha.load("gemma").save("tuned")
    assert ha.load("tuned").weights.keys() == ha.load("gemma").weights.keys()

    modules = [{"path": path, "type": f"sentence_transformers.models.{x}"} for path, x in MODULES.items()]
    Path("bert/modules.json").write_text(json.dumps(modules))
    Path("bert/1_Pooling").mkdir()
    Path("bert/1_Pooling/config.json").write_text('{"word_embedding_dimension": 32, "pooling_mode_cls_token": true}')
    ha.load("bert").save("embedder")
    assert ha.predict("embedder", ["A film"]) == ha.predict("bert", ["A film"])


def test_a_copy_of_a_tied_bias_follows_the_training():
    held = load_file("bert/model.safetensors")
    save_file(held | {"cls.predictions.decoder.bias": held["cls.predictions.bias"].clone()}, "bert/model.safetensors")
    trainer = ha.Trainer(ha.load("bert"), optimizer=ha.optim.Adam(lr=0.1))
    trainer.step({name: np.ones((2, 7), np.int64) for name in (*trainer.model.inputs, "labels")})
    trainer.model.save("tuned")
    assert_transformers_agrees("tuned", "ForMaskedLM")
    trainer.model.save("tuned.safetensors")
    transformers.AutoModelForMaskedLM.from_pretrained("bert").load_state_dict(load_file("tuned.safetensors"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TRAIN} --output llama", "which is an input"),
        (f"{TRAIN} --output link", "which is an input"),
        (f"{TRAIN} --output bert", "which Holdall did not write there"),
        (f"{TRAIN} --output annotated", "'notes.txt', which Holdall did not write there"),
        (f"{TRAIN} --output prose.txt", "a file has that name"),
        (f"{TRAIN} --output no/such", "No such file"),
        (f"{TRAIN} --output new --checkpoint new/steps", "--checkpoint is inside 'new'"),
        (f"{TRAIN} --merge", "--merge is for adapters"),
        ("train ours --data prose.txt --output ours", "which is an input"),
        ("train bert --data reviews.csv --pool cls --output tuned", "no class for the head that --pool gives"),
        ("convert ours ours/", "which is an input"),
        ("convert llama tuned --adapter bert", "has no adapter_config.json"),
        ("convert llama tuned.hold --budget 1MiB", "MiB works"),
    ],
)
def test_a_save_that_cannot_work_is_refused_before_any_step(command, line, message):
    os.symlink("llama", "link")
    small_data.write_table("reviews.csv")
    ha.load("llama").save("ours")
    Path(shutil.copytree("ours", "annotated"), "notes.txt").write_text("Mine.")
    before, outcome = contents("."), command(line)
    assert (outcome.status, "settings:" in outcome.err) == (3 if "budget" in line else 2, False)
    assert message in outcome.err.splitlines()[-1]
    assert contents(".") == before


def test_the_current_folder_is_not_replaced(monkeypatch):
    model = ha.load("llama")
    os.mkdir("empty")
    monkeypatch.chdir("empty")
    with pytest.raises(ha.InputError, match="name a folder inside it"):
        model.save(".")


def test_a_failed_save_leaves_the_old_folder_and_a_checkpoint_beside_it(command, monkeypatch):
    line = f"{TRAIN} --lora 2 --lora-dropout 0.3 --lr 0.05 --output out/"
    assert command(line).status == 0
    whole, write = contents("out"), folders.SyncedFile.write
    assert command(f"{TRAIN} --output out").status == 0
    old = contents("out")

    def failing(file, data):
        if str(file.name).endswith("adapter_model.safetensors"):
            raise OSError(28, "No space left on device")
        return write(file, data)

    with monkeypatch.context() as patch:
        patch.setattr(folders.SyncedFile, "write", failing)
        assert command(line).status == 1
    assert (contents("out"), [*Path().glob(".out*")], os.path.isdir("out.checkpoint")) == (old, [], True)
    Path(".out.0123456789ab.unfinished/new").mkdir(parents=True)  # As a killed process leaves it.
    Path(".out.0123456789ab.unfinished/.lock").touch()
    assert "resuming after step 2" in command(line).err
    assert (contents("out"), [*Path().glob("*out.*")]) == (whole, [])


def test_ranks_write_one_adapter(command, process):
    line = f"{TRAIN} --lora 2 --lr 0.05 --optimizer sgd"
    assert (process(line, 2).status, command(f"{line} --output alone").status) == (0, 0)
    ours, alone = (load_file(f"{name}/adapter_model.safetensors") for name in ("llama-tuned", "alone"))
    torch.testing.assert_close(ours, alone)


def test_an_adapter_on_the_hub_opens_its_base_at_the_revision_that_it_had(command, hub):
    commit = hub.push("someone/tiny", "llama")
    assert command(f"{TRAIN.replace('llama', 'someone/tiny')} --lora 2 --lr 0.05").status == 0
    config = json.loads(Path("tiny-tuned/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("someone/tiny", commit)
    hub.push("someone/tuned", "tiny-tuned")
    hub.push("someone/tiny", "bert")
    expected = ha.compile(ha.load("llama", adapter="tiny-tuned"))(FEED)["logits"]
    for model in (ha.load("someone/tuned"), ha.load("someone/tiny", adapter="someone/tuned")):
        np.testing.assert_array_equal(ha.compile(model)(FEED)["logits"], expected)


def test_convert_needs_no_pytorch_and_keeps_the_budget_that_it_names():
    saved("wide", "llama", dtype=torch.bfloat16, hidden_size=256, vocab_size=40_000)  # 40 MB in float32.
    Path("wide/tokenizer.json").write_text(json.dumps("As large as Llama 3's. " * 700_000))
    code = "import sys; sys.modules['torch'] = None; from holdall.cli import main; sys.exit(main(sys.argv[1:]))"

    def convert(output, budget):
        argv = [sys.executable, "-c", code, "convert", "wide", output, "--json", "--budget", str(budget)]
        return json.loads(subprocess.run(argv, capture_output=True).stdout)

    for output in ("wide.onnx", "wide.hold"):
        least = convert(output, "1MiB")["minimum_bytes"]
        assert convert(output, least)["measured_process_bytes"] <= least


@pytest.mark.parametrize("suffix", ["onnx", "hold"])
def test_a_converted_model_keeps_its_dropout_and_its_padding_row(command, suffix):
    assert command(f"convert bert bert.{suffix} --task text-classification").status == 0
    model = ha.load(f"bert.{suffix}")
    batch = {name: np.zeros((2, 7), np.int64) for name in model.inputs} | {"labels": [0, 1]}
    batch["attention_mask"] += 1
    still = ha.Trainer(model, optimizer=ha.optim.SGD(lr=0))
    assert len({still.step(batch), still.step(batch), still.evaluate(batch)["loss"]}) == 3
    trainer, table = ha.Trainer(model, optimizer=ha.optim.SGD(lr=1)), "bert.embeddings.word_embeddings.weight"
    trainer.step(batch)
    np.testing.assert_array_equal(trainer.model.weights[table], model.weights[table])


def test_a_quantiser_finds_the_weights_of_a_converted_decoder(command):
    from onnxruntime.quantization import quantize_dynamic

    assert command("convert llama llama.onnx").status == 0
    quantize_dynamic("llama.onnx", "small.onnx")
    assert sum(node.op_type == "MatMulInteger" for node in onnx.load("small.onnx").graph.node) == 15
    assert "past_key_values.1.value" in [x.name for x in onnxruntime.InferenceSession("small.onnx").get_inputs()]
