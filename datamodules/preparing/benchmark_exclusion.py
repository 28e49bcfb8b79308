"""Finds the prompts of a benchmark in training rows, whatever their case and punctuation, or the text around them."""

import os
import pickle
import re
import sys
import tempfile
import unicodedata
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.core.digests import digest_of
from datamodules.core.errors import BadRow
from datamodules.formats.column_names import Spellings
from datamodules.formats.message_types import as_turns, as_typed
from datamodules.formats.prompts import has_prompt
from datamodules.formats.scored_answers import read_prompt
from datamodules.sources.cell_values import TOO_LARGE
from datamodules.sources.column_options import Rules
from datamodules.sources.row import Row
from datamodules.sources.source import EXCLUDE, resolve
from datamodules.splitting.row_hashes import is_among
from packlight.errors import PacklightError

Words = tuple[str, ...]
Hashes = NDArray[np.int64]
"""Python's `hash` makes these hashes, so they hold only in one process and its forks, and are never cached."""
_NGRAM_WORDS, _SHORTEST_AFFIX = 13, 5
_BOILERPLATE_PROMPTS, _MIN_BOILERPLATE_PROMPTS = 10, 3
"""Words are boilerplate if 10 different prompts have them, or half of a small benchmark's prompts and at least 3."""
_WEIGHTS = np.random.default_rng(0).integers(1 << 63, size=_NGRAM_WORDS) | 1
"""An n-gram's hash is the sum of its words' hashes, each times the weight of its position."""
_PUNCTUATION = "\0"
_CJK_CHARACTER = re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_LOOSE_MARKS = re.compile(r"([\s\0])[^\w\s\0]+")
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]+")
"""Scripts that have no spaces between words: Thai, Lao, Burmese and Khmer."""
_SYLLABLE_BREAK = re.compile(r"(?<=\W)(?=\w)|(?=[\u0e40-\u0e44\u0ec0-\u0ec4])")
"""Syllable breaks in `_UNSPACED` text: after combining marks, and before a vowel written ahead of its consonant."""
_NEEDLESS_SPACE = re.compile(r"(?<!\d) | (?!\d)| (?=\d{3}\b)")
_FIELDS = (*Spellings.QUESTION, *Spellings.PROMPT_FIELDS, *Spellings.CHOSEN, *Spellings.REJECTED, "text")


class _Index(NamedTuple):
    """The hashes by which a benchmark's prompts are recognised."""

    whole: dict[int, set[int]]
    """The hash of each prompt's `_letters`, keyed by the hash of its joined words, which is quicker to rule out."""
    runs: Hashes
    """The sorted hashes of the word n-grams that tell one prompt from another."""


class _Pieces(NamedTuple):
    """What might be boilerplate in a prompt: every n-gram, and any shorter prefix or suffix, from the shortest up."""

    runs: Hashes
    openings: Hashes
    endings: Hashes


class Exclusion:
    """An index of the benchmark prompts that the `exclude` option keeps out of training."""

    def __init__(self, spec: Any, scratch: Path) -> None:
        """The benchmark's sources use their own `columns` and `where`, not those of the training data."""
        self._sources, self._scratch = resolve(spec, EXCLUDE, Rules(), _FIELDS), scratch
        self._digests = [source.digest() for source in self._sources]
        self.digest = digest_of(self._digests)
        self._shared = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._shared.close)

    def finds(self, texts: Iterable[str]) -> bool:
        """Whether any of a row's texts, or all of them joined, is an excluded prompt or shares an n-gram with one."""
        forms, index = list(map(_forms, texts)), self._index
        for words in {*(text_forms[1] for text_forms in forms), sum((text_forms[1] for text_forms in forms), ())}:
            if (candidates := index.whole.get(hash("".join(words)))) and hash(_letters(words)) in candidates:
                return True
        long = (words for text_forms in forms for words in set(text_forms) if len(words) >= _NGRAM_WORDS)
        return any(is_among(_ngram_hashes(words), index.runs).any() for words in long)

    @cached_property
    def _index(self) -> _Index:
        """The first forked worker that needs the index builds it, and leaves it in a file that the others inherit."""
        if sys.platform != "linux":  # Only Linux forks.
            return self._build_index()
        with open(os.dup(self._shared.fileno()), "r+b", buffering=0) as file:
            os.lockf(file.fileno(), os.F_LOCK, 0)  # Closing the file releases the lock.
            file.seek(0)
            with suppress(EOFError, pickle.UnpicklingError):
                return pickle.loads(file.read())
            index = self._build_index()
            with suppress(OSError):  # On a full disk, each worker builds its own.
                os.pwrite(file.fileno(), pickle.dumps(index), 0)
            return index

    def _build_index(self) -> _Index:
        whole, prompts = dict[int, set[int]](), dict[int, list[_Pieces]]()
        for forms in map(_forms, self._prompts()):
            if forms[1]:
                whole.setdefault(hash("".join(forms[1])), set()).add(hash(_letters(forms[1])))
            pieces = {words: _pieces(words) for words in set(forms)}
            prompts[hash(forms)] = [pieces[words] for words in forms]
        if not whole:
            raise PacklightError("exclude: its sources hold no prompt. Check the path and any `where`.")
        threshold, runs = min(_BOILERPLATE_PROMPTS, max(_MIN_BOILERPLATE_PROMPTS, len(prompts) / 2)), list[Hashes]()
        for in_one_form in zip(*prompts.values(), strict=True):
            common = _common(in_one_form, threshold)
            runs += [_distinctive_ngrams(pieces, common) for pieces in in_one_form if len(pieces.runs)]
        return _Index(whole, _distinct(runs))

    def _prompts(self) -> Iterator[str]:
        for source, digest in zip(self._sources, self._digests, strict=True):
            for record in source.records(_FIELDS, self._scratch):
                try:
                    if record.problem == TOO_LARGE:  # The reader has left its text out.
                        raise BadRow("", TOO_LARGE)
                    if (row := source.row(record.text, record.line)).is_wanted():
                        yield _prompt_of(row)
                except BadRow as error:
                    raise PacklightError(f"exclude: {source.locate(record.line)}, {error}") from None
            source.check_unchanged(digest)


def _prompt_of(row: Row) -> str:
    if not row.maps("prompt") and isinstance(row.peek(*Spellings.QUESTION), str):
        return row.text(*Spellings.QUESTION)
    if row.has("text") and not has_prompt(row):
        return row.text("text")
    if not has_prompt(row) and not row.has(*Spellings.CHOSEN):
        raise BadRow(
            "prompt",
            f"it is missing. Columns found: {row.column_names()}. Name it, as in "
            "'{path: FILE, columns: {prompt: COLUMN}}'.",
        )
    turns = as_turns(as_typed(read_prompt(row).content), "user")
    return "\n".join(turn.text for turn in turns if turn.role == "user")


class _TranslationTable(dict[int, str]):
    """A table for `str.translate`, which is filled as characters are met."""

    def __missing__(self, code: int) -> str:
        char = chr(code)
        if "VARIATION SELECTOR" in unicodedata.name(char, ""):
            self[code] = ""
        elif char.isalnum() or char.isspace() or unicodedata.category(char) in ("Mn", "Mc"):
            self[code] = f" {char} " if _CJK_CHARACTER.match(char) else char
        else:
            self[code] = _PUNCTUATION
        return self[code]


_TRANSLATION_TABLE = _TranslationTable()


def _forms(text: str) -> tuple[Words, Words]:
    """The text's words with punctuation left out, and with it as a space. Combining marks are part of their word.

    Where a script has no spaces, a Chinese or Japanese character counts as a word, as does a syllable of the others.
    """
    if text.isascii():
        text = text.lower().translate(_TRANSLATION_TABLE)
    else:
        text = unicodedata.normalize("NFKC", text).casefold().replace("i\u0307", "i")  # Turkish İ folds to these two.
        text = _LOOSE_MARKS.sub(r"\1", f" {text}".translate(_TRANSLATION_TABLE))
        text = _UNSPACED.sub(lambda match: _SYLLABLE_BREAK.sub(" ", match[0]), text)
    return tuple(text.replace(_PUNCTUATION, "").split()), tuple(text.replace(_PUNCTUATION, " ").split())


def _letters(words: Words) -> str:
    """The text by which whole prompts match. Numbers stay apart, so that 12+3 is not 1+23, but 1,000 is 1000."""
    return _NEEDLESS_SPACE.sub("", " ".join(words))


def _hashes(items: Iterable[object]) -> Hashes:
    return np.fromiter(map(hash, items), np.int64)


def _ngram_hashes(words: Words) -> Hashes:
    return np.correlate(_hashes(words), _WEIGHTS) if len(words) >= _NGRAM_WORDS else _hashes(())


def _pieces(words: Words) -> _Pieces:
    lengths = range(_SHORTEST_AFFIX, min(_NGRAM_WORDS, len(words) + 1))
    return _Pieces(_ngram_hashes(words), _hashes(words[:n] for n in lengths), _hashes(words[-n:] for n in lengths))


def _distinct(groups: Iterable[Hashes]) -> Hashes:
    """The distinct hashes, sorted. `np.unique` fills a hash table, which takes several times the memory."""
    hashes = np.concatenate([_hashes(()), *groups])
    hashes.sort()
    return np.concatenate([hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]]])


def _common(prompts: Iterable[_Pieces], threshold: float) -> Hashes:
    """The sorted hashes of the pieces that at least `threshold` of the prompts have."""
    pieces, counts = np.unique(np.concatenate(list(map(_distinct, prompts))), return_counts=True)
    return pieces[counts >= threshold]


def _distinctive_ngrams(pieces: _Pieces, common: Hashes) -> Hashes:
    """The hashes of a prompt's n-grams that have the fewest words of boilerplate.

    An n-gram that is mostly a common preamble would match any row with that preamble and the same next word.
    """
    window = np.ones(_NGRAM_WORDS, int)
    is_boilerplate = np.convolve(is_among(pieces.runs, common), window) > 0
    for frames, from_that_end in ((pieces.openings, is_boilerplate), (pieces.endings, is_boilerplate[::-1])):
        if len(found := is_among(frames, common).nonzero()[0]):
            from_that_end[: _SHORTEST_AFFIX + found[-1]] = True
    overlaps = np.correlate(is_boilerplate, window)
    return pieces.runs[overlaps == min(overlaps.min(), _NGRAM_WORDS - 1)]
