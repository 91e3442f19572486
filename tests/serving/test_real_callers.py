"""MiniLM as it is published, in float32 and int8, through the programs that people use it with."""

import io
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_harness import run, run_peer

import holdall as ha

pytestmark = pytest.mark.models

TEXTS = ["A memory budget is a promise.", "Short.", "The weights exist once, however many networks read them. " * 4]
EMBED = """
import json, sys
if sys.argv[1] == "holdall":
    import holdall.ort
    sys.modules["onnxruntime"] = holdall.ort
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
TextEmbedding.add_custom_model("local/minilm", PoolingType.MEAN, True, ModelSource(hf="local/minilm"), 384)
model = TextEmbedding("local/minilm", specific_model_path=sys.argv[2], cache_dir=sys.argv[3], threads=1)
assert type(model.model.model).__module__.startswith(sys.argv[1])
print(json.dumps([each.tolist() for each in model.embed(sys.argv[4:])]))
"""


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import hf_hub_download

    names = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    paths = [
        hf_hub_download("Xenova/all-MiniLM-L6-v2", x) for x in (*names, "onnx/model.onnx", "onnx/model_quantized.onnx")
    ]
    return Path(paths[0]).parent


def fastembed_with(library, folder, cache):
    command = [sys.executable, "-c", EMBED, library, folder, cache, *TEXTS]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_fastembed_and_the_example_service_give_onnx_runtimes_embeddings(folder, tmp_path):
    expected = fastembed_with("onnxruntime", folder, tmp_path)
    np.testing.assert_allclose(fastembed_with("holdall", folder, tmp_path), expected, atol=1e-6)

    service = runpy.run_path(Path(__file__).parents[2] / "examples/embedding_service.py")["service"]
    application, statuses = service(folder / "onnx/model.onnx", str(folder / "tokenizer.json"), "32MiB"), []
    for texts in (["a " * 300] * 200, 7, TEXTS):
        body = json.dumps({"texts": texts}).encode()
        request = {"CONTENT_LENGTH": len(body), "wsgi.input": io.BytesIO(body)}
        (reply,) = application(request, lambda status, _: statuses.append(status[:3]))
    assert statuses == ["413", "400", "200"]
    np.testing.assert_allclose(json.loads(reply)["embeddings"], expected, atol=1e-6)


def test_int8_is_nearer_to_onnx_runtime_than_that_is_to_float32(folder):
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 64))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    (exact,), (peer,) = (run_peer(folder / f"onnx/{name}.onnx", feed).values() for name in ("model", "model_quantized"))
    (ours,) = run(ha.load(folder / "onnx/model_quantized.onnx"), feed).values()
    assert np.linalg.norm(ours - peer) < np.linalg.norm(peer - exact)
