"""Reads the common spellings of conversations, and gives the one that chat templates take."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, Self

from datamodules.core.errors import BadRow
from datamodules.formats import spellings
from datamodules.formats.message_parts import TEXT_ONLY, Content, Keys, read_call, read_content, result_text
from datamodules.formats.spellings import Spellings
from datamodules.sources.cells import as_boolean, brief, column_key, comparable, holds_value
from datamodules.sources.row import Row

Message = dict[str, Any]
"""`role` and `content`, and perhaps `tool_calls`, `reasoning_content`, `name` and `tool_call_id`. Packlight's own
marks are `weight: 0` for a reply that is only context, and those in `MARKS`."""

MARKS = ("continued", "template_kwargs")
"""`continued` is on a prompt's last turn if the reply goes on from it. `template_kwargs` holds a row's own."""

_MESSAGES_AS_TEXT = re.compile(r"""\s*(\[)?\s*\{\s*(["'])(\w+)["']\s*:""")
_FIRST_KEYS = ("role", "from", "content", "messages")
_MESSAGE_BODY = re.compile(r"""["'](content|value|messages|tool_calls)["']\s*:""")
_MESSAGE_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(spellings.ROLES)})["']""")
_DECODED_STARTS = ("system\n", "user\n", "system\r\n", "user\r\n")
_DECODED_TURN = re.compile(r"(?:^|\n)(system|user|assistant|model)\r?\n")
_DECODED_END = re.compile(r"((assistant|model)\r?\n|\n(assistant|model))\s*(<think>\s*(</think>\s*)?)?$")
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


def read_messages(row: Row, *fields: str) -> list[Message]:
    """Reads a field that must hold a conversation, in any of the usual spellings."""
    field = row.require(*fields)[0]
    return as_messages(row, field, row.items(field))


def read_text_or_messages(row: Row, *fields: str) -> str | list[Message]:
    """A field that holds a string, one message or a conversation."""
    field, value = row.require(*fields)
    if isinstance(value, str) and (match := _MESSAGES_AS_TEXT.match(value)):
        # A reply may itself be JSON. So, outside a table, only a valid list of messages counts as a conversation.
        is_printed = match[2] == "'" and _MESSAGE_BODY.search(value) and _MESSAGE_ROLE.search(value)
        is_meant = is_printed or (
            row.is_from_table and match[3] in _FIRST_KEYS and (match[1] or _MESSAGE_BODY.search(value))
        )
        with suppress(*() if is_meant else (BadRow,)):
            parsed = row.parse(value, field)
            is_conversation = is_meant or (
                match[1] and _MESSAGE_ROLE.search(value.lower()) and as_messages(row, field, parsed)
            )
            value = parsed if is_conversation else value
    if isinstance(value, dict):
        if "messages" in value:
            wrapper = Keys(row, field, value)
            value = wrapper.take("messages")
            wrapper.finish(*["tools"] * (field == "input"))
        else:
            value = [value]
    return as_messages(row, field, value) if isinstance(value, list) else row.as_text(field, value)


def parse_transcript(text: str) -> list[Message]:
    """The turns of an hh-rlhf transcript. For any other text the list is empty."""
    before, *turns = _TRANSCRIPT_TURN.split("\n\n" + text.lstrip())
    if before or "Assistant" not in turns[::2]:
        return []
    said = zip(turns[::2], turns[1::2], strict=True)
    return [{"role": spellings.ROLES[who.lower()], "content": text} for who, text in said]


def as_turns(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def plain_text(value: str | list[Message]) -> str:
    """The same string for the same prompt, whichever way it was spelled."""
    return "\n".join(message["content"] for message in as_turns(value, "user"))


class PromptText(str):
    """A prompt as one string, which remembers the turns of its conversation, so that a hold-out can go by those."""

    turns: list[Message]

    def __new__(cls, text: str, turns: Sequence[Message] = ()) -> Self:
        prompt = super().__new__(cls, text)
        prompt.turns = list(turns)
        return prompt


def is_decoded_chat(text: str) -> bool:
    """Whether this is a templated prompt that was decoded without its control tokens, as in dumps of rollouts."""
    return text.startswith(_DECODED_STARTS) and bool(_DECODED_END.search(text, max(0, len(text) - 60)))


def has_decoded_turn(text: str) -> bool:
    """Whether a reply goes on with a user's or a tool's turn and another reply, as a dump of an agent's run does."""
    return "\nassistant\n" in text and "\nuser\n<tool_response>" in text


def decoded_turns(text: str) -> list[Message]:
    _, *parts = _DECODED_TURN.split(_DECODED_END.sub("", text))
    said = (part.removesuffix("\r") for part in parts[1::2])
    return [{"role": spellings.ROLES[who], "content": part} for who, part in zip(parts[::2], said, strict=True)]


def parse_decoded_chat(text: str) -> list[Message]:
    turns = decoded_turns(text)
    if not re.fullmatch("s?(ua)*u", "".join(turn["role"][0] for turn in turns)):
        raise BadRow(
            "prompt",
            "it has been through a chat template and lost its control tokens, and its turns cannot be told apart. Give "
            "the prompt's messages or, to take this text as it is, --data.chat_template none.",
        )
    return turns


def as_messages(row: Row, field: str, items: list[Any]) -> list[Message]:
    messages: list[Message] = []
    reasoning = ""
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            example = '{"role": "user", "content": "..."}'
            raise BadRow(f"{field}[{index}]", f"expected a message like {example}, found {brief(item)}.")
        if len(item) == 2 and item.get("role") in ("user", "assistant") and isinstance(item.get("content"), str):
            messages.append(item)
        elif item.get("type") == "reasoning" and not item.get("role"):
            reasoning = "\n\n".join(filter(None, [reasoning, _reasoning_item(Keys(row, f"{field}[{index}]", item))]))
            continue
        else:
            keys = Keys(row, f"{field}[{index}]", item)
            if not _add_exchange(messages, keys):
                _add_message(messages, keys)
            keys.finish()
        if reasoning and messages[-1]["role"] == "assistant":
            reasoning = "\n\n".join(filter(None, [messages[-1].get("reasoning_content"), reasoning]))
            messages[-1], reasoning = messages[-1] | dict.fromkeys(("reasoning_content", "thinking"), reasoning), ""
    if reasoning:
        raise BadRow(field, "it ends in reasoning that no reply follows. Add the reply, or remove the row.")
    return messages


def _reasoning_item(keys: Keys) -> str:
    """OpenAI's Responses API gives reasoning an item of its own, before the reply that it leads to."""
    parts = keys.take("content", "summary", "text") or []
    keys.finish("type", "id", "status")
    contents = (read_content(keys.row, keys.name, part) for part in (parts if isinstance(parts, list) else [parts]))
    return "\n\n".join(content.text or content.reasoning for content in contents)


def _add_exchange(messages: list[Message], keys: Keys) -> bool:
    """Adds the turns of an object that has no role, if it holds a question and its answer."""
    if keys.left.keys() & {"role", "from"} or not keys.left.keys() & spellings.EXCHANGE_KEYS["assistant"]:
        return False
    if not keys.left.keys() & spellings.EXCHANGE_KEYS["user"]:
        return False
    is_trained = _is_trained(keys)
    for role, names in spellings.EXCHANGE_KEYS.items():
        text = keys.take(*names)
        if holds_value(text) or (text is not None and role != "system"):
            weight = {} if is_trained or role != "assistant" else {"weight": 0}
            messages.append({"role": role, "content": keys.row.as_text(keys.name, text), **weight})
    return True


def _add_message(messages: list[Message], keys: Keys) -> None:
    row, name = keys.row, keys.name
    speaker = column_key(str(keys.take(*spellings.ROLE_KEYS))[:40])
    if speaker not in spellings.ROLES:
        raise BadRow(name, f"the role is {brief(speaker)}. Use system, user, assistant or tool.")
    if media := [key for key in Spellings.MEDIA if keys.left.get(key)]:
        raise BadRow(name, f"the message has '{media[0]}'. {TEXT_ONLY}")
    if keys.left.get("type") == "message":
        keys.take("type")

    role = spellings.ROLES[speaker]
    content = _content(keys, speaker)
    message: Message = {"role": role, "content": content.text}
    if content.calls:
        message["tool_calls"] = content.calls
    if reasoning := content.reasoning or keys.take(*spellings.REASONING_KEYS):
        message["reasoning_content"] = message["thinking"] = row.as_text(name, reasoning)
    links = {"name": keys.take("name"), "tool_call_id": keys.take("tool_call_id", "call_id")}
    message.update({key: row.as_text(name, link) for key, link in links.items() if link})
    if role == "assistant" and not _is_trained(keys):
        message["weight"] = 0
    elif role != "assistant":  # Only a flag that asks for such a turn to be trained is worth a report.
        keys.left = {key: value for key, value in keys.left.items() if key not in spellings.TRAINED_KEYS or value}

    names = {call.get("id"): call["function"]["name"] for m in messages[-1:] for call in m.get("tool_calls", ())}
    for result in content.results:
        messages.append({"name": called, **result} if (called := names.get(result.get("tool_call_id"))) else result)
    is_separate_call = speaker == "tool_call" or "call_id" in keys.given  # These formats give each call a message.
    if is_separate_call and content.calls and messages and messages[-1]["role"] == "assistant":
        has_flag = any(keys.given.get(key) is not None for key in (*spellings.TRAINED_KEYS, *spellings.UNTRAINED_KEYS))
        if has_flag and message.get("weight") != messages[-1].get("weight"):
            raise BadRow(name, "this call is in one turn with the message before it, and only one of them is trained.")
        messages[-1] = {**messages[-1], "tool_calls": [*messages[-1].get("tool_calls", ()), *content.calls]}
    elif not content.results or content.text or content.calls:
        messages.append(message)


def _content(keys: Keys, speaker: str) -> Content:
    row, name = keys.row, keys.name
    is_result = spellings.ROLES[speaker] == "tool"
    names = (*spellings.CONTENT_KEYS, *["output"] * is_result)
    if speaker in spellings.CALL_ROLES and not keys.left.keys() & names:
        call, keys.left = keys.left, {}
        return Content(calls=[read_call(row, name, call)])
    has_content = keys.left.keys() & names
    value, calls = keys.take(*names), keys.take(*spellings.CALL_KEYS)
    if speaker in spellings.CALL_ROLES:
        value, calls = "", value
    if not calls and not has_content:
        raise BadRow(name, f"the message has no 'content'. Its keys are: {', '.join(keys.given)}.")
    holds_results = isinstance(value, list) and "parts" in keys.given
    content = (
        Content(result_text(row, name, value)) if is_result and not holds_results else read_content(row, name, value)
    )
    if calls:
        calls = row.parse(calls, name) if isinstance(calls, str) else calls
        content.calls += [read_call(row, name, call) for call in (calls if isinstance(calls, list) else [calls])]
    return content


def _is_trained(keys: Keys) -> bool:
    for key in spellings.UNCLEAR_KEYS:
        if holds_value(keys.left.get(key)):
            raise BadRow(
                keys.name, f"it is not clear what '{key}' leaves untrained. Mark whole turns with 'weight': 0."
            )
    is_trained = True
    for key in (*spellings.TRAINED_KEYS, *spellings.UNTRAINED_KEYS):
        flag = keys.left.get(key)
        if not holds_value(flag) or keys.row.ignores(
            name := f"{keys.row.column_of(keys.name.partition('[')[0])}.{key}"
        ):
            continue
        if isinstance(number := comparable(flag), Decimal) and number not in (0, 1):
            keys.row.doubt(
                f"a turn has a {key} other than 0 or 1, and only a whole row can be weighted. To train such turns in "
                f"full, give --data.columns '{{{name}: null}}'. To leave one out, give it a {key} of 0."
            )
        else:
            is_trained &= as_boolean(f"{keys.name}.{key}", keys.take(key)) != (key in spellings.UNTRAINED_KEYS)
    return is_trained
