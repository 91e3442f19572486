"""The manual's examples run, its links work, its reference is current, and every command's help has an example."""

import importlib
import inspect
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import small_data
import small_families
import small_gguf
import small_models as small
import tokenizers
import torch

import holdall as ha
from holdall import fluid
from holdall.cli.arguments import parse_arguments
from holdall.system import ranks

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
REFERENCE = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "reference.py")))
HUB_MODEL = "Xenova/all-MiniLM-L6-v2"
IDS = ha.TensorType("int64", ("batch", "sequence"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def text_classifier():
    weights = small.variables(small.language_weights())

    def logits(input_ids, attention_mask):
        return {"logits": ha.mean(small.language_logits(ha, weights, input_ids) * attention_mask[..., None], 1)}

    return ha.capture(logits, IDS, IDS)


def for_the_first_pages():
    small_data.text_model(HUB_MODEL, names=())  # A folder of that name is taken in place of the hub's model.
    Path("reviews.csv").write_text("text,label\n" + "A good film,happy\nDull and bad,unhappy\n" * 10)
    return {}


def for_training():
    text_classifier().save("distilbert.onnx")
    batch = {"input_ids": small.tokens(2, 5), "attention_mask": np.ones((2, 5), int), "labels": small.tokens(2)}
    return {"batches": [batch] * 2}


def for_serving():
    text_classifier().save("model.onnx")
    small.classifier(batch=2).save("classifier.onnx")
    return {"ids": small.tokens(2, 5), "mask": np.ones((2, 5), int), "x": small.labelled(2)["x"]}


def for_data():
    text_classifier().save("tuned.onnx")
    model, tokenizer = onnx.load("tuned.onnx"), tokenizers.Tokenizer(tokenizers.models.BPE())
    onnx.helper.set_model_props(model, {"tokenizer.json": tokenizer.to_str(), "config.json": '{"id2label": {}}'})
    onnx.save(model, "tuned.onnx")
    return {"json": json, "onnxruntime": onnxruntime, "tokenizers": tokenizers}


def for_conversion():
    module = torch.nn.Linear(3, 2)
    return {"module": module, "example": torch.ones(2, 3), "safetensors": safetensors, "torch": torch}


def for_jobs():
    small_data.text_model(HUB_MODEL)
    ha.load(small_data.language_model("smol")).save("smol.onnx")
    return {}


def for_families():
    small_families.saved("HuggingFaceTB/SmolLM2-135M-Instruct", "llama")
    small_families.saved("granite", "llama")
    small_families.change_config(Path("granite"), model_type="granite", architectures=["GraniteForCausalLM"])
    return {}


def for_gguf():
    small_gguf.with_adapter(small_families.saved("smol", "llama"), "peft")
    ha.load("smol").save("smol.gguf")
    ha.load("smol", adapter="peft").save("adapter.gguf", merge=False)
    return {}


def for_any_page():
    small.language_model().save("model.onnx")
    return {"model": ha.load("model.onnx")}


def for_a_trainer():
    model, batch = small.classifier(), small.labelled(4)
    given = {"model": model, "trainer": ha.Trainer(model), "batches": [batch], "own_part_of_the_batch": batch}
    return {**given, "os": os, "version": "1", "steps": 100, "batch_for": lambda step: batch}


# Each writes small stand-ins for the files that a page names, and returns the names that it takes for granted.
SETTINGS = {
    **dict.fromkeys(("README.md", "getting-started.md"), for_the_first_pages),
    "training.md": for_training,
    "jobs.md": for_jobs,
    "families.md": for_families,
    "gguf.md": for_gguf,
    "serving.md": for_serving,
    "data.md": for_data,
    "from-pytorch.md": for_conversion,
    **dict.fromkeys(("checkpoints.md", "fine-tuning.md", "ranks.md"), for_a_trainer),
}


@pytest.mark.usefixtures("fresh_fluid_defaults")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "tour.md"])
def test_the_python_of_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ranks, "_joined", ranks.Ranks)  # A job of one, so that MPI is not started in this process.
    names = {"ha": ha, "np": np, **SETTINGS.get(page, for_any_page)()}
    for number, source in enumerate(blocks(page, "python"), 1):
        exec(compile(source, f"{page}, example {number}", "exec"), names)


def test_the_tour_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    """Scratch differs between instruction sets, and with it the sizes and the schedules that the search finds."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for source, shown in zip(blocks("tour.md", "python"), blocks("tour.md", "text"), strict=True):
        exec(source, names)
        printed = capsys.readouterr().out
        if "solution" in source:
            assert {line.split()[0] for line in printed.splitlines()} == {x.split()[0] for x in shown.splitlines()}
        else:
            assert re.sub(r"\d+\.\d+", "N", printed) == re.sub(r"\d+\.\d+", "N", shown)


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.models)])
def test_the_commands_of_the_first_page_work_as_typed(is_real, tmp_path):
    if not is_real:
        small_data.text_model(tmp_path / HUB_MODEL, names=())
    install, *commands = blocks("getting-started.md", "sh")
    assert "pip install" in install
    script = f'holdall() {{ {shlex.quote(sys.executable)} -m holdall "$@"; }}\n' + "".join(commands)
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    labels = re.findall(r"^(\w*happy)\t", done.stdout, re.MULTILINE)
    assert labels == ["happy", "unhappy"] if is_real else len(labels) == 2


def command_lines(text):
    """The arguments of each line that runs `holdall`."""
    lines = re.findall(r"^ *(?:\$ )?(?:mpi\w+ -np? \d+ )?holdall ([a-z].*)", text.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(re.split(r" [|>] ", line)[0], comments=True) for line in lines]


@pytest.mark.parametrize("page", [page for page in PAGES if command_lines(PAGES[page])])
def test_the_command_lines_of_a_page_are_understood(page):
    for line in command_lines(PAGES[page]):
        assert parse_arguments(line).command == line[0]


def test_every_help_has_an_example_that_is_understood(capsys):
    def help_of(*command):
        with pytest.raises(SystemExit):
            parse_arguments([*command, "--help"])
        return capsys.readouterr().out

    overview = help_of()
    commands = re.findall(r"^    (\w+) ", overview, re.MULTILINE)
    assert sorted(line[0] for line in command_lines(overview)) == sorted(commands) != []
    for command in commands:
        assert {parse_arguments(line).command for line in command_lines(help_of(command))} == {command}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_of_a_page_lead_somewhere(page):
    folder = ROOT if (ROOT / page).exists() else ROOT / "docs"
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", PAGES[page])
    assert [link for link in re.findall(r"\]\(([^):#]+)[)#]", prose) if not (folder / link).exists()] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_links_to_headings_find_them(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#([^)]+)\)", PAGES[page]):
        headings = re.findall(r"^#+ (.*)", PAGES[Path(target or page).name], re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], target


def test_the_paths_that_the_manual_names_exist():
    text = "".join(text for page, text in PAGES.items() if page != "CHANGELOG.md")
    paths = set(re.findall(r"`((?:\w+/)+\w+\.(?:py|cpp|h|c|txt))`", text))
    assert paths
    assert [path for path in paths if not any((base / path).exists() for base in (ROOT, ROOT / "src/holdall"))] == []


def test_what_the_benchmarks_import_from_holdall_exists():
    """They use internal names, some only inside a worker that nothing else here starts."""
    text = "".join(path.read_text() for path in ROOT.glob("benchmarks/*.py"))
    imports = re.findall(r"^ *(from holdall\S* import .*)", text, re.MULTILINE)
    assert imports
    exec("\n".join(imports), {})


def public_names(path):
    return REFERENCE.public_names(importlib.import_module(path), path)


def has_docstring(thing):
    """Not the one that a dataclass or named tuple makes of its signature."""
    return thing.__doc__ and not (inspect.isclass(thing) and thing.__doc__.startswith(f"{thing.__name__}("))


@pytest.mark.parametrize("path", REFERENCE.MODULES)
def test_every_public_name_has_a_docstring(path):
    names = dict(public_names(path))
    described = {name: thing for name, thing in names.items() if callable(thing) or inspect.ismodule(thing)}
    assert described
    assert [name for name, thing in described.items() if not has_docstring(thing)] == []


def test_the_reference_is_current():
    assert PAGES["reference.md"] == REFERENCE.page(), "run python scripts/reference.py"


def returned_classes():
    """Those that users are handed, though no `__all__` names them."""
    block = fluid.Program().global_block()
    operator = fluid.initializer.Constant()(block.create_var(shape=[1]))
    return {*REFERENCE.returned_classes(), type(operator), type(fluid.Scope().var("x"))}


def test_every_public_method_has_a_docstring():
    named = (thing for path in REFERENCE.MODULES for _, thing in public_names(path))
    methods = {
        f"{kind.__module__}.{kind.__name__}.{name}": member
        for kind in {*filter(inspect.isclass, named), *returned_classes()}
        for name, member in inspect.getmembers(kind, lambda x: inspect.isfunction(x) or isinstance(x, property))
        if not name.startswith("_")
    }
    assert "holdall.api.model.Model.save" in methods
    assert [name for name, member in methods.items() if not inspect.getdoc(member)] == []
