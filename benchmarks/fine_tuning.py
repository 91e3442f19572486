"""Fine-tunes real models with one command each, and checks the results against PyTorch and ONNX Runtime.

    python benchmarks/fine_tuning.py [text] [images] [lora] [ranks]

The sentences and pictures are generated, and the text is Python's reference pages. `--steps` times the ranks.
"""

import csv
import json
import random
import statistics
import subprocess
import sys
import time
from pydoc_data.topics import topics

import numpy as np
import zoo
from loopback import mpiexec
from measuring import (
    MET,
    MIB,
    MISSED,
    NO_BUDGET,
    TRAINING,
    conditions,
    markdown_table,
    open_bench,
    parser_with_shared_flags,
    positive,
)

import holdall as ha

BUDGET_MIB = 300
RATE, BATCH, EPOCHS, LENGTH, WARMUP, CLIP_NORM = 5e-5, 16, 2, 32, 0.1, 1.0
SUBJECTS = {
    "food": "soup bread cheese pasta salad steak curry pie rice butter noodles sausage omelette stew pancake biscuit",
    "music": "guitar song piano album drummer violin chorus concert melody trumpet opera ballad flute singer band jazz",
    "sport": "match goal referee tennis coach marathon stadium league boxing striker rugby race golf cup team umpire",
    "travel": "flight hotel passport train luggage airport ferry hostel taxi cruise visa motel tour ticket trip resort",
}
FRAMES = (
    "the {} was {} and nobody mentioned the {}",
    "we kept talking about that {}, which seemed {} next to the {}",
    "my neighbour found the {} rather {}, much like last year's {}",
    "honestly, a {} can be {} without any {}",
)
OPINIONS = ("wonderful", "dreadful", "ordinary", "expensive", "surprising", "late")


def write_sentences(path, count, words):
    """`words` slices each subject's list, so that held-out sentences also have words that training never saw."""
    generator = random.Random(count)
    rows = []
    for subject in generator.choices(list(SUBJECTS), k=count):
        first, second = generator.sample(SUBJECTS[subject].split()[words], 2)
        rows.append((generator.choice(FRAMES).format(first, generator.choice(OPINIONS), second), subject))
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return rows


def write_pictures(folder, each):
    from PIL import Image, ImageDraw

    generator = random.Random(0)
    for name, corners in {"triangle": 3, "square": 4, "disc": 60}.items():
        (folder / name).mkdir(parents=True)
        for index in range(each):
            colours = [tuple(generator.randrange(low, low + 110) for _ in "rgb") for low in (0, 145)]
            picture = Image.new("RGB", (320, 240), colours[0])
            circle = generator.randrange(130, 190), generator.randrange(100, 140), generator.randrange(50, 90)
            ImageDraw.Draw(picture).regular_polygon(circle, corners, generator.randrange(360), colours[1])
            picture.save(folder / name / f"{index}.jpg")


def train(bench, model, *flags, ranks=1, threads=None, budget=f"{BUDGET_MIB}MiB"):
    command = [*mpiexec(ranks), sys.executable, "-m", "holdall", "train", zoo.model_path(model), *flags, "--json"]
    command += ["--budget", budget, "--threads", threads or bench.threads, "--spill-dir", bench.folder]
    command += ["--output", bench.folder / "tuned.onnx", "--no-checkpoint"]
    started = time.perf_counter()
    done = subprocess.run([*map(str, command)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout) | {"seconds": time.perf_counter() - started}


def row(measure, figure, target="", is_met=None):
    return [measure, figure, target, "" if is_met is None else MET if is_met else MISSED]


def budget_row(name, figures):
    peak = figures["measured_process_bytes"] / MIB
    found = f"{peak:.0f} MiB; {figures['seconds']:.0f} s for {len(figures['losses'])} steps and all else"
    return row(f"{name}: peak", found, f"≤ {BUDGET_MIB} MiB", peak <= BUDGET_MIB)


def held_out_rows(name, figures):
    first, *_, last = figures["evaluations"]
    shown = "; ".join(f"{key} {first[key]:.3f} to {last[key]:.3f}" for key in first if key not in ("step", "epoch"))
    return [row(f"{name}: held out", shown, "the loss falls", last["loss"] < first["loss"]), budget_row(name, figures)]


def pytorch_recipe(batches, head, threads):
    """Transformers' usual recipe, from the same new head. Returns the model and its losses."""
    import torch
    import transformers

    torch.set_num_threads(threads)
    model = zoo.pytorch_model("distilbert")
    model.classifier = torch.nn.Linear(*head["weight"].shape[::-1])
    model.classifier.load_state_dict({name: torch.tensor(array) for name, array in head.items()})
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=RATE), []
    schedule = transformers.get_scheduler("linear", optimizer, int(np.ceil(WARMUP * len(batches))), len(batches))
    for feed, labels in batches:
        logits = model(**{name: torch.tensor(array) for name, array in feed.items()}).logits
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return model, losses


def text(bench, most_steps):
    import onnxruntime
    import torch
    import transformers

    files = [bench.folder / name for name in ("train.csv", "test.csv")]
    training = write_sentences(files[0], 20 * BATCH, slice(12))
    held_out = write_sentences(files[1], min(200, 8 * most_steps), slice(8, None))
    steps = min(EPOCHS * len(training) // BATCH, most_steps)
    flags = ["--data", files[0], "--eval", files[1], "--tokenizer", zoo.SST2, "--max-length", LENGTH, "--no-shuffle"]
    flags += ["--lr", RATE, "--batch-size", BATCH, "--steps", steps, "--warmup", WARMUP, "--schedule", "linear"]
    figures = train(bench, "distilbert", *flags, "--clip-norm", CLIP_NORM)

    tuned, tokenizer = ha.load(bench.folder / "tuned.onnx"), transformers.AutoTokenizer.from_pretrained(zoo.SST2)
    numbers = json.loads(tuned.metadata["config.json"])["label2id"]

    def encoded(rows):
        arrays = tokenizer([sentence for sentence, _ in rows], padding=True, return_tensors="np")
        return {name: arrays[name] for name in tuned.inputs}, np.array([numbers[subject] for _, subject in rows])

    fresh = ha.Trainer(ha.load(zoo.model_path("distilbert")), classes=len(numbers)).model.weights
    head = {name: fresh[f"model.classifier.{name}"] for name in ("weight", "bias")}
    batches = [encoded(training[start : start + BATCH]) for start in range(0, len(training), BATCH)] * EPOCHS
    started = time.perf_counter()
    peer, losses = pytorch_recipe(batches[:steps], head, bench.threads)
    seconds, (feed, labels) = time.perf_counter() - started, encoded(held_out)
    with torch.no_grad():
        peers = peer(**{name: torch.tensor(array) for name, array in feed.items()}).logits.argmax(1).numpy()
    served = onnxruntime.InferenceSession(bench.folder / "tuned.onnx").run(None, feed)[0].argmax(1)
    agreeing = int((served == ha.compile(tuned)(feed)["logits"].argmax(1)).sum())
    own, expected = 100 * figures["evaluations"][-1]["accuracy"], 100 * np.mean(peers == labels)
    name = "distilbert, 4 new classes"
    return [
        row(f"{name}: accuracy", f"{own:.1f}%; PyTorch {expected:.1f}%", "within 2 points", abs(own - expected) <= 2),
        row(f"{name}: losses", f"at most {np.abs(np.subtract(losses, figures['losses'])).max():.1e} from PyTorch's"),
        row(f"{name}: ONNX Runtime", f"{agreeing} of {len(labels)} predictions", "all", agreeing == len(labels)),
        row(f"{name}: all steps", f"{sum(figures['step_seconds']):.0f} s; PyTorch, with no budget, {seconds:.0f} s"),
        budget_row(name, figures),
    ]


def images(bench, most_steps):
    write_pictures(bench.folder / "pictures", min(40, 4 * most_steps))
    flags = ["--data", bench.folder / "pictures", "--eval", "20%", "--steps", min(24, most_steps)]
    return held_out_rows("resnet50, 3 new classes", train(bench, "resnet50", *flags))


def lora(bench, most_steps):
    (bench.folder / "pages.txt").write_text("\n".join(topics.values())[: min(60_000, 4000 * most_steps)])
    flags = ["--data", bench.folder / "pages.txt", "--tokenizer", zoo.SOURCES["distilgpt2"].repository, "--eval", "10%"]
    flags += ["--lora", 8, "--lr", 5e-4, "--max-length", 128, "--batch-size", 4, "--steps", min(20, most_steps)]
    return held_out_rows("distilgpt2, LoRA 8", train(bench, "distilgpt2", *flags))


def ranks(bench, most_steps):
    workload, data = TRAINING["distilbert"], bench.folder / "batch.npz"
    np.savez(data, **zoo.training_batch(workload.model, *workload.sizes))
    flags = ["--data", data, "--batch-size", workload.sizes[0], "--lr", 1e-5, "--steps", 1 + bench.steps]
    one, two = (train(bench, workload.model, *flags, ranks=count, threads=1, budget=NO_BUDGET) for count in (1, 2))
    slow, fast = (statistics.median(each["step_seconds"][1:]) for each in (one, two))
    apart, name = np.abs(np.subtract(one["losses"], two["losses"])).max(), f"{workload}, 2 ranks against 1"
    return [
        row(f"{name}: losses", f"at most {apart:.1e} apart", "≤ 1e-5", apart <= 1e-5),
        row(f"{name}: speed", f"{slow / fast:.2f}x ({slow:.2f} s and {fast:.2f} s)", "≥ 1.7x", slow / fast >= 1.7),
    ]


def main():
    parts = {part.__name__: part for part in (text, images, lora, ranks)}
    parser = parser_with_shared_flags(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--most-steps", type=positive, default=1000, help="cuts each training short, for a trial")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    with open_bench(options) as bench:
        rows = [each for name in options.parts or parts for each in parts[name](bench, options.most_steps)]
    print(f"{conditions(options)}\n\n{markdown_table(['measure', 'figure', 'target', 'met'], rows)}")
    return any(each[-1] == MISSED for each in rows)


if __name__ == "__main__":
    sys.exit(main())
