"""One rank of the job that test_ranks.py starts. It prints what it found as JSON."""

import json
import sys
import zlib

import numpy as np
import small_models as small

import holdall as ha
from holdall.rewrite import RewriterConfig
from holdall.system.ranks import world

PARALLEL = RewriterConfig(auto_parallel={"enable": True})


def language_batch(rank, step):
    return {"input_ids": small.tokens(1 + rank, 9 + 30 * rank, seed=step)}


def language_trainer(**options):
    return ha.Trainer(small.language_model(vocabulary=3001, width=65), "causal_lm", ha.optim.SGD(lr=0.5), **options)


def checksum(arrays):
    return zlib.crc32(b"".join(np.asarray(each).tobytes() for each in arrays))


def trained(rank, **options):
    trainer = language_trainer(rewriter=PARALLEL, threads=1, spill_dir=sys.argv[1], **options)
    return [trainer.step(language_batch(rank, step)) for step in range(3)], checksum(trainer.model.weights.values())


def after_errors(rank):
    """The last rank alone has a bad label, and then a NaN."""
    trainer, messages, is_last = ha.Trainer(small.classifier(), rewriter=PARALLEL), [], rank == world().size - 1
    for name, number in (("labels", 7), ("x", np.nan)):
        batch = small.labelled(2, rank)
        batch[name][:is_last] = number
        try:
            trainer.step(batch)
        except ha.HoldallError as error:
            messages.append(f"{type(error).__name__}: {error}")
    is_unchanged = checksum(trainer.model.weights.values()) == checksum(small.classifier().weights.values())
    return messages, is_unchanged, trainer.step(small.labelled(2, rank))


def dropped_out():
    """The share of ranks that kept each entry, in two steps and in the second again from a checkpoint; and the key."""
    weight = ha.Variable(np.zeros(400, np.float32), name="w")
    model = ha.capture(lambda x: ha.dropout(x * weight, 0.5), ha.TensorType(np.float32, ("batch", 400)))
    trainer = ha.Trainer(model, lambda outputs, _: -ha.sum(outputs["output"]), ha.optim.SGD(lr=0.5), rewriter=PARALLEL)

    def kept():
        before = trainer.model.weights["w"]
        trainer.step({"x": np.ones((1, 400), np.float32)})
        return (trainer.model.weights["w"] - before).round(2).tolist()

    first = kept()
    trainer.save_checkpoint("run")
    second = kept()
    trainer.load_checkpoint("run")
    return first, second, kept(), int(trainer.model.weights["random_key"])


def with_a_tape(rank):
    w, mean, optimizer = ha.Variable(1.0), ha.Variable(0.0, trainable=False), ha.optim.SGD(lr=0.5)

    def step(x):
        with ha.GradientTape() as tape:
            loss = ha.sum(w * x)
        optimizer.apply_gradients([(tape.gradient(loss, w), w)])
        mean.assign(ha.mean(x))
        return loss

    ha.function(step, rewriter=PARALLEL)(np.full(2, rank, np.float32))
    return float(w.numpy()), float(mean.numpy())


if __name__ == "__main__":
    own = world().rank
    found = {
        "free": trained(own),
        "mixed": trained(own, **[{"budget": "min"}, {"optimize": False}, {"budget": "2MiB"}][own]),
        "narrow": trained(own, dtype="bfloat16"),
        "narrow and mixed": trained(own, dtype="bfloat16", budget=["min", None, "2MiB"][own]),
        "clipped": trained(own, clip_norm=0.1),
        "clipped and small": trained(own, clip_norm=0.1, budget="min", spill=own > 0),
        "errors": after_errors(own),
        "dropout": dropped_out(),
        "tape": with_a_tape(own),
    }
    with open(f"{own}.json", "w") as file:
        json.dump(found, file)
