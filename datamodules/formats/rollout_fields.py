"""Reads what a sampler records about a rollout: its token ids, their log-probs, and whether it was cut off."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.core.errors import BadRow
from datamodules.formats.column_names import Spellings
from datamodules.formats.finish_reasons import Stop, is_cut_off, is_listed, read_stops, unfinished_field
from datamodules.formats.message_types import Message, as_dicts, as_turns, as_typed
from datamodules.formats.padded_rollouts import remove_padding
from datamodules.formats.prompts import has_prompt
from datamodules.formats.serving_engines import open_response
from datamodules.sources.cell_values import brief
from datamodules.sources.row import Row

Ids = NDArray[np.int64]
_LOGPROB_TOLERANCE = 1e-3
_MIN_LOGPROB = math.log(2**-64)
"""The lowest log-prob that a sampled token can have. A lower value is a placeholder, such as vLLM's -9999."""
_NOT_FINITE = ("-inf", "-infinity", "nan")


class Sample(NamedTuple):
    """One sampled answer, as token ids with their log-probs."""

    field: str
    """The field that holds the ids, for error messages."""
    ids: Ids
    is_drawn: NDArray[np.bool_]
    """False for tokens that the model did not sample, such as padding or a tool result."""
    logprobs: NDArray[np.float32]
    """Each token's log-prob. It is NaN where the row has none, and the run then computes it."""
    temperature: float
    """The temperature of the log-probs. It is 1 for a greedy answer."""
    stop: Stop


def assume_text(row: Row, is_item: bool = False) -> None:
    """Gives a row that has only token ids placeholder text made from those ids, so the usual readers can read it."""
    open_response(row)
    remove_padding(row)
    if not row.mentions(*Spellings.SAMPLED_IDS, *Spellings.PROMPT_IDS):
        return
    answers = (*Spellings.LISTS, *Spellings.COMPLETION, *Spellings.CONVERSATION, *Spellings.CHOSEN)
    others = ("text", "answer", "content") * is_item
    if row.has(*Spellings.SAMPLED_IDS) and row.peek(*answers, *others) is None:
        with row.peeking():
            ids = row.items(*Spellings.SAMPLED_IDS)
        row.assume(
            *(("completions", list(map(_ids_as_text, ids))) if _is_nested(ids) else ("completion", _ids_as_text(ids)))
        )
    has_answers = is_item or row.has(*Spellings.SAMPLED_IDS, *Spellings.LISTS)
    if has_answers and not is_item and not has_prompt(row) and row.has(*Spellings.PROMPT_IDS):
        with row.peeking():
            row.assume("prompt", _ids_as_text(row.items(*Spellings.PROMPT_IDS)))


def read_samples(row: Row) -> tuple[list[Sample], bool]:
    """Returns the samples that a row, or its answer objects, has token ids for, and whether it lacks their text."""
    if _has_ids(row):
        return _samples_in(row, row, ""), not row.assumed.isdisjoint(("completion", "completions"))
    field, _, listed = row.locate(*Spellings.LISTS)
    samples, lacks_text = list[Sample](), False
    items = row.items(field) if isinstance(listed, list) or str(listed)[:2] == "[{" else []
    for at, cells in enumerate(items):
        if not isinstance(cells, dict):
            continue
        assume_text(item := row.within(field, cells), is_item=True)
        if item.has(*Spellings.SAMPLED_IDS):
            found = _samples_in(item, row, f"{field}[{at}].")
            if row.mentions(*Spellings.FINISH_REASON, *Spellings.STOP):  # The row may say how each answer ended.
                stop = read_stops(row, len(items))[at]
                found = [sample if sample.stop != Stop() else sample._replace(stop=stop) for sample in found]
            samples, lacks_text = samples + found, lacks_text or bool(item.assumed)
    return samples, lacks_text


def read_prompt_ids(row: Row) -> Ids | None:
    """Returns the prompt's token ids, without any padding that `prompt_mask` marks, or None if the row has none."""
    if not row.has(*Spellings.PROMPT_IDS):
        return None
    ids = _ids(row.require(*Spellings.PROMPT_IDS)[0], row.items(*Spellings.PROMPT_IDS))
    return ids[_per_token_values(row, ("prompt_mask",), [ids], "")[0] != 0]


def is_from_generate(row: Row) -> bool:
    return all(map(row.has_column, ("row", "unfinished", "temperature", "prompt_ids")))


def _has_ids(row: Row) -> bool:
    """Whether the row has sampled token ids. Beside text, `response_ids` may hold the answers' names instead."""
    field, _, value = row.locate(*Spellings.SAMPLED_IDS)
    if not row.has(*Spellings.SAMPLED_IDS) or field == "completion_ids" or row.assumed or row.maps(field):
        return row.has(*Spellings.SAMPLED_IDS)
    with suppress(BadRow):
        cells = row.parse(value, field) if isinstance(value, str) else value
        return isinstance(cells, list) and (_is_nested(cells) or _ids(field, cells) is not None)
    return False


def _samples_in(owner: Row, row: Row, prefix: str) -> list[Sample]:
    """Reads the samples in `owner`, which is the row or an object in its list of answers."""
    field = owner.require(*Spellings.SAMPLED_IDS)[0]
    given = owner.items(field)
    lists = given if _is_nested(given) else [given]
    names = [f"{prefix}{field}" + f"[{at}]" * _is_nested(given) for at in range(len(lists))]
    ids = list(map(_ids, names, lists))
    masks = [mask != 0 for mask in _per_token_values(owner, Spellings.SAMPLED_MASK, ids, prefix)]
    logprobs = _per_token_values(owner, Spellings.SAMPLED_LOGPROBS, ids, prefix)
    if any((numbers[mask] > _LOGPROB_TOLERANCE).any() for numbers, mask in zip(logprobs, masks, strict=True)):
        field = prefix + owner.require(*Spellings.SAMPLED_LOGPROBS)[0]
        raise BadRow(field, "a log-prob is above 0. Give the natural logarithm of each drawn token's probability.")
    temperatures = _temperatures(owner if owner.has("temperature") else row, len(ids))
    stops = read_stops(owner, len(ids))
    return list(map(Sample, names, ids, masks, logprobs, temperatures, stops))


def _per_token_values(owner: Row, fields: tuple[str, ...], ids: list[Ids], prefix: str) -> list[NDArray[np.float32]]:
    """Reads a field with a number for each token of each sample. All are NaN if the row lacks the field."""
    if not owner.has(*fields):
        return [np.full(len(sample), np.nan, np.float32) for sample in ids]
    field = owner.require(*fields)[0]
    given = owner.items(field)
    lists = given if any(isinstance(cells, list) for cells in given) else [given]
    read = _logprobs if fields == Spellings.SAMPLED_LOGPROBS else _numbers
    if read is _logprobs and len(lists) == len(ids):
        lists = [[None] * len(sample) if cells is None else cells for cells, sample in zip(lists, ids, strict=True)]
    found = [read(prefix + field, cells) for cells in lists]
    if (lengths := list(map(len, found))) != (wanted := list(map(len, ids))):
        problem = f"it needs a number for each id, and its lists have {brief(lengths)} for {brief(wanted)} ids."
        raise BadRow(prefix + field, problem)
    return [numbers.astype(np.float32) for numbers in found]


def _temperatures(row: Row, count: int) -> list[float]:
    given = row.get("temperature") if row.has("temperature") else 1
    found = [row.as_number("temperature", cell) for cell in (given if isinstance(given, list) else [given] * count)]
    if len(found) != count or min(found) < 0:
        raise BadRow("temperature", f"expected a number of 0 or more, or one for each sample, found {brief(given)}.")
    return [temperature or 1.0 for temperature in found]


def _numbers(field: str, cells: Any) -> NDArray[np.float64]:
    if not isinstance(cells, list) or not all(isinstance(cell, int | float) and abs(cell) < 1e38 for cell in cells):
        raise BadRow(field, f"expected a list of finite numbers, found {brief(cells)}.")
    return np.array(cells, np.float64)


def _logprobs(field: str, cells: Any) -> NDArray[np.float64]:
    """Reads a list of log-probs, with NaN for any value that cannot be a sampled token's log-prob."""

    def is_placeholder(cell: Any) -> bool:
        if isinstance(cell, int | float):
            return cell < _MIN_LOGPROB
        return cell is None or str(cell).lower() in _NOT_FINITE

    if not isinstance(cells, list):
        return _numbers(field, cells)
    known = [not is_placeholder(cell) for cell in cells]
    numbers = np.full(len(cells), np.nan)
    numbers[known] = _numbers(field, list(compress(cells, known)))
    return numbers


def _ids(field: str, cells: Any) -> Ids:
    numbers = _numbers(field, cells)
    if len(wrong := numbers[(numbers < 0) | (numbers % 1 != 0) | (numbers >= 2**31)]):
        raise BadRow(field, f"{wrong[0]:.10g} is not an id in any vocabulary. Give each token's id, with no -100.")
    return numbers.astype(np.int64)


def _is_nested(cells: list[Any]) -> bool:
    return bool(cells) and isinstance(cells[0], list)


def _ids_as_text(ids: Any) -> str:
    return f"ids {ids}"


def unfinished_flags(row: Row, count: int) -> list[bool]:
    """Returns, for each of the row's `count` answers, whether it was cut off during generation."""
    if not (field := unfinished_field(row)):
        return [False] * count
    has_list = is_listed(row, field)
    if not has_list and field != "unfinished" and count > 1:
        return [False] * count  # It cannot be known which answer is meant, so the column is reported as unread.
    cells = row.items(field) if has_list or count > 1 else [row.get(field)]
    if len(cells) != count:
        raise BadRow(field, f"the lists differ in length: it has {len(cells)} entries for {count} answers.")
    return [is_cut_off(row, field, cell) for cell in cells]


def with_own_end(row: Row, reply: Any) -> Any:
    """Returns the row's one reply, marked if it was cut off. Flags for other, generated answers are ignored."""
    return as_dicts(with_end(row, as_typed(reply)))


def with_end(row: Row, reply: Any) -> Any:
    """Marks the row's reply if it was cut off, as `with_own_end` does, but takes and returns typed messages."""
    open_response(row)
    field, last = unfinished_field(row), reply[-1] if isinstance(reply, list) and reply else reply
    if not field or not last:
        return reply
    text = last.text if isinstance(last, Message) else last
    listed, generated = row.peek_cell("completions") or row.peek("completions"), row.peek_cell("generation")
    if is_listed(row, field):
        with row.peeking():
            flags = row.items(field)
            listed = row.parse(listed, "completions") if isinstance(listed, str) else listed or [text]
        if len(flags) != len(listed) or text not in listed:
            return reply
        return marked(reply, is_cut_off(row, field, row.items(field)[listed.index(text)]))
    is_of_another = field == "unfinished" and row.has_column("row") and generated not in (None, text)
    return reply if is_of_another else marked(reply, is_cut_off(row, field, row.get(field)))


def marked(reply: Any, is_unfinished: bool) -> Any:
    """Marks a reply (a string, message or list of turns) if it is unfinished, so it gets no end-of-turn token."""
    if not is_unfinished:
        return reply
    last = replace(as_turns(reply, "assistant")[-1], unfinished=True)
    return [*reply[:-1], last] if isinstance(reply, list) else last
