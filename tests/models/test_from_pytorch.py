"""Whole models through `from_torch`, in training mode, against PyTorch."""

import pytest
import torch
import transformers
import zoo
from torch_harness import assert_trains_alike, images, sentences

pytestmark = pytest.mark.models


def test_resnet18_has_the_losses_and_batch_statistics_of_pytorch(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    # Rounding flips a few ReLUs, so that PyTorch's own losses in float32 and float64 part by 5e-5 in these steps.
    module = transformers.ResNetForImageClassification(config)
    assert_trains_alike(module, images(224), tmp_path, rate=1e-3, loss_error=3e-4)


def test_distilbert_has_the_losses_of_pytorch(tmp_path):
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(zoo.SST2, **rates).train()
    assert_trains_alike(module, sentences(30000, 24), tmp_path, rate=1e-3)
