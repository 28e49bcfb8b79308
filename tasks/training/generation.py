"""Turns a batch of prompts into a model's replies, as text."""

from typing import NamedTuple

import numpy as np
from transformers import GenerationConfig

from datamodules import BaseDM, Batch
from datamodules.base import pipeline_of
from tasks.backbone.model import Backbone
from tasks.backbone.sampling import Sampling, generate
from tasks.backbone.sequences import move_batch
from tasks.backbone.view import ModelView


class Reply(NamedTuple):
    text: str
    is_unfinished: bool
    """Whether the reply hit the token limit before it came to a stop token."""


def replies_to(backbone: Backbone, data: BaseDM, batch: Batch, max_new_tokens: int, sampling: Sampling) -> list[Reply]:
    """All samples for the batch's first sequence, then those for its second, and so on."""
    view, pipeline = ModelView(backbone.model), pipeline_of(data)
    view.require_language_model()
    stops, room = pipeline.tokenization.stop_ids, pipeline.tokenization.generation_room
    if room < max_new_tokens:
        pipeline.log.once(f"Replies are limited to {room} new tokens, which is all the room that the model has.")
    config = GenerationConfig(
        max_new_tokens=min(max_new_tokens, room),
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,  # A model's own default would count the padding as repeats.
        eos_token_id=stops,
        pad_token_id=stops[0],
        use_cache=True,
    )
    move_batch(batch, view.device)
    replies = []
    for ids in generate(view, batch, config, sampling).cpu().numpy():
        is_text = np.isin(ids, stops).cumsum() == 0
        replies.append(Reply(data.tokenizer.decode(ids[is_text]), bool(is_text.all())))
    return replies
