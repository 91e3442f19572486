"""Tiny models of text and pictures, in folders as the hub has them, and data for them."""

import csv
import json
import string
from pathlib import Path

import numpy as np
import small_models as small

import holdall as ha

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "fine", "bad", "dull", "film", "cafe", *",.\"'"]
WORDS += [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
END = "<|endoftext|>"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
PROSE = "The quick brown fox, naïve as ever, jumps over 12 lazy dogs.\n\nThen it rests  a while. 猫が見た。\n"
REVIEWS = [
    ("good film", "pos"),
    ('a "bad", dull film', "neg"),
    ("fine café", "pos"),
    ("dull\nand bad", "neg"),
    ("good, good and fine; " * 5 + "good", "pos"),
]
TOKENS = ha.TensorType(np.dtype("int64"), ("batch", "sequence"))


def _saved(folder, model, **files):
    Path(folder, "onnx").mkdir(parents=True)
    model.save(Path(folder, "onnx", "model.onnx"))
    for name, settings in files.items():
        Path(folder, f"{name}.json").write_text(json.dumps(settings))
    return str(folder)


def _config(names):
    return {"model_type": "bert", "id2label": dict(enumerate(names))}


def text_model(folder, names=("neg", "pos"), has_mask=True):
    """With no names, it gives a vector for each token."""
    shapes = {"table": (len(WORDS), 8), "types": (2, 8), "head": (8, len(names) or 8)}
    weights = small.variables(small.random_weights(**shapes))

    def forward(input_ids, attention_mask, token_type_ids):
        vectors = ha.tanh(weights["table"][input_ids] + weights["types"][token_type_ids]) @ weights["head"]
        return {"logits": ha.sum(ha.where(attention_mask[:, :, None] > 0, vectors, 0.0), axis=1) if names else vectors}

    unmasked = lambda input_ids: {"vectors": weights["table"][input_ids]}  # noqa: E731
    model = ha.capture(forward, TOKENS, TOKENS, TOKENS) if has_mask else ha.capture(unmasked, TOKENS)
    _saved(folder, model, config=_config(names))
    Path(folder, "vocab.txt").write_text("\n".join(WORDS) + "\n")
    return str(folder)


def byte_tokenizer():
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([PROSE] * 2, vocab_size=300, special_tokens=[END], show_progress=False)
    return tokenizer


def language_model(folder):
    tokenizer = byte_tokenizer()
    settings = {"eos_token": END, "chat_template": TEMPLATE, "model_max_length": 64}
    _saved(folder, small.language_model(vocabulary=tokenizer.get_vocab_size()), tokenizer_config=settings)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    return str(folder)


def image_model(folder, names=("blue", "red"), side=32, **preprocessor):
    weights = small.variables(small.random_weights(head=(3, len(names))))
    pixels = ha.TensorType(np.dtype("float32"), ("batch", 3, side, side))
    model = ha.capture(lambda pixel_values: {"logits": ha.mean(pixel_values, axis=(2, 3)) @ weights["head"]}, pixels)
    return _saved(folder, model, config=_config(names), preprocessor_config=preprocessor or {"size": side})


def write_table(path, rows=REVIEWS, header=("text", "label"), encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding) as file:
        csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return str(path)


def write_lines(path, objects):
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in objects))
    return str(path)


def write_repeated(path, head, text, nbytes):
    block = (text * (1 + (1 << 20) // len(text))).encode()
    with open(path, "wb") as file:
        file.write(head.encode())
        while file.tell() < nbytes:
            file.write(block)
    return str(path)


def write_picture(path, size=(60, 45), colour=(200, 30, 30), mode="RGB", **settings):
    """Smooth blotches around a colour."""
    from PIL import Image

    noise = np.random.default_rng(0).integers(-30, 30, (6, 8, 3))
    blotches = Image.fromarray((noise + colour).clip(0, 255).astype(np.uint8))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    blotches.resize(size, Image.Resampling.BILINEAR).convert(mode).save(path, **settings)
    return str(path)
