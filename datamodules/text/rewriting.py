"""Rewrites as plain text whatever a chat template would refuse or silently leave out."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from datamodules.core.errors import BadRow
from datamodules.formats.messages import Message, Tools
from datamodules.sources.row import CORRECTED
from datamodules.text.completeness import first_unprinted
from datamodules.text.template import Template, split_reasoning, turn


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
    uses_tools = bool(tools) or any("tool_calls" in m or m["role"] == "tool" for own in conversations for m in own)
    has_later_system = any(message["role"] == "system" for own in conversations for message in own[1:])
    if uses_tools and template.has_tools:
        conversations = [_with_named_results(own) for own in conversations]
    tools_as_text = [False, True] if uses_tools and template.has_tools else [uses_tools]
    choices = [(as_text, joins) for as_text in tools_as_text for joins in (False, True)[: 1 + has_later_system]]
    first = escaped(_rewritten(template, conversations, tools, *choices[0]))
    for number, choice in enumerate(choices if len(choices) > 1 else ()):
        form = escaped(_rewritten(template, conversations, tools, *choice)) if number else first
        with suppress(BadRow):
            if all(_is_printed(template, own, form.tools, trained_in(own)) for own in form.conversations):
                form.notes.update([CORRECTED] * bool(number))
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
        conversations = [_without_later_system(own) for own in conversations]
    if tools_as_text:
        notes.add("tools_written_as_text")
        conversations, tools = [_tools_as_text(own, tools) for own in conversations], None
    if not template.has_system and any(len(own) > 1 and own[0]["role"] == "system" for own in conversations):
        notes.add("system_turn_joined_to_user_turn")
        conversations = [_system_as_user(own[:1], own[1:]) for own in conversations]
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
        return json.dumps(value, ensure_ascii=False)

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
