"""Reads a row's prompt, with its context from other columns: passages, earlier turns, a system turn and tools."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from datamodules.core.errors import BadRow
from datamodules.formats import message_reader
from datamodules.formats.column_names import Spellings, names_media
from datamodules.formats.images import conversation_with_images
from datamodules.formats.message_parts import TEXT_ONLY, Keys, Tools, as_tools, read_content
from datamodules.formats.message_types import (
    Message,
    MessageDict,
    PromptText,
    as_dicts,
    as_turns,
    as_typed,
    plain_text,
)
from datamodules.sources.cell_values import brief, column_key
from datamodules.sources.row import Row

Content = str | list[Message]
FILL_IN_PROMPTS = "Give every row its prompt, also where it is that of the row above."
_TURNS_AS_TEXT = re.compile(r"""\[\{["'](role|from)["']: ?["']""")
_PARTS_AS_TEXT = re.compile(r"""\[\{["'](text|type)["']:|\{["']parts["']:""")


class Prompt(NamedTuple):
    """What a language model is asked to answer."""

    content: str | list[MessageDict]
    tools: Tools = None
    ids: list[int] | None = None
    """The prompt's tokens, if the row has them. `content` is then only for people to read."""


class InContext(NamedTuple):
    """A prompt together with the context from the row's other columns, as `with_context` returns it."""

    prompt: str | list[MessageDict]
    tools: Tools
    prompt_text: str
    """The prompt as one string, whichever way it was spelled and less any `system` column, for `Example.prompt`."""


def has_prompt(row: Row) -> bool:
    return row.has(*Spellings.PROMPT, "instruction", *Spellings.OTHER_PROMPT) or is_conversation(row, "context")


def read_prompt_field(row: Row, *fields: str) -> Content:
    """Reads the prompt from the first of the fields, from Alpaca's `instruction` and `input`, or a rarer column."""
    if row.peek("instruction") is not None and not row.has(*(field for field in fields if field != "input")):
        return row.text("instruction") + (f"\n\n{row.text('input')}" if row.has("input") else "")
    if not row.has(*fields):
        others = (*Spellings.OTHER_PROMPT, *["context"] * is_conversation(row, "context"))
        fields = others if row.has(*others) else fields
    return message_reader.read_text_or_messages(row, *fields)


def with_context(row: Row, prompt: str | list[MessageDict]) -> InContext:
    """Adds the row's passages, history, system turn, tools and images to a prompt, unless it already has them."""
    whole, tools, text, _ = in_context(row, as_typed(prompt))
    return InContext(as_dicts(whole), tools, text)


def in_context(row: Row, prompt: Content, replies: Sequence[Any] = ()) -> tuple[Content, Tools, PromptText, list[Any]]:
    """Adds the row's context to a prompt, as `with_context` does, but takes and returns typed messages.

    It also returns the `replies`, because a trajectory may have a place for an image in a later turn.
    """
    tools = as_tools(row, "input.tools", row.get("input.tools")) if _has_nested_tools(row) else None
    text = None
    if row.mentions(*Spellings.CONTEXT):
        for passage in _passages(row, asked_text(prompt)):
            prompt = _with_passage(prompt, passage)
        prompt = _with_history(row, prompt)
        text, prompt, variables = plain_text(prompt), _with_system(row, prompt), _template_variables(row)
        tools = tools or _tools(row) or as_tools(row, "chat_template_kwargs", variables.pop("tools", None) or [])
        if variables:
            prompt = [replace(turn, template_kwargs=variables) for turn in as_turns(prompt, "user")]
    with_images, replies = conversation_with_images(row, prompt, replies)
    if with_images != prompt:
        text, prompt = None, with_images
    _refuse_media(row)
    turns = as_turns(prompt, "user")
    if not any(turn.role == "user" and turn.text.strip() for turn in turns):
        if row.is_from_table and is_blank_prompt(turns):  # Tables often give a prompt only on its first row.
            raise BadRow("prompt", f"it is blank. {FILL_IN_PROMPTS}")
        row.note("empty_prompt")
    return prompt, tools, PromptText(plain_text(prompt) if text is None else text, turns, tools=tools), replies


def is_blank_prompt(turns: list[Message]) -> bool:
    requests = [turn.text.strip() for turn in turns if turn.role == "user"]
    return bool(requests) and not any(requests)


def prompt_as_text(row: Row) -> str:
    """Returns the prompt as text, for a task with no chat template. Earlier turns are prefixed with their roles."""
    field = "context" if row.peek("prompt") is None and is_conversation(row, "context") else "prompt"
    if not is_conversation(row, field):
        return row.text(field)
    *earlier, last = turns = message_reader.conversation_in(row, field)
    return PromptText("\n\n".join([*map(_with_role, earlier), last.as_text()]), turns)


def _with_role(turn: Message) -> str:
    return f"{turn.role.capitalize()}: {turn.as_text()}"


def as_plain_texts(answer: dict[str, Any]) -> dict[str, Any]:
    """Turns `prompt` and `completion` into strings, a line per turn, for a task that formats its own text.

    A system turn becomes the row's `system`. Anything that is neither a string nor a list of turns is left as it is.
    """

    def is_turns(value: Any) -> bool:
        return isinstance(value, list) and all(
            isinstance(turn, dict) and "role" in turn and isinstance(turn.get("content"), str | None) for turn in value
        )

    plain, prompt, completion = dict(answer), answer["prompt"], answer["completion"]
    if is_turns(prompt):
        turns = as_typed(prompt)
        if _system_turns(turns):
            plain["system"] = turns.pop(0).text
        plain["prompt"] = "".join(f"{turn.as_text()}\n" for turn in turns)
    if is_turns(completion):
        plain["completion"] = "\n".join(map(Message.as_text, as_typed(completion)))
    return plain


def context_as_text(row: Row, text: str) -> str:
    """Returns what `with_context` would add to a prompt, as text to put before it, for a task with no template.

    Call it after the task has read its fields from the row. `text` is the text of those fields.
    """
    if not text.strip():
        row.note("empty_prompt")
    _refuse_media(row)
    if not row.mentions(*Spellings.CONTEXT):
        return ""
    turns = _history(row)
    turns = [] if _in_order([turn.text.strip() for turn in turns], text) else turns
    history = list(map(_with_role, turns))
    tools = [json.dumps(tool, ensure_ascii=False) for tool in _tools(row) or ()]
    system = _system(row)[0]
    parts = [*[system] * (not holds(text, system)), *tools, *history, *_passages(row, text)]
    return "".join(f"{part}\n\n" for part in parts)


def asked_text(prompt: Content) -> str:
    """Returns the text of all turns but the assistant's. A passage that only a reply quotes was never in the prompt."""
    return plain_text([turn for turn in as_turns(prompt, "user") if turn.role != "assistant"])


def holds(whole: str, part: str) -> bool:
    """Whether `part` occurs in `whole` as whole words, and not inside a longer word or number."""
    part, at = part.strip(), -1
    while part and (at := whole.find(part, at + 1)) >= 0:
        edges = whole[at - 1 : at] + part[0], part[-1] + whole[at + len(part) : at + len(part) + 1]
        if not any(len(edge) == 2 and edge.isalnum() and edge.isascii() for edge in edges):
            return True
    return not part


def continued(row: Row, prompt: Content, replies: Iterable[str] = ()) -> Content:
    """Returns a prompt column's value. A last assistant turn is marked as a prefill, which the reply continues.

    If that turn is a copy of one of the `replies`, the column holds a whole conversation, and the turn is removed.
    """
    if isinstance(prompt, str) or not prompt or prompt[-1].role != "assistant" or prompt[-1].calls:
        return prompt
    if prompt[-1].text.strip() in map(str.strip, replies):
        return prompt[:-1]
    if not row.has("prompt", "input") and row.has(*Spellings.CONVERSATION):
        raise BadRow(
            row.locate(*Spellings.CONVERSATION)[0],
            "the conversation ends in a reply, and the row has another beside it. If that one goes on from it, give "
            "the conversation's column as the prompt, with --data.columns '{prompt: COLUMN}'.",
        )
    row.note("reply_continues_the_prompt")
    return [*prompt[:-1], replace(prompt[-1], continued=True)]


def _refuse_media(row: Row) -> None:
    for field in map(column_key, filter(names_media, (*row.cells, *row.rules.mapped, *row.rules.defaults))):
        if isinstance(row.optional(field)[1], str | list | dict) and not row.was_read(field):
            problem = TEXT_ONLY
            if row.rules.images != "refuse" and field.startswith(("img", "image_", "picture", "photo")):
                problem = f"If it holds the row's images, give --data.columns '{{images: {field}}}'."
            elif "image" in field and (row.was_read("images") or row.was_read("image")):
                problem = "This task reads a row's images from one column, and the row has another."
            raise BadRow(field, f"{problem} To train without it, give --data.columns '{{{field}: null}}'.")


def _has_nested_tools(row: Row) -> bool:
    return isinstance(row.peek("input"), dict) and row.has("input.tools")


def is_conversation(row: Row, field: str) -> bool:
    value = row.peek(field)
    if row.is_from_table and isinstance(value, str) and _TURNS_AS_TEXT.match(value):
        return True
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool({"role", "from"} & first.keys())


def _passages(row: Row, prompt: str) -> list[str]:
    """Returns Alpaca's `input` and Dolly's `context`, where they are text that the prompt lacks."""
    passages = []
    for field in Spellings.PASSAGES:
        value = row.optional(field)[1]
        if value is None or row.was_read(field) or is_conversation(row, field):
            continue
        if isinstance(value, dict) and "messages" in value:
            continue
        row.get(field)
        for item in value if isinstance(value, list) else [value]:
            text = item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
            if item is not None and not holds(prompt, text):
                row.note(f"{field}_added_to_the_prompt")
                passages.append(text)
    return passages


def _with_passage(prompt: Any, passage: str) -> Any:
    """Adds a passage to the first user turn, since every reply may depend on it."""
    if isinstance(prompt, str):
        return f"{prompt}\n\n{passage}" if prompt.strip() else passage
    for at, turn in enumerate(prompt):
        if turn.role == "user":
            return [*prompt[:at], turn.with_text(_with_passage(turn.text, passage)), *prompt[at + 1 :]]
    system = _system_turns(prompt)
    return [*system, Message.of("user", passage), *prompt[len(system) :]]


def _system_turns(turns: list[Message]) -> list[Message]:
    return [turn for turn in turns[:1] if turn.role == "system"]


def _with_history(row: Row, prompt: Content) -> Content:
    turns = as_turns(prompt, "user")
    system, history = _system_turns(turns), _history(row)
    if system and _system_turns(history) == system:
        history = history[1:]
    said = [[turn.text.strip() for turn in conversation] for conversation in (history, turns[len(system) :])]
    if said[0] == said[1][: len(history)] or (
        isinstance(prompt, str) and len(history) > 1 and _in_order(said[0], prompt)
    ):
        return prompt
    row.note("history_added_to_the_prompt")
    return [
        *system,
        *(replace(turn, weight=0) if turn.role == "assistant" else turn for turn in history),
        *turns[len(system) :],
    ]


def _in_order(texts: list[str], whole: str) -> bool:
    at = 0
    return all((at := whole.find(text, at)) >= 0 for text in texts)


def _history(row: Row) -> list[Message]:
    """Reads earlier turns from `history`, as [user, assistant] pairs or messages, or from messages in `context`."""
    if is_conversation(row, "context") and row.optional("context")[1] and not row.was_read("context"):
        return message_reader.conversation_in(row, "context")
    value = row.optional("history")[1]
    if isinstance(value, str) and not value.lstrip().startswith(("[[", "[{", "[(")):
        return message_reader.parse_transcript(row.text("history")) or [Message.of("user", value)]
    if isinstance(value, list) and len(value) % 2 and all(isinstance(item, str) for item in value):
        return []  # An odd number of strings cannot be pairs, so the column is reported as unread.
    exchanges = row.items("history") if isinstance(value, list | str) else []
    if exchanges and isinstance(exchanges[0], dict):
        return message_reader.conversation_in(row, "history")
    if len(exchanges) % 2 == 0 and all(isinstance(item, str) for item in exchanges):
        exchanges = [exchanges[at : at + 2] for at in range(0, len(exchanges), 2)]
    turns = []
    for exchange in exchanges:
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRow("history", f'expected exchanges like ["question", "answer"], found {brief(exchange)}.')
        for role, said in zip(("user", "assistant"), exchange, strict=True):
            turns.append(Message.of(role, row.as_text("history", said)))
    return turns


def _system(row: Row) -> tuple[str, bool]:
    """Returns the system column's text, and whether that text came from the `defaults` option."""
    field, value = row.optional(*Spellings.SYSTEM)
    if value is None or (field == "instructions" and not isinstance(value, str)):
        return "", False
    is_default = not row.locate(field)[1]
    value = row.get(field)
    if isinstance(value, str) and row.is_from_table and _PARTS_AS_TEXT.match(value):
        value = row.parse(value, field)
    if isinstance(value, dict) and value.keys() & {"parts", "content"}:
        wrapper = Keys(row, field, value)
        value = wrapper.take("parts", "content")
        wrapper.finish("role")
    if field == "instructions":  # In some files these are for the people who labelled the rows.
        row.note("instructions_used_as_the_system_turn")
    return read_content(row, field, value).text, is_default


def _with_system(row: Row, prompt: Content) -> Content:
    (text, is_default), turns = _system(row), as_turns(prompt, "user")
    if not text.strip():
        return prompt
    if not _system_turns(turns):
        return [Message.of("system", text), *turns]
    if is_default or holds(turns[0].text, text):
        return prompt
    row.note("system_column_joined_to_system_turn")
    return [turns[0].with_text("\n\n".join(filter(None, [text, turns[0].text]))), *turns[1:]]


def _tools(row: Row) -> Tools:
    field, value = row.optional(*Spellings.TOOLS)
    are_names = isinstance(value, list) and all(isinstance(item, str) and "{" not in item for item in value)
    if value is None or (are_names and field != "tools"):
        return None
    return as_tools(row, field, row.get(field))


def _template_variables(row: Row) -> dict[str, Any]:
    field, value = row.optional("chat_template_kwargs")
    if value is None:
        return {}
    return {name: item for name, item in Keys(row, field, row.get(field)).given.items() if item is not None}
