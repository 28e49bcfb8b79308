"""Importing this makes a process ready to run many short trainings. It changes no result."""

import gc
from pathlib import Path

import peft  # noqa: F401
import torch
import transformers.models.llama.modeling_llama  # noqa: F401

import tasks.cli.app  # noqa: F401
from datamodules.text import span_tokenizer, tokenizer_setup

LOADED = {}


def remembered_codec(source, *tokens):
    """Loading a tokenizer takes longer than most tests. A folder whose files have changed is loaded again."""
    files = sorted((str(file.absolute()), file.stat().st_mtime_ns) for file in Path(source.name).glob("*"))
    key = source, source.commit, tokens or ((), ()), *files
    if key not in LOADED:
        LOADED[key] = span_tokenizer.SpanTokenizer(source, *tokens)
    return LOADED[key]


tokenizer_setup.SpanTokenizer = remembered_codec
torch.set_num_threads(1)
gc.freeze()  # The garbage collector need not walk the libraries' objects again and again.
gc.set_threshold(50_000)
