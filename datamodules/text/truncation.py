"""The arithmetic of fitting sequences to a limit. Masks are cut with their ids, so they stay aligned."""

import numpy as np

from datamodules.core.errors import TooLong
from datamodules.core.example import Tokens

NO_ROOM = "no_room_for_a_target"
LOST_REPLIES = "replies_lost_to_truncation"
"""A note, which is followed by a space and the row's number of such replies."""


def prompt_budget(prompt: int, reply: int, frame: int, limit: int) -> int:
    """How many of the prompt's tokens stay. `frame` of them belong to the template and cannot be cut.

    The prompt is cut before the reply is, but it keeps a quarter of the free room, since a reply to no prompt at
    all teaches nothing.
    """
    if frame + 2 > limit and prompt >= limit:
        raise TooLong(NO_ROOM)
    return min(prompt, max(limit - reply, frame + max(1, (limit - frame) // 4)))


def prompt_limit(max_length: int, model_limit: int) -> int:
    """The longest prompt to generate from. It leaves a quarter of the model's positions for the reply."""
    return min(max_length, model_limit * 3 // 4)


def clip_replies(sequences: list[Tokens], limit: int, closing: int = 0) -> list[Tokens]:
    clipped = [tokens.clipped(limit, closing) for tokens in sequences]
    if not all(tokens.supervised.any() for tokens in clipped):
        raise TooLong(NO_ROOM)
    return clipped


def fit_replies(sequences: list[Tokens], opening: int, limit: int, closing: int = 0) -> list[Tokens]:
    """For sequences whose only frame is their first `opening` tokens: cuts their common prompt, then their ends."""
    start = min(int(tokens.supervised.argmax()) for tokens in sequences)
    budget = prompt_budget(start, max(map(len, sequences)) - start, opening, limit)
    if budget < start:
        sequences = [tokens.without(np.arange(opening, opening + start - budget)) for tokens in sequences]
    return clip_replies(sequences, limit, closing)
