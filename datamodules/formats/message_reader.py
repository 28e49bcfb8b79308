"""Reads conversations, in all their common formats, as typed messages."""

import re
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from datamodules.core.errors import BadRow
from datamodules.formats import column_names
from datamodules.formats.column_names import Spellings
from datamodules.formats.finish_reasons import meaning_of
from datamodules.formats.message_parts import (
    TEXT_ONLY,
    Content,
    Keys,
    read_call,
    read_content,
    read_result,
    result_text,
)
from datamodules.formats.message_types import Message, MessageDict, Reasoning, Text, as_dicts
from datamodules.formats.tool_results import in_call_order
from datamodules.sources.cell_values import as_boolean, brief, column_key, comparable, holds_value
from datamodules.sources.row import Row

_MESSAGES_AS_TEXT = re.compile(r"""\s*(\[)?\s*\{\s*(["'])(\w+)["']\s*:""")
_FIRST_KEYS = ("role", "from", "content", "messages")
_MESSAGE_BODY = re.compile(r"""["'](content|value|messages|tool_calls)["']\s*:""")
_MESSAGE_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(column_names.ROLES)})["']""")
_DECODED_STARTS = ("system\n", "user\n", "system\r\n", "user\r\n")
_DECODED_TURN = re.compile(r"(?:^|\n)(system|user|assistant|model)\r?\n")
_DECODED_END = re.compile(r"((assistant|model)\r?\n|\n(assistant|model))\s*(<think>\s*(</think>\s*)?)?$")
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


def read_messages(row: Row, *fields: str) -> list[MessageDict]:
    """Reads a field that must hold a conversation, in any of the common formats."""
    return as_dicts(conversation_in(row, *fields))


def conversation_in(row: Row, *fields: str) -> list[Message]:
    field = row.require(*fields)[0]
    return as_messages(row, field, row.items(field))


def read_text_or_messages(row: Row, *fields: str) -> str | list[Message]:
    """Reads a field that holds a string, one message or a conversation."""
    field, value = row.require(*fields)
    is_sample = row.rules.takes_strings_as_text and field == "completion"
    if isinstance(value, str) and not is_sample and (match := _MESSAGES_AS_TEXT.match(value)):
        # A reply may itself be JSON. So, outside a table, only a valid list of messages counts as a conversation.
        is_python_repr = match[2] == "'" and _MESSAGE_BODY.search(value) and _MESSAGE_ROLE.search(value)
        must_be_messages = is_python_repr or (
            row.is_from_table and match[3] in _FIRST_KEYS and (match[1] or _MESSAGE_BODY.search(value))
        )
        with suppress(*() if must_be_messages else (BadRow,)):
            parsed = row.parse(value, field)
            is_conversation = must_be_messages or (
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
    """Returns the turns of an hh-rlhf transcript, or an empty list for any other text."""
    before, *turns = _TRANSCRIPT_TURN.split("\n\n" + text.lstrip())
    if before or "Assistant" not in turns[::2]:
        return []
    said = zip(turns[::2], turns[1::2], strict=True)
    return [Message.of(column_names.ROLES[who.lower()], text) for who, text in said]


def is_decoded_chat(text: str) -> bool:
    """Whether the text is a templated prompt that was decoded without special tokens, as in dumps of rollouts."""
    return text.startswith(_DECODED_STARTS) and bool(_DECODED_END.search(text, max(0, len(text) - 60)))


def has_decoded_turn(text: str) -> bool:
    """Whether a reply goes on with a user's or a tool's turn and another reply, as a dump of an agent's run does."""
    return "\nassistant\n" in text and "\nuser\n<tool_response>" in text


def decoded_turns(text: str) -> list[Message]:
    _, *parts = _DECODED_TURN.split(_DECODED_END.sub("", text))
    said = (part.removesuffix("\r") for part in parts[1::2])
    return [Message.of(column_names.ROLES[who], part) for who, part in zip(parts[::2], said, strict=True)]


def parse_decoded_chat(text: str) -> list[Message]:
    turns = decoded_turns(text)
    if not re.fullmatch("s?(ua)*u", "".join(turn.role[0] for turn in turns)):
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
        count = len(messages)
        if len(item) == 2 and item.get("role") in ("user", "assistant") and isinstance(item.get("content"), str):
            messages.append(Message(item["role"], (Text(item["content"]),)))
        else:
            keys = Keys(row, f"{field}[{index}]", item)
            if (thought := _reasoning_item(keys)) is not None:
                reasoning = _paragraphs(reasoning, thought)
                continue
            if not _add_exchange(messages, keys):
                _add_message(messages, keys)
            keys.finish()
            _check_result_has_call(messages[max(0, count - 1) : count + 1], keys.name)
        if reasoning:
            at = min(count, len(messages) - 1)
            if (reply := messages[at]).role != "assistant":
                break
            existing = reply.reasoning.text if reply.reasoning else ""
            messages[at], reasoning = reply.with_reasoning(Reasoning(_paragraphs(existing, reasoning))), ""
    if reasoning:
        raise BadRow(field, "it has reasoning that no reply follows. Add the reply, or remove that reasoning.")
    return in_call_order(messages, field)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _reasoning_item(keys: Keys) -> str | None:
    """Returns the text of an item that holds only the next reply's reasoning (OpenAI's Responses API, Harmony)."""
    is_analysis = column_key(str(keys.left.get("channel"))) == "analysis" and _speaker(keys.left) == "assistant"
    if is_analysis and not _recipient(keys) and not any(map(keys.left.get, column_names.CALL_KEYS)):
        parts = keys.take(*column_names.CONTENT_KEYS)
        keys.finish(*column_names.ROLE_KEYS, "channel", "recipient")
    elif keys.left.get("type") == "reasoning" and not keys.left.get("role"):
        parts = keys.take("content", "summary", "text")
        keys.finish("type", "id", "status")
    else:
        return None
    contents = (read_content(keys.row, keys.name, part) for part in (parts if isinstance(parts, list) else [parts]))
    return _paragraphs(*(content.text or content.reasoning for content in contents))


def _speaker(cells: dict[str, Any]) -> str | None:
    given = next(filter(None, map(cells.get, column_names.ROLE_KEYS)), "")
    return column_names.ROLES.get(column_key(str(given.get("role") if isinstance(given, dict) else given)[:40]))


def _recipient(keys: Keys) -> str:
    """Returns the tool that a Harmony message is addressed to, which makes the message a call, or else ""."""
    recipient = keys.left.get("recipient")
    is_tool = "channel" in keys.left and isinstance(recipient, str) and recipient not in ("all", "user", "assistant")
    return str(recipient).removeprefix("functions.") if is_tool else ""


def _check_result_has_call(pair: list[Message], name: str) -> None:
    if [turn.role for turn in pair] == ["assistant", "tool"] and not pair[0].calls and not pair[0].text.strip():
        raise BadRow(name, "this tool's result follows an empty turn. Give that turn its call, under `tool_calls`.")


def _add_exchange(messages: list[Message], keys: Keys) -> bool:
    """Adds the turns of an object that has no role, if it holds a question and its answer."""
    if keys.left.keys() & {"role", "from"} or not keys.left.keys() & column_names.EXCHANGE_KEYS["assistant"]:
        return False
    if not keys.left.keys() & column_names.EXCHANGE_KEYS["user"]:
        return False
    is_trained = _is_trained(keys)
    for role, names in column_names.EXCHANGE_KEYS.items():
        text = keys.take(*names)
        if holds_value(text) or (text is not None and role != "system"):
            weight = int(is_trained or role != "assistant")
            messages.append(Message.of(role, keys.row.as_text(keys.name, text), weight=weight))
    return True


def _add_message(messages: list[Message], keys: Keys) -> None:
    """Adds an object's turn to `messages`, with any tool results that are nested in it."""
    speaker = _take_speaker(keys)
    role, recipient, responses = column_names.ROLES[speaker], _recipient(keys), _nested_tool_results(keys)
    content = _content(keys, speaker, may_be_empty=bool(responses))
    if role == "assistant" and recipient:
        content.calls.append(read_call(keys.row, keys.name, {"name": recipient, "arguments": content.text}))
        content.text = ""
    if column_key(str(keys.left.get("channel"))) in ("analysis", "commentary", "final"):
        keys.left = {key: value for key, value in keys.left.items() if key not in ("channel", "recipient")}
    message = _message(keys, role, content, messages)
    if role == "assistant" and not (content.text.strip() or content.calls or responses):
        _check_no_call_is_hidden(keys)
    if responses and content.calls:  # The text of such a turn is the answer that follows the results.
        messages.append(message.with_text(""))
        message = message.with_reasoning(None).with_calls(())
    if results := [*content.results, *responses]:
        tools = {call.id: call.name for turn in messages[-1:] for call in turn.calls}
        messages += [replace(result, name=result.name or tools.get(result.call_id, "")) for result in results]
    is_separate_call = speaker == "tool_call" or "call_id" in keys.given or recipient  # Each call has a message.
    if is_separate_call and message.calls and messages and messages[-1].role == "assistant":
        messages[-1] = _with_later_call(messages[-1], message, keys)
    elif not results or message.text or message.calls:
        messages.append(message)


def _take_speaker(keys: Keys) -> str:
    given = keys.take(*column_names.ROLE_KEYS)
    if isinstance(given, dict) and "role" in given:  # Harmony's `author`.
        given, keys.left = given["role"], {"name": given.get("name")} | keys.left
    if (speaker := column_key(str(given)[:40])) not in column_names.ROLES:
        raise BadRow(keys.name, f"the role is {brief(speaker)}. Use system, user, assistant or tool.")
    if media := [key for key, value in keys.left.items() if value and column_names.names_media(key)]:
        raise BadRow(keys.name, f"the message has '{media[0]}'. {TEXT_ONLY}")
    if keys.left.get("type") == "message":
        keys.take("type")
    return speaker


def _message(keys: Keys, role: str, content: Content, earlier: list[Message]) -> Message:
    """Builds a message from the content and the object's other keys, such as its name and weight."""

    def text(*names: str) -> str:
        return keys.row.as_text(keys.name, keys.take(*names) or "")

    reasoning = content.reasoning or text(*column_names.REASONING_KEYS)
    if role == "assistant":
        marks = {"weight": int(_is_trained(keys)), "unfinished": _is_cut_off(keys), "name": text("name")}
        return Message.of(role, content.text, reasoning, content.calls, **marks)
    # Only replies are trained. On other turns, a flag is reported as unread only if it asks for training.
    keys.left = {key: value for key, value in keys.left.items() if key not in column_names.TRAINED_KEYS or value}
    if role != "tool":
        return Message.of(role, content.text, reasoning, content.calls, name=text("name"))
    call_id, name = text(*column_names.RESULT_ID_KEYS), text(*column_names.TOOL_NAME_KEYS).removeprefix("functions.")
    if not call_id and (given_id := keys.left.get("id")):  # `id` may name the call, or the message itself.
        calls = next((turn.calls for turn in reversed(earlier) if turn.calls), ())
        call_id = text("id") if any(call.id == given_id for call in calls) else ""
    return Message.of(role, content.text, reasoning, content.calls, call_id or None, name=name)


def _is_cut_off(keys: Keys) -> bool:
    for key in keys.left.keys() & Spellings.FINISH_REASON:
        if not (keys.is_ignored(key) or keys.row.ignores(key)) and (meaning := meaning_of(keys.left[key])) is not None:
            keys.take(key)
            return meaning
    return False


def _with_later_call(turn: Message, call: Message, keys: Keys) -> Message:
    has_flag = any(
        keys.given.get(key) is not None for key in (*column_names.TRAINED_KEYS, *column_names.UNTRAINED_KEYS)
    )
    if has_flag and call.weight != turn.weight:
        raise BadRow(
            keys.name,
            "this call is in one turn with the message before it, and only one of them is trained. "
            "Give both the same weight.",
        )
    thoughts = _paragraphs(*(message.reasoning.text for message in (turn, call) if message.reasoning))
    turn = turn.with_calls([*turn.calls, *call.calls]).with_text(_paragraphs(turn.text, call.text))
    return turn.with_reasoning(Reasoning(thoughts) if thoughts else None)


def _nested_tool_results(keys: Keys) -> list[Message]:
    """Reads nested tool results. Gemma 4 keeps them in the turn that made the calls, or in the next turn."""
    given = keys.take(*column_names.RESPONSE_KEYS) or []
    given = keys.row.parse(given, keys.name) if isinstance(given, str) else given
    results = []
    for item in given if isinstance(given, list) else [given]:
        result = Keys(keys.row, keys.name, item)
        if not result.left.keys() & column_names.RESULT_KEYS:
            raise BadRow(keys.name, f"a tool's result needs a 'response', found {brief(result.given)}.")
        results.append(read_result(result))
        result.finish("role", "type")
    return results


def _check_no_call_is_hidden(keys: Keys) -> None:
    """Refuses an empty reply that has unknown keys, since they most likely hold a tool call in an unknown format."""
    known = (*Spellings.UNFINISHED, *Spellings.SAMPLED)
    if unknown := [key for key in keys.unread(*known) if not keys.is_ignored(key)]:
        ignoring = ", ".join(f"{keys.column_name(key)}: null" for key in unknown[:10])
        raise BadRow(
            keys.name,
            f"the turn is empty, and has keys that are not read: {', '.join(unknown[:10]):.200}. If they hold a call, "
            f"give it under `tool_calls`. If the turn is meant to be empty, give --data.columns '{{{ignoring:.400}}}'.",
        )


def _content(keys: Keys, speaker: str, may_be_empty: bool) -> Content:
    row, name = keys.row, keys.name
    is_result = column_names.ROLES[speaker] == "tool"
    names = (*column_names.CONTENT_KEYS, *["output"] * is_result)
    if speaker in column_names.CALL_ROLES and not keys.left.keys() & names:
        call, keys.left = keys.left, {}
        return Content(calls=[read_call(row, name, call)])
    has_content = keys.left.keys() & names
    value, calls = keys.take(*names), keys.take(*column_names.CALL_KEYS)
    if speaker in column_names.CALL_ROLES:
        value, calls = "", value
    if not (calls or has_content or may_be_empty):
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
    for key in column_names.UNCLEAR_KEYS:
        if holds_value(keys.left.get(key)):
            raise BadRow(
                keys.name, f"it is not clear what '{key}' leaves untrained. Mark whole turns with 'weight': 0."
            )
    is_trained = True
    for key in (*column_names.TRAINED_KEYS, *column_names.UNTRAINED_KEYS):
        flag = keys.left.get(key)
        if not holds_value(flag) or keys.is_ignored(key):
            continue
        if isinstance(number := comparable(flag), Decimal) and number not in (0, 1):
            keys.row.doubt(
                f"a turn has a {key} other than 0 or 1, and only a whole row can be weighted. To train such turns in "
                f"full, give --data.columns '{{{keys.column_name(key)}: null}}'. To leave one out, give it a "
                f"{key} of 0."
            )
        else:
            is_trained &= as_boolean(f"{keys.name}.{key}", keys.take(key)) != (key in column_names.UNTRAINED_KEYS)
    return is_trained
