"""Encodes text word by word from a cache, for tokenizers whose tokens never reach across the start of a word.

Most of the time of preparation would otherwise go into tokenizing the same few thousand words again and again.
"""

import json
import re
from array import array
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

Piece = tuple[NDArray[np.int32], Callable[[int], Any]]
"""Some text's ids, and the function that gives a token's span of characters."""

_words_of = re.compile("(?s).[^ ]*+(?:(?: (?![!-~])|(?<![!-~]) )[^ ]*+)*+").findall
"""Splits a text before each single space between visible ASCII characters. Libraries disagree on other white space."""
_SAMPLES = ("a", "Z", "word", "7", "2024", ".", "'s", "(", "_x", "a\nb", "a  b", "?!")
_LONGEST_WORD, _MOST_WORDS, _ID_BYTES = 40, 200_000, 4


class WordMemo(dict[str, bytes]):
    """A cache of each word's ids. As bytes they are quick to join, and give the garbage collector no work."""

    def __init__(self, backend: Tokenizer) -> None:
        self._encode = partial(backend.encode, add_special_tokens=False)
        self._spans_in = lru_cache(_MOST_WORDS // 10)(lambda word: self._encode(word).offsets)

    def __missing__(self, word: str) -> bytes:
        ids = array("i", self._encode(word).ids).tobytes()
        if len(word) <= _LONGEST_WORD:
            if len(self) >= _MOST_WORDS:
                self.clear()
            self[word] = ids
        return ids

    def encode(self, text: str) -> Piece:
        """What the tokenizer gives for the whole text. A text with few spaces, as in Chinese, goes to it whole."""
        words = _words_of(text)
        if len(text) > _LONGEST_WORD * len(words):
            whole = self._encode(text)
            return np.array(whole.ids, np.int32), whole.token_to_chars
        parts = list(map(self.__getitem__, words))
        starts: list[list[int]] = []

        def span_of(token: int) -> tuple[int, int]:
            starts[:] = starts or [[0, *accumulate(map(len, items))] for items in (parts, words)]
            at = bisect_right(starts[0], _ID_BYTES * token) - 1
            first, end = self._spans_in(words[at])[token - starts[0][at] // _ID_BYTES]
            return starts[1][at] + first, starts[1][at] + end

        return np.frombuffer(b"".join(parts), np.int32), span_of


def splits_before_words(backend: Tokenizer) -> bool:
    """Whether the tokenizer is byte-level, always ends a token before a word, and never looks across that boundary."""
    normalizer, splitter = _settings(backend.normalizer), _settings(backend.pre_tokenizer)
    steps = splitter.get("pretokenizers", [splitter])
    kinds, patterns = {step.get("type") for step in steps}, str([step.get("pattern") for step in steps])
    added = backend.get_added_tokens_decoder().values()
    if (
        any(step.get("type", "NFC") != "NFC" for step in normalizer.get("normalizers", [normalizer]))
        or not {"ByteLevel"} <= kinds <= {"ByteLevel", "Split", "Digits"}
        or any(step.get("add_prefix_space") for step in steps)
        or "(?<" in patterns
        or any(
            t.lstrip or t.rstrip or t.single_word or (" " in t.content and t.content.strip()) or t.content == " "
            for t in added
        )
    ):
        return False
    text = " ".join(f"{first} {second}" for first in _SAMPLES for second in _SAMPLES)
    split = backend.pre_tokenizer.pre_tokenize_str
    return [part for word in _words_of(text) for part, _ in split(word)] == [part for part, _ in split(text)]


def _settings(step: Any) -> Any:
    return {} if step is None else json.loads(step.__getstate__())
