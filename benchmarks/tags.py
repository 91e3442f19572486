"""Multi-label and entities on MiniLM: do the losses and the saved folders agree with Transformers, inside the budget?

    python benchmarks/tags.py

The data is generated from a few templates. Both sides begin from one folder, whose head Transformers has made, with
dropout off. Holdall runs as a command, in a process of its own.
"""

import json
import random
import subprocess
import sys

import torch
import transformers
from measuring import MET, MIB, MISSED, conditions, markdown_table, open_bench, parser_with_shared_flags

MODEL, BUDGET_MIB, BATCH, RATE, TOLERANCE = "sentence-transformers/all-MiniLM-L6-v2", 200, 16, 5e-4, 1e-4
TOPICS = {
    "billing": ["I was charged twice", "the invoice is wrong", "my refund never came"],
    "delivery": ["the parcel is late", "the courier left it in the rain", "it went to the wrong house"],
    "quality": ["the handle broke at once", "it is badly scratched", "the seams are coming apart"],
}
NAMES = {
    "LOC": ["Ouagadougou", "New York", "Buenos Aires", "Trondheim"],
    "ORG": ["Siemens", "the Red Cross", "Northwind Traders"],
    "PER": ["Ada Lovelace", "Wislawa Szymborska", "Darwin", "Li Bai"],
}
TEMPLATES = ["PER of ORG flew to LOC on Monday .", "In LOC , nobody had heard of PER .", "ORG thanked PER and PER ."]
TAGS = [*(f"{part}-{kind}" for part in "BI" for kind in NAMES), "O"]


def ticket(generator):
    labels = [topic for topic in TOPICS if generator.random() < 0.4]
    return {"text": ", and ".join(generator.choice(TOPICS[x]) for x in labels) or "thank you", "labels": labels}


def sentence(generator):
    row = {"tokens": [], "ner_tags": []}
    for word in generator.choice(TEMPLATES).split():
        words = generator.choice(NAMES[word]).split() if word in NAMES else [word]
        row["tokens"] += words
        row["ner_tags"] += [f"B-{word}", *[f"I-{word}"] * (len(words) - 1)] if word in NAMES else ["O"]
    return row


class MultiLabel:
    name, auto, row = "multi-label", transformers.AutoModelForSequenceClassification, staticmethod(ticket)
    classes, problem_type = list(TOPICS), "multi_label_classification"

    def batch(self, tokenizer, rows):
        labels = torch.tensor([[float(topic in row["labels"]) for topic in TOPICS] for row in rows])
        return {**tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt"), "labels": labels}

    def theirs(self, folder, rows):
        found = transformers.pipeline("text-classification", folder, top_k=None)([row["text"] for row in rows])
        return [{each["label"]: each["score"] for each in row if each["score"] > 0.5} for row in found]

    def ours(self, row):
        return dict(zip(row["labels"], row["scores"], strict=True))


class Entities:
    name, auto, row = "entities", transformers.AutoModelForTokenClassification, staticmethod(sentence)
    classes, problem_type = TAGS, None

    def batch(self, tokenizer, rows):
        batch = tokenizer([row["tokens"] for row in rows], is_split_into_words=True, padding=True, return_tensors="pt")
        labels = torch.full_like(batch["input_ids"], -100)
        for number, row in enumerate(rows):
            for word, tag in enumerate(row["ner_tags"]):
                labels[number, batch.word_ids(number).index(word)] = TAGS.index(tag)
        return {**batch, "labels": labels}

    def theirs(self, folder, rows):
        find = transformers.pipeline("ner", folder, aggregation_strategy="first")
        found = find([" ".join(row["tokens"]) for row in rows])
        return [{(each["entity_group"], each["start"], each["end"]): each["score"] for each in row} for row in found]

    def ours(self, row):
        return {(each["label"], each["start"], each["end"]): each["score"] for each in row["entities"]}


def _holdall(bench, *arguments):
    shared = ["--budget", f"{BUDGET_MIB}MiB", "--threads", bench.threads, "--spill-dir", bench.folder, "--json"]
    command = [sys.executable, "-m", "holdall", *map(str, (*arguments, *shared))]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _written(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def _row(job, bench, steps):
    generator, start, tuned = random.Random(0), bench.folder / "start", bench.folder / "tuned"
    rows, unseen = ([job.row(generator) for _ in range(count)] for count in (steps * BATCH, 4 * BATCH))
    torch.manual_seed(0)
    settings = {"id2label": dict(enumerate(job.classes)), "problem_type": job.problem_type}
    module = job.auto.from_pretrained(MODEL, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    for each in (module, tokenizer):
        each.save_pretrained(start)

    flags = [
        "--steps",
        steps,
        "--batch-size",
        BATCH,
        "--lr",
        RATE,
        "--no-shuffle",
        "--no-checkpoint",
        "--output",
        tuned,
    ]
    trained = _holdall(bench, "train", start, "--data", _written(bench.folder / "train.jsonl", rows), *flags)
    optimizer, gaps = torch.optim.AdamW(module.parameters(), RATE), []
    for step, ours in enumerate(trained["losses"]):
        loss = module(**job.batch(tokenizer, rows[step * BATCH : (step + 1) * BATCH])).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        gaps.append(abs(loss.item() - ours))

    run = _holdall(bench, "run", tuned, "--input", _written(bench.folder / "new.jsonl", unseen))
    pairs = list(zip(map(job.ours, run["predictions"]), job.theirs(str(tuned), unseen), strict=True))
    alike = sum(ours.keys() == theirs.keys() for ours, theirs in pairs)
    scores = [abs(ours[key] - theirs[key]) for ours, theirs in pairs for key in ours.keys() & theirs.keys()]
    peaks = [each["measured_process_bytes"] / MIB for each in (trained, run)]
    is_met = max(gaps) <= TOLERANCE and alike == len(pairs) and bool(scores) and max(peaks) <= BUDGET_MIB
    agreement = f"{alike} of {len(pairs)}; {len(scores)} scores within {max(scores, default=0):.1e}"
    return [job.name, f"{max(gaps):.1e}", agreement, *(f"{each:.0f}" for each in peaks), MET if is_met else MISSED]


if __name__ == "__main__":
    parser = parser_with_shared_flags(__doc__)
    parser.set_defaults(steps=10)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    table = []
    for job in (MultiLabel(), Entities()):
        with open_bench(options) as bench:
            table.append(_row(job, bench, options.steps))
    header = ["job", "largest gap in a loss", "texts predicted alike", "train's peak (MiB)", "run's peak (MiB)", "met"]
    print(markdown_table(header, table))
    print(f"\n{conditions(options)}")
