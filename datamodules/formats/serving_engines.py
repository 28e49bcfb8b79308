"""Finds a sample's fields inside a serving engine's own response: SGLang's `meta_info`, and OpenAI's `choices`."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from datamodules.core.errors import BadRow
from datamodules.formats.column_names import Spellings
from datamodules.sources.cell_values import brief, holds_value
from datamodules.sources.row import Row

_CHOICES = ("choices", "outputs")
_ENGINE_KEYS = frozenset(("meta_info", "finish_reason", "output_token_logprobs", "token_ids", "logprobs"))
"""Keys that tell an engine's answer from, say, the choices of a quiz."""
_CONTAINERS = (*_CHOICES, "meta_info", "output_token_logprobs", "logprobs", "message")
_ANSWERS = ("completions", "responses", *Spellings.COMPLETION)
_ID_PREFIX = "token_id:"


def open_response(row: Row) -> None:
    """Copies the contents of an engine's response into the row's usual fields. The row's existing fields win."""
    has_nested = isinstance(row.cells.get("response"), dict | list)
    if not (has_nested or row.mentions(*_CONTAINERS)):
        return
    nested: Any = row.peek("response") if has_nested else None
    if isinstance(nested, dict) and (answers := _answers_in(nested)):
        response, used = nested, ["response"]
    elif _are_answers(nested) and all("meta_info" in answer for answer in nested):  # SGLang's, for several samples.
        response, answers, used = {}, nested, ["response"]
    else:
        response = {key: parsed(row, key) for key in (*_CONTAINERS, "output_ids", "token_ids", "input_ids")}
        response["text"] = row.peek("text")
        if not (answers := _answers_in(response)):
            return
        used = [key for key in _CHOICES if response[key] is answers]
        used = used or [key for key, value in response.items() if value is not None and key not in _CHOICES]

    found = list(map(_fields_of, answers))
    set_aside(row, *used)
    prompt_ids = response.get("prompt_token_ids") or found[0]["prompt_ids"]
    if prompt_ids is None and "meta_info" in answers[0] and (prompt_ids := parsed(row, "input_ids")):
        set_aside(row, "input_ids")
    if isinstance(prompt_ids, list) and isinstance(ids := found[0]["completion_ids"], list):
        prompt_ids = without_answer(prompt_ids, ids) if row.mentions("input_ids") else prompt_ids
    supply(row, "prompt_ids", prompt_ids)
    has_text = row.peek(*_ANSWERS) is not None
    is_list = len(found) > 1 or (row.has(*Spellings.LIST_SCORES) and not has_text)
    for field in ("completion", "completion_ids", "completion_logprobs", "finish_reason", "matched_stop", "reward"):
        values = [fields[field] for fields in found]
        if any(value is not None for value in values) and not (field == "completion" and has_text):
            if field == "completion_logprobs" and not row.has(*Spellings.SAMPLED_IDS):
                row.leave_unread(used[0], "logprobs")  # Without ids, nothing says which tokens they are for.
            elif field != "reward" or not row.has(*Spellings.SCORES):
                name = f"{field}s" if is_list and field in ("completion", "reward") else field
                supply(row, name, values if is_list else values[0])


def parsed(row: Row, *fields: str) -> Any:
    """Returns what `row.peek` does, but parses a cell that holds a JSON list or object."""
    value = row.peek(*fields)
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BadRow):
            return row.parse(value, fields[0])
    return None if value == "" else value


def without_answer(input_ids: list[Any], answer: list[Any]) -> list[Any]:
    """Removes the answer from the end of `input_ids`. A trainer's end with it, and a request's are only the prompt."""
    return input_ids[: -len(answer)] if answer and input_ids[-len(answer) :] == answer else input_ids


def set_aside(row: Row, *fields: str) -> None:
    """Hides fields whose values the row gets in another form."""
    for field in filter(row.maps, fields):
        row.get(field)
    row.unmap(*fields)
    row.rules = replace(row.rules, columns={**row.rules.columns, **dict.fromkeys(fields)})


def supply(row: Row, field: str, value: Any) -> None:
    """Sets a field to a value found elsewhere in the row, unless `columns` says to ignore that field."""
    if value is not None and not row.ignores(field):
        row.assume(field, value)
        row.assumed.discard(field)  # `assumed` is only for placeholder text.


def _answers_in(response: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the response's choices, or the response itself if it is one answer."""
    for key in _CHOICES:
        if _are_answers(response.get(key)):
            return response[key]
    details = response | _without_nulls(response.get("meta_info"))
    is_answer = (
        details.get("output_token_logprobs") or details.get("finish_reason") or _without_nulls(details.get("logprobs"))
    )
    is_choice = "role" in _without_nulls(response.get("message")) and response.get("token_ids")
    return [response] if is_answer or is_choice or _without_nulls(response.get("meta_info")).get("output_ids") else []


def _are_answers(value: Any) -> bool:
    items = list(map(_without_nulls, value)) if isinstance(value, list) else []
    return bool(items) and all(
        _ENGINE_KEYS & item.keys() or "role" in _without_nulls(item.get("message")) for item in items
    )


def _without_nulls(value: Any) -> dict[str, Any]:
    """Returns an object without its null keys. Parquet gives every object all the keys that any has."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}


def _fields_of(answer: dict[str, Any]) -> dict[str, Any]:
    given = _without_nulls(answer.get("meta_info")) | _without_nulls(answer)
    message = {key: value for key, value in _without_nulls(given.get("message")).items() if holds_value(value)}
    text = message.get("content", "") if message.keys() <= {"role", "content"} else [{"content": ""} | message]
    ids, logprobs = _ids_and_logprobs(given)
    prompt = given.get("input_token_logprobs")
    has_whole_prompt = isinstance(prompt, list) and len(prompt) == given.get("prompt_tokens")
    return {
        "completion": text if "message" in given else given.get("text"),
        "completion_ids": ids,
        "completion_logprobs": logprobs,
        "prompt_ids": _first(given, *Spellings.PROMPT_IDS, "input_ids")
        or (_unzip_triples("input_token_logprobs", prompt)[0] if has_whole_prompt else None),
        "finish_reason": given.get("finish_reason"),
        "matched_stop": _first(given, *Spellings.STOP),
        "reward": _first(given, "reward", "score", "reward_score"),
    }


def _first(given: dict[str, Any], *keys: str) -> Any:
    return next((given[key] for key in keys if key in given), None)


def _ids_and_logprobs(given: dict[str, Any]) -> tuple[Any, Any]:
    ids, logprobs = _first(given, *Spellings.SAMPLED_IDS), _first(given, *Spellings.SAMPLED_LOGPROBS, "logprobs")
    if triples := given.get("output_token_logprobs"):
        sampled_ids, logprobs = _unzip_triples("output_token_logprobs", triples)
        # `output_ids` may begin with the prompt's last ids.
        if isinstance(ids, list) and ids[-len(sampled_ids) :] != sampled_ids:
            raise BadRow("output_token_logprobs", "its ids are not those of `output_ids`. Take both from one answer.")
        return sampled_ids, logprobs
    if isinstance(logprobs, dict):
        tokens, entries = logprobs.get("tokens"), logprobs.get("content")
        logprobs = logprobs.get("token_logprobs")
        if isinstance(entries, list):
            tokens, logprobs = ([_without_nulls(entry).get(key) for entry in entries] for key in ("token", "logprob"))
        if ids is None and isinstance(tokens, list) and tokens:
            digits = [str(token).partition(_ID_PREFIX)[2] for token in tokens]
            ids = list(map(int, digits)) if all(map(str.isdecimal, digits)) else None
    elif isinstance(logprobs, list) and isinstance(ids, list) and len(ids) == len(logprobs):
        # Offline, vLLM gives the likeliest tokens at each place, by id.
        logprobs = [
            _without_nulls(entry.get(str(token))).get("logprob") if isinstance(entry, dict) else entry
            for token, entry in zip(ids, logprobs, strict=True)
        ]
    return ids, logprobs or None


def _unzip_triples(field: str, triples: Any) -> tuple[list[Any], list[Any]]:
    """Returns the token ids and the log-probs in SGLang's [logprob, id, text] triples."""
    if not isinstance(triples, list) or not all(isinstance(triple, list) and len(triple) > 1 for triple in triples):
        raise BadRow(field, f"expected [logprob, id, text] for each token, found {brief(triples)}.")
    return [triple[1] for triple in triples], [triple[0] for triple in triples]
