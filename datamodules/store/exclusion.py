"""Finds the prompts of a benchmark in training rows, whatever their case and punctuation, or the text around them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from datamodules.core.digests import digest_of
from datamodules.core.errors import BadRow, PacklightError
from datamodules.formats.answers import read_prompt
from datamodules.formats.context import has_prompt
from datamodules.formats.spellings import Spellings
from datamodules.formats.typed_messages import as_turns, as_typed
from datamodules.sources.row import Row
from datamodules.sources.rules import Rules
from datamodules.sources.source import EXCLUDE, resolve

Words = tuple[str, ...]
_RUN, _SHORTEST_FRAME = 13, 5
_MANY, _AT_LEAST = 10, 3
"""Words are boilerplate if so many different prompts have them, or half of a small benchmark's and at least so many."""
_UNSPACED = re.compile("([\u3040-\u30ff\u3400-\u9fff])")
_PUNCTUATION = re.compile(r"[^\w\s]|_")
_NEEDLESS_SPACE = re.compile(r"(?<!\d) | (?!\d)| (?=\d{3}\b)")
_FIELDS = (*Spellings.QUESTION, *Spellings.PROMPT_FIELDS, *Spellings.CHOSEN, *Spellings.REJECTED, "text")


class Exclusion:
    def __init__(self, spec: Any, scratch: Path) -> None:
        """The sources go by their own `columns` and `where`, and not by those of the training data."""
        self._sources, self._scratch = resolve(spec, EXCLUDE, Rules(), _FIELDS), scratch
        self.digest = digest_of(source.digest() for source in self._sources)
        self._whole, self._runs = self._index()

    def finds(self, texts: Iterable[str]) -> bool:
        """Whether any of a row's texts, or all of them together, is an excluded prompt or shares a run with one."""
        forms = list(map(_forms, texts))
        if not self._whole.isdisjoint(map(_letters, [*(own[1] for own in forms), sum((own[1] for own in forms), ())])):
            return True
        return any(not self._runs.isdisjoint(_runs(words)) for own in forms for words in set(own))

    def _index(self) -> tuple[set[str], set[Words]]:
        """The prompts' letters, and those of their runs of words that tell one prompt from another."""
        forms = set(map(_forms, self._prompts()))
        if not (whole := {_letters(own[1]) for own in forms} - {""}):
            raise PacklightError("exclude: its sources hold no prompt. Check the path and any `where`.")
        many, runs = min(_MANY, max(_AT_LEAST, len(forms) / 2)), set[Words]()
        for prompts in zip(*forms, strict=True):
            counts = Counter(piece for words in prompts for piece in {piece for _, piece in _pieces(words)})
            for words in prompts:
                common = {at + n for at, piece in _pieces(words) if counts[piece] >= many for n in range(len(piece))}
                # A run that is mostly a common preamble would match any row with that preamble and the same next word.
                overlaps = [len(common.intersection(range(at, at + _RUN))) for at in range(len(words) - _RUN + 1)]
                least = min([*overlaps, _RUN - 1])
                runs.update(words[at : at + _RUN] for at, overlap in enumerate(overlaps) if overlap == least)
        return whole, runs

    def _prompts(self) -> Iterator[str]:
        for source in self._sources:
            for record in source.records(_FIELDS, self._scratch):
                try:
                    if (row := source.row(record.text, record.line)).is_wanted():
                        yield _prompt_of(row)
                except BadRow as error:
                    raise PacklightError(f"exclude: {source.locate(record.line)}, {error}") from None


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


def _forms(text: str) -> tuple[Words, Words]:
    """The text's words with punctuation left out, and with it as a space. A Chinese or Japanese sign is a word."""
    text = text.lower() if text.isascii() else _UNSPACED.sub(r" \1 ", unicodedata.normalize("NFKC", text).casefold())
    return tuple(_PUNCTUATION.sub("", text).split()), tuple(_PUNCTUATION.sub(" ", text).split())


def _letters(words: Words) -> str:
    """All that counts of a whole prompt. Numbers stay apart, so that 12+3 is not 1+23, but 1,000 is 1000."""
    return _NEEDLESS_SPACE.sub("", " ".join(words))


def _runs(words: Words) -> Iterator[Words]:
    return zip(*(words[at:] for at in range(_RUN)), strict=False)


def _pieces(words: Words) -> Iterator[tuple[int, Words]]:
    """What might be boilerplate, each with its place: every run, and any shorter opening or ending."""
    yield from enumerate(_runs(words))
    for length in range(_SHORTEST_FRAME, min(_RUN, len(words) + 1)):
        yield from ((0, words[:length]), (len(words) - length, words[-length:]))
