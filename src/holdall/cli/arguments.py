"""The commands and their flags."""

from __future__ import annotations

import argparse
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from holdall.base.errors import InputError
from holdall.base.units import parse_size
from holdall.data.examples import DEFAULT_BATCH_SIZE
from holdall.data.request import TRAIN_ON
from holdall.description.signature import THRESHOLD
from holdall.jobs.recipe import DEFAULT_EPOCHS, DEFAULT_OPTIMIZER, OPTIMIZERS
from holdall.jobs.settings import CHAT_LENGTH, NEW_TOKENS, TEXTS_AT_ONCE
from holdall.optim.schedule import SCHEDULES
from holdall.train.class_weights import CLASS_WEIGHTS
from holdall.train.head import POOLS
from holdall.train.losses import DPO_BETA, EVALUATED_LOSSES, JOB_LOSSES
from holdall.train.rounding import DEFAULT_DTYPE, DTYPES

DEMO_STEPS = 150
_BATCH_SIZES = f"default: {DEFAULT_BATCH_SIZE}; fewer for long chats, and 32 to 256 for contrastive"


def keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """A command's flags as the keyword arguments of its function."""
    given = {name: value for name, value in vars(arguments).items() if name not in ("command", "json", "budget")}
    return given | {"process_budget": arguments.budget}


class _StoreOnce(argparse.Action):
    """Refuses a second, different value for a flag, where argparse would drop the first in silence."""

    _given: list[object] | None = None

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        if self._given not in (None, [value]):
            parser.error(f"{flag} is given more than once, but takes one value; keep the one that you mean")
        self._given = [value]
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)  # An abbreviation would break when a flag is added.
        self.register("action", None, _StoreOnce)

    def format_help(self) -> str:
        from holdall.cli.examples import examples_of

        return f"{super().format_help()}\nexamples:\n" + "".join(f"  {line}\n" for line in examples_of(self.prog))

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")

    def refuse(self, strays: Sequence[str]) -> NoReturn:
        from difflib import get_close_matches

        flags = re.findall(r"--[a-z-]+", self.format_usage())
        meant = [flag for stray in strays for flag in get_close_matches(stray.partition("=")[0], flags, 1, 0.75)]
        self.error(f"unrecognized arguments: {' '.join(strays)}" + f"; did you mean {' '.join(meant)}?" * bool(meant))


def _whole_number(least: int, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} on")
    return int(text)


_count = functools.partial(_whole_number, 1)


def _temperature(text: str) -> float:
    if not re.fullmatch(r"([0-9]{1,9}\.?[0-9]*|\.[0-9]+)([eE]-?[0-9]{1,2})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 on, such as 0.7")
    return float(text)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _budget(text: str) -> int | str:
    return text.lower() if text.lower() in ("auto", "min") else _size(text)


def _capacity(text: str) -> int:
    """Reads a size, or a bare number in the table's own unit, however small."""
    return _whole_number(0, text) if text.isdigit() else _size(text)


def _number(text: str) -> float:
    """Reads a number, or a share that is written as a percentage."""
    if not re.fullmatch(r"[0-9]*\.?[0-9]+%?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor a share such as 0.1 or 10%")
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _warmup(text: str) -> float | str:
    """Reads a count of steps or a share. A number from 1 on counts steps, so 100% stays a percentage."""
    number = _number(text)
    return text if text.endswith("%") and number >= 1 else number


def _classes(text: str) -> int | list[str]:
    return [name.strip() for name in text.split(",")] if "," in text else _count(text)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    match = re.fullmatch(r"(.+)=((?:[0-9]{1,12}(?:[xX,][0-9]{1,12})*)?)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a shape, such as input_ids=1x128")
    return match[1], tuple(map(int, re.findall(r"[0-9]+", match[2])))


def _add_memory_flags(parser: argparse.ArgumentParser, budget: str = "auto") -> None:
    add = parser.add_argument_group("memory and threads").add_argument
    meaning = (
        "the most that the whole process may hold: a size such as 300MiB; auto, the memory that is free; "
        "or min, as little as works without getting much slower"
    )
    add("--budget", type=_budget, default=budget, metavar="SIZE", help=f"{meaning} (default: {budget})")
    add("--threads", type=_count, metavar="N", help="default: the cores that the process may use")
    add("--spill-dir", metavar="DIR", help="where values wait on disk (default: the user's cache folder)")
    add("--no-spill", dest="spill", action="store_false", help="never write values to disk")


def _add_objective_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--loss", choices=JOB_LOSSES, help="default: the one that the output and the data imply")
    _add_train_on_flag(parser.add_argument)
    meaning = f"how closely dpo keeps to the model that it began from (default: {DPO_BETA})"
    parser.add_argument("--dpo-beta", type=float, metavar="X", help=meaning)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, type=str.lower, help=f"default: {DEFAULT_OPTIMIZER}")
    parser.add_argument("--dtype", choices=DTYPES, help=f"how trained weights are kept (default: {DEFAULT_DTYPE})")
    parser.add_argument("--weight-decay", type=float, metavar="X", help="default: 0.01 for adamw, and otherwise 0")
    parser.add_argument("--clip-norm", type=float, metavar="X", help="the most that the gradients' norm may be")
    add = parser.add_argument_group("what is trained").add_argument
    meaning = "a new head with N outputs, or for these classes, which the data may give by number"
    add("--classes", type=_classes, metavar="N|A,B", help=f"{meaning} (default: if the data's classes differ)")
    add(
        "--pool",
        choices=POOLS,
        help="a new head or an embedding takes the tokens' mean, or the first one (default: its own, or mean)",
    )
    patterns: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "PATTERN"}
    add("--freeze", **patterns, help="leave these weights as they are, such as embeddings or 'layer.[0-3]'")
    add("--train-only", **patterns, help="leave all others as they are, but for a new head")
    add("--lora", type=_count, metavar="RANK", help="train adapters of this rank, in place of the layers' own weights")
    add("--lora-alpha", type=float, metavar="X", help="scales the adapters by X / RANK (default: the rank)")
    add("--lora-dropout", type=float, metavar="P", help="the rate of dropout on what the adapters read (default: 0)")


def _add_train_on_flag(add: Callable[..., object]) -> None:
    add("--train-on", choices=TRAIN_ON, help="the part of a chat that the loss counts (default: assistant)")


def _add_threshold_flag(add: Callable[..., object]) -> None:
    meaning = f"a multi-label model gives the labels whose probability is over this (default: {THRESHOLD})"
    add("--threshold", type=float, metavar="P", help=meaning)


def _add_profile_flag(parser: argparse.ArgumentParser) -> None:
    meaning = "print the time by op and by layer, and save a Chrome trace (default: <model>-trace.json)"
    parser.add_argument("--profile", nargs="?", const="", metavar="FILE", help=meaning)


def _add_tokenizer_flag(add: Callable[..., object]) -> None:
    add("--tokenizer", metavar="PATH", help="a tokenizer.json, vocab.txt, folder or hub name (default: the model's)")


def _add_adapter_flag(add: Callable[..., object]) -> None:
    add("--adapter", metavar="DIR_OR_GGUF", help="a PEFT adapter's folder or hub name, or a GGUF adapter")


def _add_quantize_flag(add: Callable[..., object]) -> None:
    add("--quantize", metavar="TYPE", help="for a .gguf: f16, bf16, q8_0, q4_0 or q4_k_m (default: the model's own)")


def _add_file_flags(add: Callable[..., object]) -> None:
    add("--encoding", metavar="NAME", help="of the file, such as cp1251 (default: told from its bytes)")
    add("--no-header", dest="header", action="store_false", help="the first row is data, and the columns are 1, 2, ...")
    add("--skip-bad-rows", action="store_true", help="leave out the rows that cannot be used, and count them")


def _add_text_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("text").add_argument
    add("--text-column", action="append", metavar="NAME", help="give it twice for pairs (default: the obvious one)")
    add(
        "--label-column",
        action="append",
        metavar="NAME",
        help="repeat it where each label has a column (default: the obvious one)",
    )
    _add_file_flags(add)
    _add_tokenizer_flag(add)
    add("--max-length", type=_count, metavar="N", help="the most tokens in an example (default: whole chats, or 512)")


def _add_plan_flags(parser: argparse.ArgumentParser) -> None:
    feed = parser.add_mutually_exclusive_group()
    feed.add_argument("--shape", type=_shape, nargs="+", action="extend", metavar="NAME=1x128", help="an input's shape")
    feed.add_argument("--input", metavar="FILE", help="take the shapes from text, pictures or arrays")
    parser.add_argument("--train", action="store_true", help="plan a training step on a batch of that shape")
    parser.add_argument("--sweep", action="store_true", help="estimate other budgets, and find the largest batch")
    parser.add_argument("--html", metavar="FILE", help="save a page that shows where the memory goes, with that sweep")
    parser.add_argument("--explain", action="store_true", help="say what each pass of the rewriter did to the graph")
    parser.add_argument("--batch-size", type=_count, metavar="N", help="of --input's examples, as run or train has it")
    _add_text_flags(parser)
    _add_objective_flags(parser)


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, metavar="FILE", help=".csv, .tsv, .jsonl, .txt, pictures, or a file of arrays")
    add("--output", metavar="FILE", help="a table (.csv, .tsv, .jsonl) or arrays (.npz, .npy, .safetensors)")
    add("--pool", choices=POOLS, help="give embeddings: the mean of the tokens' vectors, or the first one's")
    _add_threshold_flag(add)
    add("--normalize", action="store_true", help="give embeddings of length 1")
    add("--prompt-name", metavar="NAME", help="put this prompt of an embedding model, such as query, before each text")
    add("--batch-size", type=_count, metavar="N", help=f"for text and pictures (default: {DEFAULT_BATCH_SIZE})")
    _add_text_flags(parser)
    add("--repeat", type=_count, default=1, metavar="N", help="run and time it so many times")
    _add_profile_flag(parser)


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", required=True, metavar="FILE", help=".csv, .tsv, .jsonl, .txt, a folder of pictures, or arrays")
    _add_text_flags(parser)
    _add_objective_flags(parser)
    add("--class-weights", choices=CLASS_WEIGHTS, help="make each class count as much in the loss, however rare")
    add("--lr", type=float, metavar="X", help="the learning rate (default: 5e-5)")
    add("--warmup", type=_warmup, default=0, metavar="N", help="the steps over which it rises from 0, or a share: 10%%")
    add("--schedule", choices=SCHEDULES, default="constant", help="how it then falls to 0 (default: constant)")
    add("--batch-size", type=_count, metavar="N", help=_BATCH_SIZES)
    length = parser.add_mutually_exclusive_group().add_argument
    length("--steps", type=_count, metavar="N", help="goes round the data as often as it takes")
    length("--epochs", type=_count, metavar="N", help=f"default: {DEFAULT_EPOCHS}")
    add("--no-shuffle", dest="shuffle", action="store_false", help="take the examples in the file's order")
    add("--no-augment", dest="augment", action="store_false", help="do not crop and flip pictures at random")
    add(
        "--seed",
        type=functools.partial(_whole_number, 0),
        default=0,
        metavar="N",
        help="for the order, crops and weights",
    )
    add(
        "--output",
        metavar="NAME",
        help="default: the folder <model>-tuned, or <model>-tuned.onnx (.hold, .gguf), if new",
    )
    add("--merge", action="store_true", help="write the whole model to a folder or a .gguf, and not the adapter alone")
    _add_quantize_flag(add)
    add = parser.add_argument_group("evaluation and checkpoints").add_argument
    add("--eval", metavar="FILE", help="data to judge the model on, or a share to hold out: 10%%")
    meaning = "default: each epoch, or up to 10 times in a short run that keeps the best"
    add("--eval-every", type=_count, metavar="STEPS", help=meaning)
    add("--keep-best", metavar="METRIC", help="save the weights of the best evaluation, by loss, macro_f1 or another")
    add("--patience", type=_count, metavar="N", help="stop after N evaluations with no better one, and keep the best")
    add("--report", metavar="FILE.html", help="save a page with the curves, the measures and the worst mistakes")
    add("--log", metavar="FILE", help="write a line of JSON for each step and each evaluation")
    add("--checkpoint", metavar="DIR", help="save and resume here (default: beside the output, until the run succeeds)")
    add("--checkpoint-every", type=_count, metavar="STEPS", help="default: as often as 5%% of the time allows")
    add("--no-checkpoint", action="store_true", help="keep none, so that a run that is stopped starts again")
    parser.add_argument("--verbose", action="store_true", help="also list the weights, classes and planner's figures")
    _add_profile_flag(parser)


def _add_eval_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", required=True, metavar="FILE", help="examples with their labels, as for train")
    add("--output", metavar="FILE", help="a table (.csv, .tsv, .jsonl) with each example's prediction beside its label")
    add("--loss", choices=EVALUATED_LOSSES, help="default: the one that the output and the data imply")
    add("--classes", type=_classes, metavar="A,B", help="what the data's numbers stand for (default: the model's own)")
    _add_threshold_flag(add)
    _add_train_on_flag(add)
    add("--batch-size", type=_count, metavar="N", help=_BATCH_SIZES)
    _add_text_flags(parser)


def _add_generate_flags(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    source("--prompt", metavar="TEXT", help="the text to continue")
    source("--input", metavar="FILE", help="prompts or chats, in .txt, .jsonl, .csv or .tsv; each gets a line of JSON")
    add("--chat", action="store_true", help="put the prompt in the model's chat template, as the user's turn")
    add("--max-new-tokens", type=_count, default=NEW_TOKENS, metavar="N", help=f"default: {NEW_TOKENS}")
    _add_writing_flags(parser)
    add = parser.add_argument_group("with --input").add_argument
    add("--batch-size", type=_count, metavar="N", help=f"the texts written at once (default: {TEXTS_AT_ONCE})")
    add("--text-column", metavar="NAME", help="the prompts' (default: the obvious one)")
    _add_file_flags(add)


def _add_chat_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-length", type=_count, metavar="N", help=f"the conversation's tokens (default: up to {CHAT_LENGTH})")
    add("--max-new-tokens", type=_count, metavar="N", help="in an answer (default: as many as there is room for)")
    _add_writing_flags(parser)


def _add_writing_flags(parser: argparse.ArgumentParser) -> None:
    add, from_zero = parser.add_argument, functools.partial(_whole_number, 0)
    add("--system", metavar="TEXT", help="a chat's system prompt")
    add("--cache-dtype", choices=("float32", "float16"), help="default: float16 for a quantised GGUF file")
    _add_tokenizer_flag(add)
    add = parser.add_argument_group("sampling", "The defaults are in the model's generation_config.json.").add_argument
    add("--temperature", type=_temperature, metavar="X", help="divides the logits; 0 takes the likeliest token")
    add("--top-k", type=from_zero, metavar="N", help="sample among the N likeliest tokens; 0 is all")
    add("--top-p", type=float, metavar="P", help="among the likeliest whose probabilities add up to P")
    add("--min-p", type=float, metavar="P", help="among those with at least P times the highest probability")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, it makes tokens that have come less likely")
    add("--stop", action="append", metavar="TEXT", help="end before this text; give it once for each")
    add("--seed", type=from_zero, default=0, metavar="N", help="decides the samples (default: 0)")


def _add_serve_flags(parser: argparse.ArgumentParser) -> None:
    add, from_zero = parser.add_argument, functools.partial(_whole_number, 0)
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="any but loopback needs a key (default: 127.0.0.1)")
    add("--port", type=from_zero, default=8000, metavar="N", help="0 takes a free one (default: 8000)")
    add("--api-key", metavar="KEY", help="what clients must send (default: $HOLDALL_API_KEY, which `ps` does not show)")
    add("--parallel", type=_count, default=8, metavar="N", help="the most replies written at once (default: 8)")
    add("--queue", type=from_zero, default=16, metavar="N", help="the most requests that wait beside (default: 16)")
    meaning = "the most tokens in a prompt with its reply (default: the model's own, up to 2048)"
    add("--max-length", type=_count, metavar="N", help=meaning)
    add("--cache-dtype", choices=("float32", "float16"), help="default: float16 for a quantised GGUF file")
    _add_tokenizer_flag(add)


def _add_export_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a folder, or an ONNX, GGUF or .hold file")
    _add_adapter_flag(add)
    meaning = "an input's shape; give an input several for as many plans"
    add("--shape", type=_shape, nargs="+", action="extend", metavar="NAME=1x128", help=meaning)
    add("--output", required=True, metavar="DIR", help="gets the headers, the library, the plans and the weights")
    meaning = "the most that a small program with one network may hold, or min (default: none, for the fastest plans)"
    add("--budget", type=_budget, metavar="SIZE", help=meaning)
    add("--threads", type=_count, metavar="N", help="the most that a network can use (default: this machine's cores)")
    add("--no-spill", dest="spill", action="store_false", help="never write values to disk")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="holdall", description="Train and run real models inside a stated number of bytes.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        added.add_argument("--json", action="store_true", help="print one JSON object on standard output")
        return added

    demo = command("demo", "train a small GPT on Python's own documentation, inside a small budget")
    demo.add_argument("--steps", type=_count, default=DEMO_STEPS, metavar="N", help=f"default: {DEMO_STEPS}")
    _add_memory_flags(demo, "112MiB")

    for name, summary, add_flags in (
        ("plan", "say what a run or a training step would take, and run nothing", _add_plan_flags),
        ("run", "run a model on text, pictures or arrays", _add_run_flags),
        ("train", "fine-tune a model and save the result", _add_train_flags),
        ("eval", "measure a model's loss, accuracy, F1 or perplexity on examples", _add_eval_flags),
        ("generate", "continue a text with a language model", _add_generate_flags),
        ("chat", "talk with a language model", _add_chat_flags),
        ("serve", "answer OpenAI's clients over HTTP, with a language model or an encoder", _add_serve_flags),
    ):
        added = command(name, summary)
        added.add_argument("model", metavar="MODEL", help="a hub name, a folder, or an ONNX, GGUF or .hold file")
        _add_adapter_flag(added.add_argument)
        add_flags(added)
        _add_memory_flags(added)

    convert = command("convert", "write a model in another format, with any adapter merged")
    add = convert.add_argument
    add("model", metavar="IN", help="an ONNX, GGUF or .hold file, or the folder or hub name of a Transformers model")
    add("output", metavar="OUT", help="a .hold, .onnx or .gguf file, .safetensors for the weights alone, or a folder")
    _add_quantize_flag(add)
    add("--task", metavar="T", help="such as text-classification (default: the one that the model was made for)")
    _add_adapter_flag(add)
    meaning = "the most that the whole process may hold, as for train (default: auto)"
    add("--budget", type=_budget, default="auto", metavar="SIZE", help=meaning)

    _add_export_flags(command("export", "write a folder that runs a model from C or C++, with no Python"))

    add = command("pack", "place buffers with known lifetimes in one arena").add_argument
    add("buffers", metavar="BUFFERS.csv", help="with the columns id,lower,upper,size")
    add("--capacity", type=_capacity, metavar="N", help="the arena to fit (default: the smallest that can be found)")
    add("--output", metavar="FILE", help="where to save the table, with a column of offsets")
    arguments, strays = parser.parse_known_args(argv)
    if strays:
        commands.choices[arguments.command].refuse(strays)
    return arguments
