"""Finds the rows that belong to one conversation, by hashes alone and without comparing any two rows.

A row's `openings` are the hashes of ever longer beginnings of what its user asks, whatever the case and spacing. Those
that end a request are marked. A row belongs to the shortest of its openings that ends a request of any row. So rows
with the same first request are together, and so are a prompt and all prompts that go on from it.

An opening that many different requests follow, such as a greeting or a fixed preamble, is passed over.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.formats.messages import decoded_turns, is_decoded_chat, parse_transcript
from datamodules.formats.typed_messages import Message, turns_of

Keys = NDArray[np.uint64]

_ENDS_REQUEST, _IS_SHORT, _HASH = 1, 2, (1 << 64) - 4
"""The two lowest bits of an opening are marks."""
_MOST_REQUESTS, _MOST_SENTENCES, _SHORT_CHARS = 8, 64, 12
_MANY_FOLLOWERS, _LARGE_SHARE = 10, 0.25
"""An opening is passed over if so many different ones follow it, and it is short or opens this share of all rows."""
_FIXED_SHARE = 0.05
"""So is a request that comes with so many different system turns, and in this share of all rows."""
_SENTENCE_ENDS = (". ", "? ", "! ", "\u3002", "\uff1f", "\uff01")
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")
_GREETING = re.compile(
    r"(?:\W*(?:hi|hello|hey|hiya|greetings|good (?:morning|afternoon|evening|day)"
    r"|there|again|please|how are you(?: today)?|i have a (?:quick )?question|(?:can|may) i ask (?:you )?"
    r"(?:something|a question)|(?:(?:can|could) you help|i need(?: some| your)? help)(?: me)?(?: with something)?)"
    r"\b)*\W*",
    re.IGNORECASE,
)


def openings_of(prompt: str, tokens: bytes) -> list[int]:
    """A row with no request goes by its `tokens`."""
    turns = turns_of(prompt)
    if len(turns) == 1 and turns[0].text.lstrip().startswith("Human:"):
        turns = parse_transcript(turns[0].text) or turns
    elif is_decoded_chat(decoded := _CONTROL_TOKEN.sub("", next(_asked(turns), ""))):
        turns = decoded_turns(decoded)
    requests = list(_asked(turns))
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
    # If all that the user says is passed over, the task is in the system turn.
    system = "".join(turn.text for turn in turns[:1] if turn.role == "system")
    digest.update(b"\0" + (system.encode(errors="replace") if requests else tokens))
    return [*keys, digest.intdigest() & _HASH | _ENDS_REQUEST]


def _asked(turns: list[Message]) -> Iterator[str]:
    return (turn.text for turn in turns if turn.role == "user" and turn.text.strip())


def conversations(parts: Sequence[tuple[Keys, NDArray[np.int32]]]) -> list[Keys]:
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
    is_telling = ((followers < _MANY_FOLLOWERS) | ~(is_large | is_short))[numbers]

    keys, (found, firsts) = np.zeros(len(counts), np.uint64), np.unique(rows[is_telling], return_index=True)
    keys[found] = hashes[places[is_telling][firsts]]
    return np.split(keys, np.cumsum([len(own) for _, own in parts])[:-1])


def goes_on_from(openings: Keys, counts: NDArray[np.int32], known: Keys) -> NDArray[np.bool_]:
    """For each row, whether it belongs to one of the `known` conversations, whose keys must be sorted."""
    places, _ = _found(openings & np.uint64(_HASH), known)
    return np.bincount(np.cumsum(counts).searchsorted(places, "right"), minlength=len(counts)) > 0


def joined(keys: Keys, examples: NDArray[np.int64]) -> Keys:
    """Gives one key to conversations whose rows make an example together, as the runs of a group may."""
    rows = np.flatnonzero(keys)
    if len(np.unique(examples[rows])) == len(rows):
        return keys
    distinct, numbers = np.unique(keys[rows], return_inverse=True)
    leaders, least = np.arange(len(distinct)), np.full(examples.max() + 1, len(distinct))
    while True:
        np.minimum.at(least, examples[rows], before := leaders[numbers])
        np.minimum.at(leaders, before, least[examples[rows]])
        while not np.array_equal(further := leaders[leaders], leaders):
            leaders = further
        if np.array_equal(leaders[numbers], before):
            break
    keys = keys.copy()
    keys[rows] = distinct[leaders[numbers]]
    return keys


def _found(hashes: Keys, known: Keys) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The places of the hashes that are among the sorted `known` ones, and their numbers there."""
    numbers = known.searchsorted(hashes).clip(max=len(known) - 1)
    places = np.flatnonzero(known[numbers] == hashes) if len(known) else np.arange(0)
    return places, numbers[places]
