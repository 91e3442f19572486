"""Block encodings, against the `gguf` package."""

import gguf
import numpy as np
import pytest

from holdall.ir.blocks import BLOCKS
from holdall.ir.encodings import EncodedWeight
from holdall.ir.weights import HeldWeight


@pytest.mark.parametrize("encoding", BLOCKS)
def test_any_bytes_decode_as_the_gguf_package_has_it(encoding):
    kind = gguf.GGMLQuantizationType[encoding.upper()]
    assert BLOCKS[encoding] == gguf.GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(0).integers(0, 256, (2, 50, 3 * BLOCKS[encoding].nbytes), np.uint8)
    with np.errstate(all="ignore"):
        wanted = gguf.dequantize(raw, kind)
    weight = EncodedWeight(HeldWeight(raw), encoding)
    np.testing.assert_array_equal(weight.array(), wanted, strict=True)
    part = np.empty(1301, np.uint8)
    weight.read_into(part, 1027)
    np.testing.assert_array_equal(part, weight.array().reshape(-1).view(np.uint8)[1027:][:1301])
