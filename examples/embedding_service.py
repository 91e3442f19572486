"""A sentence-embedding service whose workers share the pages of one model file.

    holdall convert minilm.onnx minilm.hold
    gunicorn --workers 4 --bind 127.0.0.1:8000 --pythonpath examples \\
        'embedding_service:service("minilm.hold", "tokenizer.json", budget="128MiB")'
    curl 127.0.0.1:8000 --data '{"texts": ["Hello there"]}'

It needs the gunicorn and tokenizers packages. A request that cannot fit the budget gets 413, and the worker lives on.
"""

import json

import numpy as np
from tokenizers import Tokenizer

import holdall as ha
import holdall.ort as ort

MOST_REQUEST_BYTES = 1 << 18  # Tokenising takes memory too, outside the budget.
MOST_TEXTS = 256
MOST_TOKENS = 256


class Embedder:
    def __init__(self, model_path, tokenizer_path, budget):
        options = ort.SessionOptions(budget=budget, spill=False, intra_op_num_threads=1)
        self.session = ort.InferenceSession(model_path, options)
        self.tokenizer = Tokenizer.from_file(tokenizer_path)
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(MOST_TOKENS)

    def __call__(self, texts):
        """The mean of each text's hidden states, at unit length."""
        encoded = self.tokenizer.encode_batch(texts)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        arrays = {name: np.array([getattr(each, field) for each in encoded]) for name, field in fields.items()}
        hidden = self.session.run(None, {each.name: arrays[each.name] for each in self.session.get_inputs()})[0]
        sums = np.einsum("bsh,bs->bh", hidden, arrays["attention_mask"].astype(hidden.dtype))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def answer(embed, environ):
    try:
        length = int(environ.get("CONTENT_LENGTH") or 0)
        if not 0 <= length <= MOST_REQUEST_BYTES:
            return "413 Content Too Large", {"error": f"a request has at most {MOST_REQUEST_BYTES} bytes"}
        texts = json.loads(environ["wsgi.input"].read(length))["texts"]
        if not isinstance(texts, list) or not 0 < len(texts) <= MOST_TEXTS:
            raise ValueError
        texts = [text.encode().decode() for text in texts]  # Only well-formed text gets through.
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return "400 Bad Request", {"error": f'post {{"texts": [...]}} with 1 to {MOST_TEXTS} strings'}
    try:
        return "200 OK", {"embeddings": embed(texts).tolist()}
    except ha.BudgetError as error:
        return "413 Content Too Large", {"error": str(error)}


def service(model_path, tokenizer_path, budget="128MiB"):
    """A WSGI application."""
    embed = Embedder(model_path, tokenizer_path, budget)

    def application(environ, start_response):
        status, body = answer(embed, environ)
        start_response(status, [("Content-Type", "application/json")])
        return [json.dumps(body).encode()]

    return application
