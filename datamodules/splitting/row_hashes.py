"""Turns what a row says into hashes, by which rows are held out and overlap is found without comparing any text.

Letter case and spacing never count. The three lowest bits of a key say what it is a hash of.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import xxhash
from numpy.typing import NDArray

from datamodules.core.example import Example
from datamodules.core.image_files import MARK, MARKER, keys_in_ids, keys_in_text
from datamodules.formats.message_reader import decoded_turns, is_decoded_chat, parse_transcript
from datamodules.formats.message_types import Message, turns_of

Keys = NDArray[np.uint64]


class Kind:
    """What a key is a hash of. The kind is stored in the key's three lowest bits."""

    SENTENCE = 0
    """A sentence of the requests, then of the tool results, then of the system turn."""
    SYSTEM = 1
    """The system turn and the tools, which the other kinds leave out."""
    PROMPT = 2
    ANSWERED = 3
    """The prompt together with one of its replies."""
    CONTAINED = 4
    """A part of the conversation that could be another row's prompt and reply."""
    QUESTION = 5
    """A sentence that ends in a question mark."""
    IMAGE = 6
    """An image, which also counts as a sentence that comes before all others."""


KIND_BITS, HASH_BITS = 7, (1 << 64) - 8
_OTHER_ENDS = "\u3002\u0964\u061f\u06d4\u1362\u1367\u104b\u17d4"
"""The full stops and question marks of other scripts, apart from those that NFKC turns into ASCII's."""
_QUOTES = "\"'\u201c\u201d\u2018\u2019\u00ab\u00bb\u300c\u300d*`"
_SENTENCE_END = re.compile(
    rf"[.?!:<\n\r{_OTHER_ENDS}](?:(?<=<)/?\w+>|(?<!<)(?:(?<!\d[.:])|(?!\d)))"  # `3.5` and `10:30` go on.
)
_PUNCTUATION = f"\1.?!:,;#>-(){_QUOTES}"
_SPACES = b" \t\n\r\f\v"
_SPACE_BETWEEN_DIGITS = re.compile(rb"([0-9])\s+(?=[0-9])")
_AS_CLASSES, _HAS_SPACE_BETWEEN_DIGITS = (
    bytes.maketrans(b"123456789" + _SPACES, b"0" * 9 + b" " * 6),
    re.compile(b"0 +0").search,
)
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")


def keys_of(example: Example) -> list[int]:
    """The keys of the row that gave this example. A row that has no prompt is hashed by its tokens."""
    prompt = with_transcript_parsed(getattr(example.prompt, "prompt", None) or turns_of(example.prompt))
    replies: list[list[Message]] = getattr(example.prompt, "replies", [])
    if context := example.context or getattr(example.prompt, "context", ""):
        prompt = [Message.of("system", context), *prompt]
    turns = prompt + replies[0] if replies else prompt
    said = [turn.text for role in ("user", "tool") for turn in turns if turn.role == role]
    system = "\n".join([turn.text for turn in turns if turn.role == "system"])
    of_system, system_key = _keys_of_system(system)
    asked, images = "\n".join(said), []
    if MARK in asked or MARK in system:  # The sequences may have further images, as a pair's rejected side does.
        in_ids = [key for sequence in example.sequences for key in keys_in_ids(sequence.ids)]
        found = [*keys_in_text(asked + system), *in_ids]
        images = [(key << 3) | kind for key in found for kind in (Kind.SENTENCE, Kind.IMAGE)]
        asked = MARKER.sub("\n", asked)
    keys = list(dict.fromkeys([*images, *_sentence_keys(asked), *of_system]))
    if not keys:
        tokens = b"".join(
            [example.prompt.encode(errors="replace"), *(sequence.ids.tobytes() for sequence in example.sequences)]
        )
        return [_key(tokens, Kind.SENTENCE), _key(tokens, Kind.PROMPT)]
    if tools := getattr(example.prompt, "tools", None):
        system_key = _key(f"{system_key} {tools}".encode(errors="replace"), Kind.SYSTEM)
    if (of_system or tools) and any(turn.role != "system" and turn.text.strip() for turn in prompt):
        keys.append(system_key)
        prompt = [turn for turn in prompt if turn.role != "system"]
    if example.reply:
        return [*keys, *_keys_of_text("".join(turn.text for turn in prompt), example.reply)]
    return [*keys, *dict.fromkeys(_keys_of_turns(prompt, replies))]


def with_transcript_parsed(turns: list[Message]) -> list[Message]:
    """The turns, with a verbatim prompt split up if it is an hh-rlhf transcript or has been through a chat template."""
    if len(turns) == 1 and turns[0].text.lstrip().startswith("Human:"):
        return parse_transcript(turns[0].text) or turns
    for turn in turns:
        if turn.role == "user" and turn.text.strip():
            decoded = _CONTROL_TOKEN.sub("", turn.text) if "<|" in turn.text else turn.text
            return decoded_turns(decoded) if is_decoded_chat(decoded) else turns
    return turns


def _keys_of_turns(prompt: list[Message], replies: list[list[Message]]) -> list[int]:
    keys: list[int] = []
    request = _add_turns(prompt, asked := xxhash.xxh3_64(), b"", keys)
    keys.append(asked.intdigest() & HASH_BITS | Kind.PROMPT)
    for reply in replies:
        # A single exchange contains only itself, and that is found by its prompt.
        _add_turns(reply, answered := asked.copy(), request, keys if len(prompt) + len(reply) > 2 else [])
        keys.append(answered.intdigest() & HASH_BITS | Kind.ANSWERED)
    return keys


def _add_turns(turns: list[Message], digest: xxhash.xxh3_64, request: bytes, contained: list[int]) -> bytes:
    """Hashes the turns, and adds to `contained` each prefix that ends in a reply and each single exchange.

    Returns the last user turn if it is still unanswered.
    """
    for turn in turns:
        digest.update(text := _normalized(turn.as_text()))
        if turn.role == "assistant":
            contained.append(digest.intdigest() & HASH_BITS | Kind.CONTAINED)
            if request:
                contained.append(_key(request + text, Kind.CONTAINED))
        request = text if turn.role == "user" else b""
    return request


def _keys_of_text(prompt: str, reply: str) -> Iterator[int]:
    """The keys of a plain-text prompt and reply. Each prefix that ends with a sentence counts as contained."""
    beginning = xxhash.xxh3_64()
    for sentence in filter(None, _with_ends_marked(prompt).split(b"\0")):
        beginning.update(sentence)
        yield beginning.intdigest() & HASH_BITS | Kind.CONTAINED
    yield beginning.intdigest() & HASH_BITS | Kind.PROMPT
    beginning.update(_with_ends_marked(reply).replace(b"\0", b""))
    yield beginning.intdigest() & HASH_BITS | Kind.ANSWERED


def _sentence_keys(text: str) -> list[int]:
    keys, marked = [], _SENTENCE_END.sub("\0", _folded(text).replace("?", "\1?"))
    for sentence in "".join(marked.split()).split("\0"):
        if bare := sentence.strip(_PUNCTUATION):
            bare = bare[2:] if bare[1:2] == ")" else bare  # A label such as `B)` changes with the order of a list.
            keys.append(_key(bare.encode(errors="replace"), Kind.QUESTION if sentence[-1] == "\1" else Kind.SENTENCE))
    return keys


@lru_cache(4)
def _keys_of_system(text: str) -> tuple[list[int], int]:
    return _sentence_keys(text), _key(_normalized(text), Kind.SYSTEM)


def _with_ends_marked(text: str) -> bytes:
    return _normalized(_SENTENCE_END.sub(lambda end: end[0] + "\0", _folded(text)))


def _folded(text: str) -> str:
    """The text, case-folded. NFKC also normalizes full-width and decomposed characters, and unusual spaces."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def _normalized(text: str) -> bytes:
    """The text without case and spacing. Numbers stay apart, so that `1 23` is not `12 3`."""
    data = _folded(text).encode(errors="replace")
    if _HAS_SPACE_BETWEEN_DIGITS(data.translate(_AS_CLASSES)):  # This check is far quicker than the replacement.
        data = _SPACE_BETWEEN_DIGITS.sub(rb"\1_", data)
    return data.translate(None, _SPACES)


def _key(data: bytes, kind: int) -> int:
    return xxhash.xxh3_64_intdigest(data) & HASH_BITS | kind


def of_kinds(keys: Keys, counts: NDArray[np.int32], *kinds: int) -> tuple[NDArray[np.int64], Keys]:
    """The row of each key of these kinds, and those keys. `counts` has each row's number of `keys`."""
    is_wanted = np.isin(np.arange(KIND_BITS + 1), kinds)[keys & np.uint64(KIND_BITS)]
    return np.repeat(np.arange(len(counts)), counts)[is_wanted], keys[is_wanted]


def of_each_row(keys: Keys, counts: NDArray[np.int32], kind: int) -> Keys:
    """Each row's key of this kind, or 0 if it has none. A row must have at most one key of the kind."""
    found, (rows, kind_keys) = np.zeros(len(counts), np.uint64), of_kinds(keys, counts, kind)
    found[rows] = kind_keys
    return found


def is_among(hashes: NDArray[np.integer], known: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Like `np.isin`, but quick if `known`, which must be sorted, is far longer."""
    if not len(known):
        return np.zeros(len(hashes), np.bool_)
    return known.take(known.searchsorted(hashes), mode="clip") == hashes


def is_common(counts: NDArray[np.int64], rows: int) -> NDArray[np.bool_]:
    """Whether each count is above both 20 and a tenth of all `rows`."""
    return counts > max(20, rows / 10)
