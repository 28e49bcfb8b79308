"""Checks that all which a conversation says is in its rendering, since templates silently leave out what they lack."""

import json
import re
from collections.abc import Iterator
from typing import Any

from datamodules.core.errors import BadRow
from datamodules.formats.messages import Message, Tools
from datamodules.text.template import Template, split_reasoning

_WORD = re.compile(r"(?<![/<|\w])\w+")
"""Words in tags, and switches such as `/no_think`, do not count, because a template may act on them and drop them."""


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
        if "name" in message and _lacks(text, message["name"]):
            template.notes.add("name_left_out_by_template")
        is_context = message["role"] == "assistant" and at not in replies
        if is_context and (reasoning := split_reasoning(message)[0]) and _lacks(text, reasoning):
            template.notes.add("earlier_reasoning_left_out_by_template")
    if tools and any(_lacks(text, said) for said in _leaves(tools, with_keys=False) if said not in _SCHEMA_WORDS):
        template.notes.add("part_of_a_tool_left_out_by_template")


_SCHEMA_WORDS = {"function", "object", "array", "string", "integer", "number", "boolean", "null", "dict"}


def first_unprinted(
    template: Template, messages: list[Message], tools: Tools, text: str, trained: list[int]
) -> str | None:
    """Describes the first thing that `text` lacks. A trained turn may instead be in the sequence that ends with it."""
    cursor = 0
    for at, message in enumerate(messages):
        for said in _statements(message):
            if (found := text.find(said, cursor)) >= 0:
                cursor = found
            elif _lacks(text, said) and (at not in trained or _lacks(template.render(messages[: at + 1], tools), said)):
                return f"the text {said[:40]!r} of a turn of the {message['role']}"
    names = [str(tool["function"].get("name", "")) for tool in tools or () if isinstance(tool.get("function"), dict)]
    return next((f"the tool {name!r}" for name in names if _lacks(text, name)), None)


def _statements(message: Message) -> Iterator[str]:
    yield (split_reasoning(message)[1] if message["role"] == "assistant" else message["content"]).strip()
    for call in message.get("tool_calls", ()):
        yield call["function"]["name"]
        yield from _leaves(call["function"]["arguments"], with_keys=True)


def _leaves(value: Any, with_keys: bool) -> Iterator[str]:
    """The strings and numbers in a JSON value. Templates spell true, false and null in their own ways."""
    if isinstance(value, dict):
        value = [*(value if with_keys else ()), *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item, with_keys)
    elif value is not None and not isinstance(value, bool):
        yield value if isinstance(value, str) else json.dumps(value)


def _lacks(text: str, said: str) -> bool:
    """A template may trim, quote or escape a text, so one that is not there as it is counts if all its words are."""
    if said in text:
        return False
    words, text = {*_WORD.findall(said.lower())}, text.lower()
    return any(word not in text and json.dumps(word)[1:-1] not in text for word in words)
