"""Takes a sample out of a trainer's padded batch, such as verl's, whose mask covers the prompt and the response."""

from itertools import compress
from typing import Any

from datamodules.core.errors import BadRow
from datamodules.formats.column_names import Spellings
from datamodules.formats.serving_engines import parsed, set_aside, supply, without_answer
from datamodules.sources.row import Row

_COLUMNS = ("prompts", "input_ids", "attention_mask")
_TENSORS = {
    "prompt_ids": (*Spellings.PROMPT_IDS, "prompts"),
    "completion_ids": (*Spellings.SAMPLED_IDS, "responses"),
    "completion_logprobs": Spellings.SAMPLED_LOGPROBS,
    "completion_mask": Spellings.SAMPLED_MASK,
    "input_ids": ("input_ids",),
    "attention_mask": ("attention_mask",),
}


def remove_padding(row: Row) -> None:
    """Gives the row the usual rollout fields, without the positions that its `attention_mask` masks out."""
    if not row.mentions(*_COLUMNS) or not any(_holds_numbers(parsed(row, column)) for column in _COLUMNS):
        return
    columns = {
        field: [name for name in names if _holds_numbers(parsed(row, name))] for field, names in _TENSORS.items()
    }
    given = {field: parsed(row, *names) for field, names in columns.items() if names}
    has_answer = "completion_ids" in given or {"input_ids", "completion_mask"} <= given.keys()
    if not has_answer or given.keys().isdisjoint(("prompt_ids", "input_ids")) or row.ignores("completion_ids"):
        return
    counts = {len(value) for value in given.values() if isinstance(value[0], list)}
    if len(counts) > 1:
        raise BadRow("responses", "the batch's tensors differ in their number of rows. Give one row per answer.")
    samples = [
        _unpadded({field: value[at] if isinstance(value[0], list) else value for field, value in given.items()})
        for at in range(max(counts, default=1))
    ]
    if any(sample["prompt_ids"] != samples[0]["prompt_ids"] for sample in samples):
        raise BadRow("prompts", "the row holds a batch with several prompts. Write a row for each answer or group.")

    has_prompt_mask = "attention_mask" in given and row.has("prompt_mask")
    replaced = [name for names in columns.values() for name in names]
    wanted = [field for field in samples[0] if not row.ignores(field)]
    set_aside(row, *replaced, *["prompt_mask"] * has_prompt_mask)
    for field in wanted:
        values = [sample[field] for sample in samples]
        row.assume(field, values if counts and field != "prompt_ids" else values[0])
        row.assumed.discard(field)
    if counts and not row.has(*Spellings.LIST_SCORES) and isinstance(parsed(row, *Spellings.SCORE), list):
        field = row.locate(*Spellings.SCORE)[0]
        supply(row, "ranks" if field == "rank" else "rewards", row.items(field))
        set_aside(row, field)


def _holds_numbers(value: Any) -> bool:
    """Whether the value is a tensor of one or two dimensions, as lists. A log-prob may be null."""
    if not isinstance(value, list) or not value:
        return False
    rows = value if isinstance(value[0], list) else [value]
    return all(isinstance(cells, list) and cells and isinstance(cells[0], int | float | None) for cells in rows)


def _unpadded(given: dict[str, list[Any]]) -> dict[str, list[Any]]:
    prompt, answer = _prompt_and_answer(given)
    start, size = len(prompt), len(prompt) + len(answer)
    mask = given.get("attention_mask", [1] * size)
    mask = mask + [1] * len(answer) if len(mask) == start else mask
    if len(mask) != size:
        raise BadRow(
            "attention_mask",
            f"it has {len(mask)} entries for {start} ids of the prompt and {len(answer)} of the response. Give one for "
            "each or, if the ids have no padding, give --data.columns '{attention_mask: null}'.",
        )
    found = {"prompt_ids": list(compress(prompt, mask)), "completion_ids": list(compress(answer, mask[start:]))}
    for field in given.keys() & {"completion_logprobs", "completion_mask"}:
        values = given[field][start:] if len(given[field]) == size else given[field]
        if len(values) != len(answer):
            raise BadRow(field, f"it needs a number for each id, and it has {len(values)} for {len(answer)} ids.")
        found[field] = list(compress(values, mask[start:]))
    return found


def _prompt_and_answer(given: dict[str, list[Any]]) -> tuple[list[Any], list[Any]]:
    prompt, answer, whole = given.get("prompt_ids"), given.get("completion_ids"), given.get("input_ids", [])
    if prompt and answer:
        return prompt, answer
    if answer:
        return without_answer(whole, answer), answer
    mask = given["completion_mask"]
    first_sampled = next((at for at, is_sampled in enumerate(mask) if is_sampled), 0)
    start = len(prompt) if prompt else len(whole) - len(mask) or first_sampled
    return whole[:start], whole[start:]
