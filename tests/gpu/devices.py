"""The device of these tests, and a model for them that needs no download."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.families import FAMILIES
from tests.helpers import ROOT, save_tiny
from tests.tasks_table import TASKS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IS_REAL = DEVICE == "cuda" and torch.cuda.get_device_name() != "pretend"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU, real or pretend")
needs_real_gpu = pytest.mark.skipif(not IS_REAL, reason="needs a real GPU")
ONE_TASK_FOR_EACH_MODEL = {model: (data, rows) for data, model, rows in reversed(TASKS.values())}


def model(family="llama", **options):
    """Each letter is a token."""
    tokenizer = AutoTokenizer.from_pretrained(ROOT / "tests/fixtures/format-1/model")
    sizes = {"hidden_size": 128 if IS_REAL else 32, "initializer_range": 0.05}
    return save_tiny(family, tokenizer, family, **{**FAMILIES[family][1], **sizes, **options})
