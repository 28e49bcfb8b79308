"""Templates silently leave out what they lack. This finds what is missing from a rendering, and rewrites it as text."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from datamodules.core.errors import BadRow
from datamodules.formats.message_parts import UNPARSED, Tools, with_calls_as_written
from datamodules.formats.messages import Message
from datamodules.text.template import Template, split_reasoning, turn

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
        yield from (said for said in _leaves(call["function"]["arguments"], with_keys=True) if said != UNPARSED)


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


class Rewritten(NamedTuple):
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
    uses_tools = bool(tools) or any("tool_calls" in m or m["role"] == "tool" for turns in conversations for m in turns)
    has_later_system = any(message["role"] == "system" for turns in conversations for message in turns[1:])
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
    calls = {(call.get("id"), call["function"]["name"]) for m in messages for call in m.get("tool_calls", ())}
    if len(calls) == len(dict(calls)):
        return messages
    named: list[Message] = []
    latest: dict[Any, str] = {}
    for message in messages:
        latest |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ()) if "id" in call}
        name = latest.get(message.get("tool_call_id"))
        named.append({"name": name, **message} if name else message)
    return named


def _is_printed(template: Template, messages: list[Message], tools: Tools, trained: list[int]) -> bool:
    """Every text and call gets a word of its own for this, because theirs often stand in another turn too."""
    marked = [_with_own_words(message, f"qzx{at}q") for at, message in enumerate(messages)]
    text = template.render(marked, tools, generate=not trained)
    return first_unprinted(template, marked, tools, text, trained) is None


def _with_own_words(message: Message, word: str) -> Message:
    marked = dict(message)
    if split_reasoning(message)[1].strip():
        marked["content"] += f" {word}t"
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [
            {
                **call,
                "function": {**call["function"], "arguments": {**call["function"]["arguments"], "qzx": f"{word}{at}c"}},
            }
            for at, call in enumerate(calls)
        ]
    return marked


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
    if not template.has_system and any(len(turns) > 1 and turns[0]["role"] == "system" for turns in conversations):
        notes.add("system_turn_joined_to_user_turn")
        conversations = [_system_as_user(turns[:1], turns[1:]) for turns in conversations]
    return Rewritten(conversations, tools, notes)


def _joined(first: Message, second: Message, role: str) -> Message:
    return {**second, "role": role, "content": f"{first['content']}\n\n{second['content']}"}


def _system_as_user(system: list[Message], rest: list[Message]) -> list[Message]:
    if not system or system[0]["role"] != "system":
        return system + rest
    if rest and rest[0]["role"] != "assistant":
        return [_joined(system[0], rest[0], rest[0]["role"]), *rest[1:]]
    return [{**system[0], "role": "user"}, *rest]


def _without_later_system(messages: list[Message]) -> list[Message]:
    """A later system turn joins the opening one or a user turn beside it, or else becomes a user turn."""
    rewritten, was_system = messages[:1], False
    for message in messages[1:]:
        is_system, before = message["role"] == "system", rewritten[-1]["role"]
        if (is_system and before in ("system", "user")) or (was_system and before == message["role"] == "user"):
            rewritten[-1] = _joined(rewritten[-1], message, before)
        else:
            rewritten.append({**message, "role": "user"} if is_system else message)
        was_system = is_system
    return rewritten


def _tools_as_text(messages: list[Message], tools: Tools) -> list[Message]:
    def dump(value: Any) -> str:
        return with_calls_as_written(json.dumps(value, ensure_ascii=False))

    rewritten: list[Message] = []
    for message in messages:
        calls = [f"<tool_call>\n{dump(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
        plain = {key: value for key, value in message.items() if key != "tool_calls"}
        plain["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if message["role"] == "tool":
            plain = turn("user", f"<tool_response>\n{message['content']}\n</tool_response>")
            if rewritten and rewritten[-1]["role"] == "user":
                plain["content"] = f"{rewritten.pop()['content']}\n{plain['content']}"
        rewritten.append(plain)
    if tools:
        listing = "You may call these tools:\n" + "\n".join(map(dump, tools))
        if rewritten and rewritten[0]["role"] == "system":
            listing = f"{rewritten.pop(0)['content']}\n\n{listing}"
        rewritten.insert(0, turn("system", listing))
    return rewritten
