"""Models of any family with published shapes and random weights. Memory and speed go by shapes alone."""

import json
import math

import numpy as np

from holdall.formats.metadata import Metadata
from holdall.formats.transformers.architecture import architecture_of
from holdall.ir.types import INT64, ValueType


class _Shapes(dict):
    """Notes the weights that a family asks for."""

    def require(self, name, shape, is_for_classes):
        self[name] = shape

    def has(self, name):
        return False

    def ties(self, name, first):
        return True


def weight_shapes(config):
    """The shape of each weight of the model that a config.json describes."""
    (family, task, settings), shapes = architecture_of(Metadata({"config.json": json.dumps(config)})), _Shapes()
    family.build(settings, task, {"input_ids": ValueType(INT64, (1, 2))}, shapes, False)
    return shapes


def write_random(folder, config):
    """Writes a Transformers folder in bfloat16, whose weights repeat a stretch of random numbers."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16", **config}))
    shapes, header, end = weight_shapes(config), {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(0).standard_normal(4_000_037, np.float32) * 0.02
    around = {mean: ((random + mean).view(np.uint32) >> 16).astype("<u2") for mean in (0, 1, -3)}
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            # A fast decay would slow PyTorch with subnormal numbers.
            numbers = around[-3 if name.endswith("A_log") else len(shape) == 1]
            for start in range(0, count := math.prod(shape), len(random)):
                file.write(numbers[: count - start])
    return folder
