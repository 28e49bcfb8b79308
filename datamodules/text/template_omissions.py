"""Finds what a chat template silently leaves out of a rendering, and rewrites that content as plain text."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from datamodules.core.errors import BadRow
from datamodules.formats.message_parts import Tools
from datamodules.formats.message_types import Message
from datamodules.text.chat_template import turn
from datamodules.text.rendered_content_check import lacks, leaves, statements
from datamodules.text.reply_masks import Template


def check_printed(template: Template, messages: list[Message], tools: Tools, text: str, trained: list[int]) -> None:
    """Raises `BadRow` if a turn's text or a call is missing from `text`. Lesser omissions are noted."""
    if (missing := first_unprinted(template, messages, tools, text, trained)) is not None:
        raise BadRow(
            "",
            f"the chat template leaves out {missing}, so the model would not see it. Give a template that prints it, "
            "with --data.chat_template FILE.",
        )
    replies = set(trained)
    for at, message in enumerate(messages):
        if message.name and lacks(text, message.name):
            template.notes.add("name_left_out_by_template")
        is_context = message.role == "assistant" and at not in replies
        if is_context and message.reasoning and lacks(text, message.reasoning.text.strip()):
            template.notes.add("earlier_reasoning_left_out_by_template")
    if tools and any(lacks(text, said) for said in leaves(tools, with_keys=False) if said not in _SCHEMA_WORDS):
        template.notes.add("part_of_a_tool_left_out_by_template")


_SCHEMA_WORDS = {"function", "object", "array", "string", "integer", "number", "boolean", "null", "dict"}


def first_unprinted(
    template: Template, messages: list[Message], tools: Tools, text: str, trained: list[int]
) -> str | None:
    """Describes the first thing that `text` lacks. A trained turn may instead be in the sequence that ends with it."""
    cursor = 0
    for at, message in enumerate(messages):
        for said in statements(message):
            if (found := text.find(said, cursor)) >= 0:
                cursor = found
            elif lacks(text, said) and (at not in trained or lacks(template.render(messages[: at + 1], tools), said)):
                return f"the text {said[:40]!r} of a turn of the {message.role}"
    names = [str(tool["function"].get("name", "")) for tool in tools or () if isinstance(tool.get("function"), dict)]
    return next((f"the tool {name!r}" for name in names if lacks(text, name)), None)


class Rewritten(NamedTuple):
    """Conversations and tools as rewritten for a template, with notes of what was changed."""

    conversations: list[list[Message]]
    tools: Tools
    notes: set[str]


def printable_form(
    template: Template,
    conversations: list[list[Message]],
    tools: Tools,
    escaped: Callable[[Rewritten], Rewritten],
    trained_in: Callable[[list[Message]], list[int]],
) -> Rewritten:
    """The least rewritten form that the template prints in full. All conversations get the same rewriting.

    If no form is printed in full, this gives the first, whose rendering then says what is wrong.
    """
    uses_tools = bool(tools) or any(m.calls or m.role == "tool" for turns in conversations for m in turns)
    has_later_system = any(message.role == "system" for turns in conversations for message in turns[1:])
    if uses_tools and template.has_tools:
        conversations = [_with_named_results(turns) for turns in conversations]
    tools_as_text = [False, True] if uses_tools and template.has_tools else [uses_tools]
    choices = [(as_text, joins) for as_text in tools_as_text for joins in (False, True)[: 1 + has_later_system]]
    first = escaped(_rewritten(template, conversations, tools, *choices[0]))
    for number, choice in enumerate(choices if len(choices) > 1 else ()):
        form = escaped(_rewritten(template, conversations, tools, *choice)) if number else first
        with suppress(BadRow):
            if all(_is_printed(template, turns, form.tools, trained_in(turns)) for turns in form.conversations):
                return form
    return first


def _with_named_results(messages: list[Message]) -> list[Message]:
    """If two functions' calls have one id, names the results. A template would look up the last call with that id."""
    calls = {(call.id, call.name) for message in messages for call in message.calls}
    if len(calls) == len(dict(calls)):
        return messages
    named: list[Message] = []
    latest: dict[Any, str] = {}
    for message in messages:
        latest |= {call.id: call.name for call in message.calls if call.id}
        name = latest.get(message.call_id)
        named.append(replace(message, name=message.name or name) if name else message)
    return named


def _is_printed(template: Template, messages: list[Message], tools: Tools, trained: list[int]) -> bool:
    """Whether the template prints every text and call. Each gets a unique word, as turns often repeat content."""
    marked = [_with_unique_words(message, f"qzx{at}q") for at, message in enumerate(messages)]
    text = template.render(marked, tools, generate=not trained)
    return first_unprinted(template, marked, tools, text, trained) is None


def _with_unique_words(message: Message, word: str) -> Message:
    if message.text.strip():
        message = message.with_text(f"{message.text} {word}t")
    calls = [
        replace(call, arguments={**call.arguments, "qzx": f"{word}{at}c"}) for at, call in enumerate(message.calls)
    ]
    return message.with_calls(calls) if calls else message


def _rewritten(
    template: Template, conversations: list[list[Message]], tools: Tools, tools_as_text: bool, joins_system: bool
) -> Rewritten:
    notes = set()
    if joins_system:
        notes.add("later_system_turn_written_as_text")
        conversations = [_without_later_system(turns) for turns in conversations]
    if tools_as_text:
        notes.add("tools_written_as_text")
        conversations, tools = [_tools_as_text(turns, tools) for turns in conversations], None
    if not template.has_system and any(len(turns) > 1 and turns[0].role == "system" for turns in conversations):
        notes.add("system_turn_joined_to_user_turn")
        conversations = [_system_as_user(turns[:1], turns[1:]) for turns in conversations]
    return Rewritten(conversations, tools, notes)


def _joined(first: Message, second: Message, role: str) -> Message:
    return replace(second.with_text(f"{first.text}\n\n{second.text}"), role=role)


def _system_as_user(system: list[Message], rest: list[Message]) -> list[Message]:
    if not system or system[0].role != "system":
        return system + rest
    if rest and rest[0].role != "assistant":
        return [_joined(system[0], rest[0], rest[0].role), *rest[1:]]
    return [replace(system[0], role="user"), *rest]


def _without_later_system(messages: list[Message]) -> list[Message]:
    """Merges each later system turn into the opening one or an adjacent user turn, or else makes it a user turn."""
    rewritten, was_system = messages[:1], False
    for message in messages[1:]:
        is_system, before = message.role == "system", rewritten[-1].role
        if (is_system and before in ("system", "user")) or (was_system and before == message.role == "user"):
            rewritten[-1] = _joined(rewritten[-1], message, before)
        else:
            rewritten.append(replace(message, role="user") if is_system else message)
        was_system = is_system
    return rewritten


def _tools_as_text(messages: list[Message], tools: Tools) -> list[Message]:
    rewritten: list[Message] = []
    for message in messages:
        if message.role == "tool":
            text = f"<tool_response>\n{message.text}\n</tool_response>"
            if rewritten and rewritten[-1].role == "user":
                text = f"{rewritten.pop().text}\n{text}"
            rewritten.append(turn("user", text))
        else:
            calls = [f"<tool_call>\n{call.as_json()}\n</tool_call>" for call in message.calls]
            rewritten.append(message.with_calls(()).with_text("\n".join(filter(None, [message.text, *calls]))))
    if tools:
        listing = "You may call these tools:\n" + "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        if rewritten and rewritten[0].role == "system":
            listing = f"{rewritten.pop(0).text}\n\n{listing}"
        rewritten.insert(0, turn("system", listing))
    return rewritten
