"""Reads the common spellings of conversations and tools, and gives the one that chat templates take."""

import re
from contextlib import suppress
from typing import Any

from datamodules.core.errors import BadRow
from datamodules.reading.arrow import without_added_keys
from datamodules.reading.row import Row, brief

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_MESSAGES_AS_TEXT = re.compile(r"""\s*(\[)?\s*\{\s*["'](role|from|content|messages)["']\s*:""")
_MESSAGE_BODY = re.compile(r"""["'](content|value|messages|tool_calls)["']\s*:""")
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


def read_messages(row: Row, *fields: str) -> list[Message]:
    """Reads a field that must hold a conversation, in any of the usual spellings."""
    field = row._require(fields)[0]
    return as_messages(row, field, row.items(field))


def read_text_or_messages(row: Row, *fields: str) -> str | list[Message]:
    """A field that holds a string, one message or a conversation."""
    field, value = row._require(fields)
    if isinstance(value, str) and (match := _MESSAGES_AS_TEXT.match(value)):
        # A reply may itself be JSON. So, outside a table, only a valid list of messages counts as a conversation.
        is_meant = row._from_table and (match[1] or _MESSAGE_BODY.search(value))
        with suppress(*() if is_meant else (BadRow,)):
            parsed = row._parse(value, field)
            value = parsed if is_meant or (match[1] and as_messages(row, field, parsed)) else value
    if isinstance(value, dict):
        value = value.get("messages", [value])
    return as_messages(row, field, value) if isinstance(value, list) else row.as_text(field, value)


def read_prompt(row: Row, *fields: str) -> str | list[Message]:
    """The first of the fields, or Alpaca's `instruction` with its optional `input`."""
    if row.get("instruction") is None or row.has(*(field for field in fields if field != "input")):
        return read_text_or_messages(row, *fields)
    return row.text("instruction") + (f"\n\n{row.text('input')}" if row.has("input") else "")


def with_system(row: Row, prompt: str | list[Message]) -> str | list[Message]:
    """The prompt, behind the row's `system` column if it has one."""
    if not row.has("system") or (isinstance(prompt, list) and prompt and prompt[0]["role"] == "system"):
        return prompt
    return [{"role": "system", "content": row.text("system")}, *as_turns(prompt, "user")]


def read_tools(row: Row, field: str = "tools") -> Tools:
    """The row's tool definitions in OpenAI's form."""
    if not row.has(field):
        return None
    # Arrow adds null keys to make all objects alike, and a JSON file may have been exported from Arrow.
    tools = [without_added_keys(_object(row, field, tool), real=("default",)) for tool in row.items(field)]
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def parse_transcript(text: str) -> list[Message]:
    """The turns of an hh-rlhf transcript. For any other text the list is empty."""
    before, *turns = _TRANSCRIPT_TURN.split("\n\n" + text.lstrip())
    if before or "Assistant" not in turns[::2]:
        return []
    return [{"role": _ROLES[who.lower()], "content": said} for who, said in zip(turns[::2], turns[1::2], strict=True)]


def as_turns(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def plain_text(value: str | list[Message]) -> str:
    """The same string for the same prompt, whichever way it was spelled."""
    return "\n".join(message["content"] for message in as_turns(value, "user"))


def as_messages(row: Row, field: str, items: list[Any]) -> list[Message]:
    return [_message(row, f"{field}[{index}]", item) for index, item in enumerate(items)]


def _message(row: Row, field: str, item: Any) -> Message:
    if not isinstance(item, dict):
        raise BadRow(field, f'expected a message like {{"role": "user", "content": "..."}}, found {brief(item)}.')
    if len(item) == 2 and item.get("role") in ("user", "assistant") and isinstance(item.get("content"), str):
        return item
    given = {key.strip().lower(): value for key, value in item.items()}
    speaker = str(given.get("role") or given.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise BadRow(field, f"the role is {brief(speaker)}. Use system, user, assistant or tool.")
    content = given.get("value") if given.get("content") is None else given["content"]
    calls = given.get("tool_calls") or given.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    if content is None and not calls and not given.keys() & {"content", "value"}:
        raise BadRow(field, f"the message has no 'content'. Its keys are: {', '.join(given)}.")
    message: Message = {"role": _ROLES[speaker], "content": _content(row, field, content)}
    if calls:
        calls = row._parse(calls, field) if isinstance(calls, str) else calls
        message["tool_calls"] = [_call(row, field, call) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := given.get("reasoning_content") or given.get("thinking") or given.get("reasoning"):
        message["reasoning_content"] = message["thinking"] = row.as_text(field, reasoning)
    message.update({key: row.as_text(field, given[key]) for key in ("name", "tool_call_id") if given.get(key)})
    if given.get("weight") == 0:
        message["weight"] = 0
    return message


def _content(row: Row, field: str, content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None else row.as_text(field, content)
    for part in content:
        if not isinstance(part, str) and not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise BadRow(field, f"only text parts are supported, found {brief(part)}. Remove that part.")
    return "".join(part if isinstance(part, str) else part["text"] for part in content)


def _call(row: Row, field: str, value: Any) -> dict[str, Any]:
    call = _object(row, field, value)
    function = _object(row, field, call.get("function") or call)
    if not isinstance(function.get("name"), str):
        raise BadRow(field, f"a tool call needs a 'name', found {brief(function)}.")
    arguments = _object(row, field, function.get("arguments") or {})
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _object(row: Row, field: str, value: Any) -> dict[str, Any]:
    value = row._parse(value, field) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise BadRow(field, f"expected a JSON object, found {brief(value)}.")
    return value
