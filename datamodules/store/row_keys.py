"""Turns what a row says into hashes, by which rows are held out and overlap is found without comparing any text.

Letter case and spacing never count. The three lowest bits of a key say what it is a hash of.
"""

import re
from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.core.example import Example
from datamodules.formats.messages import decoded_turns, is_decoded_chat, parse_transcript
from datamodules.formats.typed_messages import Message, turns_of

Keys = NDArray[np.uint64]


class Kind(IntEnum):
    SENTENCE = 0
    """A sentence of the requests, then of the tool results, then of the system turn."""
    SYSTEM = 1
    """The system turn, which the other kinds leave out."""
    PROMPT = 2
    ANSWERED = 3
    """The prompt together with one of its replies."""
    CONTAINED = 4
    """A part of the conversation that could be another row's prompt and reply."""


KIND_BITS, HASH_BITS = 7, (1 << 64) - 8
_FULL_WIDTH_ENDS = "\u3002\uff0e\uff1f\uff01\uff1a\u0964\u061f\u06d4"
_QUOTES = "\"'\u201c\u201d\u2018\u2019\u00ab\u00bb\u300c\u300d*`"
# An ASCII mark ends a sentence before a space, or beside a letter of a script that may have no spaces.
_SENTENCE_END = re.compile(
    rf"[.?!:{_FULL_WIDTH_ENDS}](?:(?<=[{_FULL_WIDTH_ENDS}])|[{_QUOTES}]*(?=\s)|(?=[\u0e00-\uffff])|(?<=[\u0e00-\uffff].))"
)
_PUNCTUATION = f".?!:,;#>-(){_FULL_WIDTH_ENDS}{_QUOTES}"
_SPACE_BETWEEN_DIGITS = re.compile(r"(\d)\s+(?=\d)")
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")


def keys_of(example: Example) -> list[int]:
    """The keys of the row that gave this example. A row that has no prompt goes by its tokens."""
    prompt = with_transcript_parsed(getattr(example.prompt, "prompt", None) or turns_of(example.prompt))
    replies: list[list[Message]] = getattr(example.prompt, "replies", [])
    if context := example.context or getattr(example.prompt, "context", ""):
        prompt = [Message.of("system", context), *prompt]
    turns = prompt + replies[0] if replies else prompt
    said = [turn.text for role in ("user", "tool", "system") for turn in turns if turn.role == role]
    sentences = dict.fromkeys(
        "".join(own.split()).strip(_PUNCTUATION) for own in _sentences("\n".join(said).casefold())
    )
    keys = [_key(sentence.encode(errors="replace"), Kind.SENTENCE) for sentence in sentences if sentence]
    if not keys:
        tokens = b"".join([example.prompt.encode(errors="replace"), *(own.ids.tobytes() for own in example.sequences)])
        return [_key(tokens, Kind.SENTENCE), _key(tokens, Kind.PROMPT)]
    if any(turn.role != "system" and turn.text.strip() for turn in prompt):
        if system := _plain("".join(turn.text for turn in prompt if turn.role == "system")):
            keys.append(_key(system, Kind.SYSTEM))
        prompt = [turn for turn in prompt if turn.role != "system"]
    if example.reply:
        return [*keys, *_keys_of_text("".join(turn.text for turn in prompt), example.reply)]
    return [*keys, *dict.fromkeys(_keys_of_turns(prompt, replies))]


def with_transcript_parsed(turns: list[Message]) -> list[Message]:
    """A prompt that is taken verbatim may be an hh-rlhf transcript, or have been through a chat template."""
    if len(turns) == 1 and turns[0].text.lstrip().startswith("Human:"):
        return parse_transcript(turns[0].text) or turns
    request = next((turn.text for turn in turns if turn.role == "user" and turn.text.strip()), "")
    return decoded_turns(decoded) if is_decoded_chat(decoded := _CONTROL_TOKEN.sub("", request)) else turns


def _keys_of_turns(prompt: list[Message], replies: list[list[Message]]) -> Iterator[int]:
    """A conversation of several replies contains each beginning that ends in a reply, and each single exchange."""
    asked = [(turn.role, _plain(turn.as_text())) for turn in prompt]
    yield _key(b"".join(text for _, text in asked), Kind.PROMPT)
    for reply in replies:
        turns = [*asked, *((turn.role, _plain(turn.as_text())) for turn in reply)]
        yield _key(b"".join(text for _, text in turns), Kind.ANSWERED)
        if len(turns) > 2:
            beginning, request = xxhash.xxh3_64(), b""
            for role, text in turns:
                beginning.update(text)
                if role == "assistant":
                    yield beginning.intdigest() & HASH_BITS | Kind.CONTAINED
                    if request:
                        yield _key(request + text, Kind.CONTAINED)
                request = text if role == "user" else b""


def _keys_of_text(prompt: str, reply: str) -> Iterator[int]:
    """A plain text contains each of its beginnings that ends with a sentence."""
    beginning = xxhash.xxh3_64()
    for sentence in filter(None, map(_plain, _sentences(prompt))):
        beginning.update(sentence)
        yield beginning.intdigest() & HASH_BITS | Kind.CONTAINED
    yield beginning.intdigest() & HASH_BITS | Kind.PROMPT
    beginning.update(b"".join(map(_plain, _sentences(reply))))
    yield beginning.intdigest() & HASH_BITS | Kind.ANSWERED


def _sentences(text: str) -> list[str]:
    return _SENTENCE_END.sub(lambda end: end[0] + "\n", text).splitlines()


def _plain(text: str) -> bytes:
    """The text without case and spacing. Numbers stay apart, so that `1 23` is not `12 3`."""
    return "".join(_SPACE_BETWEEN_DIGITS.sub(r"\1_", text.casefold()).split()).encode(errors="replace")


def _key(data: bytes, kind: Kind) -> int:
    return xxhash.xxh3_64_intdigest(data) & HASH_BITS | kind


def of_kinds(keys: Keys, counts: NDArray[np.int32], *kinds: Kind) -> tuple[NDArray[np.int64], Keys]:
    """From all rows' keys and each row's count of them: the row of each key of these kinds, and that key."""
    is_wanted = np.isin(np.arange(KIND_BITS + 1), kinds)[keys & np.uint64(KIND_BITS)]
    return np.repeat(np.arange(len(counts)), counts)[is_wanted], keys[is_wanted]


def is_common(counts: NDArray[np.int64], rows: int) -> NDArray[np.bool_]:
    """Whether more than 20 rows, and more than a tenth of all rows, have something."""
    return counts > max(20, rows / 10)
