"""The arithmetic of fitting sequences to a limit. Masks are cut with their ids, so they stay aligned."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from datamodules.errors import TooLong
from datamodules.example import Tokens

NO_ROOM = "no_room_for_a_target"


def prompt_budget(prompt: int, reply: int, frame: int, limit: int) -> int:
    """How many of the prompt's tokens stay, `frame` of which cannot be cut.

    The prompt gives way to the reply, down to a quarter of the free room: a reply to nothing teaches nothing.
    """
    if frame + 2 > limit and prompt >= limit:
        raise TooLong(NO_ROOM)
    return min(prompt, max(limit - reply, frame + max(1, (limit - frame) // 4)))


def remove(tokens: Tokens, positions: ArrayLike) -> Tokens:
    where = np.asarray(positions, np.int64)
    return Tokens(np.delete(tokens.ids, where), np.delete(tokens.supervised, where), tokens.cut + len(where))


def clip(tokens: Tokens, limit: int, closing: int = 0) -> Tokens:
    """Cuts the end off, except for the last `closing` tokens."""
    return remove(tokens, np.arange(limit - closing, len(tokens) - closing)) if len(tokens) > limit else tokens


def share(lengths: Sequence[int], budget: int) -> list[int]:
    """Splits a budget evenly, and gives what the short parts leave to the long ones."""
    kept = [0] * len(lengths)
    for served, index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        kept[index] = min(lengths[index], budget // (len(lengths) - served))
        budget -= kept[index]
    return kept


def clip_replies(sequences: list[Tokens], limit: int, closing: int = 0) -> list[Tokens]:
    clipped = [clip(tokens, limit, closing) for tokens in sequences]
    if not all(tokens.supervised.any() for tokens in clipped):
        raise TooLong(NO_ROOM)
    return clipped


def fit_replies(sequences: list[Tokens], opening: int, limit: int, closing: int = 0) -> list[Tokens]:
    """For sequences whose only frame is their first `opening` tokens: cuts their common prompt, then their ends."""
    start = min(int(tokens.supervised.argmax()) for tokens in sequences)
    budget = prompt_budget(start, max(map(len, sequences)) - start, opening, limit)
    if budget < start:
        sequences = [remove(tokens, np.arange(opening, opening + start - budget)) for tokens in sequences]
    return clip_replies(sequences, limit, closing)
