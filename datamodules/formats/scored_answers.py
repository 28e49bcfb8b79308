"""Reads answers that have scores or thumbs-up/down labels, and the prompts that `generate` is to answer."""

import json
import math
from typing import Any, NamedTuple

from datamodules.core.errors import BadRow
from datamodules.formats import message_reader
from datamodules.formats.column_names import CALL_KEYS, Shape, Spellings, read_first_fit
from datamodules.formats.message_parts import Tools
from datamodules.formats.message_types import Message, MessageDict, PromptText, as_dicts, as_turns, plain_text
from datamodules.formats.pairs import (
    PromptAndReplies,
    Reply,
    Side,
    present_sides,
    prompt_before,
    sides_of_group,
    split_sides,
    up_to_last_reply,
)
from datamodules.formats.prompts import FILL_IN_PROMPTS, Prompt, continued, in_context, is_blank_prompt
from datamodules.formats.rollout_fields import assume_text, is_from_generate, marked, unfinished_flags, with_end
from datamodules.formats.serving_engines import open_response
from datamodules.formats.supervised_rows import read_conversation
from datamodules.sources.cell_values import as_boolean, brief, written
from datamodules.sources.row import Row

_LISTS, _SINGLE, _CONVERSATION = Spellings.LISTS, Spellings.COMPLETION, Spellings.CONVERSATION
_NESTED_TEXT = (*_SINGLE, "text", "answer", "content", *_CONVERSATION)
_NO_SCORE = "the score is missing, or is not a finite number. Give it one, or remove the answer."


class _Rank(float):
    """A score that comes from a place in a ranking, and so cannot be compared with a reward."""


class Answer(NamedTuple):
    """One answer in a group, with its prompt and score."""

    prompt: str | list[MessageDict]
    """The prompt, which is a list of messages whenever the reply is a trajectory."""
    reply: Any
    """A string, a message or a list of turns."""
    tools: Tools
    score: float
    """Higher is better, so a rank is negated. The score is NaN if the row has no scores."""
    prompt_text: str
    """The answer's group as one string, for `Example.prompt`."""

    @property
    def is_ranked(self) -> bool:
        """Whether the score comes from a rank."""
        return isinstance(self.score, _Rank)

    def with_reply(self, reply: Any) -> "Answer":
        return self._replace(reply=reply)


class Answers(NamedTuple):
    """The answers in one row."""

    answers: list[Answer]
    is_list: bool
    """Whether the row lists its answers, even if it has only one."""
    group: str | None
    """Rows with the same value are one group. It is None if this row is a whole group."""


def read_answers(
    row: Row,
    labelled: bool = True,
    verbatim: bool = False,
    group_by: str | None = None,
    ordered: bool = False,
    most: int | None = None,
) -> Answers:
    """Reads a row in any format that `GroupDM` takes. With `labelled`, it needs scores unless it is `ordered`.

    A row that lists more than `most` answers is refused before any of them is read.
    """
    _check_columns_for_generated_row(row)
    assume_text(row)
    is_list = _is_list(row)
    if is_list and most and (count := len(row.items(*_LISTS))) > most:
        raise BadRow(
            "completions",
            f"the group has {count} answers; max_group_size is {most}. If that is right, raise --data.max_group_size.",
        )
    items = _items(row) if is_list else {}
    if not is_list and row.has(*Spellings.CHOSEN) and row.has(*Spellings.REJECTED) and not has_completion(row):
        is_list, (sides, found) = True, sides_of_group(row, as_lists=True)
        given, replies = _prompt_and_replies(row, sides, verbatim)
    else:
        given, replies = read_first_fit(_SHAPES, row, items, verbatim)
        found = (_scores(row, items, may_lack=ordered) if labelled else None) or []
    prompt, tools, text, replies = in_context(row, given, replies)
    scores = (labelled and found) or [math.nan] * len(replies)

    # A trajectory may open with the assistant's greeting, and then its first user turn is what sets it apart.
    turns = as_turns(prompt, "user")
    opening = through_first_user_turn(turns, replies[0])
    if not is_blank_prompt(opening):
        row.signs.add("a prompt")
    elif not is_list:
        row.doubt(f"its prompt is blank, and other rows have one. {FILL_IN_PROMPTS}", beside="a prompt")
    name = text + plain_text(opening[len(turns) :])
    group = None if is_list else json.dumps([as_dicts(opening), tools], sort_keys=True)
    if group_by is not None:
        name = group = f"{group_by} {_group_name(row, group_by)}"
    if is_list:
        replies = list(map(marked, replies, unfinished_flags(row, len(replies))))
        replies = list(map(with_end, items.values(), replies)) or replies
    else:
        replies = [with_end(row, replies[0])]
    text = PromptText(name, [*turns, *(replies[0] if isinstance(replies[0], list) else ())], tools=tools)
    text.answered([as_turns(reply, "assistant")[len(opening) - len(turns) :] for reply in replies], opening)
    shown = as_dicts(prompt)
    answers = [Answer(shown, reply, tools, score, text) for reply, score in zip(as_dicts(replies), scores, strict=True)]
    return Answers(answers, is_list, group)


def _prompt_and_completions(row: Row, verbatim: bool) -> PromptAndReplies | None:
    """Returns a row's prompt and its completions, or None if the row has no completions."""
    if _is_list(row) and row.peek(*_LISTS) not in ([], "[]"):
        return _listed_answers(row, _items(row), verbatim)
    return _single_answer(row, {}, verbatim) if has_completion(row) else None


def has_completion(row: Row) -> bool:
    """Whether the row's one answer is in a separate field, and not at the end of its conversation.

    Beside a conversation that ends in a reply, such a field is more likely a copy of that reply, or the gold answer.
    """
    if not row.has(*_CONVERSATION):
        return row.peek(*_SINGLE) is not None
    if not row.has(*_SINGLE) or row.maps(*_SINGLE):
        return row.has(*_SINGLE)
    last = _closing_reply(row)
    return last is None or (row.has("completion") and str(row.peek("completion")).strip() != last.text.strip())


def _closing_reply(row: Row) -> Message | None:
    with row.peeking():
        turns = message_reader.conversation_in(row, *_CONVERSATION) if row.has(*_CONVERSATION) else []
    return turns[-1] if turns and turns[-1].role == "assistant" else None


def _has_samples(row: Row) -> bool:
    return isinstance(row.peek_cell("unfinished"), list) and bool(row.peek_cell("completions"))


def _check_columns_for_generated_row(row: Row) -> None:
    """Drops or refuses `columns` mappings that do not fit a row written by `generate` or `predict`. A checkpoint
    or a config may bring mappings that were meant for the original file."""
    if _has_samples(row) and not row.maps("unfinished"):
        if row.has_column("row") and row.has_column("prompt"):  # `generate` has written all that the model saw.
            row.unmap(*_LISTS, *_SINGLE, *Spellings.PROMPT_FIELDS)
        for field in filter(row.maps, (*_LISTS, *_SINGLE)):
            if row.column_of(field) != "completions":
                raise BadRow(
                    field,
                    f"the row has sampled `completions`, but columns takes its answers from '{row.column_of(field)}'. "
                    "Give --data.columns null to use the samples, or add `unfinished: unfinished` to columns to keep "
                    "to those.",
                )
    mapped = filter(row.maps, Spellings.SCORES)
    row.unmap(*[field for field in mapped if not row.has(field) and row.has_column(f"input_{row.column_of(field)}")])


def _is_list(row: Row) -> bool:
    """Whether the row lists its answers. Beside a completion or trajectory, `answers` is likely the gold answers."""
    mapped = [field for field in (*_LISTS, *_SINGLE, *_CONVERSATION) if row.maps(field) and row.has(field)]
    if any(field in _LISTS for field in mapped):
        return True
    if any(field in _SINGLE for field in mapped):
        return False
    return row.has("completions") or (row.has(*_LISTS) and not row.has(*_SINGLE) and not _closing_reply(row))


def _items(row: Row) -> dict[str, Row]:
    """Returns each item of the list of answers as a `Row`, under the name that error messages use for it."""
    field = row.require(*_LISTS)[0]
    items = row.items(field)
    if not items:
        raise BadRow(field, "the list is empty. Give it an answer, or remove the row.")
    return {
        f"{field}[{at}]": row.within(field, item if isinstance(item, dict) else {"completion": item})
        for at, item in enumerate(items)
    }


def _listed_answers(row: Row, items: dict[str, Row], verbatim: bool) -> PromptAndReplies:
    return _prompt_and_replies(row, {name: _nested_side(name, item) for name, item in items.items()}, verbatim)


def _single_answer(row: Row, items: dict[str, Row], verbatim: bool) -> PromptAndReplies:
    return _prompt_and_replies(row, {"completion": message_reader.read_text_or_messages(row, *_SINGLE)}, verbatim)


def _trajectory(row: Row, items: dict[str, Row], verbatim: bool) -> PromptAndReplies:
    if not row.has(*_CONVERSATION, *Spellings.OTHER_CONVERSATION):
        raise BadRow(
            "completions",
            f"the row has no answers. Columns found: {row.column_names()}. Name their column with --data.columns: "
            "'{completions: COLUMN}' for a list, '{completion: COLUMN}' for one answer, or '{messages: COLUMN}' for a "
            "trajectory.",
        )
    turns = up_to_last_reply("messages", read_conversation(row))
    first = next(at for at, turn in enumerate(turns) if turn.role == "assistant")
    prompt, rest = turns[:first], turns[first:]
    if row.has("prompt") and not any(turn.role == "user" for turn in prompt):
        prompt = prompt + as_turns(message_reader.read_text_or_messages(row, "prompt"), "user")
    return prompt, [rest[0] if len(rest) == 1 and rest[0].weight else rest]


_SHAPES = (Shape(_listed_answers, _is_list), Shape(_single_answer, has_completion), Shape(_trajectory))


def _prompt_and_replies(row: Row, sides: dict[str, Side], verbatim: bool) -> PromptAndReplies:
    turns = {name: as_turns(side, "assistant") for name, side in sides.items()}
    are_continuations = all(side and side[0].role == "assistant" for side in turns.values())
    if are_continuations and any(len(side) > 1 for side in turns.values()):
        return prompt_before(row, [up_to_last_reply(name, side) for name, side in turns.items()], verbatim)
    return split_sides(row, sides, verbatim)


def _nested_side(name: str, item: Row) -> Side:
    try:
        assume_text(item, is_item=True)
        if (weight := next(filter(item.has, Spellings.WEIGHT), None)) and item.number(weight) != 1:
            raise BadRow(
                "", f"it has a {weight} of its own. A group has one weight, so remove the answers to leave out."
            )
        if item.has("role") or item.has("from"):
            scores = {item.spelling(item.column_of(field)) for field in Spellings.SCORES}
            return message_reader.as_messages(
                item, "", [{key: item.cell(key) for key in item.cells if key not in scores}]
            )
        if parts := {key: item.get(key) for key in (*CALL_KEYS, "reasoning_content") if item.has(key)}:
            text = item.get(*_NESTED_TEXT)
            return message_reader.as_messages(item, "", [{"role": "assistant", "content": text, **parts}])
        return message_reader.read_text_or_messages(item, *_NESTED_TEXT)
    except BadRow as error:
        raise BadRow(name, error.args[1]) from None


def through_first_user_turn(prompt: list[Message], reply: Reply) -> list[Message]:
    """Returns the prompt or, if it has no user turn, the conversation up to the reply to the first user turn."""
    opening = list(prompt)
    for turn in reply if isinstance(reply, list) else ():
        if turn.role == "assistant" and any(earlier.role == "user" for earlier in opening):
            break
        opening.append(turn)
    return opening


def _scores(row: Row, items: dict[str, Row], may_lack: bool) -> list[float] | None:
    direct, nested = Spellings.LIST_SCORES if items else Spellings.SCORE, list(items.values())
    found = [(field, False) for field in Spellings.SCORES if (field in direct or row.maps(field)) and row.has(field)]
    found += [
        (field, True)
        for field in Spellings.SCORES
        if (field in Spellings.SCORE or row.maps(field)) and any(item.has(field) for item in nested)
    ]
    if mapped := [field for field in Spellings.SCORES if row.maps(field)]:
        chosen = [(field, is_nested) for field, is_nested in found if field in mapped]
        if not chosen and any(row.has_column(row.column_of(field)) for field in mapped):
            raise BadRow(mapped[0], "its value is missing. Give every answer a score, or remove the row.")
        found = chosen or found
    found = [entry for entry in found if entry[0] != "reward_score"] or found  # verl's is read if there is no other.
    if len(found) > 1:
        names = list(dict.fromkeys(field for field, _ in found))
        raise BadRow(
            names[0],
            f"the row has several score fields ({', '.join(names)}). "
            f"Choose one, as in --data.columns '{{{names[0]}: {row.column_of(names[0])}}}'.",
        )
    if not found:
        blank = [field for field in direct if row.spelling(field)]
        blank += [field for field in Spellings.SCORE for item in nested if item.spelling(field)]
        if blank:
            raise BadRow(blank[0], _NO_SCORE)
        if may_lack:
            return None
        raise BadRow(
            direct[0],
            f"the score is missing. Columns found: {row.column_names()}. If another column "
            f"holds it, give --data.columns '{{{direct[0]}: COLUMN}}'. If the answers are listed best first, give "
            "--data.ordered true.",
        )

    ((field, is_nested),) = found
    if is_nested:
        cells = {f"{name}.{field}": item.get(field) for name, item in items.items()}
    elif items:
        cells = {f"{field}[{at}]": cell for at, cell in enumerate(_one_for_each(row, field, len(items)))}
    else:
        cells = {field: row.get(field)}
    scores = [_score(row, name, cell) for name, cell in cells.items()]
    return [_Rank(-score) for score in scores] if field in ("rank", "ranks") else scores


def _score(row: Row, name: str, cell: Any) -> float:
    if cell is None:
        raise BadRow(name, _NO_SCORE)
    return row.as_number(name, cell)


def _one_for_each(row: Row, field: str, count: int) -> list[Any]:
    cells = row.items(field)
    if len(cells) != count:
        raise BadRow(field, f"the lists differ in length: it has {len(cells)} entries for {count} answers.")
    return cells


def _group_name(row: Row, column: str) -> str:
    """Returns the row's value in the `group_by` column. A table's `7` and JSON's 7 or 7.0 name the same group."""
    value = row.cell(column)
    if value is None or value == "":
        problem = "its value is missing" if row.has_column(column) else f"there is no column {brief(column)}"
        raise BadRow(
            "group_by",
            f"{problem}. Columns found: {row.column_names()}. Name the one that tells the groups apart with "
            "--data.group_by, or give null to group by prompt.",
        )
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return written(value).strip() if isinstance(value, str | float) else json.dumps(value, sort_keys=True)


class Feedback(NamedTuple):
    """A prompt and one reply, labelled good or bad."""

    prompt: str | list[MessageDict]
    """Everything before the reply."""
    reply: Any
    """A string or a message. If `trajectories` were asked for, it may be a list of turns."""
    is_good: bool | None
    """Whether the reply is labelled good, or None if the label was not asked for."""
    tools: Tools
    prompt_text: str
    """The prompt as one string, whichever way it was spelled, for `Example.prompt`."""


def read_feedback(row: Row, labelled: bool = True, verbatim: bool = False, trajectories: bool = False) -> Feedback:
    """Reads a row in any format that `FeedbackDM` takes. The reply is the last turn.

    With `trajectories`, the reply is the whole completion or, of a conversation, all that follows the last user turn.
    """
    assume_text(row)
    field, side = _feedback_reply(row, is_predicted=not labelled)
    given, (reply,) = split_sides(row, {field: side}, verbatim)
    if trajectories and isinstance(side, list) and isinstance(given, list):
        asked = max((at for at, turn in enumerate(side) if turn.role == "user"), default=-1)
        is_completion = field == "completion" and side[0].role == "assistant"
        if len(turns := side if is_completion else side[asked + 1 :]) > 1 and turns[0].role == "assistant":
            given, reply = given[: 1 - len(turns)], turns
    prompt, tools, prompt_text, (reply,) = in_context(row, given, [reply])
    if (
        labelled
        and is_from_generate(row)
        and isinstance(reply, str)
        and reply not in (row.peek("completions") or [reply])
    ):
        row.doubt(
            "it has a reply of its own beside the sampled `completions`, and its label may be for either. Give "
            "--data.columns '{completion: completions.0}' for the sample, or '{completions: null}' for its own."
        )
    is_good = as_boolean(row.require(*Spellings.THUMB)[0], row.label(*Spellings.THUMB)) if labelled else None
    return Feedback(as_dicts(prompt), as_dicts(with_end(row, reply)), is_good, tools, prompt_text.answered([reply]))


def _feedback_reply(row: Row, is_predicted: bool) -> tuple[str, Side]:
    """Returns the field that holds the reply, and its value. The reply may be the only item of `completions`."""
    is_sample = (is_predicted and _has_samples(row)) or not row.has(*_SINGLE, *_CONVERSATION)
    if is_sample and row.has("completions") and len(items := _items(row)) == 1:
        return "completion", _nested_side(*items.popitem())
    if has_completion(row) or not row.has(*Spellings.CONVERSATION, *Spellings.OTHER_CONVERSATION):
        return "completion", message_reader.read_text_or_messages(row, *Spellings.COMPLETION)
    turns = read_conversation(row)
    if not any(turn.role == "user" for turn in turns) and not row.has("prompt"):
        raise BadRow("messages", "the conversation has no user turn, so its reply answers nothing. Add the prompt.")
    return "messages", turns


def read_prompt(row: Row, verbatim: bool = False, trajectories: bool = False) -> Prompt:
    """Reads the prompt of a pair, a group or a labelled reply. Any replies serve only to find where it ends.

    A conversation loses its last reply. With `trajectories`, one that has ended or been scored loses all its replies.
    """
    _check_columns_for_generated_row(row)
    open_response(row)
    sides = {} if _has_samples(row) else present_sides(row)
    row.get("rejected_images")  # They belong to a reply, and not to the prompt.
    if found := split_sides(row, sides, verbatim) if sides else _prompt_and_completions(row, verbatim):
        prompt, replies = found
    else:
        prompt = whole = split_sides(row, {}, verbatim)[0]
        if isinstance(prompt, list) and prompt and trajectories and not row.has("prompt"):
            has_ended = prompt[-1].role == "assistant" or row.has(*Spellings.SCORES)
            prompt = through_first_user_turn([], prompt) if has_ended else prompt
        while isinstance(prompt, list) and prompt and prompt[-1].role == "assistant" and not row.has("prompt"):
            prompt = prompt[:-1]
        prompt, replies = continued(row, prompt), [whole[len(prompt) :]]
    prompt, tools, *_ = in_context(row, prompt, replies)
    return Prompt(as_dicts(prompt), tools)
