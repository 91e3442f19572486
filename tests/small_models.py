"""A tiny language model and a tiny classifier, each written once for Holdall and PyTorch alike."""

import numpy as np

import holdall as ha

VOCABULARY, WIDTH, CLASSES = 23, 8, 3


def random_weights(**shapes):
    rng = np.random.default_rng(0)
    return {name: (rng.standard_normal(shape) * 0.3).astype(np.float32) for name, shape in shapes.items()}


def language_weights(vocabulary=VOCABULARY, width=WIDTH):
    return random_weights(table=(vocabulary, width), w=(width, width), b=(width,))


def language_logits(library, weights, ids):
    """The embedding is tied to the head."""
    return library.tanh(weights["table"][ids] @ weights["w"] + weights["b"]) @ weights["table"].T


def classifier_weights():
    return random_weights(hidden=(WIDTH, 5), head=(5, CLASSES), bias=(CLASSES,))


def classifier_logits(library, weights, x):
    return library.tanh(x @ weights["hidden"]) @ weights["head"] + weights["bias"]


def variables(weights):
    return {name: ha.Variable(array, name=name) for name, array in weights.items()}


def language_model(**sizes):
    weights = variables(language_weights(**sizes))
    ids = ha.TensorType(np.dtype("int64"), ("batch", "sequence"))
    return ha.capture(lambda input_ids: {"logits": language_logits(ha, weights, input_ids)}, ids)


def classifier(batch="batch"):
    weights = variables(classifier_weights())
    return ha.capture(lambda x: classifier_logits(ha, weights, x), ha.TensorType(np.dtype("float32"), (batch, WIDTH)))


def labelled(count, seed=0):
    x = np.random.default_rng(seed).standard_normal((count, WIDTH)).astype(np.float32)
    return {"x": x, "labels": x[:, :CLASSES].argmax(1)}


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=shape)
