"""The holdout rule of checkpoint formats 1 to 3. They did not record the held-out rows, so the rule finds them again.

Nothing here may change. A row's *openings* are the hashes of ever longer beginnings of what its user asks. It belonged
to the conversation of its shortest opening that ends a request of any row, other than greetings and preambles.
"""

import re
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.core.example import Example
from datamodules.formats.message_types import turns_of
from datamodules.options import BY_CONVERSATION, BY_PROMPT
from datamodules.splitting.holdout import Holdout, Ints, Mask, merged
from datamodules.splitting.row_hashes import Keys, with_transcript_parsed
from datamodules.store.split import RowKeys, Split

_ENDS_REQUEST, _IS_SHORT, _HASH = 1, 2, (1 << 64) - 4
"""The two lowest bits of an opening are flags."""
_MOST_REQUESTS, _MOST_SENTENCES, _SHORT_CHARS = 8, 64, 12
_MANY_FOLLOWERS, _LARGE_SHARE = 10, 0.25
"""An opening is skipped if this many different ones follow it, and it is short or opens this share of all rows."""
_FIXED_SHARE = 0.05
"""A request is skipped if it comes with `_MANY_FOLLOWERS` different system turns, and in this share of all rows."""
_SENTENCE_ENDS = (". ", "? ", "! ", "\u3002", "\uff1f", "\uff01")
_GREETING = re.compile(
    r"(?:\W*(?:hi|hello|hey|hiya|greetings|good (?:morning|afternoon|evening|day)"
    r"|there|again|please|how are you(?: today)?|i have a (?:quick )?question|(?:can|may) i ask (?:you )?"
    r"(?:something|a question)|(?:(?:can|could) you help|i need(?: some| your)? help)(?: me)?(?: with something)?)"
    r"\b)*\W*",
    re.IGNORECASE,
)


def openings_of(example: Example) -> list[int]:
    """The openings of an example's row. A row with no user request is identified by its tokens."""
    turns = with_transcript_parsed(turns_of(example.prompt))
    tokens = b"".join(sequence.ids.tobytes() for sequence in example.sequences[:1])
    requests = [turn.text for turn in turns if turn.role == "user" and turn.text.strip()]
    while len(requests) > 1 and len(requests[0]) < 50 and _GREETING.fullmatch(requests[0]):
        del requests[0]
    digest, keys, text = xxhash.xxh3_64(), [], ""
    for number, request in enumerate(map(str.casefold, requests[:_MOST_REQUESTS])):
        lines = request
        for end in _SENTENCE_ENDS:
            lines = lines.replace(end, end + "\n")
        for piece in [request] if number else lines.split("\n", _MOST_SENTENCES):
            if piece := "".join(piece.split()):
                text += piece[: _SHORT_CHARS + 1]
                digest.update(piece.encode(errors="replace"))
                keys.append(digest.intdigest() & _HASH)
        keys[-1] |= _ENDS_REQUEST | _IS_SHORT * (len(text) <= _SHORT_CHARS and not any(map(str.isdigit, text)))
    # If all that the user says is skipped, the task is in the system turn.
    system = "".join(turn.text for turn in turns[:1] if turn.role == "system")
    digest.update(b"\0" + (system.encode(errors="replace") if requests else tokens))
    return [*keys, digest.intdigest() & _HASH | _ENDS_REQUEST]


def held_out(train: Split, holdout: Holdout, openings: RowKeys | None, unknown: int) -> Mask:
    """For each row of the store, whether it was held out. Only `holdout_by: conversation` needs the `openings`.

    If the run had an `unknown` number of rows that cannot be read today, this gives the rows that are certain.
    """
    keys = (
        _conversations([openings])[0] if openings else train.row_prompts if holdout.by == BY_PROMPT else train.row_names
    )
    alone = len(train.row_examples) + np.arange(len(keys))  # Blank replies have no example today.
    keys = merged(keys, np.where(train.row_examples < 0, alone + train.row_examples.max(), train.row_examples))
    keys = keys * (train.row_status == 0)
    distinct, sizes = np.unique(keys[keys != 0], return_counts=True)
    if holdout.folds:
        return np.isin(keys, distinct[holdout.in_fold(sizes)]) & (not unknown)
    wanted = round(holdout.fraction * (sizes.sum() + unknown))
    if holdout.by != BY_PROMPT:
        return np.isin(keys, distinct[_nearest(sizes, wanted)]) & (not unknown)
    eligible = sizes <= max(2 * wanted, sizes.min(initial=len(keys)))
    taken = int(np.searchsorted(np.cumsum(sizes[eligible]), wanted - unknown)) + 1 if wanted > unknown else 0
    return np.isin(keys, distinct[eligible][: max(0, min(taken, len(distinct) - 1))])


def _nearest(sizes: Ints, wanted: int) -> list[int]:
    taken, total = [], 0
    for number, size in enumerate(sizes.tolist() if wanted else ()):
        if total + size <= wanted * 1.1:
            taken.append(number)
            if (total := total + size) >= wanted:
                break
    return (taken or [int(sizes.argmin())] if wanted else [])[: len(sizes) - 1]


def seen_rows(split: Split, openings: RowKeys, conversations: bytes, by: str) -> Mask:
    """For each row of the store, whether it belongs to one of the conversations that format 3 has recorded."""
    known = np.frombuffer(conversations, "<u8")
    if by == BY_PROMPT or (by != BY_CONVERSATION and split.row_names[split.used_rows].all()):
        return np.isin(split.row_prompts if by == BY_PROMPT else split.row_names, known)
    places, _ = _found(openings[0] & np.uint64(_HASH), known)
    return np.bincount(np.cumsum(openings[1]).searchsorted(places, "right"), minlength=len(openings[1])) > 0


def overlapping(splits: list[Split], openings: list[RowKeys], by: str) -> Mask:
    """The rows of the first split that format 3 dropped, for sharing a conversation with any of the other splits."""
    keys = [split.row_prompts if by == BY_PROMPT else split.row_names for split in splits]
    if not all(split_keys[split.used_rows].all() for split_keys, split in zip(keys, splits, strict=True)):
        keys = _conversations(openings)
    evaluated = [split_keys[split.used_rows] for split_keys, split in zip(keys[1:], splits[1:], strict=True)]
    return splits[0].with_partners(np.isin(keys[0], np.concatenate(evaluated)))


def _conversations(parts: Sequence[RowKeys]) -> list[Keys]:
    """For each row of each part, its conversation's key, or 0. A part is all rows' openings, and each row's count."""
    openings, counts = (np.concatenate(column) for column in zip(*parts, strict=True))
    hashes, ends = openings & np.uint64(_HASH), np.cumsum(counts, dtype=np.int64)
    requests, _ = np.unique(hashes[openings & _ENDS_REQUEST > 0], return_counts=True)  # Counting makes it faster.
    places, numbers = _found(hashes, requests)
    rows = ends.searchsorted(places, "right")

    is_followed = places + 1 < ends[rows]
    _, firsts = np.unique(hashes[places[is_followed] + 1], return_index=True)
    followers = np.bincount(numbers[is_followed][firsts], minlength=len(requests))
    is_system = (places + 2 == ends[rows])[is_followed][firsts]
    systems = np.bincount(numbers[is_followed][firsts][is_system], minlength=len(requests))
    share = np.bincount(numbers, minlength=len(requests)) / max(1, int(np.count_nonzero(counts)))
    is_large = (share > _LARGE_SHARE) | ((share > _FIXED_SHARE) & (systems >= _MANY_FOLLOWERS))
    is_short = np.bincount(numbers, openings[places] & _IS_SHORT > 0, len(requests)) > 0
    is_distinctive = ((followers < _MANY_FOLLOWERS) | ~(is_large | is_short))[numbers]

    keys, (found, firsts) = np.zeros(len(counts), np.uint64), np.unique(rows[is_distinctive], return_index=True)
    keys[found] = hashes[places[is_distinctive][firsts]]
    return np.split(keys, np.cumsum([len(part_counts) for _, part_counts in parts])[:-1])


def _found(hashes: Keys, known: Keys) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The positions of the hashes that are among the sorted `known` ones, and their indices in `known`."""
    numbers = known.searchsorted(hashes).clip(max=len(known) - 1)
    places = np.flatnonzero(known[numbers] == hashes) if len(known) else np.arange(0)
    return places, numbers[places]
