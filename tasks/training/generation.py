"""Turns a batch of prompts into a model's replies, as text."""

import numpy as np
from transformers import GenerationConfig

from datamodules import BaseDM, Batch
from datamodules.base import pipeline_of
from tasks.backbone.dispatch import generate
from tasks.backbone.model import Backbone
from tasks.backbone.sequences import move_batch
from tasks.backbone.stock import Stock


def greedy_replies(backbone: Backbone, data: BaseDM, batch: Batch, max_new_tokens: int) -> list[str]:
    stock, text = Stock(backbone.model), pipeline_of(data).tokenization
    stock.require_language_model()
    stops = text.stop_ids
    config = GenerationConfig(
        max_new_tokens=min(max_new_tokens, text.generation_room),
        do_sample=False,
        repetition_penalty=1.0,  # A model's own default would count the padding as repeats.
        eos_token_id=stops,
        pad_token_id=stops[0],
        use_cache=True,
    )
    move_batch(batch, stock.device)
    replies = generate(stock, batch, config).cpu().numpy()
    return [data.tokenizer.decode(ids[np.isin(ids, stops).cumsum() == 0]) for ids in replies]
